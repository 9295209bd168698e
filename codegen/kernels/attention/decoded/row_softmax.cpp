#include "codegen/kernels/attention/decoded/row_softmax.h"

#include <cmath>

#include "codegen/kernels/attention/tensor_cores/gain.h"

namespace kvx::ir {
namespace {

// A query's running maximum may lag this many octaves behind its logits, and is then seldom raised.
constexpr int kLag = 3;

// The weight of a logit at the running maximum. fp16 needs its range for the small weights.
int weightGain(FloatType type) { return type == FloatType::F16 ? kLargestOperand - kLag : 0; }

// Where the lane's token, or channel, of this index lies, less 2t.
int columnAt(int index) { return index / 2 * 8 + index % 2; }

}  // namespace

RowSums changedIf(Bool condition, const RowSums& sums, llvm::function_ref<void(RowSums&)> change) {
  const auto each = [](RowSums& all, llvm::function_ref<void(F32&, int)> body) {
    int index = 0;
    for (std::vector<Accumulator>& row : all) {
      for (Accumulator& four : row) {
        for (F32& sum : four) body(sum, index++);
      }
    }
  };
  RowSums result = sums;
  std::vector<Var<F32>> merged;
  each(result, [&](F32& sum, int /*index*/) { merged.emplace_back(sum); });
  when(condition, [&] {
    change(result);
    each(result, [&](F32& sum, int index) { merged[index] = sum; });
  });
  each(result, [&](F32& sum, int index) { sum = merged[index]; });
  return result;
}

RowSoftmax::RowSoftmax(const KernelContext& context, I32 firstQuery, int tiles, Method method)
    : context_(context),
      quad_(context.team),
      firstQuery_(firstQuery),
      slices_(method == Method::Channels ? context.team.warps : 1),
      slice_(method == Method::Channels ? context.team.warp : I32(0)),
      sumsByLane_(method == Method::Wgmma),
      queries_(2UL * tiles,
               {OnlineSoftmax(context.team.target),
                std::vector(context.layout.values.paddedDim / 4 / slices_, Var<F32>(0.0F))}) {}

I32 RowSoftmax::queryAt(int index) const { return firstQuery_ + quad_.g + 8 * index; }

I32 RowSoftmax::channelAt(int index) const {
  const TensorLayout& values = context_.layout.values;
  if (slices_ > 1) {
    return values.channelAt<I32>(slice_ * (2 * values.channelTiles / slices_) + index / 2,
                                 quad_.t * 2) +
           index % 2;
  }
  return values.channelAt<I32>(0, quad_.t * 2) + values.channelAt(index / 2, index % 2);
}

RowFragments RowSoftmax::weigh(const Pass& pass, const Sweep& sweep, const KeyProducts& products,
                               FloatType valueType, I32 valueGain) {
  return weigh(pass, sweep, unscaled(pass, sweep, products), valueType, valueGain);
}

std::vector<F32> RowSoftmax::scaled(const Pass& pass, const Sweep& sweep,
                                    const KeyProducts& products) const {
  const Unscaled from = unscaled(pass, sweep, products);
  std::vector<F32> logits;
  for (const auto [ofQuery, offsets, factor] :
       llvm::zip(from.products, from.offsets, from.factors)) {
    for (const auto [product, offset] : llvm::zip(ofQuery, offsets))
      logits.push_back(fma(product, factor, offset));
  }
  return logits;
}

RowFragments RowSoftmax::weigh(const Pass& pass, const Sweep& sweep, llvm::ArrayRef<F32> sum,
                               FloatType valueType, I32 valueGain) {
  const std::size_t tokens = sweep.tokens / 4;
  Unscaled from{{},
                ByQuery(queries_.size(), std::vector<F32>(tokens, -0.0F)),
                std::vector<F32>(queries_.size(), 1.0F)};
  for (; !sum.empty(); sum = sum.drop_front(tokens))
    from.products.push_back(sum.take_front(tokens));
  return weigh(pass, sweep, from, valueType, valueGain);
}

RowFragments RowSoftmax::weigh(const Pass& pass, const Sweep& sweep, const Unscaled& from,
                               FloatType valueType, I32 valueGain) {
  const int gain = weightGain(valueType);
  const int perQuery = sweep.tokens / 8;
  std::vector<Var<I32>> pairs(queries_.size() * perQuery, Var<I32>(0));
  std::vector<Var<F32>> totals(queries_.size(), Var<F32>(0.0F));
  const auto setWeights = [&](llvm::function_ref<F32(int query, int token)> weight) {
    for (int i = 0; i < std::ssize(pairs); ++i) {
      const int query = i / perQuery;
      const F32 low = weight(query, i % perQuery * 2);
      const F32 high = weight(query, i % perQuery * 2 + 1);
      pairs[i] = packLoosely(valueType, low, high);
      if (sumsByLane_)
        totals[query] = i % perQuery == 0 ? low + high : totals[query] + (low + high);
    }
  };

  // Most sweeps need no mask and leave the maxima as they are, so the weights are tried that way
  // first. One that comes out too large shows that it was not so.
  Bool needsCare = true;
  if (pass.layer.softcap == 0 && !pass.hook.masks() && constantOf(sweep.isWhole) != 0) {
    setWeights([&](int query, int token) {
      const F32 base = static_cast<float>(gain) - queries_[query].softmax.maximum;
      return weightAt(context_.team.target, fma(from.products[query][token], from.factors[query],
                                                from.offsets[query][token] + base));
    });
    const F32 largest =
        largestMagnitude(context_.team.target, {{valueType, {pairs.begin(), pairs.end()}}})
            .value_or(0.0F);
    needsCare = anyLane((largest > std::ldexp(1.0F, gain + kLag)) | !sweep.isWhole |
                        (exponent_ != valueGain + gain));
  }
  when(needsCare, [&] {
    const ByQuery logits = logitsOf(pass, sweep, from);
    raiseMaxima(logits, valueGain + gain);
    when(slice_ == 0, [&] { record(pass, sweep, logits); });
    setWeights([&](int query, int token) {
      return queries_[query].softmax.weight(logits[query][token], gain);
    });
  });

  const I32 ones = pairOfOnes(valueType);
  RowFragments weights(queries_.size() / 2);
  for (int tile = 0; tile < std::ssize(weights); ++tile) {
    Accumulator sums = zeros();
    for (int i = 2 * tile * perQuery; i < (2 * tile + 1) * perQuery; i += 2) {
      weights[tile].push_back(
          {pairs[i], pairs[i + perQuery], pairs[i + 1], pairs[i + perQuery + 1]});
      sums = mma(valueType, weights[tile].back(), {ones, ones}, sums);
    }
    for (const int half : {0, 1}) {
      Var<F32>& sum = queries_[2 * tile + half].softmax.sum;
      sum = fma(sumsByLane_ ? F32(totals[2 * tile + half]) : sums[2 * half],
                std::ldexp(1.0F, -gain), sum);
    }
  }
  return weights;
}

RowSoftmax::Unscaled RowSoftmax::unscaled(const Pass& pass, const Sweep& sweep,
                                          const KeyProducts& products) const {
  const int tokens = sweep.tokens / 4;
  const int runs = products.offsetRuns;
  const float centre = Decoding(context_.layout.keys, context_.layer.dtype).addedCentre;
  Unscaled result{ByQuery(queries_.size()), ByQuery(queries_.size()), {}};
  for (int query = 0; query < std::ssize(queries_); ++query) {
    const auto product = [&](int token) {
      return products.sums[query / 2][token / 2][query % 2 * 2 + token % 2];
    };
    const std::optional<LogitScales>& scales = products.scales;
    const F32 ofQuery =
        scales ? scales->factor(query) : products.queries[query / 2].summary(query % 2).factor;
    const F32 factor = ofQuery * logitFactor(pass) * powerOfTwo(0 - products.keyGain);
    result.factors.push_back(factor);
    for (int token = 0; token < tokens; ++token) {
      result.products[query].push_back(scales ? scales->apply(product(token), query, token)
                                              : product(token));
    }
    result.offsets[query].assign(tokens, -0.0F);
    if (runs == 0) continue;
    // Lane t has run t's.
    const F32 mine = fma(product(tokens + 1), centre, product(tokens)) * factor;
    for (int run = 0; run < runs; ++run) {
      std::fill_n(result.offsets[query].begin() + run * tokens / runs, tokens / runs,
                  runs == 1 ? mine : shuffle(mine, quad_.g * 4 + run));
    }
  }
  return result;
}

RowSoftmax::ByQuery RowSoftmax::logitsOf(const Pass& pass, const Sweep& sweep,
                                         const Unscaled& from) const {
  const int tokens = sweep.tokens / 4;
  std::vector<Var<F32>> logits;
  for (int query = 0; query < std::ssize(queries_); ++query) {
    for (int token = 0; token < tokens; ++token) {
      logits.emplace_back(capped(
          pass, fma(from.products[query][token], from.factors[query], from.offsets[query][token])));
    }
  }
  const auto mask = [&](int query, int token, Bool seen) {
    Var<F32>& logit = logits[query * tokens + token];
    logit = select(seen, logit, kMasked);
  };
  when(!sweep.isWhole, [&] {
    const I32 mine = sweep.first + quad_.t * 2;
    for (int query = 0; query < std::ssize(queries_); ++query) {
      const Slots visible = Queries::visibleTo(pass, queryAt(query));
      const I32 begin = max(sweep.live.begin, visible.begin) - mine;
      const I32 end = min(sweep.live.end, visible.end) - mine;
      for (int token = 0; token < tokens; ++token) {
        mask(query, token, within(columnAt(token), begin, end));
      }
    }
  });
  for (int token = 0; token < tokens && pass.hook.masks(); ++token) {
    const int column = columnAt(token);
    const I32 loaded = shuffle(sweep.loaded[column / kLanes], quad_.t * 2 + column % kLanes);
    for (int query = 0; query < std::ssize(queries_); ++query) {
      mask(query, token, pass.hook.sees(queryAt(query), loaded));
    }
  }
  ByQuery result;
  for (auto first = logits.begin(); first != logits.end(); first += tokens) {
    result.emplace_back(first, first + tokens);
  }
  return result;
}

void RowSoftmax::raiseMaxima(const ByQuery& logits, I32 exponent) {
  std::vector<F32> maxima;
  Bool changes = exponent != exponent_;
  for (const auto [query, row] : llvm::zip(queries_, logits)) {
    F32 maximum = query.softmax.maximum;
    for (const F32 logit : row) maximum = max(maximum, logit);
    changes = changes | (maximum > query.softmax.maximum);
    maxima.push_back(maximum);
  }
  when(anyLane(changes), [&] {
    for (auto [query, maximum] : llvm::zip(queries_, maxima)) {
      for (const int mask : {1, 2}) maximum = max(maximum, shuffleXor(maximum, mask));
      const F32 keep = query.softmax.raiseMaximum(maximum) * powerOfTwo(exponent - exponent_);
      for (Var<F32>& sum : llvm::concat<Var<F32>>(query.output, query.offsets)) sum = sum * keep;
    }
  });
  exponent_ = exponent;
}

void RowSoftmax::record(const Pass& pass, const Sweep& sweep, const ByQuery& logits) const {
  const auto isLive = [&](I32 slot) {
    return sweep.isWhole | within(slot, sweep.live.begin, sweep.live.end);
  };
  pass.hook.recordLogits([&](AttentionHook::Recorder recordOne) {
    for (int tile = 0; tile < sweep.tokens / kTile; ++tile) {
      const I32 first = sweep.first + tile * kTile;
      const auto each = [&](int count, llvm::function_ref<void(int query, int token)> body) {
        for (int query = 0; query < std::ssize(queries_); ++query) {
          for (int token = 4 * tile; token < 4 * tile + count; ++token) body(query, token);
        }
      };
      const auto asFragment = [&](int query, int token) {
        const std::array pair{logits[query][token], logits[query][token + 2]};
        pass.hook.recordFragments(queryAt(query), first, quad_.t * 2 + token % 2, pair,
                                  queries_[query].softmax.maximum);
      };
      const auto alone = [&](int query, int token) {
        const I32 slot = sweep.first + quad_.t * 2 + columnAt(token);
        when(isLive(slot), [&] { recordOne(queryAt(query), slot, logits[query][token]); });
      };
      when(
          Bool(pass.hook.takesFragments()) &
              within(first, sweep.fullPages.begin, sweep.fullPages.end),
          [&] { when(isLive(first), [&] { each(2, asFragment); }); }, [&] { each(4, alone); });
    }
  });
}

RowSums RowSoftmax::output() const {
  RowSums sums(queries_.size() / 2);
  for (std::size_t tile = 0; tile < sums.size(); ++tile) {
    const auto &upper = queries_[2 * tile].output, &lower = queries_[2 * tile + 1].output;
    for (std::size_t i = 0; i < upper.size(); i += 2) {
      sums[tile].push_back({upper[i], upper[i + 1], lower[i], lower[i + 1]});
    }
  }
  return sums;
}

void RowSoftmax::setOutput(const RowSums& sums) {
  for (const auto [query, of] : llvm::enumerate(queries_)) {
    for (const auto [i, sum] : llvm::enumerate(of.output)) {
      sum = sums[query / 2][i / 2][query % 2 * 2 + i % 2];
    }
  }
}

// What a code of 1 counts as in the lane's channel of this index.
float RowSoftmax::codeUnit(int index) const {
  const TileKind kind(context_.layout.values, FloatType::F16, true);
  return std::ldexp(1.0F, -kind.exponent(index / 4, index / 2 % 2));
}

void RowSoftmax::startCountingInCodes() {
  for (Query& query : queries_) {
    query.offsets.assign(roundUp(context_.layout.values.channelGroups, 4) / 4, Var<F32>(0.0F));
    for (int i = 0; i < std::ssize(query.output); ++i)
      query.output[i] = query.output[i] * codeUnit(i);
  }
}

void RowSoftmax::addOffsets(const RowSums& sums, std::array<float, 2> factors) {
  for (const auto [query, of] : llvm::enumerate(queries_)) {
    for (const auto [offset, pairs] : llvm::zip(of.offsets, sums[query / 2])) {
      const F32* mine = &pairs[query % 2 * 2];
      offset = offset + fma(mine[1], factors[1], mine[0] * factors[0]);
    }
  }
}

void RowSoftmax::stopCountingInCodes() {
  const int perGroup = context_.layout.values.groupChannels / 4;
  for (Query& query : queries_) {
    F32 offset;
    for (int i = 0; i < std::ssize(query.output); ++i) {
      if (const int group = i / perGroup; i % perGroup == 0) {
        offset = shuffle(query.offsets[group / 4], quad_.g * 4 + group % 4);
      }
      query.output[i] = fma(query.output[i], 1 / codeUnit(i), offset);
    }
  }
}

Bool RowSoftmax::hasWeights() const {
  Bool some = false;
  for (const Query& query : queries_) some = some | (query.softmax.sum > 0.0F);
  return anyLane(some);
}

void RowSoftmax::rotateOutput(const Rows& scratch) {
  const TensorLayout& values = context_.layout.values;
  if (!values.spec->rotation) return;
  when(hasWeights(), [&] {
    // The rows pass through one copy of the code, which is quicker than fetching several.
    loop(0, static_cast<int>(queries_.size()), 1, [&](I32 /*turn*/) {
      std::vector<F32> row(queries_[0].output.begin(), queries_[0].output.end());
      rotateQuadsRow(values, context_.team, row, scratch);
      for (std::size_t i = 1; i < queries_.size(); ++i) queries_[i - 1].output = queries_[i].output;
      llvm::copy(row, queries_.back().output.begin());
    });
  });
}

void RowSoftmax::rotateSlices(const Rows& common, Body rotate) {
  const TensorLayout& values = context_.layout.values;
  if (!values.spec->rotation) return;
  when(hasWeights(), [&] {
    for (Query& query : queries_) {
      for (int i = 0; i < std::ssize(query.output); ++i)
        store(common.at(quad_.g, channelAt(i)), F32(query.output[i]));
      rotate();
      for (int i = 0; i < std::ssize(query.output); ++i)
        query.output[i] = loadFloat(common.at(quad_.g, unsorted(values, channelAt(i))));
      syncShared();
    }
  });
}

void RowSoftmax::write(const Rows& partial) {
  const TensorLayout& values = context_.layout.values;
  constexpr int kTogether = 4;
  const F32 factor = powerOfTwo(0 - exponent_);
  for (int query = 0; query < std::ssize(queries_); ++query) {
    auto& [softmax, output, offsets] = queries_[query];
    for (int mask = 1; mask < 4 && sumsByLane_; mask *= 2) {
      softmax.sum = softmax.sum + shuffleXor(softmax.sum, mask);
    }
    const I32 row = quad_.g + 8 * query;
    for (int first = 0; first < std::ssize(output); first += kTogether) {
      std::vector<F32> numbers(kTogether);
      for (int i = 0; i < kTogether; ++i) numbers[i] = output[first + i] * factor;
      storeFloats(partial.at(row, channelAt(first)), numbers);
    }
    when((quad_.t == 0) & (slice_ == 0),
         [&] { storeFloats(partial.at(row, values.paddedDim), {softmax.maximum, softmax.sum}); });
  }
}

}  // namespace kvx::ir
