#include "codegen/kernels/tensor_cores/weighted_sum.h"

#include <cmath>

#include "codegen/kernels/attention.h"

namespace kvx::ir {
namespace {

// In two steps, since bf16's exponents can lie further apart than a float's.
F32 timesPowerOfTwo(FloatType dtype, F32 number, I32 exponent) {
  if (dtype == FloatType::F16) return number * powerOfTwo(exponent);
  const I32 half = (exponent + 512) / 2 - 256;
  return number * powerOfTwo(half) * powerOfTwo(exponent - half);
}

}  // namespace

WeightedSum::WeightedSum(const Step& step, int queries)
    : step_(step), quad_(step.team), gain_(kind().headroom()) {
  const Sums none{0.0F, 0.0F, 0.0F, 0.0F};
  const Block empty{kNoLogit, 0.0F, std::vector(step.layout.values.channelTiles, none),
                    std::vector(2, none)};
  blocks_.assign(queries / kQueriesPerMma, empty);
}

TileKind WeightedSum::kind() const { return {step_.layout.values, step_.layer.dtype, coded_}; }

int WeightedSum::offsetHalves() const {
  if (kind().scaling() != Scaling::Columns || !kind().hasOffsets()) return 0;
  return roundUp(step_.layout.values.channelGroups, 8) / 8;
}

// The power of two that makes an output a plain weighted sum.
I32 WeightedSum::exponent(int channelTile, int rowHalf) const {
  if (kind().scaling() == Scaling::Rows) return 0;
  return kind().exponent(channelTile, rowHalf) - gain_;
}

I32 WeightedSum::channel(int channelTile, int rowHalf) const {
  const TensorLayout& values = step_.layout.values;
  return values.channelAt<I32>(0, quad_.g) + values.channelAt(2 * channelTile + rowHalf, 0);
}

F32 WeightedSum::plain(const Block& block, int channelTile, int rowHalf) const {
  const Sums& sums = block.output[channelTile];
  const bool split = kind().scaling() == Scaling::Columns;
  const F32 sum = split ? sums[2 * rowHalf] + sums[2 * rowHalf + 1] : F32(sums[2 * rowHalf]);
  return timesPowerOfTwo(step_.layer.dtype, sum, exponent(channelTile, rowHalf));
}

void WeightedSum::eachOutput(llvm::function_ref<void(Block&, I32, int, int)> body) {
  for (int b = 0; b < std::ssize(blocks_); ++b) {
    for (int c = 0; c < step_.layout.values.channelTiles; ++c) {
      for (const int r : {0, 1}) body(blocks_[b], quad_.t + b * kQueriesPerMma, c, r);
    }
  }
}

void WeightedSum::accumulate(Sums& sums, const Fragment& a, const Columns& b) const {
  const Accumulator next = mma(step_.layer.dtype, a, b, {sums[0], sums[1], sums[2], sums[3]});
  for (int i = 0; i < 4; ++i) sums[i] = next[i];
}

void WeightedSum::add(const Logits& logits, Tiles& values) {
  raiseTops(logits);
  if (kind().scaling() == Scaling::Rows) {
    addByRows(logits, values);
  } else {
    addByColumns(logits, values);
  }
}

void WeightedSum::raiseTops(const Logits& logits) {
  std::vector<F32> tops;
  Bool raised = false;
  for (const auto [block, tiles] : llvm::zip(blocks_, logits)) {
    F32 top = block.top;
    for (const auto& rows : tiles) top = max(top, max(rows[0], rows[1]));
    raised = raised | (top > block.top);
    tops.push_back(top);
  }
  when(anyLane(raised), [&] {
    for (const auto [block, top] : llvm::zip(blocks_, tops)) {
      for (const int mask : {4, 8, 16}) top = max(top, shuffleXor(top, mask));
      const F32 keep = exp2(block.top - top);
      block.top = top;
      block.sum = block.sum * keep;
      // An odd column is read only where it holds rounding errors.
      const int stride = kind().scaling() == Scaling::Columns ? 1 : 2;
      for (Sums& sums : block.output) {
        for (int i = 0; i < 4; i += stride) sums[i] = sums[i] * keep;
      }
      for (int half = 0; half <= offsetHalves(); ++half) {
        Var<F32>& sum = block.side[half / 2][half % 2 * 2];
        sum = sum * keep;
      }
    }
  });
}

// For each block, a tile's weights in both columns of their query.
std::vector<Columns> WeightedSum::weights(const Logits& logits, int tile) const {
  std::vector<Columns> columns(blocks_.size());
  for (std::size_t b = 0; b < blocks_.size(); ++b) {
    for (const int r : {0, 1}) {
      const F32 weight = exp2(logits[b][tile][r] - blocks_[b].top + toFloat(gain_));
      columns[b][r] = transpose(pack(step_.layer.dtype, weight, weight));
    }
  }
  return columns;
}

// A row for each group's offsets, and rows of ones, which sum the weights as they were rounded.
void WeightedSum::addSideRows(Tiles& values, int tile, const std::vector<Columns>& weights) {
  const TensorLayout& tensor = step_.layout.values;
  const FloatType dtype = step_.layer.dtype;
  std::vector<std::array<Words, 2>> halves;  // [half][column half][term]
  for (int half = 0; half < offsetHalves(); ++half) {
    const I32 group = min(quad_.g + 8 * half, tensor.channelGroups - 1);
    const auto offsets =
        values.parameters(Parameter::Offset, tile, quad_.t * 2, group * tensor.groupChannels, 0, 2);
    halves.push_back({termsOf(dtype, values.liveOnly(offsets[0], tile, 0)),
                      termsOf(dtype, values.liveOnly(offsets[1], tile, 1))});
  }
  halves.push_back({Words{pairOfOnes(dtype)}, Words{pairOfOnes(dtype)}});
  halves.resize(roundUp(static_cast<int>(halves.size()), 2));
  for (std::size_t first = 0; first < halves.size(); first += 2) {
    for (std::size_t term = 0; term < halves[first][0].size(); ++term) {
      Fragment a;
      for (int i = 0; i < 4; ++i) {
        const Words& terms = halves[first + i % 2][i / 2];
        a[i] = term < terms.size() ? terms[term] : I32(0);
      }
      for (const auto [block, b] : llvm::zip(blocks_, weights))
        accumulate(block.side[first / 2], a, b);
    }
  }
}

// Groups lie within a token, if there are any: the scales are multiplied into the weights.
void WeightedSum::addByColumns(const Logits& logits, Tiles& values) {
  const TensorLayout& tensor = step_.layout.values;
  const FloatType dtype = step_.layer.dtype;
  const Bool oddColumn = quad_.g % 2 == 1;
  for (int tile = 0; tile < values.count; ++tile) {
    const std::vector<Columns> columns = weights(logits, tile);
    addSideRows(values, tile, columns);
    std::vector<ParameterPair> scales;
    if (kind().scaling() == Scaling::Columns) {
      scales =
          values.parameters(Parameter::Scale, tile, quad_.t * 2, 0, 0, 2 * tensor.channelGroups);
    }
    const auto scaled = [&](const Columns& b, int channelTile, int half) {
      if (scales.empty()) return b[half];
      const int group = channelTile * kTile / tensor.groupChannels;
      const ParameterPair scale = values.liveOnly(scales[2 * group + half], tile, half);
      if (scale.type == dtype) return pairProduct(dtype, b[half], scale.words[0], oddColumn);
      return splitPair(dtype, unpack(dtype, b[half], 0) * scale[0],
                       unpack(dtype, b[half], 1) * scale[1], oddColumn);
    };
    for (int c = 0; c < tensor.channelTiles; ++c) {
      for (const Fragment& term : values.fragments(tile, c)) {
        for (const auto [block, b] : llvm::zip(blocks_, columns)) {
          accumulate(block.output[c], term, {scaled(b, c, 0), scaled(b, c, 1)});
        }
      }
    }
  }
}

// Groups run along tokens: each scale applies to the fp32 sum of a run of tiles.
void WeightedSum::addByRows(const Logits& logits, Tiles& values) {
  const TensorLayout& tensor = step_.layout.values;
  const FloatType dtype = step_.layer.dtype;
  const int run = values.tilesPerRun();
  const int gain = kind().headroom();
  const bool byChannel = tensor.groupChannels == 1;
  const I32 ones = pairOfOnes(dtype);
  for (int first = 0; first < values.count; first += run) {
    std::vector<std::vector<Columns>> columns;
    std::vector<Accumulator> totals(blocks_.size(), zeros());
    for (int tile = first; tile < first + run; ++tile) {
      columns.push_back(weights(logits, tile));
      for (const auto [b, total] : llvm::zip(columns.back(), totals)) {
        total = mma(dtype, {ones, ones, ones, ones}, b, total);
      }
    }
    for (const auto [block, total] : llvm::zip(blocks_, totals)) {
      total[0] = total[0] * std::ldexp(1.0F, -gain);
      block.sum = block.sum + total[0];
    }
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
      std::vector<Accumulator> sums(blocks_.size(), zeros());
      for (int tile = 0; tile < run; ++tile) {
        for (const Fragment& term : values.fragments(first + tile, c)) {
          for (const auto [b, sum] : llvm::zip(columns[tile], sums)) sum = mma(dtype, term, b, sum);
        }
      }
      for (const auto [block, sum, total] : llvm::zip(blocks_, sums, totals)) {
        for (const int r : {0, 1}) {
          Var<F32>& output = block.output[c][2 * r];
          const F32 levels = sum[2 * r] * std::ldexp(1.0F, kind().exponent(c, r) - gain);
          output = fma(levels, pick(scales, c, r), output);
          if (kind().hasOffsets()) output = fma(total[0], pick(offsets, c, r), output);
        }
      }
    }
  }
}

void WeightedSum::fold() {
  if (kind().scaling() == Scaling::Rows) return;
  const TensorLayout& tensor = step_.layout.values;
  for (Block& block : blocks_) {
    const auto side = [&](int half) -> F32 { return block.side[half / 2][half % 2 * 2]; };
    F32 offset;
    for (int c = 0; c < tensor.channelTiles && offsetHalves() > 0; ++c) {
      if (const int group = c * kTile / tensor.groupChannels;
          c * kTile % tensor.groupChannels == 0) {
        offset = shuffle(side(group / 8), quad_.t + group % 8 * 4);
      }
      for (const int r : {0, 1}) {
        Var<F32>& output = block.output[c][2 * r];
        output = fma(offset, std::ldexp(1.0F, -kind().exponent(c, r)), output);
      }
    }
    block.sum = fma(side(offsetHalves()), powerOfTwo(0 - gain_), block.sum);
    for (Sums& sums : block.side) {
      for (Var<F32>& sum : sums) sum = 0.0F;
    }
  }
}

void WeightedSum::switchToCodedValues(const Rows& scratch) {
  const TensorLayout& tensor = step_.layout.values;
  fold();
  eachOutput([&](Block& block, I32 query, int c, int r) {
    block.output[c][2 * r] = plain(block, c, r);
    block.output[c][2 * r + 1] = 0.0F;
    if (tensor.spec->rotation) store(scratch.at(query, channel(c, r)), block.output[c][2 * r]);
  });
  if (tensor.spec->rotation) step_.team.syncLanes();
  rotateInPlace(tensor, step_.team, scratch, static_cast<int>(blocks_.size()) * kQueriesPerMma);
  coded_ = true;
  gain_ = kind().headroom(step_.header);
  eachOutput([&](Block& block, I32 query, int c, int r) {
    Var<F32>& output = block.output[c][2 * r];
    if (tensor.spec->rotation)
      output = loadFloat(scratch.at(query, unsorted(tensor, channel(c, r))));
    output = timesPowerOfTwo(step_.layer.dtype, output, 0 - exponent(c, r));
  });
}

void WeightedSum::write(const Rows& partial) {
  const TensorLayout& tensor = step_.layout.values;
  fold();
  eachOutput([&](Block& block, I32 query, int c, int r) {
    store(partial.at(query, unsorted(tensor, channel(c, r))), plain(block, c, r));
  });
  when(quad_.g == 0, [&] {
    for (int b = 0; b < std::ssize(blocks_); ++b) {
      storeFloats(partial.at(quad_.t + b * kQueriesPerMma, tensor.paddedDim),
                  {blocks_[b].top, blocks_[b].sum});
    }
  });
}

}  // namespace kvx::ir
