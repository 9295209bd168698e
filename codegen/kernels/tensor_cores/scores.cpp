#include "codegen/kernels/tensor_cores/scores.h"

#include <cmath>

#include "codegen/kernels/attention.h"

namespace kvx::ir {
namespace {

// The lane's channels of query g / 2 of a block, in the order of the operand's rows.
std::vector<F32> loadQuery(const Step& step, const Queries& queries, int block, bool coded) {
  const TensorLayout& keys = step.layout.keys;
  const Quad quad(step.team);
  const I32 query = quad.g / 2 + block * kQueriesPerMma;
  const I32 mine = keys.channelAt<I32>(0, quad.t * 2);
  const bool moved = coded && keys.spec->rotation && keys.spec->rotation->stride > 1;
  const Rows& rows = coded ? queries.rotated : queries.plain;
  std::vector<F32> numbers;
  for (int first = 0; first < keys.paddedDim; first += keys.span) {
    if (!moved) {
      llvm::append_range(numbers, loadFloats(rows.at(query, mine) + 4 * first, keys.span / 4));
      continue;
    }
    for (int i = 0; i < keys.span / 4; ++i) {
      numbers.push_back(loadFloat(rows.at(query, unsorted(keys, mine + (first + i)))));
    }
  }
  return numbers;
}

}  // namespace

std::vector<I32> queryGains(const Step& step, const Queries& queries) {
  const I32 headroom = TileKind(step.layout.keys, step.layer.dtype, true).headroom(step.header);
  std::vector<I32> gains;
  for (int block = 0; block < queries.count / kQueriesPerMma; ++block) {
    F32 peak = 0x1p-24F;
    for (const F32 number : loadQuery(step, queries, block, true)) peak = max(peak, abs(number));
    for (const int mask : {1, 2}) peak = max(peak, shuffleXor(peak, mask));
    gains.push_back(clamp(headroom - exponentOf(peak), -120, 120));
  }
  return gains;
}

Scorer::Scorer(const Step& step, const Queries& queries, bool coded, const std::vector<I32>& gains)
    : step_(step),
      kind_(step.layout.keys, step.layer.dtype, coded),
      quad_(step.team),
      oddColumn_(quad_.g % 2 == 1),
      rotated_(coded && kind_.tensor.spec->rotation) {
  const TensorLayout& keys = kind_.tensor;
  const FloatType dtype = kind_.dtype;
  for (int index = 0; index < queries.count / kQueriesPerMma; ++index) {
    Block& block = blocks_.emplace_back();
    block.numbers = loadQuery(step, queries, index, coded);
    block.gain = 0;
    if (coded) {
      for (F32& number : block.numbers) number = number * powerOfTwo(gains[index]);
      block.gain = bitsOf(shuffle(fromBits(gains[index]), quad_.t * 8));
    }
    for (std::size_t i = 0; i < block.numbers.size(); i += 2) {
      const F32 low = block.numbers[i];
      const F32 high = block.numbers[i + 1];
      block.pairs.push_back(rotated_ ? splitPair(dtype, low, high, oddColumn_)
                                     : pack(dtype, low, high));
    }
    if (kind_.scaling() != Scaling::Rows || !kind_.hasOffsets()) continue;
    const I32 ones = pairOfOnes(dtype);
    std::vector<Accumulator> sums(keys.channelGroups, zeros());
    for (int c = 0; c < keys.channelTiles; ++c) {
      Accumulator& sum = sums[c * kTile / keys.groupChannels];
      sum = mma(dtype, {ones, ones, ones, ones}, {block.pairs[2 * c], block.pairs[2 * c + 1]}, sum);
    }
    for (const Accumulator& sum : sums) block.groupSums.push_back(total(sum, 0, rotated_));
  }
}

Logits Scorer::score(Tiles& keys) const {
  Logits logits(blocks_.size(), std::vector<std::array<F32, 2>>(keys.count));
  if (kind_.scaling() == Scaling::Columns) {
    scoreByColumns(keys, logits);
  } else {
    scoreByRows(keys, logits);
  }
  return logits;
}

// Unless they were split, a query's two columns are the same.
F32 Scorer::total(const Accumulator& sums, int rowHalf, bool split) const {
  return split ? sums[2 * rowHalf] + sums[2 * rowHalf + 1] : sums[2 * rowHalf];
}

// In the units of the first tile of channels.
F32 Scorer::combine(const Sums& sums, int rowHalf, bool split) const {
  std::optional<F32> result;
  for (const auto& [channelTile, sum] : llvm::make_second_range(llvm::reverse(sums))) {
    const float ratio =
        std::ldexp(1.0F, kind_.exponent(channelTile, rowHalf) - kind_.exponent(0, rowHalf));
    const F32 part = total(sum, rowHalf, split);
    result = result ? fma(part, ratio, *result) : part * ratio;
  }
  return result.value_or(0.0F);
}

I32 Scorer::scaled(const Block& block, int half, const ParameterPair& scales) const {
  if (!rotated_ && scales.type == kind_.dtype) {
    return pairProduct(kind_.dtype, block.pairs[half], scales.words[0], oddColumn_);
  }
  const auto number = [&](int e) {
    return rotated_ ? block.numbers[2 * half + e] : unpack(kind_.dtype, block.pairs[half], e);
  };
  return splitPair(kind_.dtype, number(0) * scales[0], number(1) * scales[1], oddColumn_);
}

void Scorer::multiply(Sums& sums, const std::vector<Fragment>& terms, int channelTile,
                      const Columns& columns) const {
  Accumulator& sum =
      sums.try_emplace(kind_.exponent(channelTile, 0), channelTile, zeros()).first->second.second;
  for (const Fragment& term : terms) sum = mma(kind_.dtype, term, columns, sum);
}

F32 Scorer::logit(const Block& block, F32 codes, F32 offsets, int rowHalf) const {
  const F32 factor = logitFactor(step_);
  const F32 undo = powerOfTwo(kind_.exponent(0, rowHalf) - block.gain) * factor;
  if (!kind_.hasOffsets()) return capped(step_, codes * undo);
  return capped(step_, fma(codes, undo, offsets * (powerOfTwo(0 - block.gain) * factor)));
}

// For each block: query t times the offsets of run g. Four pairs are a fragment just as they are
// loaded, so one mma takes the even pairs from its upper rows and another the odd from its lower.
std::vector<F32> Scorer::offsetsByRun(Tiles& keys) const {
  const TensorLayout& tensor = kind_.tensor;
  const int runTokens = keys.tilesPerRun() * kTile;
  const I32 token = quad_.g % (keys.count / keys.tilesPerRun()) * runTokens;
  const I32 mine = tensor.channelAt<I32>(0, quad_.t * 2);
  std::vector<Words> terms;  // by half tile of channels
  for (int first = 0; first < tensor.paddedDim; first += tensor.span) {
    for (const ParameterPair& pair :
         keys.parameters(Parameter::Offset, 0, token, mine, first, tensor.span / 8)) {
      terms.push_back(termsOf(kind_.dtype, pair));
    }
  }
  std::vector<F32> totals;
  for (const Block& block : blocks_) {
    std::array sums{zeros(), zeros()};
    for (std::size_t half = 0; half < terms.size(); half += 4) {
      const auto has = [&](int i) { return half + i < terms.size(); };
      const auto query = [&](int i) { return has(i) ? block.pairs[half + i] : I32(0); };
      for (std::size_t term = 0; term < terms[0].size(); ++term) {
        Fragment a;
        for (int i = 0; i < 4; ++i) a[i] = has(i) ? terms[half + i][term] : I32(0);
        for (const int r : {0, 1}) sums[r] = mma(kind_.dtype, a, {query(r), query(r + 2)}, sums[r]);
      }
    }
    totals.push_back(total(sums[0], 0, rotated_) + total(sums[1], 1, rotated_));
  }
  return totals;
}

// Groups run along tokens: the scales are multiplied into the queries, once for a run of tiles.
void Scorer::scoreByColumns(Tiles& keys, Logits& logits) const {
  const TensorLayout& tensor = kind_.tensor;
  const int run = keys.tilesPerRun();
  const I32 mine = tensor.channelAt<I32>(0, quad_.t * 2);
  const std::vector<F32> offsets = kind_.hasOffsets() ? offsetsByRun(keys) : std::vector<F32>();
  for (int firstTile = 0; firstTile < keys.count; firstTile += run) {
    std::vector<std::vector<Sums>> sums(blocks_.size(), std::vector<Sums>(run));
    std::vector<ParameterPair> scales;
    for (int c = 0; c < tensor.channelTiles; ++c) {
      if (c * kTile % tensor.span == 0) {
        llvm::append_range(scales, keys.parameters(Parameter::Scale, firstTile, 0, mine, c * kTile,
                                                   tensor.span / 8));
      }
      for (int tile = 0; tile < run; ++tile) {
        const std::vector<Fragment> terms = keys.fragments(firstTile + tile, c);
        for (const auto [block, sum] : llvm::zip(blocks_, sums)) {
          multiply(
              sum[tile], terms, c,
              {scaled(block, 2 * c, scales[2 * c]), scaled(block, 2 * c + 1, scales[2 * c + 1])});
        }
      }
    }
    for (std::size_t b = 0; b < blocks_.size(); ++b) {
      const F32 offset =
          kind_.hasOffsets() ? shuffle(offsets[b], quad_.t + firstTile / run * 4) : F32(0.0F);
      for (int tile = 0; tile < run; ++tile) {
        for (const int r : {0, 1}) {
          logits[b][firstTile + tile][r] =
              logit(blocks_[b], combine(sums[b][tile], r, true), offset, r);
        }
      }
    }
  }
}

// A token's channels share their scales, if there are any: each applies to its group's fp32 sum.
void Scorer::scoreByRows(Tiles& keys, Logits& logits) const {
  const TensorLayout& tensor = kind_.tensor;
  const bool hasScales = kind_.scaling() == Scaling::Rows;
  const int groups = hasScales ? tensor.channelGroups : 1;
  const int groupTiles = hasScales ? tensor.groupChannels / kTile : tensor.channelTiles;
  const bool byToken = tensor.groupTokens == 1;
  for (int tile = 0; tile < keys.count; ++tile) {
    const auto load = [&](Parameter which, bool present) {
      return present ? keys.parameters(which, tile, byToken ? quad_.g : I32(0), 0, 0, groups)
                     : std::vector<ParameterPair>();
    };
    const auto scales = load(Parameter::Scale, hasScales);
    const auto offsets = load(Parameter::Offset, kind_.hasOffsets());
    std::vector<std::array<F32, 2>> codeSums(blocks_.size(), {0.0F, 0.0F});
    std::vector<std::array<F32, 2>> offsetSums = codeSums;
    for (int group = 0; group < groups; ++group) {
      std::vector<Sums> sums(blocks_.size());
      for (int c = group * groupTiles; c < std::min((group + 1) * groupTiles, tensor.channelTiles);
           ++c) {
        const std::vector<Fragment> terms = keys.fragments(tile, c);
        for (const auto [block, sum] : llvm::zip(blocks_, sums)) {
          multiply(sum, terms, c, {block.pairs[2 * c], block.pairs[2 * c + 1]});
        }
      }
      for (std::size_t b = 0; b < blocks_.size(); ++b) {
        for (const int r : {0, 1}) {
          const F32 sum = combine(sums[b], r, rotated_);
          const int row = byToken ? r : 0;
          codeSums[b][r] = hasScales ? fma(sum, scales[group][row], codeSums[b][r]) : sum;
          if (!kind_.hasOffsets()) continue;
          offsetSums[b][r] =
              fma(blocks_[b].groupSums[group], offsets[group][row], offsetSums[b][r]);
        }
      }
    }
    for (std::size_t b = 0; b < blocks_.size(); ++b) {
      for (const int r : {0, 1}) {
        logits[b][tile][r] = logit(blocks_[b], codeSums[b][r], offsetSums[b][r], r);
      }
    }
  }
}

}  // namespace kvx::ir
