#include "codegen/kernels/attention/tensor_cores/weighted_sum.h"

#include <cmath>

#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// A running maximum is raised this many octaves too far, so that it seldom has to be raised again.
constexpr float kOvershoot = 2;

// bf16 takes two multiplications, since its exponents can lie further apart than a float's.
F32 timesPowerOfTwo(FloatType dtype, F32 number, I32 exponent) {
  if (dtype == FloatType::F16) return number * powerOfTwo(exponent);
  const I32 half = (exponent + 512) / 2 - 256;
  return number * powerOfTwo(half) * powerOfTwo(exponent - half);
}

Accumulator valueOf(const std::array<Var<F32>, 4>& sums) {
  return {sums[0], sums[1], sums[2], sums[3]};
}

void assign(std::array<Var<F32>, 4>& sums, const Accumulator& next) {
  for (int i = 0; i < 4; ++i) sums[i] = next[i];
}

}  // namespace

WeightedSum::WeightedSum(const Pass& pass, int queries)
    : pass_(pass), quad_(pass.team), packing_(pass, queries), gain_(kind()) {
  const Sums none{0.0F, 0.0F, 0.0F, 0.0F};
  softmaxes_.assign(packing_.quartets, OnlineSoftmax(pass.team.target));
  const TensorLayout& values = pass.layout.values;
  const int sides = std::max(roundUp(values.channelGroups, 8) / 16 + 1, 2);
  operands_.assign(packing_.operands,
                   {std::vector(values.channelTiles, none), std::vector(sides, none)});
}

TileKind WeightedSum::kind() const { return {pass_.layout.values, pass_.layer.dtype, coded_}; }

int WeightedSum::offsetHalves() const {
  if (kind().scaling() != Scaling::Columns || !(kind().hasOffsets() || kind().leavesCentre))
    return 0;
  return roundUp(pass_.layout.values.channelGroups, 8) / 8;
}

// The power of two that makes an output a plain weighted sum.
I32 WeightedSum::exponent(int channelTile, int rowHalf) const {
  if (kind().scaling() == Scaling::Rows) return 0;
  return kind().exponent(channelTile, rowHalf) - gain_.exponent();
}

I32 WeightedSum::channel(int channelTile, int rowHalf) const {
  const TensorLayout& values = pass_.layout.values;
  return values.channelAt<I32>(0, quad_.g) + values.channelAt(2 * channelTile + rowHalf, 0);
}

// Rounding a weight times a scale errs in proportion to the level. That is harmless unless an
// offset or a mean cancels the level.
bool WeightedSum::isSplit() const {
  return kind().scaling() == Scaling::Columns && (kind().hasOffsets() || kind().hasMeans());
}

Var<F32>& WeightedSum::output(int quartet, int channelTile, int rowHalf) {
  Sums& sums = operands_[packing_.operandOf(quartet)].output[channelTile];
  return sums[2 * rowHalf + packing_.columnOf(quartet)];
}

Var<F32>& WeightedSum::side(int quartet, int half) {
  Sums& sums = operands_[packing_.operandOf(quartet)].side[half / 2];
  return sums[half % 2 * 2 + packing_.columnOf(quartet)];
}

F32 WeightedSum::plain(int quartet, int channelTile, int rowHalf) const {
  const Sums& sums = operands_[packing_.operandOf(quartet)].output[channelTile];
  return timesPowerOfTwo(pass_.layer.dtype, packing_.result(sums, quartet, rowHalf, isSplit()),
                         exponent(channelTile, rowHalf));
}

void WeightedSum::eachOutput(llvm::function_ref<void(int, I32, int, int)> body) {
  for (int b = 0; b < packing_.quartets; ++b) {
    for (int c = 0; c < pass_.layout.values.channelTiles; ++c) {
      for (const int r : {0, 1}) body(b, quad_.t + b * kQuartet, c, r);
    }
  }
}

void WeightedSum::add(const Logits& logits, Tiles& values) {
  if (kind().scaling() == Scaling::Rows) {
    addByRows(logits, values);
  } else {
    addByColumns(logits, values);
  }
  if (kind().hasMeans()) addMeans(logits, values);
}

void WeightedSum::makeRoomFor(const ScaleWords& scales) {
  gain_.makeRoomFor(largestMagnitude(pass_.team.target, scales), [&](float factor) {
    for (Operand& operand : operands_) {
      const auto sides = llvm::MutableArrayRef(operand.side).take_front(offsetHalves() / 2 + 1);
      for (Sums& sums : llvm::concat<Sums>(operand.output, sides)) {
        for (Var<F32>& sum : sums) sum = sum * factor;
      }
    }
  });
}

void WeightedSum::prepareFor(const Logits& logits, const ScaleWords& scales) {
  std::vector<F32> maxima;
  Bool changes = gain_.needsRoomFor(largestMagnitude(pass_.team.target, scales));
  for (const auto [softmax, tiles] : llvm::zip(softmaxes_, logits)) {
    F32 maximum = softmax.maximum;
    for (const auto& rows : tiles) maximum = max(maximum, max(rows[0], rows[1]));
    changes = changes | (maximum > softmax.maximum);
    maxima.push_back(maximum);
  }
  when(anyLane(changes), [&] {
    makeRoomFor(scales);
    std::vector<F32> keep;
    for (int b = 0; b < packing_.quartets; ++b) {
      for (const int mask : {4, 8, 16}) maxima[b] = max(maxima[b], shuffleXor(maxima[b], mask));
      const F32 before = softmaxes_[b].maximum;
      keep.push_back(
          softmaxes_[b].raiseMaximum(select(maxima[b] > before, maxima[b] + kOvershoot, before)));
      for (int half = 0; half <= offsetHalves(); ++half) side(b, half) = side(b, half) * keep[b];
    }
    eachOutput([&](int b, I32 /*query*/, int c, int r) {
      output(b, c, r) = output(b, c, r) * keep[b];
      Var<F32>& spare = operands_[packing_.operandOf(b)].output[c][2 * r + 1];
      if (packing_.spreads(isSplit())) spare = spare * keep[b];
    });
  });
}

// A tile's weights, for each operand. A spare column repeats its neighbour.
std::vector<Columns> WeightedSum::weights(const Logits& logits, int tile) const {
  std::vector<Columns> columns(packing_.operands);
  for (int b = 0; b < packing_.quartets; b += packing_.quartetsPerOperand) {
    for (const int r : {0, 1}) {
      const auto weight = [&](int quartet) {
        return softmaxes_[quartet].weight(logits[quartet][tile][r], gain_.exponent());
      };
      columns[packing_.operandOf(b)][r] = transpose(
          pack(pass_.layer.dtype, weight(b), weight(b + packing_.quartetsPerOperand - 1)));
    }
  }
  return columns;
}

// Multiplies the weights by a row for each group's offsets, and by rows of ones, which sum the
// weights as they were rounded.
void WeightedSum::addSideRows(Tiles& values, int tile, const std::vector<Columns>& weights) {
  const TensorLayout& tensor = pass_.layout.values;
  const FloatType dtype = pass_.layer.dtype;
  std::vector<std::array<Words, 2>> halves;  // [half][column half][term]
  if (kind().leavesCentre) halves.resize(offsetHalves());
  for (int half = 0; half < offsetHalves() && kind().hasOffsets(); ++half) {
    const I32 group = min(quad_.g + 8 * half, tensor.channelGroups - 1);
    const auto offsets =
        values.parameters(Parameter::Offset, tile, quad_.t * 2, group * tensor.groupChannels, 0, 2);
    halves.push_back({termsOf(dtype, values.liveOnly(offsets[0], tile, 0)),
                      termsOf(dtype, values.liveOnly(offsets[1], tile, 1))});
  }
  halves.push_back({Words{pairOfOnes(dtype)}, Words{pairOfOnes(dtype)}});
  halves.resize(roundUp(static_cast<int>(halves.size()), 2));
  for (std::size_t first = 0; first < halves.size(); first += 2) {
    const std::size_t most = std::max(halves[first][0].size(), halves[first + 1][0].size());
    for (std::size_t term = 0; term < most; ++term) {
      Fragment a;
      for (int i = 0; i < 4; ++i) {
        const Words& terms = halves[first + i % 2][i / 2];
        a[i] = term < terms.size() ? terms[term] : I32(0);
      }
      for (const auto [operand, b] : llvm::zip(operands_, weights)) {
        Sums& sums = operand.side[first / 2];
        assign(sums, mma(dtype, a, b, valueOf(sums)));
      }
    }
  }
}

// The centre must meet the very products that the codes met, so those are summed in the group's
// row.
void WeightedSum::addCentreRow(Operand& operand, int group, const Columns& products) {
  const I32 ones = pairOfOnes(pass_.layer.dtype);
  const bool isAlone = pass_.layout.values.channelGroups == 1;
  const int rowHalf = group / 8 % 2;
  Fragment a{0, 0, 0, 0};
  a[rowHalf] = a[rowHalf + 2] = isAlone ? ones : select(quad_.g == group % 8, ones, I32(0));
  Sums& sums = operand.side[group / 16];
  assign(sums, mma(pass_.layer.dtype, a, products, valueOf(sums)));
}

// Groups lie within a token, if there are any: the scales are multiplied into the weights.
void WeightedSum::addByColumns(const Logits& logits, Tiles& values) {
  const TensorLayout& tensor = pass_.layout.values;
  for (int tile = 0; tile < values.count; ++tile) {
    const std::vector<Columns> columns = weights(logits, tile);
    addSideRows(values, tile, columns);
    std::vector<ParameterPair> scales;
    if (kind().scaling() == Scaling::Columns) {
      scales =
          values.parameters(Parameter::Scale, tile, quad_.t * 2, 0, 0, 2 * tensor.channelGroups);
    }
    const auto scaled = [&](const Columns& b, int channelTile, int half) {
      if (scales.empty()) return Words{b[half]};
      const int group = channelTile * kTile / tensor.groupChannels;
      const ParameterPair pair = values.liveOnly(scales[2 * group + half], tile, half);
      return isSplit() ? packing_.product(b[half], pair)
                       : Words{packing_.roundedProduct(b[half], pair)};
    };
    for (int c = 0; c < tensor.channelTiles; ++c) {
      const AOperand levels = values.levels(tile, c);
      for (const auto [operand, b] : llvm::zip(operands_, columns)) {
        const BOperand products{scaled(b, c, 0), scaled(b, c, 1)};
        Sums& sums = operand.output[c];
        assign(sums, levels.times(products, valueOf(sums)));
        if (kind().leavesCentre && c * kTile % tensor.groupChannels == 0) {
          addCentreRow(operand, c * kTile / tensor.groupChannels, {products[0][0], products[1][0]});
        }
      }
    }
  }
}

// Groups run along tokens: each scale applies to the fp32 sum of a run of tiles.
void WeightedSum::addByRows(const Logits& logits, Tiles& values) {
  const TensorLayout& tensor = pass_.layout.values;
  const FloatType dtype = pass_.layer.dtype;
  const int run = values.tilesPerRun();
  const int gain = kind().headroom();
  const bool byChannel = tensor.groupChannels == 1;
  const I32 ones = pairOfOnes(dtype);
  for (int first = 0; first < values.count; first += run) {
    std::vector<std::vector<Columns>> columns;
    std::vector<Accumulator> totals(operands_.size(), zeros());
    for (int tile = first; tile < first + run; ++tile) {
      columns.push_back(weights(logits, tile));
      for (const auto [b, total] : llvm::zip(columns.back(), totals)) {
        total = mma(dtype, {ones, ones, ones, ones}, b, total);
      }
    }
    const auto resultOf = [&](const std::vector<Accumulator>& sums, int b, int r) {
      return packing_.result(sums[packing_.operandOf(b)], b, r, false);
    };
    const auto weightOf = [&](int b) { return resultOf(totals, b, 0) * std::ldexp(1.0F, -gain); };
    for (int b = 0; b < packing_.quartets; ++b) softmaxes_[b].sum = softmaxes_[b].sum + weightOf(b);
    const auto load = [&](Parameter which) {
      return values.parameters(which, first, 0, byChannel ? channel(0, 0) : I32(0), 0,
                               byChannel ? tensor.channelTiles : 1);
    };
    const auto scales = load(Parameter::Scale);
    const auto offsets = kind().hasOffsets() ? load(Parameter::Offset) : scales;
    const auto pick = [&](const std::vector<ParameterPair>& pairs, int c, int r) {
      return select(values.anyLive(first, run), byChannel ? pairs[c][r] : pairs[0][0], F32(0.0F));
    };
    for (int c = 0; c < tensor.channelTiles; ++c) {
      std::vector<Accumulator> sums(operands_.size(), zeros());
      for (int tile = 0; tile < run; ++tile) {
        const AOperand levels = values.levels(first + tile, c);
        for (const auto [b, sum] : llvm::zip(columns[tile], sums)) {
          sum = levels.times({Words{b[0]}, Words{b[1]}}, sum);
        }
      }
      for (int b = 0; b < packing_.quartets; ++b) {
        for (const int r : {0, 1}) {
          Var<F32>& sum = output(b, c, r);
          const F32 levels = resultOf(sums, b, r) * std::ldexp(1.0F, kind().exponent(c, r) - gain);
          sum = fma(levels, pick(scales, c, r), sum);
          if (kind().hasOffsets()) sum = fma(weightOf(b), pick(offsets, c, r), sum);
        }
      }
    }
  }
}

void WeightedSum::addMeans(const Logits& logits, Tiles& values) {
  const int channelTiles = pass_.layout.values.channelTiles;
  const int run = values.tilesPerRun(Parameter::Mean);
  const I32 ones = pairOfOnes(pass_.layer.dtype);
  for (int first = 0; first < values.count; first += run) {
    std::vector<Accumulator> totals(operands_.size(), zeros());
    for (int tile = first; tile < first + run; ++tile) {
      const std::vector<Columns> columns = weights(logits, tile);
      for (const auto [b, total] : llvm::zip(columns, totals)) {
        total = mma(pass_.layer.dtype, {ones, ones, ones, ones}, b, total);
      }
    }
    const auto means = values.parameters(Parameter::Mean, first, 0, channel(0, 0), 0, channelTiles);
    eachOutput([&](int b, I32 /*query*/, int c, int r) {
      const F32 weight = packing_.result(totals[packing_.operandOf(b)], b, 0, false);
      addToOutput(b, c, r, weight * select(values.anyLive(first, run), means[c][r], F32(0.0F)));
    });
  }
}

void WeightedSum::addToOutput(int quartet, int channelTile, int rowHalf, F32 number) {
  Var<F32>& sum = output(quartet, channelTile, rowHalf);
  sum = kind().addInCodes(sum, number, channelTile, rowHalf);
}

void WeightedSum::fold() {
  if (kind().scaling() == Scaling::Rows) return;
  const TensorLayout& tensor = pass_.layout.values;
  for (int b = 0; b < packing_.quartets; ++b) {
    F32 offset;
    for (int c = 0; c < tensor.channelTiles && offsetHalves() > 0; ++c) {
      if (const int group = c * kTile / tensor.groupChannels;
          c * kTile % tensor.groupChannels == 0) {
        offset = shuffle(side(b, group / 8), quad_.t + group % 8 * 4);
        if (kind().leavesCentre) offset = offset * -centreOf(*tensor.spec);
      }
      for (const int r : {0, 1}) addToOutput(b, c, r, offset);
    }
    softmaxes_[b].sum =
        fma(side(b, offsetHalves()), powerOfTwo(0 - gain_.exponent()), softmaxes_[b].sum);
  }
  for (Operand& operand : operands_) {
    for (Sums& sums : operand.side) assign(sums, zeros());
  }
}

void WeightedSum::switchToCodedValues(const Rows& scratch) {
  const TensorLayout& tensor = pass_.layout.values;
  fold();
  const auto channelOf = [&](int lane, int halfTile) {
    return tensor.channelAt(halfTile, lane / 4);
  };
  std::vector<std::vector<Var<F32>>> rows(packing_.quartets);
  eachOutput([&](int b, I32 /*query*/, int c, int r) {
    rows[b].emplace_back(plain(b, c, r));
    if (packing_.spreads(true)) operands_[b].output[c][2 * r + 1] = 0.0F;
  });
  // The rows pass through one copy of the code, which is quicker than fetching several.
  Bool hasWeights = false;
  for (const OnlineSoftmax& softmax : softmaxes_) hasWeights = hasWeights | (softmax.sum > 0.0F);
  when(tensor.spec->rotation ? anyLane(hasWeights) : Bool(false), [&] {
    loop(0, packing_.quartets, 1, [&](I32 /*turn*/) {
      std::vector<F32> row(rows[0].begin(), rows[0].end());
      rotateInLanes(tensor, pass_.team, channelOf, row, scratch.at(quad_.t, 0));
      std::copy(rows.begin() + 1, rows.end(), rows.begin());
      llvm::copy(row, rows.back().begin());
    });
  });
  coded_ = true;
  gain_ = RunningGain(kind());
  eachOutput([&](int b, I32 /*query*/, int c, int r) {
    output(b, c, r) = timesPowerOfTwo(pass_.layer.dtype, rows[b][2 * c + r], 0 - exponent(c, r));
  });
}

void WeightedSum::write(const Rows& partial) {
  const TensorLayout& tensor = pass_.layout.values;
  fold();
  eachOutput([&](int b, I32 query, int c, int r) {
    store(partial.at(query, channel(c, r)), plain(b, c, r));
  });
  when(quad_.g == 0, [&] {
    for (int b = 0; b < packing_.quartets; ++b) {
      storeFloats(partial.at(quad_.t + b * kQuartet, tensor.paddedDim),
                  {softmaxes_[b].maximum, softmaxes_[b].sum});
    }
  });
}

}  // namespace kvx::ir
