// Attention by plain fused multiply-adds in fp32. Lanes can meet in shared memory alone, so it
// suits any subgroup size. Where a warp is a subgroup, they vote and shuffle too.
#include "codegen/kernels/attention/attention.h"
#include "codegen/kernels/attention/bare_levels.h"
#include "codegen/kernels/attention/portable/numbers.h"
#include "codegen/kernels/attention/portable/workspace.h"

namespace kvx::ir {
namespace {

// Sums move to the totals this often, so that a long sequence's do not round at every token.
constexpr int kTokensBetweenFolds = 4096;

using ForQueries = std::vector<F32>;
using OwnLogits = std::vector<std::vector<Var<F32>>>;  // [the lane's token][query]

// Where a unit lies, and what was fetched of it by side.
struct Place {
  Address page;
  I32 firstToken;
  std::array<Words, 2> fetched = {};
};

class PortableAttention : public Attention {
 public:
  PortableAttention(const Pass& pass, const Queries& queries, const SharedLayout& shared)
      : pass_(pass),
        team_(pass.team),
        queries_(queries),
        shared_(shared),
        offsets_(pass.layer, pass.layout, queries.count),
        workspace_(Address::shared(team_.warp * shared.workspaceBytes + shared.workspaces)),
        rows_{workspace_, queryStride(pass.layout.values)},
        channels_(laneChannels(pass.layout.values, pass.layout.values.paddedDim)),
        softmaxes_(queries.count, OnlineSoftmax(team_.target)),
        outputs_(channels_.size(), std::vector(queries.count, Var<F32>(0.0F))),
        totals_(roundUp(pass.layout.values.paddedDim, kLanes) / kLanes, outputs_.front()) {
    when(team_.lane == 0, [&] { store(workspace_ + offsets_.flag, I32(0)); });
    team_.syncSharedOfLanes();
  }

  [[nodiscard]] int unitTokens() const override { return offsets_.sweepTokens; }

  void attendUnit(const Unit& unit) override {
    attend(unit,
           {pass_.source.page(unit.first / pass_.layout.tokens), unit.first % pass_.layout.tokens},
           true);
  }

  void switchToCodedValues() override {
    if (pass_.layout.values.spec->rotation) {
      sumIntoRows();
      rotateInPlace(pass_.layout.values, team_, rows_, queries_.count);
      takeTotalsFromRows();
    }
    codedValues_ = true;
  }

  void attendPages(PagePipeline& pipeline, const Pass& pass, const PageRange& range) override {
    const int pageTokens = pass_.layout.tokens;
    const int foldEvery = std::max(1, kTokensBetweenFolds / pageTokens);
    // Each side is fetched while the other is multiplied, if that takes few registers.
    const auto fetch = [&](Side side, Address page, I32 token) {
      return fetchesAhead() ? fetchCoded(pass, side, page, token, unitTokens()) : Words();
    };
    std::vector<Var<I32>> keys(fetch(kKeys, I64(0), 0).size(), Var<I32>(0));
    when(fetchesAhead() ? range.first < range.end : Bool(false),
         [&] { llvm::copy(fetch(kKeys, pass.source.page(range.first), 0), keys.begin()); });
    pipeline.forEach(pass.source, range, [&](Address page, I32 before) {
      loop(0, pageTokens, unitTokens(), [&](I32 token) {
        const I32 first = (range.first + before * range.stride) * pageTokens + token;
        const Place place{
            page, token, {Words(keys.begin(), keys.end()), fetch(kValues, page, token)}};
        attend({first, first, first + unitTokens(), true}, place, false, [&] {
          if (!fetchesAhead()) return;
          const auto [nextPage, nextToken] = pipeline.after(page, token + unitTokens());
          llvm::copy(fetch(kKeys, nextPage, nextToken), keys.begin());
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
    storeFloats(weightsOf(team_.lane), sums);
    team_.syncSharedOfLanes();
    team_.eachLane(queries_.count, [&](I32 query) {
      Var<F32> sum = 0.0F;
      loop(0, kLanes, 1, [&](I32 lane) { sum = sum + loadFloat(weightsOf(lane) + query * 4); });
      F32 maximum = softmaxes_[0].maximum;
      for (int other = 1; other < queries_.count; ++other) {
        maximum = select(query == other, softmaxes_[other].maximum, maximum);
      }
      storeFloats(partial.at(query, pass_.layout.values.paddedDim), {maximum, sum});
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
  // Fetched words are registers, which no loop can index. So the code is then much longer.
  [[nodiscard]] bool fetchesAhead() const {
    constexpr int kMostBytes = 6 << 10;
    const PageLayout& layout = pass_.layout;
    return team_.target.unrolls && !pass_.layer.isLatent &&
           layout.bytes / layout.tokens * unitTokens() <= kMostBytes;
  }
  // `corner` counts from the unit's start.
  [[nodiscard]] CodedPage from(Side side, const Place& place, const Cell<I32>& corner) const {
    return {place.page,
            Address::shared(shared_.levelTables[side]),
            {place.firstToken + corner.token, corner.channel},
            place.fetched[side],
            place.fetched[side].empty() ? 0 : unitTokens()};
  }
  [[nodiscard]] Numbers coded(Side side, const CodedPage& page) const {
    return isBare(side) ? codedParts(pass_, side, page, Part::Level)
                        : codedNumbers(pass_, side, page);
  }
  // Whether `coded` leaves out the scales, which are then applied to the dots or to the weights.
  [[nodiscard]] bool isBare(Side side) const {
    return !pass_.layer.isLatent && hasBareLevels(pass_.layout[side], unitTokens());
  }

  // Each of a sweep's tokens belongs to a lane. `nth` counts the lane's.
  void eachOwnToken(llvm::function_ref<void(int nth, I32 token)> body) const {
    for (int first = 0; first < unitTokens(); first += kLanes) {
      const I32 token = team_.lane + first;
      when(first + kLanes <= unitTokens() ? Bool(true) : token < unitTokens(),
           [&] { body(first / kLanes, token); });
    }
  }

  void attend(const Unit& unit, const Place& place, bool isEdge, Body beforeValues = nullptr) {
    Words observed;
    for (int first = 0; first < unitTokens(); first += kLanes) {
      observed.push_back(pass_.hook.load(unit.first + team_.lane + first));
    }
    when(
        unit.codedKeys, [&] { multiplyKeys(unit, place, true); },
        [&] { multiplyKeys(unit, place, false); });
    if (pass_.layer.isLatent) multiplyLatents(unit, place);
    team_.syncSharedOfLanes();
    OwnLogits logits(observed.size(), std::vector(queries_.count, Var<F32>(kMasked)));
    eachOwnToken([&](int nth, I32 token) {
      llvm::copy(logitsOf(unit, token, observed[nth], isEdge), logits[nth].begin());
    });
    weigh(logits);
    if (beforeValues) beforeValues();
    addValues(unit, place, isEdge);
  }

  // Four of the lane's channels, from a multiple of four.
  [[nodiscard]] std::vector<F32> loadQuery(int query, I32 mine, int channel, bool isCoded) const {
    const TensorLayout& keys = pass_.layout.keys;
    const Rows& rows = isCoded ? queries_.rotated : queries_.plain;
    if (!isCoded || !keys.spec->rotation || keys.spec->rotation->stride == 1) {
      return loadFloats(rows.at(0, mine) + 4 * (query * rows.stride + channel), 4);
    }
    std::vector<F32> numbers(4);
    for (int i = 0; i < 4; ++i) {
      numbers[i] = loadFloat(rows.at(query, unsorted(keys, mine + (channel + i))));
    }
    return numbers;
  }

  // Leaves in shared memory the dots over each quarter of the channels.
  void multiplyKeys(const Unit& unit, const Place& place, bool isCoded) const {
    const TensorLayout& keys = pass_.layout.keys;
    const Cell<I32> shift = laneShift(keys, team_.lane);
    const std::vector<int> tokens = laneTokens(keys, unitTokens());
    const int chunk = !isCoded                       ? keys.span
                      : place.fetched[kKeys].empty() ? chunkChannels(keys)
                                                     : keys.paddedDim;
    std::vector dots(tokens.size(), std::vector(queries_.count, Var<F32>(0.0F)));
    const bool hasMeans = isCoded && isBare(kKeys) && keys.meanType;
    std::vector ofMean(hasMeans ? queries_.count : 0, Var<F32>(0.0F));
    std::vector<F32> scales;
    if (isCoded && isBare(kKeys)) {
      const Numbers scaleAt = codedParts(pass_, kKeys, from(kKeys, place, {0, 0}), Part::Scale);
      for (const int token : tokens) scales.push_back(scaleAt(token, 0));
    }
    loop(0, keys.paddedDim, chunk, [&](I32 first) {
      const Numbers meanAt =
          hasMeans ? codedParts(pass_, kKeys, from(kKeys, place, {0, first}), Part::Mean) : nullptr;
      const Numbers keyAt =
          isCoded ? coded(kKeys, from(kKeys, place, {0, first}))
                  : exactNumbers(pass_, kKeys, {unit.first, first}, {unit.begin, unit.end});
      std::vector<std::vector<F32>> queries(queries_.count);
      for (const int channel : laneChannels(keys, chunk)) {
        for (int query = 0; query < queries_.count && channel % 4 == 0; ++query) {
          queries[query] = loadQuery(query, first + shift.channel, channel, isCoded);
        }
        for (const auto [token, sums] : llvm::zip(tokens, dots)) {
          const F32 key = keyAt(token, channel);
          for (const auto [query, sum] : llvm::zip(queries, sums)) {
            sum = fma(query[channel % 4], key, sum);
          }
        }
        for (const auto [query, sum] : llvm::zip(queries, ofMean)) {
          sum = fma(query[channel % 4], meanAt(0, channel), sum);
        }
      }
    });
    for (const auto [scale, sums] : llvm::zip(scales, dots)) {
      for (const auto [query, sum] : llvm::enumerate(sums)) {
        sum = hasMeans ? fma(sum, scale, ofMean[query]) : sum * scale;
      }
    }
    for (const auto [token, sums] : llvm::zip(tokens, dots)) {
      storeFloats(dotsOf(team_.lane % 4, shift.token) + token * offsets_.tokenBytes,
                  {sums.begin(), sums.end()});
    }
  }

  // Gives the lane's values a few tokens at a time, with where in the unit those begin.
  void eachRunOfValues(
      const Unit& unit, const Place& place,
      llvm::function_ref<void(I32 first, llvm::ArrayRef<int> tokens, const Numbers&)> body) const {
    const TensorLayout& values = pass_.layout.values;
    const int tokens = !codedValues_                    ? kTile / 2
                       : place.fetched[kValues].empty() ? values.stripTokens
                                                        : unitTokens();
    loop(0, unitTokens(), tokens, [&](I32 first) {
      body(first, laneTokens(values, tokens),
           codedValues_
               ? coded(kValues, from(kValues, place, {first, 0}))
               : exactNumbers(pass_, kValues, {unit.first + first, 0}, {unit.begin, unit.end}));
    });
  }

  // Leaves the dots over each eighth of the latent's channels behind those of the keys.
  void multiplyLatents(const Unit& unit, const Place& place) const {
    const TensorLayout& values = pass_.layout.values;
    const Cell<I32> shift = laneShift(values, team_.lane);
    const Rows& rows = codedValues_ ? queries_.rotatedLatent : queries_.latent;
    eachRunOfValues(
        unit, place, [&](I32 first, llvm::ArrayRef<int> tokens, const Numbers& valueAt) {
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

  // Leaves the tokens' weights in shared memory.
  void weigh(const OwnLogits& logits) {
    const auto weights = [&](int nth) {
      ForQueries result;
      for (const auto [logit, softmax] : llvm::zip(logits[nth], softmaxes_)) {
        result.push_back(softmax.weight(logit));
      }
      return result;
    };
    const auto storeWeights = [&] {
      eachOwnToken([&](int nth, I32 token) { storeFloats(weightsOf(token), weights(nth)); });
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
    eachOwnToken([&](int /*nth*/, I32 token) {
      for (const auto [softmax, own] :
           llvm::zip(softmaxes_, loadFloats(weightsOf(token), queries_.count))) {
        softmax.sum = softmax.sum + own;
      }
    });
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
    }
  }

  void addValues(const Unit& unit, const Place& place, bool isEdge) {
    const I32 mine = laneShift(pass_.layout.values, team_.lane).token;
    eachRunOfValues(
        unit, place, [&](I32 first, llvm::ArrayRef<int> tokens, const Numbers& valueAt) {
          const bool scalesWeights = codedValues_ && isBare(kValues);
          const Numbers scaleAt =
              scalesWeights
                  ? codedParts(pass_, kValues, from(kValues, place, {first, 0}), Part::Scale)
                  : nullptr;
          for (const int token : tokens) {
            ForQueries weights =
                loadFloats(weightsOf(first + mine) + token * offsets_.tokenBytes, queries_.count);
            // A page may hold any bits outside the unit.
            const Bool isSound = isEdge && codedValues_ ? within(unit.first + first + mine + token,
                                                                 unit.begin, unit.end)
                                                        : Bool(true);
            if (scalesWeights) {
              const F32 scale = select(isSound, scaleAt(token, 0), F32(0.0F));
              for (F32& weight : weights) weight = weight * scale;
            }
            for (const auto [channel, sums] : llvm::zip(channels_, outputs_)) {
              const F32 value =
                  select(scalesWeights ? Bool(true) : isSound, valueAt(token, channel), F32(0.0F));
              for (const auto [weight, sum] : llvm::zip(weights, sums))
                sum = fma(weight, value, sum);
            }
          }
        });
  }

  void eachTotal(llvm::function_ref<void(Var<F32>& total, Address inRows)> body) {
    const int channels = pass_.layout.values.paddedDim;
    for (int first = 0; first < channels; first += kLanes) {
      when(first + kLanes <= channels ? Bool(true) : team_.lane + first < channels, [&] {
        for (int query = 0; query < queries_.count; ++query) {
          body(totals_[first / kLanes][query],
               rows_.at(0, team_.lane) + 4 * (query * rows_.stride + first));
        }
      });
    }
  }

  void takeTotalsFromRows() {
    eachTotal([](Var<F32>& total, Address inRows) { total = loadFloat(inRows); });
    for (auto& sums : outputs_) std::ranges::fill(sums, 0.0F);
    team_.syncSharedOfLanes();
  }

  // Writes the sum of the totals and the outputs to `rows_`. The four lanes that have the same
  // channels take turns.
  void sumIntoRows() {
    eachTotal([](const Var<F32>& total, Address inRows) { store(inRows, F32(total)); });
    team_.syncSharedOfLanes();
    const TensorLayout& values = pass_.layout.values;
    const I32 mine = laneShift(values, team_.lane).channel;
    loop(0, 4, 1, [&](I32 turn) {
      when(team_.lane % 4 == turn, [&] {
        for (const auto [channel, sums] : llvm::zip(channels_, outputs_)) {
          const I32 position = codedValues_ ? unsorted(values, mine + channel) : mine + channel;
          for (int query = 0; query < queries_.count; ++query) {
            const Address total = rows_.at(0, position) + 4 * query * rows_.stride;
            store(total, loadFloat(total) + sums[query]);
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
  Rows rows_;
  std::vector<int> channels_;  // of the values, as lane 0 has them
  bool codedValues_ = false;
  std::vector<OnlineSoftmax> softmaxes_;        // whose sums are over the lane's own tokens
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
