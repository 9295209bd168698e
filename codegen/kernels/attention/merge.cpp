#include "codegen/kernels/attention/merge.h"

#include <bit>

#include "codegen/kernels/attention/attention.h"
#include "codegen/kernels/attention/meeting.h"
#include "codegen/kernels/source/exact_rows.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

constexpr int kChannels = 4;  // that one thread merges
constexpr int kFewPieces = 4, kSeveralPieces = 10;
constexpr int kMostLaneBits = 3;  // up to 8 lanes divide the pieces of the same channels

// How many partial results a thread loads before it uses any. Each round of them waits for memory
// once, at the very end of the step, so a round takes what the registers hold.
int mostInFlight(const Team& team, const Schedule& schedule) {
  constexpr int kOtherRegisters = 64;
  constexpr int kFewest = 12;
  constexpr int kMost = 17;  // as far as it was measured to help
  if (!team.target.unrolls) return kFewest;
  return std::clamp((registerBudget(schedule) - kOtherRegisters) / (kChannels + 2), kFewest, kMost);
}

// A few channels of one query's result so far.
struct Partial {
  void scaleOutput(F32 factor) {
    for (Var<F32>& each : output) each = each * factor;
  }

  OnlineSoftmax softmax;
  std::vector<Var<F32>> output = std::vector(kChannels, Var<F32>(0.0F));
};

// `count` partial results, `stride` bytes apart.
struct Partials {
  Address first;
  int stride;
  I32 count;
  Access access;
};

class Merger {
 public:
  Merger(const Pass& pass, const StepArguments& outputs, const Schedule& schedule)
      : pass_(pass),
        outputs_(outputs),
        values_(pass.layout.values),
        queries_(schedule.queries),
        mostInFlight_(mostInFlight(pass.team, schedule)) {}

  using Use = llvm::function_ref<void(Partial&, I32 query, I32 channel)>;

  // Whether a thread block that merged the item's pieces alone would wait for memory several times.
  [[nodiscard]] Bool isLarge() const {
    const I32 pieces = pass_.item.pieces;
    return (pieces > 1) & (parts() > pass_.team.threads ? Bool(true) : pieces > mostInFlight_);
  }

  void merge(const Partials& from, Use use) const {
    pass_.team.eachThread(parts(), [&](I32 part) {
      Partial merged = gather(from, part, 0, 1);
      use(merged, queryOf(part), channelOf(part));
    });
  }

  // A rotation mixes a query's channels, so one warp merges all of them. Undoing it here, after
  // the merge, saves each warp from doing so.
  void mergeWarps(const Partials& from, Use use) const {
    if (!unrotates()) return merge(from, use);
    const Team& team = pass_.team;
    const int partsOfQuery = values_.paddedDim / kChannels;
    const int lanes = std::min<int>(kLanes, std::bit_ceil<unsigned>(partsOfQuery));
    const auto channelOf = [&](int lane, int index) {
      return (lane % lanes + index / kChannels * lanes) * kChannels + index % kChannels;
    };
    loop(team.warp * (kLanes / lanes), queries_, team.threads / lanes, [&](I32 first) {
      const I32 query = first + team.lane / lanes;
      std::vector<Partial> merged;
      std::vector<F32> row;
      for (int done = 0; done < partsOfQuery; done += lanes) {
        const I32 inQuery = min(team.lane % lanes + done, partsOfQuery - 1);
        merged.push_back(gather(from, min(query, queries_ - 1) * partsOfQuery + inQuery, 0, 1));
        llvm::append_range(row, merged.back().output);
      }
      unrotateInLanes(values_, team, channelOf, row);
      for (int i = 0; i < std::ssize(merged); ++i) {
        std::copy_n(row.begin() + i * kChannels, kChannels, merged[i].output.begin());
        const I32 inQuery = team.lane % lanes + i * lanes;
        when((query < queries_) & (inQuery < partsOfQuery),
             [&] { use(merged[i], query, inQuery * kChannels); });
      }
    });
  }

  void mergePieces(const Partials& from, const MergeShare& share, Use use) const {
    if (!pass_.team.target.keepsBlocksRunning) return merge(from, use);
    when(
        from.count <= kFewPieces, [&] { mergeFew(from, share, use); },
        [&] { when(isLarge(), [&] { mergeShare(from, share, use); }, [&] { merge(from, use); }); });
  }

  // With few pieces, a thread has several parts on their way at a time.
  void mergeFew(const Partials& from, const MergeShare& share, Use use) const {
    const Team& team = pass_.team;
    const int together = std::min(mostInFlight_ / kFewPieces,
                                  roundUp(parts(), 2 * team.threads) / (2 * team.threads));
    const I32 stride = share.of * team.threads;
    loop(share.index * team.threads + team.thread, parts(), stride * together, [&](I32 first) {
      std::vector<Partial> merged(together, {OnlineSoftmax(team.target)});
      for (int i = 0; i < together; ++i) {
        addRound(merged[i], from, min(first + stride * i, parts() - 1), 0, 1, kFewPieces);
      }
      for (int i = 0; i < together; ++i) {
        const I32 part = first + stride * i;
        when(part < parts(), [&] { use(merged[i], queryOf(part), channelOf(part)); });
      }
    });
  }

  // The order of the sums depends on the number of pieces alone, and not on who has which share.
  void mergeShare(const Partials& from, const MergeShare& share, Use use) const {
    const Team& team = pass_.team;
    I32 laneBits = 0;
    for (int bits = 0; bits < kMostLaneBits; ++bits) {
      laneBits = select(from.count > (mostInFlight_ << bits), I32(bits + 1), laneBits);
    }
    const I32 partsInWarp = I32(kLanes) >> laneBits;
    const I32 turn = team.lane >> (I32(5) - laneBits);
    const auto acrossLanes = [&](llvm::function_ref<void(int mask)> exchange) {
      for (int bits = 0; bits < kMostLaneBits; ++bits) {
        when(laneBits > bits, [&] { exchange(kLanes / 2 >> bits); });
      }
    };
    loop((team.warp * share.of + share.index) * partsInWarp, parts(),
         share.of * team.warps * partsInWarp, [&](I32 first) {
           const I32 part = first + (team.lane & (partsInWarp - 1));
           Partial merged = gather(from, min(part, parts() - 1), turn, I32(1) << laneBits);
           acrossLanes([&](int mask) {
             const F32 maximum = merged.softmax.maximum;
             merged.scaleOutput(
                 merged.softmax.raiseMaximum(max(maximum, shuffleXor(maximum, mask))));
             merged.softmax.sum = merged.softmax.sum + shuffleXor(merged.softmax.sum, mask);
             for (Var<F32>& each : merged.output) each = each + shuffleXor(each, mask);
           });
           when((turn == 0) & (part < parts()),
                [&] { use(merged, queryOf(part), channelOf(part)); });
         });
  }

  void writePiece(Address to, const Partial& merged, I32 query, I32 channel) const {
    const Rows rows{to, queryStride(values_)};
    storeFloats(rows.at(query, channel), {merged.output.begin(), merged.output.end()});
    when(channel == 0, [&] {
      storeFloats(rows.at(query, values_.paddedDim), {merged.softmax.maximum, merged.softmax.sum});
    });
  }

  void writeOutput(Partial& merged, I32 indexInTile, I32 channel) const {
    const StepArguments& arguments = outputs_;
    const QueryPlace query(pass_, pass_.item, indexInTile);
    if (pass_.layer.sinks) merged.scaleOutput(merged.softmax.addSink(pass_, query.head));
    const F32 inverse = 1.0F / merged.softmax.sum;
    const auto write = [&](FloatType type) {
      const Address row =
          rowOf(arguments.out, arguments.outStrides, query.row, query.head, bytesOf(type));
      for (int c = 0; c < kChannels; ++c) {
        when(values_.dim == values_.paddedDim ? Bool(true) : channel + c < values_.dim, [&] {
          const Address at = unrotates() && interleaves(values_)
                                 ? row + unsorted(values_, channel + c) * bytesOf(type)
                                 : row + channel * bytesOf(type) + c * bytesOf(type);
          storeNumber(type, at, keepFinite(type, merged.output[c] * inverse));
        });
      }
    };
    when(query.exists, [&] {
      when((arguments.flags & int{KVX_ABI_OUT_IS_F32}) != 0, [&] { write(FloatType::F32); },
           [&] { write(pass_.layer.dtype); });
      when(channel == 0, [&] {
        const F32 logSumExp = merged.softmax.logSumExp();
        pass_.hook.recordLogSumExp(indexInTile, logSumExp);
        when(isNonZero(arguments.lse), [&] {
          store(rowOf(arguments.lse, {arguments.lseStride, 1}, query.row, query.head, 4),
                logSumExp * (1 / kLog2E));
        });
      });
    });
  }

 private:
  [[nodiscard]] bool unrotates() const {
    return values_.spec->rotation && pass_.team.target.hasMma();
  }

  // A part is kChannels channels of one query.
  [[nodiscard]] int parts() const { return queries_ * values_.paddedDim / kChannels; }
  [[nodiscard]] I32 queryOf(I32 part) const { return part / (values_.paddedDim / kChannels); }
  [[nodiscard]] I32 channelOf(I32 part) const {
    return part % (values_.paddedDim / kChannels) * kChannels;
  }

  // Merges the partial results numbered `turn`, `turn + turns` and so on.
  [[nodiscard]] Partial gather(const Partials& from, I32 part, I32 turn, I32 turns) const {
    const auto known = constantOf(from.count);
    const int count = known ? static_cast<int>(*known) : mostInFlight_;
    const int rounds = roundUp(count, mostInFlight_) / mostInFlight_;
    const int inFlight = roundUp(count, rounds) / rounds;
    Partial merged{OnlineSoftmax(pass_.team.target)};
    // A shorter round has fewer instructions to fetch, which a small step waits for.
    const bool hasShortRound = !known && constantOf(turns) && pass_.team.target.unrolls;
    when(
        hasShortRound ? from.count <= kSeveralPieces : Bool(false),
        [&] { addRound(merged, from, part, turn, turns, kSeveralPieces); },
        [&] {
          loop(turn, from.count, turns * inFlight,
               [&](I32 first) { addRound(merged, from, part, first, turns, inFlight); });
        });
    return merged;
  }

  // Loads `count` partial results, `turns` apart, and then adds those that exist.
  void addRound(Partial& merged, const Partials& from, I32 part, I32 first, I32 turns,
                int count) const {
    const I32 query = queryOf(part);
    std::vector<std::vector<F32>> ends;
    std::vector<std::vector<F32>> outputs;
    F32 maximum = merged.softmax.maximum;
    for (int i = 0; i < count; ++i) {
      const Rows rows{from.first + min(first + turns * i, from.count - 1) * from.stride,
                      queryStride(values_)};
      ends.push_back(loadFloats(rows.at(query, values_.paddedDim), 2, from.access));
      outputs.push_back(loadFloats(rows.at(query, channelOf(part)), kChannels, from.access));
    }
    for (const std::vector<F32>& end : ends) maximum = max(maximum, end[0]);
    merged.scaleOutput(merged.softmax.raiseMaximum(maximum));
    for (int i = 0; i < count; ++i) {
      const F32 weight =
          select(first + turns * i < from.count, merged.softmax.weight(ends[i][0]), F32(0.0F));
      merged.softmax.sum = fma(ends[i][1], weight, merged.softmax.sum);
      for (int c = 0; c < kChannels; ++c) {
        merged.output[c] = fma(outputs[i][c], weight, merged.output[c]);
      }
    }
  }

  // A decoded value can lie just past the range of the type that it came from.
  static F32 keepFinite(FloatType type, F32 number) {
    if (type == FloatType::F32) return number;
    const Bool finite = abs(number) < largestFinite(FloatType::F32);
    return select(finite, saturate(type, number), number);
  }

  const Pass& pass_;
  const StepArguments& outputs_;
  const TensorLayout& values_;
  int queries_, mostInFlight_;
};

}  // namespace

void announcePiece(const Pass& pass, const StepArguments& outputs, const Schedule& schedule) {
  Meeting::noteStart(pass, Merger(pass, outputs, schedule).isLarge());
}

Bool mergePartials(const Pass& pass, const StepArguments& outputs, const Schedule& schedule,
                   const SharedLayout& shared) {
  const Item& item = pass.item;
  const Merger merger(pass, outputs, schedule);
  const Meeting meeting(pass, merger.isLarge());
  const int bytes = partialBytes(pass.layout, schedule.queries);
  const Partials warps{Address::shared(shared.workspaces), shared.workspaceBytes,
                       schedule.sharesPages() ? 1 : pass.team.warps, Access::Plain};
  merger.mergeWarps(warps, [&](Partial& merged, I32 query, I32 channel) {
    when(
        item.pieces == 1, [&] { merger.writeOutput(merged, query, channel); },
        [&] {
          merger.writePiece(Address(item.partials) + item.piece * bytes, merged, query, channel);
        });
  });
  const MergeShare share = meeting.arrive(Address::shared(shared.flags));
  when(share.of > 0, [&] {
    merger.mergePieces({item.partials, bytes, item.pieces, Access::Coherent}, share,
                       [&](Partial& merged, I32 query, I32 channel) {
                         merger.writeOutput(merged, query, channel);
                       });
  });
  return share.isLast;
}

}  // namespace kvx::ir
