// Attention by plain fused multiply-adds in fp32. Lanes can meet in shared memory alone, so it
// suits any subgroup size. Where a warp is a subgroup, they vote and shuffle too.
#include "codegen/kernels/attention/attention.h"
#include "codegen/kernels/attention/portable/key_dots.h"
#include "codegen/kernels/attention/portable/workspace.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// Sums move to the totals this often, so that a long sequence's do not round at every token.
constexpr int kTokensBetweenFolds = 4096;

using OwnLogits = std::vector<std::vector<Var<F32>>>;  // [the lane's token][query]

class PortableAttention : public Attention {
 public:
  PortableAttention(const Pass& pass, const Queries& queries, const SharedLayout& shared)
      : pass_(pass),
        team_(pass.team),
        queries_(queries),
        shared_(shared),
        offsets_(pass.layer, pass.layout, queries.count),
        workspace_(Address::shared(team_.warp * shared.workspaceBytes + shared.workspaces)),
        keyDots_(pass, queries, offsets_.sweepTokens),
        rows_{workspace_, queryStride(pass.layout.values)},
        channels_(laneChannels(pass.layout.values, pass.layout.values.paddedDim)),
        softmaxes_(queries.count, OnlineSoftmax(team_.target)),
        centreSums_(queries.count, Var<F32>(0.0F)),
        outputs_(channels_.size(), std::vector(queries.count, Var<F32>(0.0F))),
        totals_(roundUp(pass.layout.values.paddedDim, kLanes) / kLanes, outputs_.front()) {
    when(team_.lane == 0, [&] { store(workspace_ + offsets_.flag, I32(0)); });
    team_.syncSharedOfLanes();
  }

  [[nodiscard]] int unitTokens() const override { return offsets_.sweepTokens; }

  void attendUnit(const Unit& unit) override {
    const int pageTokens = pass_.layout.tokens;
    const Address page = pass_.source.page(unit.first / pageTokens);
    attend(unit, {shared_, unitTokens(), page, unit.first % pageTokens}, true);
  }

  void switchToCodedValues() override {
    // The sums of bare codes are in other units than those of exact values.
    if (pass_.layout.values.spec->rotation || isBare(pass_, kValues, unitTokens())) {
      sumIntoRows();
      rotateInPlace(pass_.layout.values, team_, rows_, queries_.count);
      takeTotalsFromRows();
    }
    codedValues_ = true;
  }

  void attendPages(PagePipeline& pipeline, const Pass& pass, const PageRange& range) override {
    const int pageTokens = pass_.layout.tokens;
    const int foldEvery = std::max(1, kTokensBetweenFolds / pageTokens);
    const bool isAhead = fetchesAhead(pass.layer, pass.layout, team_.target);
    // A driver moves a load down as far as the next barrier, so each fetch comes just before one.
    std::vector<Var<I32>> keys;
    std::vector<Var<I32>> mean;
    const auto fetchKeys = [&](Address page, I32 token) {
      llvm::copy(fetchCoded(pass, kKeys, page, token, unitTokens()), keys.begin());
      llvm::copy(keyDots_.fetchMean(page, token), mean.begin());
    };
    if (isAhead) {
      keys.assign(fetchCoded(pass, kKeys, I64(0), 0, unitTokens()).size(), 0);
      mean.assign(keyDots_.fetchMean(I64(0), 0).size(), 0);
      when(range.first < range.end, [&] { fetchKeys(pass.source.page(range.first), 0); });
    }
    pipeline.forEach(pass.source, range, [&](Address page, I32 before) {
      loop(0, pageTokens, unitTokens(), [&](I32 token) {
        const I32 first = (range.first + before * range.stride) * pageTokens + token;
        const Unit unit{first, first, first + unitTokens(), true};
        Sweep sweep{shared_, unitTokens(), page, token};
        if (!isAhead) return attend(unit, sweep, false);
        sweep.fetched = {Words(keys.begin(), keys.end()),
                         fetchCoded(pass, kValues, page, token, unitTokens())};
        sweep.fetchedMean.assign(mean.begin(), mean.end());
        team_.syncSharedOfLanes();
        attend(unit, sweep, false, [&] {
          const auto [nextPage, nextToken] = pipeline.after(page, token + unitTokens());
          fetchKeys(nextPage, nextToken);
          team_.syncSharedOfLanes();
        });
      });
      when(before % foldEvery == foldEvery - 1, [&] {
        sumIntoRows();
        takeTotalsFromRows();
      });
    });
  }

  // `partial` lies where `rows_` does.
  void writePartial(const Rows& partial) override {
    sumIntoRows();
    ForQueries sums;
    for (const OnlineSoftmax& softmax : softmaxes_) sums.push_back(softmax.sum);
    sums = sumOverLanes(sums);
    when(team_.lane == 0, [&] {
      for (int query = 0; query < queries_.count; ++query) {
        storeFloats(partial.at(query, pass_.layout.values.paddedDim),
                    {softmaxes_[query].maximum, sums[query]});
      }
    });
    if (pass_.layout.values.spec->rotation) team_.syncLanes();
    unrotateInPlace(pass_.layout.values, team_, partial, queries_.count);
  }

 private:
  [[nodiscard]] Address dotsOf(I32 part, I32 token) const {
    return workspace_ + (part * offsets_.partBytes + token * offsets_.tokenBytes);
  }
  [[nodiscard]] Address weightsOf(I32 token) const {
    return workspace_ + token * offsets_.tokenBytes + offsets_.weights;
  }
  [[nodiscard]] ForQueries sumOverLanes(ForQueries mine) const {
    if (team_.target.shufflesInWarp()) {
      for (F32& sum : mine) {
        for (int mask = 1; mask < kLanes; mask *= 2) sum = sum + shuffleXor(sum, mask);
      }
      return mine;
    }
    team_.syncSharedOfLanes();
    storeFloats(weightsOf(team_.lane), mine);
    team_.syncSharedOfLanes();
    std::vector sums(queries_.count, Var<F32>(0.0F));
    loop(0, kLanes, 1, [&](I32 lane) {
      for (const auto [sum, other] : llvm::zip(sums, loadFloats(weightsOf(lane), queries_.count))) {
        sum = sum + other;
      }
    });
    return {sums.begin(), sums.end()};
  }
  [[nodiscard]] bool hasBareValues() const {
    return codedValues_ && isBare(pass_, kValues, unitTokens());
  }

  // Each of a sweep's tokens belongs to a lane. `nth` counts the lane's.
  void eachOwnToken(llvm::function_ref<void(int nth, I32 token)> body) const {
    for (int first = 0; first < unitTokens(); first += kLanes) {
      const I32 token = team_.lane + first;
      when(first + kLanes <= unitTokens() ? Bool(true) : token < unitTokens(),
           [&] { body(first / kLanes, token); });
    }
  }

  void attend(const Unit& unit, const Sweep& sweep, bool isEdge, Body beforeValues = nullptr) {
    Words observed;
    for (int first = 0; first < unitTokens(); first += kLanes) {
      observed.push_back(pass_.hook.load(unit.first + team_.lane + first));
    }
    const std::vector<F32> scales = valueScales(unit, sweep, isEdge);
    when(
        unit.codedKeys, [&] { multiplyKeys(unit, sweep, true); },
        [&] { multiplyKeys(unit, sweep, false); });
    if (pass_.layer.isLatent) multiplyLatents(unit, sweep);
    team_.syncSharedOfLanes();
    OwnLogits logits(observed.size(), std::vector(queries_.count, Var<F32>(kMasked)));
    eachOwnToken([&](int nth, I32 token) {
      llvm::copy(logitsOf(unit, token, observed[nth], isEdge), logits[nth].begin());
    });
    weigh(logits, scales);
    if (beforeValues) beforeValues();
    addValues(unit, sweep, isEdge);
  }

  // Of the lane's own tokens, if the values are bare. A page may hold any bits outside the unit.
  [[nodiscard]] std::vector<F32> valueScales(const Unit& unit, const Sweep& sweep,
                                             bool isEdge) const {
    std::vector<F32> scales;
    for (int first = 0; first < unitTokens() && hasBareValues(); first += kLanes) {
      const I32 token = team_.lane % unitTokens() + first;
      const F32 scale = loadScale(pass_.layout.values, sweep.page, sweep.firstToken + token, 0);
      scales.push_back(
          select(isEdge ? within(unit.first + token, unit.begin, unit.end) : Bool(true), scale,
                 F32(0.0F)));
    }
    return scales;
  }

  // Leaves in shared memory the dots over each quarter of the channels.
  void multiplyKeys(const Unit& unit, const Sweep& sweep, bool isCoded) const {
    const TensorLayout& keys = pass_.layout.keys;
    const Address mine = dotsOf(team_.lane % 4, laneShift(keys, team_.lane).token);
    for (const auto [token, dots] :
         llvm::zip(laneTokens(keys, unitTokens()), keyDots_.of(unit, sweep, isCoded))) {
      storeFloats(mine + token * offsets_.tokenBytes, dots);
    }
  }

  // Gives the lane's values a few tokens at a time, with where in the unit those begin.
  void eachRunOfValues(
      const Unit& unit, const Sweep& sweep,
      llvm::function_ref<void(I32 first, llvm::ArrayRef<int> tokens, const Numbers&)> body) const {
    const TensorLayout& values = pass_.layout.values;
    const int tokens = !codedValues_                    ? kTile / 2
                       : sweep.fetched[kValues].empty() ? values.stripTokens
                                                        : unitTokens();
    loop(0, unitTokens(), tokens, [&](I32 first) {
      body(first, laneTokens(values, tokens),
           codedValues_
               ? sweep.numbers(pass_, kValues, {first, 0})
               : exactNumbers(pass_, kValues, {unit.first + first, 0}, {unit.begin, unit.end}));
    });
  }

  // Leaves the dots over each eighth of the latent's channels behind those of the keys.
  void multiplyLatents(const Unit& unit, const Sweep& sweep) const {
    const TensorLayout& values = pass_.layout.values;
    const Cell<I32> shift = laneShift(values, team_.lane);
    const Rows& rows = codedValues_ ? queries_.rotatedLatent : queries_.latent;
    eachRunOfValues(
        unit, sweep, [&](I32 first, llvm::ArrayRef<int> tokens, const Numbers& valueAt) {
          std::vector dots(tokens.size(), ForQueries(queries_.count, F32(0.0F)));
          for (const int channel : channels_) {
            const Address ofQueries = codedValues_ && interleaves(values)
                                          ? rows.at(0, unsorted(values, shift.channel + channel))
                                          : rows.at(0, shift.channel) + 4 * channel;
            ForQueries queries(queries_.count);
            for (int query = 0; query < queries_.count; ++query) {
              queries[query] = loadFloat(ofQueries + 4 * query * rows.stride);
            }
            for (const auto [token, sums] : llvm::zip(tokens, dots)) {
              const F32 value = valueAt(token, channel);
              for (const auto [query, sum] : llvm::zip(queries, sums)) sum = fma(query, value, sum);
            }
          }
          const Address mine =
              dotsOf(team_.lane / 4 + PortableWorkspace::kKeyParts, first + shift.token);
          for (const auto [token, sums] : llvm::zip(tokens, dots)) {
            storeFloats(mine + token * offsets_.tokenBytes, sums);
          }
        });
  }

  [[nodiscard]] ForQueries logitsOf(const Unit& unit, I32 token, I32 observed, bool isEdge) const {
    ForQueries logits = loadFloats(dotsOf(0, token), queries_.count);
    for (int part = 1; part < offsets_.parts; ++part) {
      const Address from = dotsOf(0, token) + part * offsets_.partBytes;
      for (const auto [sum, dot] : llvm::zip(logits, loadFloats(from, queries_.count))) {
        sum = sum + dot;
      }
    }
    const I32 slot = unit.first + token;
    const Bool inUnit = isEdge ? within(slot, unit.begin, unit.end) : Bool(true);
    for (int query = 0; query < queries_.count; ++query) {
      const Slots visible = Queries::visibleTo(pass_, query);
      const Bool seen = isEdge ? inUnit & within(slot, visible.begin, visible.end) : Bool(true);
      logits[query] = select(seen & pass_.hook.sees(query, observed),
                             capped(pass_, logits[query] * logitFactor(pass_)), kMasked);
    }
    pass_.hook.recordLogits([&](AttentionHook::Recorder record) {
      when(inUnit, [&] {
        for (int query = 0; query < queries_.count; ++query) record(query, slot, logits[query]);
      });
    });
    return logits;
  }

  // Leaves the tokens' weights in shared memory. Bare values have `scales`, which go into those
  // weights, negated if the token is mirrored. What their codes leave out goes to `centreSums_`.
  void weigh(const OwnLogits& logits, const std::vector<F32>& scales) {
    const Bool mirrored = isMirrored(team_.lane);
    OwnLogits weights(logits.size(), std::vector(queries_.count, Var<F32>(0.0F)));
    const auto storeWeights = [&] {
      eachOwnToken([&](int nth, I32 token) {
        ForQueries stored;
        for (const auto [weight, logit, softmax] :
             llvm::zip(weights[nth], logits[nth], softmaxes_)) {
          weight = softmax.weight(logit);
          stored.push_back(scales.empty() ? F32(weight)
                                          : weight * select(mirrored, -scales[nth], scales[nth]));
        }
        storeFloats(weightsOf(token), stored);
      });
      team_.syncSharedOfLanes();
    };
    Bool raises = false;
    for (const auto& ofToken : logits) {
      for (const auto [logit, softmax] : llvm::zip(ofToken, softmaxes_)) {
        raises = raises | (logit > softmax.maximum + static_cast<float>(kMaximumSlack));
      }
    }
    if (team_.target.shufflesInWarp()) {
      when(anyLane(raises), [&] { raiseMaxima(maximaByShuffles(logits)); });
      storeWeights();
    } else {
      const Address flag = workspace_ + offsets_.flag;
      when(raises, [&] { store(flag, I32(1)); });
      storeWeights();
      when(loadWord(flag) != 0, [&] {
        raiseMaxima(maximaInShared(logits));
        when(team_.lane == 0, [&] { store(flag, I32(0)); });
        storeWeights();
      });
    }
    for (const auto& ofToken : weights) {
      for (const auto [softmax, weight] : llvm::zip(softmaxes_, ofToken)) {
        softmax.sum = softmax.sum + weight;
      }
    }
    const TensorLayout& values = pass_.layout.values;
    const float lowest = -centreOf(*values.spec);
    const float highest = lowest + static_cast<float>((1 << values.bits) - 1);
    for (const auto [scale, ofToken] : llvm::zip(scales, weights)) {
      const F32 leftOut = scale * select(mirrored, F32(highest), F32(lowest));
      for (const auto [sum, weight] : llvm::zip(centreSums_, ofToken)) {
        sum = fma(weight, leftOut, sum);
      }
    }
  }

  [[nodiscard]] ForQueries maximaByShuffles(const OwnLogits& logits) const {
    ForQueries maxima(queries_.count, F32(kMasked));
    for (const auto [query, maximum] : llvm::enumerate(maxima)) {
      for (const auto& ofToken : logits) maximum = max(maximum, ofToken[query]);
      for (int mask = 1; mask < kLanes; mask *= 2)
        maximum = max(maximum, shuffleXor(maximum, mask));
    }
    return maxima;
  }

  // The logits take the place of the dots.
  [[nodiscard]] ForQueries maximaInShared(const OwnLogits& logits) const {
    eachOwnToken([&](int nth, I32 token) {
      storeFloats(dotsOf(0, token), {logits[nth].begin(), logits[nth].end()});
    });
    team_.syncSharedOfLanes();
    std::vector maxima(queries_.count, Var<F32>(kMasked));
    loop(0, unitTokens(), 1, [&](I32 token) {
      for (const auto [maximum, logit] :
           llvm::zip(maxima, loadFloats(dotsOf(0, token), queries_.count))) {
        maximum = max(maximum, logit);
      }
    });
    return {maxima.begin(), maxima.end()};
  }

  void raiseMaxima(const ForQueries& maxima) {
    for (int query = 0; query < queries_.count; ++query) {
      const F32 keep =
          softmaxes_[query].raiseMaximum(max(softmaxes_[query].maximum, maxima[query]));
      for (auto& ofChannel : llvm::concat<std::vector<Var<F32>>>(outputs_, totals_)) {
        ofChannel[query] = ofChannel[query] * keep;
      }
      if (hasBareValues()) centreSums_[query] = centreSums_[query] * keep;
    }
  }

  void addValues(const Unit& unit, const Sweep& sweep, bool isEdge) {
    const I32 mine = laneShift(pass_.layout.values, team_.lane).token;
    eachRunOfValues(
        unit, sweep, [&](I32 first, llvm::ArrayRef<int> tokens, const Numbers& valueAt) {
          for (const int token : tokens) {
            const ForQueries weights =
                loadFloats(weightsOf(first + mine) + token * offsets_.tokenBytes, queries_.count);
            // A page may hold any bits outside the unit.
            const Bool isSound =
                isEdge && codedValues_ && !hasBareValues()
                    ? within(unit.first + first + mine + token, unit.begin, unit.end)
                    : Bool(true);
            for (const auto [channel, sums] : llvm::zip(channels_, outputs_)) {
              const F32 value = select(isSound, valueAt(token, channel), F32(0.0F));
              for (const auto [weight, sum] : llvm::zip(weights, sums))
                sum = fma(weight, value, sum);
            }
          }
        });
  }

  void eachTotal(llvm::function_ref<void(int query, Var<F32>& total, Address inRows)> body) {
    const int channels = pass_.layout.values.paddedDim;
    for (int first = 0; first < channels; first += kLanes) {
      when(first + kLanes <= channels ? Bool(true) : team_.lane + first < channels, [&] {
        for (int query = 0; query < queries_.count; ++query) {
          body(query, totals_[first / kLanes][query],
               rows_.at(0, team_.lane) + 4 * (query * rows_.stride + first));
        }
      });
    }
  }

  void takeTotalsFromRows() {
    eachTotal([](int /*query*/, Var<F32>& total, Address inRows) { total = loadFloat(inRows); });
    std::ranges::fill(centreSums_, 0.0F);
    for (auto& sums : outputs_) std::ranges::fill(sums, 0.0F);
    team_.syncSharedOfLanes();
  }

  // Writes the sum of the totals and the outputs to `rows_`. The four lanes that have the same
  // channels take turns.
  void sumIntoRows() {
    const ForQueries centres =
        hasBareValues() ? sumOverLanes({centreSums_.begin(), centreSums_.end()}) : ForQueries();
    eachTotal([&](int query, const Var<F32>& total, Address inRows) {
      store(inRows, centres.empty() ? F32(total) : total + centres[query]);
    });
    team_.syncSharedOfLanes();
    const TensorLayout& values = pass_.layout.values;
    const I32 mine = laneShift(values, team_.lane).channel;
    loop(0, 4, 1, [&](I32 turn) {
      when(team_.lane % 4 == turn, [&] {
        for (const auto [channel, sums] : llvm::zip(channels_, outputs_)) {
          const I32 position = codedValues_ ? unsorted(values, mine + channel) : mine + channel;
          const float unit = hasBareValues() ? codeUnit(team_.target, values, 0, channel) : 1;
          for (int query = 0; query < queries_.count; ++query) {
            const Address total = rows_.at(0, position) + 4 * query * rows_.stride;
            store(total, fma(sums[query], unit, loadFloat(total)));
          }
        }
      });
      team_.syncSharedOfLanes();
    });
  }

  const Pass& pass_;
  const Team& team_;
  const Queries& queries_;
  const SharedLayout& shared_;
  PortableWorkspace offsets_;
  Address workspace_;
  KeyDots keyDots_;
  Rows rows_;
  std::vector<int> channels_;  // of the values, as lane 0 has them
  bool codedValues_ = false;
  std::vector<OnlineSoftmax> softmaxes_;        // whose sums are over the lane's own tokens
  std::vector<Var<F32>> centreSums_;            // what bare values add to every channel, likewise
  std::vector<std::vector<Var<F32>>> outputs_;  // [channel][query], of the latest tokens
  // The sums of the earlier tokens, for every 32nd channel. In shared memory they would cost
  // resident warps.
  std::vector<std::vector<Var<F32>>> totals_;
};

}  // namespace

std::unique_ptr<Attention> attendPortably(const Pass& pass, const Queries& queries,
                                          const SharedLayout& shared) {
  return std::make_unique<PortableAttention>(pass, queries, shared);
}

}  // namespace kvx::ir
