#include "codegen/kernels/store/page_writer.h"

#include "codegen/kernels/store/means.h"
#include "codegen/kernels/store/regrouping.h"
#include "codegen/layout/encoder.h"

namespace kvx::ir {
namespace {

// After the staged tile, scratch holds an entry for each of the tile's groups. They are skewed to
// keep a warp's accesses in different banks.
int groupEntries(const TensorLayout& tensor) {
  return tensor.groupChannels == 1 ? tensor.paddedDim / 8 * 9 : kTile * tensor.channelGroups;
}

// Works on a tile of at most 16 tokens at a time.
class PageWriter {
 public:
  PageWriter(const KernelContext& context, const Source& source, Side side, Address page,
             Address scratch, FlushSize size, std::optional<Origins> origins)
      : context_(context),
        source_(source),
        team_(context.team),
        tensor_(context.layout[side]),
        groupTokens_(tensor_.spec->groupTokens),
        page_(page),
        tile_(context, source, side, scratch, size, origins),
        groups_(scratch + tile_.scratchBytes()),
        encoder_(*tensor_.spec, context.layer.dtype),
        survey_(team_, tensor_, encoder_.programs(), tile_, size),
        means_(context, source, side, tile_),
        origins_(origins),
        many_(size == FlushSize::Many) {}

  void write(I32 begin, I32 end) {
    const int tokens = tensor_.spec->meanTokens;
    if (tokens == 0) return writeGroups(begin, end);
    loop(begin - begin % tokens, end, tokens, [&](I32 first) {
      origins_ ? means_.inherit(first, *origins_) : means_.find(first);
      when(first >= begin, [&] { means_.storeIn(page_, first); });
      writeGroups(max(first, begin), min(first + tokens, end));
    });
  }

 private:
  void writeGroups(I32 begin, I32 end) {
    const int tokens = tile_.movesCodes() ? kTile : std::max(tile_.tokens(), groupTokens_);
    loop(begin - begin % tokens, end, tokens, [&](I32 first) {
      if (tile_.movesCodes()) {
        moveTile(first);
        if (tensor_.meanType) recentre(first);
      } else if (groupTokens_ == 1) {
        writeGroupsWithinTokens(max(first, begin), min(first + tokens, end));
      } else {
        writeGroupAcrossTokens(first);
      }
    });
  }

  // Calls `body` with each array of parameters, and the bit of an entry at which its byte lies.
  void eachArray(llvm::function_ref<void(const TensorLayout& array, int bit)> body) const {
    if (tensor_.scaleType) body(tensor_, Encoder::kFirstSpareBit);
    if (tensor_.offsetType) body(tensor_.offsets(), Encoder::kFirstSpareBit + 8);
  }

  void moveTile(I32 first) {
    const I32 slot = first + team_.lane % kTile;
    const Origins::Place origin = origins_->placeFor(slot);
    loop(team_.lane / kTile, tensor_.channelGroups, kLanes / kTile, [&](I32 group) {
      const I32 channel = group * tensor_.groupChannels;
      I32 bytes = 0;
      eachArray([&](const TensorLayout& array, int bit) {
        const Address to = page_ + array.scaleByte(slot, channel);
        const I32 from = array.scaleByte(origin.token, channel);
        switch (bytesOf(*array.scaleType)) {
          case 1: bytes = bytes | (loadByte(origin.page, from) << bit); break;
          case 2: storeHalf(to, loadHalf(origin.page + from)); break;
          default: store(to, loadWord(origin.page + from));
        }
      });
      if (tensor_.hasByteParameters()) store(groupEntry(slot, channel), bytes);
    });
    loop(0, kTile, tile_.tokens(), [&](I32 offset) {
      const Slots slots{first + offset, first + offset + tile_.tokens()};
      tile_.load(slots.begin, slots.end);
      storeBytesWithinTokens(slots);
      encodeTile(slots.begin, slots.end);
    });
  }

  // The moved codes of a token that had another mean are wrong in this page, so it is quantized
  // again. Neighbouring tokens go together.
  void recentre(I32 first) {
    Origins decoded = *origins_;
    decoded.movesCodes = false;
    PageWriter again(context_, source_, tensor_.side, page_, tile_.rows().first, FlushSize::Few,
                     decoded);
    Var<I32> left = means_.strangers(first, decoded);
    const auto lowestBit = [](I32 bits) { return exponentOf(toFloat(bits & (0 - bits))); };
    loopWhile([&] { return left != 0; },
              [&] {
                const I32 begin = lowestBit(left);
                const I32 end = min(lowestBit(left + (I32(1) << begin)),
                                    (begin / tile_.tokens() + 1) * tile_.tokens());
                again.writeGroupsWithinTokens(first + begin, first + end);
                left = left >> end << end;
              });
  }

  [[nodiscard]] Cell<I32> groupAt(const Slots& slots, I32 index) const {
    const I32 count = slots.end - slots.begin;
    return {slots.begin + index % count, index / count * tensor_.groupChannels};
  }

  void storeBytesWithinTokens(const Slots& slots) const {
    if (!tensor_.hasByteParameters()) return;
    team_.eachLane((slots.end - slots.begin) * tensor_.channelGroups, [&](I32 index) {
      const auto [slot, channel] = groupAt(slots, index);
      storeBytes(slot, channel, slots);
    });
  }

  void writeGroupsWithinTokens(I32 begin, I32 end) {
    tile_.load(begin, end);
    if (tensor_.scaleType) {
      const int lanes = survey_.lanesOfGroup();
      const I32 groups = (end - begin) * tensor_.channelGroups;
      const I32 mine = team_.lane / lanes;
      loop(0, lanes > 1 ? groups : max(groups - mine, 0), kLanes / lanes, [&](I32 first) {
        const auto [slot, channel] = groupAt({begin, end}, min(first + mine, groups - 1));
        const GroupFacts facts = survey_.withinToken(slot, channel);
        when(lanes > 1 ? (team_.lane % lanes == 0) & (first + mine < groups) : Bool(true),
             [&] { storeParameters(slot, channel, facts, encoder_.programs().gridOf(facts)); });
      });
      team_.syncLanes();
      storeBytesWithinTokens({begin, end});
    }
    encodeTile(begin, end);
  }

  // The grids of the head stream's first group, for the lane's channels.
  [[nodiscard]] std::vector<Grid> firstGrids(std::size_t count) const {
    std::vector<Grid> grids(count);
    for (const auto [i, grid] : llvm::enumerate(grids)) {
      const I32 channel =
          min(team_.lane + static_cast<int>(i) * team_.lanes, tensor_.channelGroups - 1);
      eachArray([&](const TensorLayout& array, int /*bit*/) {
        grid.stored.push_back(loadScale(array, source_.page(0), 0, channel));
      });
      grid.encoding = grid.stored;
    }
    return grids;
  }

  // Every lane has the grid. The entries of one tile's tokens then serve each of the group's tiles.
  void storeForEachToken(I32 first, const GroupFacts& facts, const Grid& grid) {
    loop(first, first + groupTokens_, kTile, [&](I32 tile) {
      when(team_.lane < kTile, [&] { storeParameters(tile + team_.lane, 0, facts, grid); });
      team_.syncLanes();
      storeBytesWithinTokens({tile, tile + kTile});
      team_.syncLanes();
    });
  }

  void writeGroupAcrossTokens(I32 first) {
    const std::vector<GroupFacts> facts = survey_.acrossTokens(first, groups_);
    std::vector<Grid> grids;
    if (origins_) {
      grids = gridsForRegrouping(tensor_, encoder_.programs(), facts, firstGrids(facts.size()),
                                 [&](auto body) { survey_.eachValue(first, groups_, body); });
    } else {
      for (const GroupFacts& known : facts) grids.push_back(encoder_.programs().gridOf(known));
    }
    const auto eachGroup = [&](llvm::function_ref<void(int i, I32 channel)> body) {
      for (int i = 0; i < std::ssize(facts); ++i) {
        const I32 channel = team_.lane + i * team_.lanes;
        when(channel < tensor_.channelGroups, [&] { body(i, channel); });
      }
    };
    if (tensor_.groupTokens == 1) {
      storeForEachToken(first, facts[0], grids[0]);
    } else {
      eachGroup([&](int i, I32 channel) { storeParameters(first, channel, facts[i], grids[i]); });
      team_.syncLanes();
      eachGroup([&](int /*i*/, I32 channel) { storeBytes(first, channel, {first, first + 1}); });
    }
    const int tokens = tile_.tokens();
    loop(0, groupTokens_, tokens, [&](I32 offset) {
      const I32 tile = first + offset;
      if (groupTokens_ > tokens) tile_.load(tile, tile + tokens);
      encodeTile(tile, tile + tokens);
    });
  }

  [[nodiscard]] Address groupEntry(I32 slot, I32 channel) const {
    const int bytes = 4 * encoder_.entryWords();
    if (tensor_.groupChannels == 1) return groups_ + (channel + channel / 8) * bytes;
    if (tensor_.groupTokens > 1) return groups_;
    return groups_ + (channel / tensor_.groupChannels * kTile + slot % kTile) * bytes;
  }

  // Parameters of one byte go only as far as the group's entry.
  void storeParameters(I32 slot, I32 channel, const GroupFacts& facts, const Grid& grid) {
    Group group = encoder_.groupOf(facts, grid);
    ordinary_ = ordinary_ & group.ordinary;
    auto next = grid.stored.begin();
    eachArray([&](const TensorLayout& array, int bit) {
      const FloatType type = *array.scaleType;
      if (bytesOf(type) == 1) {
        group.entry[0] = group.entry[0] | (toByte(type, *next++) << bit);
      } else {
        storeNumber(type, page_ + array.scaleByte(slot % context_.layout.tokens, channel),
                    saturate(type, *next++));
      }
    });
    storeWords(groupEntry(slot, channel), group.entry);
  }

  // Not every device stores single bytes, so a lane stores its neighbour's too. That one is in its
  // entry if its slot is being written, and otherwise in the page.
  void storeBytes(I32 slot, I32 channel, const Slots& written) const {
    const Cell<I32> other = tensor_.neighbourOf<I32>({slot, channel});
    const Bool both = within(other.token, written.begin, written.end);
    eachArray([&](const TensorLayout& array, int bit) {
      if (bytesOf(*array.scaleType) != 1) return;
      const I32 byte = array.scaleByte(slot % context_.layout.tokens, channel);
      const Address half = page_ + (byte & ~1);
      const I32 mine = byte % 2 * 8;
      const auto inEntry = [&](const Cell<I32>& of) {
        return (loadWord(groupEntry(of.token, of.channel)) >> bit) & 0xff;
      };
      when((mine == 0) | !both, [&] {
        Var<I32> kept = inEntry(other) << 8;
        when(!both, [&] { kept = loadHalf(half) & (I32(0xff00) >> mine); });
        storeHalf(half, kept | (inEntry({slot, channel}) << mine));
      });
    });
  }

  [[nodiscard]] I32 codeOf(I32 slot, I32 channel, bool quickly) const {
    if (tile_.movesCodes()) return truncate(tile_.at(slot, channel));
    const Words entry =
        tensor_.scaleType ? loadWords(groupEntry(slot, channel), encoder_.entryWords()) : Words();
    return encoder_.encode(tile_.at(slot, channel), entry, quickly);
  }

  // In a large flush, groups that are far from overflow take the shorter, unrolled encoding.
  void encodeTile(I32 begin, I32 end) {
    when(
        many_ && team_.target.hasIeeeArithmetic && team_.target.shufflesInWarp()
            ? !anyLane(!ordinary_)
            : Bool(false),
        [&] { encodeWords(begin, end, true); }, [&] { encodeWords(begin, end, false); });
    team_.syncLanes();
  }

  // Each lane makes whole words. A single token's codes are in the words of only a few lanes of the
  // layout, and then only those are visited.
  void encodeWords(I32 begin, I32 end, bool quickly) {
    const bool keys = tensor_.side == kKeys;
    const bool wholeTiles = groupTokens_ > 1;
    const Bool single = wholeTiles || quickly ? Bool(false) : end - begin == 1;
    const I32 ownerBits = select(single, I32(keys ? 2 : 3), I32(5));
    const I32 firstOwner = tensor_.place<I32>(begin % kTile, 0).lane;
    const I32 strip = begin % context_.layout.tokens / tensor_.stripTokens;
    const I32 stripSlot = begin - begin % tensor_.stripTokens;
    const Bool partial = tensor_.stripTokens > tile_.tokens() ? Bool(true)
                         : wholeTiles                         ? Bool(false)
                                                              : end - begin < kTile;
    team_.eachLane(I32(tensor_.stripWords) << ownerBits, [&](I32 index) {
      const I32 word = index >> ownerBits;
      const I32 nth = index - (word << ownerBits);
      const I32 owner = select(single, firstOwner + nth * (keys ? 1 : 4), nth);
      const Address to = page_ + tensor_.wordByte(strip, owner, word);
      Var<I32> old = 0;
      when(partial, [&] { old = loadWord(to); });
      const auto [codes, written] =
          encodeWord(stripSlot, owner, word, {begin, end}, single, quickly);
      store(to, select(partial, (old & (written ^ -1)) | (codes & written), codes));
    });
  }

  struct Fields {
    I32 begin, end, step;
  };

  // A token lies in one half of its tile, and where bytes hold whole codes, so does each field. A
  // word of 8-bit keys has no fields of the other half to leave out.
  [[nodiscard]] Fields fieldsToVisit(int fields, I32 token, Bool single) const {
    const bool keys = tensor_.side == kKeys;
    if (8 % tensor_.bits != 0 || (keys && tensor_.codesPerByte == 1)) return {0, fields, 1};
    const I32 half = select(single, token / 8 % 2, I32(0));
    if (keys) return {half, fields, select(single, I32(2), I32(1))};
    const I32 begin = half * tensor_.codesPerByte;
    return {begin, select(single, begin + tensor_.codesPerByte, I32(fields)), 1};
  }

  // A word's codes, and the mask of those whose tokens are in `slots`.
  [[nodiscard]] std::pair<I32, I32> encodeWord(I32 stripSlot, I32 owner, I32 word,
                                               const Slots& slots, Bool single,
                                               bool quickly) const {
    const int bits = tensor_.bits;
    const bool straddles = 16 % bits != 0;
    const int fields = straddles ? (16 + bits - 2) / bits + 1 : 16 / bits;
    Var<I32> codes = 0;
    Var<I32> written = 0;
    const auto addField = [&](I32 i) {
      const I32 index = (straddles ? word * 16 / bits : word * fields) + i;
      const auto placed = [&](I32 field) {
        return straddles ? ((field << (index * bits + 8 - word * 16)) >> 8) & 0xffff
                         : field << (i * bits);
      };
      for (const int element : {0, 1}) {
        const Cell<I32> cell = tensor_.cellAt<I32>({0, owner, element, index});
        const Bool wanted = within(stripSlot + cell.token, slots.begin, slots.end);
        // Other rows hold any bits, on which a division can be slow. They are skipped, or in
        // unrolled code replaced by the first row.
        const bool skips = groupTokens_ == 1 && !quickly;
        const I32 token =
            groupTokens_ > 1 || skips ? cell.token : select(wanted, cell.token, slots.begin);
        when(skips ? wanted : Bool(true), [&] {
          codes = codes | (placed(codeOf(token, cell.channel, quickly)) << (16 * element));
        });
        written = written | select(wanted, placed((1 << bits) - 1) << (16 * element), I32(0));
      }
    };
    const auto [begin, end, step] = fieldsToVisit(fields, slots.begin, single);
    loop(begin, end, step, addField, quickly ? fields : 1);
    return {codes, written};
  }

  const KernelContext& context_;
  const Source& source_;
  const Team& team_;
  const TensorLayout& tensor_;
  int groupTokens_;  // that are quantized together, of which each may store its own copy of the
                     // scale
  Address page_;
  StagedTile tile_;
  Address groups_;
  Encoder encoder_;
  Survey survey_;
  Means means_;
  std::optional<Origins> origins_;
  bool many_;
  Var<Bool> ordinary_ = true;  // all of this lane's groups so far
};

}  // namespace

int flushScratchBytes(const PageLayout& layout, Scratch scratch) {
  const auto bytes = [&](const TensorLayout& tensor) {
    return StagedTile::scratchBytes(tensor, scratch) +
           groupEntries(tensor) * 4 * Encoder(*tensor.spec, FloatType::F16).entryWords();
  };
  return std::max(bytes(layout.keys), bytes(layout.values));
}

void writeSlots(const KernelContext& context, const Source& source, Side side, Address page,
                const Slots& slots, Address scratch, FlushSize size,
                std::optional<Address> origins) {
  std::optional<Origins> from;
  if (origins) {
    from.emplace(source, context.layout.tokens, *origins, context.layout[side].groupTokens == 1);
  }
  PageWriter(context, source, side, page, scratch, size, from).write(slots.begin, slots.end);
}

}  // namespace kvx::ir
