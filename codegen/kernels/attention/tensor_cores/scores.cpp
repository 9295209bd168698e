#include "codegen/kernels/attention/tensor_cores/scores.h"

#include <cmath>

#include "codegen/kernels/attention/online_softmax.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// The lane's channels of a query, in the order of the operand's rows.
std::vector<F32> loadQuery(const Pass& pass, const Queries& queries, I32 query, bool coded) {
  const TensorLayout& keys = pass.layout.keys;
  const I32 mine = keys.channelAt<I32>(0, Quad(pass.team).t * 2);
  const bool moved = coded && interleaves(keys);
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

std::vector<I32> queryExponents(const Pass& pass, const Queries& queries) {
  const Packing packing(pass, queries.count);
  std::vector<I32> exponents;
  for (int operand = 0; operand < packing.operands; ++operand) {
    F32 peak = 0x1p-24F;
    for (const F32 number : loadQuery(pass, queries, packing.queryFed(operand), true)) {
      peak = max(peak, abs(number));
    }
    for (const int mask : {1, 2}) peak = max(peak, shuffleXor(peak, mask));
    exponents.push_back(exponentOf(peak));
  }
  return exponents;
}

Scorer::Scorer(const Pass& pass, const Queries& queries, bool coded,
               const std::vector<I32>& exponents, I32 gain)
    : pass_(pass),
      kind_(pass.layout.keys, pass.layer.dtype, coded),
      quad_(pass.team),
      packing_(pass, queries.count),
      rotated_(coded && kind_.tensor.spec->rotation) {
  const auto gainOf = [&](int operand) { return clamp(gain - exponents[operand], -120, 120); };
  for (int index = 0; index < packing_.operands; ++index) {
    std::vector<F32> numbers = loadQuery(pass, queries, packing_.queryFed(index), coded);
    if (coded) {
      for (F32& number : numbers) number = number * powerOfTwo(gainOf(index));
    }
    Operand& operand = operands_.emplace_back();
    if (rotated_) operand.numbers = {numbers.begin(), numbers.end()};
    for (std::size_t i = 0; i < numbers.size(); i += 2) {
      const Words terms = rotated_ ? packing_.split(numbers[i], numbers[i + 1])
                                   : Words{pack(kind_.dtype, numbers[i], numbers[i + 1])};
      operand.pairs.emplace_back(terms.begin(), terms.end());
    }
  }
  for (int b = 0; b < packing_.quartets; ++b) {
    quartets_.push_back(
        {.gain = coded ? shuffle(gainOf(packing_.operandOf(b)), packing_.feeder(b)) : I32(0)});
  }
  setFactors();
  if (kind_.scaling() == Scaling::Rows && (kind_.hasOffsets() || kind_.leavesCentre)) sumGroups();
}

void Scorer::setFactors() {
  const F32 factor = logitFactor(pass_);
  for (Quartet& quartet : quartets_) {
    for (const int r : {0, 1}) {
      quartet.codeFactors[r] = powerOfTwo(kind_.exponent(0, r) - quartet.gain) * factor;
    }
    quartet.offsetFactor = powerOfTwo(0 - quartet.gain) * factor;
  }
}

void Scorer::lowerGain(float factor) {
  const I32 factors = pairOfPowers(kind_.dtype, std::ilogb(factor));
  for (Operand& operand : operands_) {
    for (Var<F32>& number : operand.numbers) number = number * factor;
    for (std::vector<Var<I32>>& terms : operand.pairs) {
      for (Var<I32>& pair : terms) pair = pairProduct(kind_.dtype, pair, factors, false);
    }
  }
  for (Quartet& quartet : quartets_) quartet.gain = quartet.gain + std::ilogb(factor);
  setFactors();
}

void Scorer::sumGroups() {
  const TensorLayout& keys = kind_.tensor;
  const I32 ones = pairOfOnes(kind_.dtype);
  for (int b = 0; b < packing_.quartets; ++b) {
    const Operand& operand = operands_[packing_.operandOf(b)];
    std::vector<Accumulator> sums(keys.channelGroups, zeros());
    for (int c = 0; c < keys.channelTiles; ++c) {
      Accumulator& sum = sums[c * kTile / keys.groupChannels];
      sum = multiply(kind_.dtype, {ones, ones, ones, ones},
                     {operand.terms(2 * c), operand.terms(2 * c + 1)}, sum);
    }
    for (const Accumulator& sum : sums) {
      quartets_[b].groupSums.push_back(packing_.result(sum, b, 0, rotated_));
    }
  }
}

Logits Scorer::score(Tiles& keys) const {
  Logits logits(quartets_.size(), std::vector<std::array<F32, 2>>(keys.count));
  if (kind_.scaling() == Scaling::Columns) {
    scoreByColumns(keys, logits);
  } else {
    scoreByRows(keys, logits);
  }
  return logits;
}

// Adds up the sums that were kept apart by exponent, in the units of the first tile of channels.
F32 Scorer::combine(const std::vector<Sums>& sums, int quartet, int rowHalf, bool split) const {
  std::optional<F32> result;
  for (const auto& [channelTile, sum] :
       llvm::make_second_range(llvm::reverse(sums[packing_.operandOf(quartet)]))) {
    const float ratio =
        std::ldexp(1.0F, kind_.exponent(channelTile, rowHalf) - kind_.exponent(0, rowHalf));
    const F32 part = packing_.result(sum, quartet, rowHalf, split);
    result = result ? fma(part, ratio, *result) : part * ratio;
  }
  return result.value_or(0.0F);
}

Words Scorer::scaled(const Operand& operand, int half, const ParameterPair& scales) const {
  if (!rotated_) return packing_.product(operand.pairs[half][0], scales);
  return packing_.split(operand.numbers[2 * half] * scales[0],
                        operand.numbers[2 * half + 1] * scales[1]);
}

Accumulator& Scorer::sumFor(Sums& sums, int channelTile) const {
  return sums.try_emplace(kind_.exponent(channelTile, 0), channelTile, zeros())
      .first->second.second;
}

F32 Scorer::logit(int quartet, F32 codes, F32 offsets, int rowHalf) const {
  const Quartet& of = quartets_[quartet];
  if (!kind_.hasOffsets() && !kind_.hasMeans())
    return capped(pass_, codes * of.codeFactors[rowHalf]);
  return capped(pass_, fma(codes, of.codeFactors[rowHalf], offsets * of.offsetFactor));
}

// For each quartet: query t times the offsets, or the means, of run g. Four pairs are a fragment
// just as they are loaded, so one mma takes the even pairs from its upper rows and another the odd
// from its lower.
std::vector<F32> Scorer::offsetsByRun(Tiles& keys, Parameter which) const {
  const TensorLayout& tensor = kind_.tensor;
  const int runTokens = keys.tilesPerRun(which) * kTile;
  const I32 token = quad_.g % (keys.count / keys.tilesPerRun(which)) * runTokens;
  const I32 mine = tensor.channelAt<I32>(0, quad_.t * 2);
  std::vector<Words> terms;  // by half tile of channels
  for (int first = 0; first < tensor.paddedDim; first += tensor.span) {
    for (const ParameterPair& pair :
         keys.parameters(which, 0, token, mine, first, tensor.span / 8)) {
      terms.push_back(termsOf(kind_.dtype, pair));
    }
  }
  std::vector<F32> totals;
  for (const Operand& operand : operands_) {
    std::array sums{zeros(), zeros()};
    for (std::size_t half = 0; half < terms.size(); half += 4) {
      const auto has = [&](int i) { return half + i < terms.size(); };
      const auto query = [&](int i) {
        return has(i) ? operand.terms(half + i) : Words(operand.pairs[0].size(), I32(0));
      };
      for (std::size_t term = 0; term < terms[0].size(); ++term) {
        Fragment a;
        for (int i = 0; i < 4; ++i) a[i] = has(i) ? terms[half + i][term] : I32(0);
        for (const int r : {0, 1}) {
          sums[r] = multiply(kind_.dtype, a, {query(r), query(r + 2)}, sums[r]);
        }
      }
    }
    for (int b = 0; b < packing_.quartetsPerOperand; ++b) {
      totals.push_back(packing_.result(sums[0], b, 0, rotated_) +
                       packing_.result(sums[1], b, 1, rotated_));
    }
  }
  return totals;
}

// Groups run along tokens: the scales are multiplied into the queries, once for a run of tiles.
void Scorer::scoreByColumns(Tiles& keys, Logits& logits) const {
  const TensorLayout& tensor = kind_.tensor;
  const int run = keys.tilesPerRun();
  const I32 mine = tensor.channelAt<I32>(0, quad_.t * 2);
  const std::vector<F32> offsets =
      kind_.hasOffsets() ? offsetsByRun(keys, Parameter::Offset) : std::vector<F32>();
  for (int firstTile = 0; firstTile < keys.count; firstTile += run) {
    std::vector<std::vector<Sums>> sums(run, std::vector<Sums>(operands_.size()));
    std::vector<ParameterPair> scales;
    for (int c = 0; c < tensor.channelTiles; ++c) {
      if (c * kTile % tensor.span == 0) {
        llvm::append_range(scales, keys.parameters(Parameter::Scale, firstTile, 0, mine, c * kTile,
                                                   tensor.span / 8));
      }
      for (int tile = 0; tile < run; ++tile) {
        const AOperand levels = keys.levels(firstTile + tile, c);
        for (const auto [operand, all] : llvm::zip(operands_, sums[tile])) {
          Accumulator& sum = sumFor(all, c);
          sum = levels.times({scaled(operand, 2 * c, scales[2 * c]),
                              scaled(operand, 2 * c + 1, scales[2 * c + 1])},
                             sum);
        }
      }
    }
    for (int b = 0; b < packing_.quartets; ++b) {
      const F32 offset =
          kind_.hasOffsets() ? shuffle(offsets[b], quad_.t + firstTile / run * 4) : F32(0.0F);
      for (int tile = 0; tile < run; ++tile) {
        for (const int r : {0, 1}) {
          logits[b][firstTile + tile][r] = logit(b, combine(sums[tile], b, r, true), offset, r);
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
  const std::vector<F32> means =
      kind_.hasMeans() ? offsetsByRun(keys, Parameter::Mean) : std::vector<F32>();
  for (int tile = 0; tile < keys.count; ++tile) {
    const auto load = [&](Parameter which, bool present) {
      return present ? keys.parameters(which, tile, byToken ? quad_.g : I32(0), 0, 0, groups)
                     : std::vector<ParameterPair>();
    };
    const auto scales = load(Parameter::Scale, hasScales);
    const auto offsets = load(Parameter::Offset, kind_.hasOffsets());
    std::vector<std::array<F32, 2>> codeSums(quartets_.size(), {0.0F, 0.0F});
    std::vector<std::array<F32, 2>> offsetSums = codeSums;
    for (const auto [mean, sums] : llvm::zip(means, offsetSums)) {
      sums.fill(shuffle(mean, quad_.t + tile / keys.tilesPerRun(Parameter::Mean) * 4));
    }
    for (int group = 0; group < groups; ++group) {
      std::vector<Sums> sums(operands_.size());
      for (int c = group * groupTiles; c < std::min((group + 1) * groupTiles, tensor.channelTiles);
           ++c) {
        const AOperand levels = keys.levels(tile, c);
        for (const auto [operand, all] : llvm::zip(operands_, sums)) {
          Accumulator& sum = sumFor(all, c);
          sum = levels.times({operand.terms(2 * c), operand.terms(2 * c + 1)}, sum);
        }
      }
      for (int b = 0; b < packing_.quartets; ++b) {
        for (const int r : {0, 1}) {
          F32 sum = combine(sums, b, r, rotated_);
          if (kind_.leavesCentre) {
            sum = kind_.addInCodes(sum, quartets_[b].groupSums[group] * -centreOf(*tensor.spec), 0,
                                   r);
          }
          const int row = byToken ? r : 0;
          codeSums[b][r] = hasScales ? fma(sum, scales[group][row], codeSums[b][r]) : sum;
          if (!kind_.hasOffsets()) continue;
          offsetSums[b][r] =
              fma(quartets_[b].groupSums[group], offsets[group][row], offsetSums[b][r]);
        }
      }
    }
    for (int b = 0; b < packing_.quartets; ++b) {
      for (const int r : {0, 1}) logits[b][tile][r] = logit(b, codeSums[b][r], offsetSums[b][r], r);
    }
  }
}

}  // namespace kvx::ir
