#include "codegen/kernels/store/page_writer.h"

#include <limits>
#include <numeric>

#include "codegen/kernels/rotation.h"
#include "codegen/kernels/source/exact_rows.h"
#include "codegen/layout/encoder.h"

namespace kvx::ir {
namespace {

// Scratch holds one tile of rows as floats, and an entry for each of the tile's groups. Both are
// skewed to keep a warp's accesses in different banks. Where shared memory is scarce, rows that
// need no rotation are read where they lie, and scratch has only their addresses.
int rowStride(const TensorLayout& tensor) { return tensor.paddedDim + 1; }
int groupEntries(const TensorLayout& tensor) {
  return tensor.groupChannels == 1 ? tensor.paddedDim / 8 * 9 : kTile * tensor.channelGroups;
}
bool readsInPlace(const TensorLayout& tensor, bool sparesShared) {
  return sparesShared && !tensor.spec->rotation;
}
int tileBytes(const TensorLayout& tensor, bool inPlace) {
  return kTile * (inPlace ? 8 : rowStride(tensor) * 4);
}

struct RunningRange {
  void add(const Range& next) {
    min = ir::min(min, next.min);
    max = ir::max(max, next.max);
    peak = select(abs(next.peak) > abs(peak), next.peak, peak);
  }
  void add(F32 value) { add({value, value, value}); }
  [[nodiscard]] Range range() const { return {min, max, peak}; }

  Var<F32> min = std::numeric_limits<float>::max();
  Var<F32> max = std::numeric_limits<float>::lowest();
  Var<F32> peak = 0.0F;
};

// Works on a tile of at most 16 tokens at a time.
class PageWriter {
 public:
  PageWriter(const KernelContext& context, const Source& source, Side side, Address page,
             Address scratch, FlushSize size, std::optional<Address> origins)
      : context_(context),
        source_(source),
        team_(context.team),
        tensor_(context.layout[side]),
        page_(page),
        inPlace_(!origins && readsInPlace(tensor_, team_.target.sparesShared())),
        rows_{scratch, rowStride(tensor_)},
        groups_(scratch + tileBytes(tensor_, inPlace_)),
        encoder_(*tensor_.spec),
        origins_(origins),
        many_(size == FlushSize::Many) {}

  void write(I32 begin, I32 end) {
    const int tokens = std::max(kTile, tensor_.groupTokens);
    loop(begin - begin % tokens, end, tokens, [&](I32 first) {
      if (movesCodes()) {
        moveTile(first);
      } else if (tensor_.groupTokens == 1) {
        writeGroupsWithinTokens(max(first, begin), min(first + kTile, end));
      } else {
        writeGroupAcrossTokens(first);
      }
    });
  }

 private:
  struct Origin {
    Address page;
    I32 token;
  };
  [[nodiscard]] Origin originOf(I32 slot) const {
    const I32 origin = loadWord(*origins_ + slot * 4);
    return {source_.page(origin / context_.layout.tokens), origin % context_.layout.tokens};
  }

  [[nodiscard]] bool movesCodes() const { return origins_ && tensor_.groupTokens == 1; }

  void moveTile(I32 first) {
    const Origin origin = originOf(first + team_.lane % kTile);
    const auto move = [&](std::optional<FloatType> type, int firstByte, I32 channel) {
      if (!type) return;
      const auto at = [&](Address page, I32 token) {
        return page + (tensor_.groupOf(token, channel) * bytesOf(*type) + firstByte);
      };
      const Address to = at(page_, first + team_.lane % kTile);
      const Address from = at(origin.page, origin.token);
      *type == FloatType::F32 ? store(to, loadWord(from)) : storeHalf(to, loadHalf(from));
    };
    loop(team_.lane / kTile, tensor_.channelGroups, kLanes / kTile, [&](I32 group) {
      move(tensor_.scaleType, tensor_.scalesByte, group * tensor_.groupChannels);
      move(tensor_.offsetType, tensor_.offsetsByte, group * tensor_.groupChannels);
    });
    loadRows(first, first + kTile);
    encodeTile(first, first + kTile);
  }

  // Stages decoded values, still rotated, or else the codes themselves.
  void stageFromPages(I32 first) {
    const I32 row = team_.lane % kTile;
    const Origin origin = originOf(first + row);
    const auto copy = [&](I32 channel) {
      const F32 number = movesCodes()
                             ? toFloat(loadCode(tensor_, origin.page, origin.token, channel))
                             : decode(tensor_, dtype(), origin.page, origin.token, channel);
      store(rows_.at(row, unsorted(tensor_, channel)), number);
    };
    loop(team_.lane / kTile, tensor_.paddedDim, kLanes / kTile, copy, team_.target.unrolls ? 4 : 1);
    team_.syncLanes();
  }

  void writeGroupsWithinTokens(I32 begin, I32 end) {
    loadRows(begin, end);
    if (tensor_.scaleType) {
      const I32 count = end - begin;
      team_.eachLane(count * tensor_.channelGroups, [&](I32 index) {
        const I32 slot = begin + index % count;
        const I32 channel = index / count * tensor_.groupChannels;
        storeParameters(slot, channel, rangeOfRow(slot, channel));
      });
      team_.syncLanes();
    }
    encodeTile(begin, end);
  }

  void writeGroupAcrossTokens(I32 first) {
    const bool byChannel = tensor_.groupChannels == 1;
    const auto eachTile = [&](llvm::function_ref<void(I32)> body) {
      loop(0, tensor_.groupTokens, kTile, [&](I32 offset) { body(first + offset); });
    };
    const auto channelOf = [&](int i) {
      return min(team_.lane + i * kLanes, tensor_.paddedDim - 1);
    };
    std::vector<RunningRange> ranges(byChannel ? roundUp(tensor_.paddedDim, kLanes) / kLanes : 1);
    eachTile([&](I32 tile) {
      loadRows(tile, tile + kTile);
      if (!byChannel) {
        when(team_.lane < kTile, [&] {
          const Range row = rangeOfRow(team_.lane, 0);
          storeFloats(groups_ + team_.lane * 16, {row.min, row.max, row.peak, 0.0F});
        });
        team_.syncLanes();
      }
      const auto addRow = [&](I32 row) {
        if (!byChannel) {
          const std::vector<F32> range = loadFloats(groups_ + row * 16, 4);
          ranges[0].add({range[0], range[1], range[2]});
          return;
        }
        for (int i = 0; i < std::ssize(ranges); ++i) {
          ranges[i].add(staged(row, channelOf(i)));
        }
      };
      loop(0, kTile, 1, addRow, many_ ? 4 : 1);
      team_.syncLanes();
    });
    for (int i = 0; i < std::ssize(ranges); ++i) {
      const I32 channel = team_.lane + i * kLanes;
      when(channel < (byChannel ? tensor_.paddedDim : 1),
           [&] { storeParameters(first, channel, ranges[i].range()); });
    }
    team_.syncLanes();
    eachTile([&](I32 tile) {
      if (tensor_.groupTokens > kTile) loadRows(tile, tile + kTile);
      encodeTile(tile, tile + kTile);
    });
  }

  void listRows(I32 begin, I32 end) {
    when(team_.lane < kTile, [&] {
      const I32 slot = clamp(begin - begin % kTile + team_.lane, begin, end - 1);
      const I64 row = source_.exactRow(tensor_.side, slot).device();
      storeWords(rows_.first + team_.lane * 8, {lowWord(row), highWord(row)});
    });
    team_.syncLanes();
  }

  // Brings rows of one tile into scratch, rotated. Each lane keeps to one row, since a row's
  // address is costly to compute.
  void loadRows(I32 begin, I32 end) {
    if (origins_) return stageFromPages(begin);
    if (inPlace_) return listRows(begin, end);
    const int inFlight = many_ ? std::gcd(4, (tensor_.channelTiles + 1) / 2) : 1;
    I32 laneBits = 1;  // the fewer rows there are, the more lanes share each
    for (int bits = 2; bits <= 4 && !many_; ++bits) {
      laneBits = select(end - begin <= kLanes >> bits, I32(bits), laneBits);
    }
    const I32 slot = begin + (team_.lane >> laneBits);
    const I32 stride = I32(kTile) << laneBits;
    const I32 mine = team_.lane * kTile % stride;
    const Address row = source_.exactRow(tensor_.side, min(slot, end - 1));
    const bool inside = tensor_.dim % (2 * kTile) == 0;
    loop(mine, select(slot < end, I32(tensor_.paddedDim), I32(0)), stride * inFlight,
         [&](I32 first) {
           std::vector<Words> loaded;
           for (int i = 0; i < 2 * inFlight; ++i) {
             const I32 further = stride * (i / 2) + i % 2 * 8;
             loaded.push_back(inside ? loadChannels(tensor_, row + first * 2, further, 8, true)
                                     : loadChannels(tensor_, row, first + further, 8, false));
           }
           for (int i = 0; i < 2 * inFlight; ++i) {
             const I32 further = stride * (i / 2) + i % 2 * 8;
             when(inside ? Bool(true) : first + further < tensor_.paddedDim, [&] {
               const Address to = rows_.at(slot % kTile, first) + further * 4;
               for (int c = 0; c < 8; ++c)
                 store(to + 4 * c, unpack(dtype(), loaded[i][c / 2], c % 2));
             });
           }
         });
    team_.syncLanes();
    rotateInPlace(tensor_, team_, {rows_.at(begin % kTile, 0), rows_.stride}, end - begin);
  }

  [[nodiscard]] F32 staged(I32 slot, I32 channel) const {
    if (!inPlace_) return loadFloat(rows_.at(slot % kTile, unsorted(tensor_, channel)));
    const Address row = loadAddress(rows_.first + slot % kTile * 8);
    const Bool exists = tensor_.dim == tensor_.paddedDim ? Bool(true) : channel < tensor_.dim;
    const I32 half = loadHalf(row + select(exists, channel, 0) * 2, Access::Streaming);
    return select(exists, unpack(dtype(), half, 0), F32(0.0F));
  }

  [[nodiscard]] Range rangeOfRow(I32 slot, I32 firstChannel) const {
    const bool whole = tensor_.dim % tensor_.groupChannels == 0;
    RunningRange running;
    const auto add = [&](I32 i) {
      running.add(staged(slot, whole ? firstChannel + i : min(firstChannel + i, tensor_.dim - 1)));
    };
    loop(0, tensor_.groupChannels, 1, add, 8);
    return running.range();
  }

  [[nodiscard]] Address groupEntry(I32 slot, I32 channel) const {
    const int bytes = 4 * encoder_.entryWords();
    if (tensor_.groupChannels == 1) return groups_ + (channel + channel / 8) * bytes;
    if (tensor_.groupTokens > 1) return groups_;
    return groups_ + (channel / tensor_.groupChannels * kTile + slot % kTile) * bytes;
  }

  void storeParameters(I32 slot, I32 channel, const Range& range) {
    const Group group = encoder_.groupOf(dtype(), range);
    storeWords(groupEntry(slot, channel), group.entry);
    ordinary_ = ordinary_ & group.ordinary;
    const I32 index = tensor_.groupOf(slot % context_.layout.tokens, channel);
    const auto keep = [&](std::optional<FloatType> type, int firstByte, F32 number) {
      if (!type) return;
      storeNumber(*type, page_ + (index * bytesOf(*type) + firstByte), saturate(*type, number));
    };
    keep(tensor_.scaleType, tensor_.scalesByte, group.scale);
    keep(tensor_.offsetType, tensor_.offsetsByte, group.offset);
  }

  [[nodiscard]] I32 codeOf(I32 slot, I32 channel, bool quickly) const {
    if (movesCodes()) return truncate(staged(slot, channel));
    const Words entry =
        tensor_.scaleType ? loadWords(groupEntry(slot, channel), encoder_.entryWords()) : Words();
    return encoder_.encode(dtype(), staged(slot, channel), entry, quickly);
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
    const bool wholeTiles = tensor_.groupTokens > 1;
    const Bool single = wholeTiles || quickly ? Bool(false) : end - begin == 1;
    const I32 ownerBits = select(single, I32(keys ? 2 : 3), I32(5));
    const I32 firstOwner = tensor_.place<I32>(begin % kTile, 0).lane;
    const I32 strip = begin % context_.layout.tokens / tensor_.stripTokens;
    const I32 stripSlot = begin - begin % tensor_.stripTokens;
    const Bool partial = tensor_.stripTokens > kTile ? Bool(true)
                         : wholeTiles                ? Bool(false)
                                                     : end - begin < kTile;
    team_.eachLane(I32(tensor_.stripWords) << ownerBits, [&](I32 index) {
      const I32 word = index >> ownerBits;
      const I32 nth = index - (word << ownerBits);
      const I32 owner = select(single, firstOwner + nth * (keys ? 1 : 4), nth);
      const Address to = page_ + tensor_.wordByte(strip, owner, word);
      Var<I32> old = 0;
      when(partial, [&] { old = loadWord(to); });
      const auto [codes, written] = encodeWord(stripSlot, owner, word, {begin, end}, quickly);
      store(to, select(partial, (old & (written ^ -1)) | (codes & written), codes));
    });
  }

  // A word's codes, and the mask of those whose tokens are in `slots`.
  [[nodiscard]] std::pair<I32, I32> encodeWord(I32 stripSlot, I32 owner, I32 word,
                                               const Slots& slots, bool quickly) const {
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
        // Other rows hold any bits, on which a division can be slow.
        const I32 token =
            tensor_.groupTokens > 1 ? cell.token : select(wanted, cell.token, slots.begin);
        codes = codes | (placed(codeOf(token, cell.channel, quickly)) << (16 * element));
        written = written | select(wanted, placed((1 << bits) - 1) << (16 * element), I32(0));
      }
    };
    loop(0, fields, 1, addField, quickly ? fields : 1);
    return {codes, written};
  }

  [[nodiscard]] FloatType dtype() const { return context_.layer.dtype; }

  const KernelContext& context_;
  const Source& source_;
  const Team& team_;
  const TensorLayout& tensor_;
  Address page_;
  bool inPlace_;
  Rows rows_;
  Address groups_;
  Encoder encoder_;
  std::optional<Address> origins_;
  bool many_;
  Var<Bool> ordinary_ = true;  // all of this lane's groups so far
};

}  // namespace

int flushScratchBytes(const PageLayout& layout, bool sparesShared) {
  const auto bytes = [&](const TensorLayout& tensor) {
    return tileBytes(tensor, readsInPlace(tensor, sparesShared)) +
           groupEntries(tensor) * 4 * Encoder(*tensor.spec).entryWords();
  };
  return std::max(bytes(layout.keys), bytes(layout.values));
}

void writeSlots(const KernelContext& context, const Source& source, Side side, Address page,
                const Slots& slots, Address scratch, FlushSize size,
                std::optional<Address> origins) {
  PageWriter(context, source, side, page, scratch, size, origins).write(slots.begin, slots.end);
}

}  // namespace kvx::ir
