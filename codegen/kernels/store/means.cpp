#include "codegen/kernels/store/means.h"

#include "codegen/kernels/source/exact_rows.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// A run shares a mean whose squared distance from its own is below this many times its variance.
// Ordinary keys wander about half as far, and would lose more in repacks than own means save.
constexpr float kMostDrift = 2;

// What the tile's own rows hold meanwhile.
constexpr int kVariances = 0;
constexpr int kEarlierMean = 1;
constexpr int kVerdicts = 2;

}  // namespace

Means::Means(const KernelContext& context, const Source& source, Side side, const StagedTile& tile)
    : context_(context),
      source_(source),
      team_(context.team),
      tensor_(context.layout[side]),
      tile_(tile),
      tokens_(tensor_.spec->meanTokens) {}

void Means::find(I32 first) const {
  context_.layer.eviction ? shareUnlessDrifted(first) : average(first);
  team_.syncLanes();
}

// A step's runs are flushed side by side, so all of them look to the last run before the step, or
// else to the head stream's first.
void Means::shareUnlessDrifted(I32 first) const {
  const Rows& rows = tile_.rows();
  const I32 flushed = source_.flushed(tensor_.side);
  const auto earlierAt = [&](I32 channel) { return rows.at(kEarlierMean, channel); };
  loop(select(flushed > 0, I32(1), I32(0)), 2, 1, [&](I32 turn) {
    average(turn * first);
    team_.syncLanes();
    team_.eachLane(select(turn == 0, I32(tensor_.paddedDim), I32(0)),
                   [&](I32 channel) { store(earlierAt(channel), tile_.mean(channel)); });
    team_.syncLanes();
  });
  team_.eachLane(tensor_.paddedDim, [&](I32 channel) {
    when(flushed > 0, [&] {
      const int pageTokens = context_.layout.tokens;
      store(earlierAt(channel), loadScale(tensor_.means(), source_.page((flushed - 1) / pageTokens),
                                          (flushed - 1) % pageTokens, channel));
    });
    const F32 drift = tile_.mean(channel) - loadFloat(earlierAt(channel));
    store(rows.at(kVerdicts, channel),
          drift * drift - loadFloat(rows.at(kVariances, channel)) * kMostDrift);
  });
  team_.syncLanes();
  Var<F32> excess = 0.0F;  // if the squares overflow, either mean is as good
  loop(
      0, tensor_.paddedDim, 1,
      [&](I32 channel) { excess = excess + loadFloat(rows.at(kVerdicts, channel)); },
      team_.target.unrolls ? 8 : 1);
  team_.eachLane(select(excess < 0.0F, I32(tensor_.paddedDim), I32(0)),
                 [&](I32 channel) { store(tile_.meanAt(channel), loadFloat(earlierAt(channel))); });
}

// Under a policy this also finds each channel's variance. A rotation keeps their sum.
void Means::average(I32 first) const {
  constexpr int kChannels = 8;           // of a lane
  constexpr float kShrink = 1.0F / 128;  // keeps the sum finite
  const LayerSpec& layer = context_.layer;
  const Rows& rows = tile_.rows();
  const I32 end = first + tokens_;
  // A mean that later runs may share must have tokens, however many are exact.
  const int most = layer.eviction ? tokens_ / 2 : layer.exactFirst;
  const I32 begin = clamp(std::min(layer.exactFirst, most), first, end);
  const auto averageFrom = [&](I32 mine) {
    const auto pairsOf = [&](I32 slot) {
      return loadChannels(tensor_, source_.exactRow(tensor_.side, slot), mine, kChannels,
                          tensor_.dim == tensor_.paddedDim);
    };
    // Squares are taken from one of the rows, or a large constant would drown them.
    const Words pivot = layer.eviction ? pairsOf(end - 1) : Words();
    std::vector<Var<F32>> sums(kChannels, Var<F32>(0.0F));
    std::vector<Var<F32>> squares(pivot.size() * 2, Var<F32>(0.0F));
    const auto addRow = [&](I32 slot) {
      const Words pairs = pairsOf(slot);
      for (int c = 0; c < kChannels; ++c) {
        const F32 number = unpack(layer.dtype, pairs[c / 2], c % 2);
        const F32 term = number * kShrink;
        sums[c] = sums[c] + select(slot < begin, F32(0.0F), term);
        if (pivot.empty()) continue;
        const F32 distance = number - unpack(layer.dtype, pivot[c / 2], c % 2);
        squares[c] = select(slot < begin, squares[c], fma(distance, distance, squares[c]));
      }
    };
    loop(0, tokens_, 1, [&](I32 i) { addRow(first + i); }, team_.target.unrolls ? 8 : 1);
    const F32 factor = 1 / kShrink / toFloat(max(end - begin, 1));
    for (int c = 0; c < kChannels; ++c) {
      store(rows.at(tile_.tokens(), mine + c), sums[c] * factor);
      if (pivot.empty()) continue;
      const F32 distance = sums[c] * factor - unpack(layer.dtype, pivot[c / 2], c % 2);
      store(rows.at(kVariances, mine + c), squares[c] * (factor * kShrink) - distance * distance);
    }
  };
  for (int done = 0; done < tensor_.paddedDim; done += kLanes * kChannels) {
    const I32 mine = team_.lane * kChannels + done;
    when(mine < tensor_.paddedDim, [&] { averageFrom(mine); });
  }
  team_.syncLanes();
  rotateInPlace(tensor_, team_, {rows.at(tile_.tokens(), 0), rows.stride}, 1);
  team_.eachLane(tensor_.paddedDim, [&](I32 channel) {
    const Address at = rows.at(tile_.tokens(), channel);
    store(at, roundTo(layer.dtype, saturate(layer.dtype, loadFloat(at))));
  });
}

// The middle token's mean suits the most tokens. But a run whose first token stays where it is
// keeps its mean, or an old token would be quantized again for every neighbour that came and went.
// So a token loses only when it moves to an earlier slot, which cannot go on for ever.
void Means::inherit(I32 first, const Origins& origins) const {
  const I32 lead =
      first + clamp(context_.layer.exactFirst - origins.slotFor(first), 0, tokens_ - 1);
  const Bool stays = origins.placeFor(lead).token == lead;
  const Origins::Place from = origins.placeFor(select(stays, lead, (lead + first + tokens_) / 2));
  team_.eachLane(tensor_.paddedDim, [&](I32 channel) {
    store(tile_.meanAt(channel), loadScale(tensor_.means(), from.page, from.token, channel));
  });
  team_.syncLanes();
}

I32 Means::strangers(I32 first, const Origins& origins) const {
  const Origins::Place from = origins.placeFor(first + team_.lane % kTile);
  Var<I32> differences = 0;
  const auto compare = [&](I32 channel) {
    const F32 theirs = loadScale(tensor_.means(), from.page, from.token, channel);
    differences = differences | (bitsOf(theirs) ^ bitsOf(tile_.mean(channel)));
  };
  loop(team_.lane / kTile, tensor_.paddedDim, kLanes / kTile, compare,
       team_.target.unrolls ? 8 : 1);
  const Address votes = tile_.rows().first;
  store(votes + team_.lane * 4, select(differences == 0, I32(0), I32(1) << team_.lane % kTile));
  team_.syncLanes();
  Var<I32> bits = 0;
  loop(0, kLanes, 1, [&](I32 lane) { bits = bits | loadWord(votes + lane * 4); });
  team_.syncLanes();
  return bits;
}

void Means::storeIn(Address page, I32 slot) const {
  team_.eachLane(tensor_.paddedDim, [&](I32 channel) {
    storeNumber(*tensor_.meanType,
                page + tensor_.means().scaleByte(slot % context_.layout.tokens, channel),
                tile_.mean(channel));
  });
}

}  // namespace kvx::ir
