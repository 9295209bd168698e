// Attention by plain fused multiply-adds in fp32. Lanes meet only in shared memory, so it suits any
// subgroup size.
#include "codegen/kernels/attention/attention.h"
#include "codegen/kernels/attention/portable/numbers.h"
#include "codegen/kernels/attention/portable/workspace.h"

namespace kvx::ir {
namespace {

// A running maximum is raised only for a logit this far above it, which soon makes that rare.
constexpr float kMaximumSlack = 4;
// Sums move to the totals this often, so that a long sequence's do not round at every token.
constexpr int kTokensBetweenFolds = 4096;

using ForQueries = std::vector<F32>;

class PortableAttention : public Attention {
 public:
  PortableAttention(const Pass& pass, const Queries& queries, const SharedLayout& shared)
      : pass_(pass),
        team_(pass.team),
        queries_(queries),
        shared_(shared),
        offsets_(pass.layer, pass.layout, queries.count),
        workspace_(Address::shared(shared.workspaces)),
        rows_{workspace_, queryStride(pass.layout.values)},
        channels_(laneChannels(pass.layout.values, pass.layout.values.paddedDim)),
        softmaxes_(queries.count, OnlineSoftmax(team_.target)),
        outputs_(channels_.size(), std::vector(queries.count, Var<F32>(0.0F))),
        totals_(roundUp(pass.layout.values.paddedDim, kLanes) / kLanes, outputs_.front()) {
    when(team_.lane == 0, [&] { store(workspace_ + offsets_.flag, I32(0)); });
    syncShared();
  }

  [[nodiscard]] int unitTokens() const override { return offsets_.sweepTokens; }

  void attendUnit(const Unit& unit) override {
    attend(unit, pass_.source.page(unit.first / pass_.layout.tokens),
           unit.first % pass_.layout.tokens, true);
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
    pipeline.forEach(pass.source, range, [&](Address page, I32 before) {
      loop(0, pageTokens, unitTokens(), [&](I32 token) {
        const I32 first = (range.first + before * range.stride) * pageTokens + token;
        attend({first, first, first + unitTokens(), true}, page, token, false);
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
    syncShared();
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
  [[nodiscard]] Numbers coded(Side side, Address page, const Cell<I32>& corner) const {
    return codedNumbers(pass_, side, {page, Address::shared(shared_.levelTables[side]), corner});
  }

  // Each of a sweep's tokens belongs to a lane. `nth` counts the lane's.
  void eachOwnToken(llvm::function_ref<void(int nth, I32 token)> body) const {
    for (int first = 0; first < unitTokens(); first += kLanes) {
      const I32 token = team_.lane + first;
      when(first + kLanes <= unitTokens() ? Bool(true) : token < unitTokens(),
           [&] { body(first / kLanes, token); });
    }
  }

  // `inPage` is the page's token at which the unit starts.
  void attend(const Unit& unit, Address page, I32 inPage, bool isEdge) {
    Words observed;
    for (int first = 0; first < unitTokens(); first += kLanes) {
      observed.push_back(pass_.hook.load(unit.first + team_.lane + first));
    }
    when(
        unit.codedKeys, [&] { multiplyKeys(unit, page, inPage, true); },
        [&] { multiplyKeys(unit, page, inPage, false); });
    if (pass_.layer.isLatent) multiplyLatents(unit, page, inPage);
    syncShared();
    std::vector<std::vector<Var<F32>>> logits(observed.size(),
                                              std::vector(queries_.count, Var<F32>(kMasked)));
    eachOwnToken([&](int nth, I32 token) {
      llvm::copy(logitsOf(unit, token, observed[nth], isEdge), logits[nth].begin());
    });
    weigh(logits);
    addValues(unit, page, inPage, isEdge);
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
  void multiplyKeys(const Unit& unit, Address page, I32 inPage, bool isCoded) const {
    const TensorLayout& keys = pass_.layout.keys;
    const Cell<I32> shift = laneShift(keys, team_.lane);
    const std::vector<int> tokens = laneTokens(keys, unitTokens());
    const int chunk = isCoded ? chunkChannels(keys) : keys.span;
    std::vector dots(tokens.size(), std::vector(queries_.count, Var<F32>(0.0F)));
    loop(0, keys.paddedDim, chunk, [&](I32 first) {
      const Numbers keyAt =
          isCoded ? coded(kKeys, page, {inPage, first})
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
      }
    });
    for (const auto [token, sums] : llvm::zip(tokens, dots)) {
      storeFloats(dotsOf(team_.lane % 4, shift.token) + token * offsets_.tokenBytes,
                  {sums.begin(), sums.end()});
    }
  }

  // Gives the lane's values a few tokens at a time, with where in the unit those begin.
  void eachRunOfValues(
      const Unit& unit, Address page, I32 inPage,
      llvm::function_ref<void(I32 first, llvm::ArrayRef<int> tokens, const Numbers&)> body) const {
    const TensorLayout& values = pass_.layout.values;
    const int tokens = codedValues_ ? values.stripTokens : kTile / 2;
    loop(0, unitTokens(), tokens, [&](I32 first) {
      body(first, laneTokens(values, tokens),
           codedValues_
               ? coded(kValues, page, {inPage + first, 0})
               : exactNumbers(pass_, kValues, {unit.first + first, 0}, {unit.begin, unit.end}));
    });
  }

  // Leaves the dots over each eighth of the latent's channels behind those of the keys.
  void multiplyLatents(const Unit& unit, Address page, I32 inPage) const {
    const TensorLayout& values = pass_.layout.values;
    const Cell<I32> shift = laneShift(values, team_.lane);
    const Rows& rows = codedValues_ ? queries_.rotatedLatent : queries_.latent;
    eachRunOfValues(
        unit, page, inPage, [&](I32 first, llvm::ArrayRef<int> tokens, const Numbers& valueAt) {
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
  void weigh(const std::vector<std::vector<Var<F32>>>& logits) {
    const auto weights = [&](int nth) {
      ForQueries result;
      for (const auto [logit, softmax] : llvm::zip(logits[nth], softmaxes_)) {
        result.push_back(softmax.weight(logit));
      }
      return result;
    };
    const auto storeWeights = [&] {
      eachOwnToken([&](int nth, I32 token) { storeFloats(weightsOf(token), weights(nth)); });
      syncShared();
    };
    Bool raises = false;
    for (const auto& ofToken : logits) {
      for (const auto [logit, softmax] : llvm::zip(ofToken, softmaxes_)) {
        raises = raises | (logit > softmax.maximum + kMaximumSlack);
      }
    }
    const Address flag = workspace_ + offsets_.flag;
    when(raises, [&] { store(flag, I32(1)); });
    storeWeights();
    when(loadWord(flag) != 0, [&] {
      eachOwnToken([&](int nth, I32 token) {
        storeFloats(dotsOf(0, token), {logits[nth].begin(), logits[nth].end()});
      });
      syncShared();
      when(team_.lane == 0, [&] { store(flag, I32(0)); });
      raiseMaxima();
      storeWeights();
    });
    eachOwnToken([&](int /*nth*/, I32 token) {
      for (const auto [softmax, own] :
           llvm::zip(softmaxes_, loadFloats(weightsOf(token), queries_.count))) {
        softmax.sum = softmax.sum + own;
      }
    });
  }

  // Raises the running maxima to the largest logits, which now lie where the dots were.
  void raiseMaxima() {
    std::vector<Var<F32>> maxima;
    maxima.reserve(softmaxes_.size());
    for (const OnlineSoftmax& softmax : softmaxes_) maxima.push_back(softmax.maximum);
    loop(0, unitTokens(), 1, [&](I32 token) {
      for (const auto [maximum, logit] :
           llvm::zip(maxima, loadFloats(dotsOf(0, token), queries_.count))) {
        maximum = max(maximum, logit);
      }
    });
    for (int query = 0; query < queries_.count; ++query) {
      const F32 keep = softmaxes_[query].raiseMaximum(maxima[query]);
      for (auto& ofChannel : llvm::concat<std::vector<Var<F32>>>(outputs_, totals_)) {
        ofChannel[query] = ofChannel[query] * keep;
      }
    }
  }

  void addValues(const Unit& unit, Address page, I32 inPage, bool isEdge) {
    const I32 mine = laneShift(pass_.layout.values, team_.lane).token;
    eachRunOfValues(
        unit, page, inPage, [&](I32 first, llvm::ArrayRef<int> tokens, const Numbers& valueAt) {
          for (const int token : tokens) {
            const ForQueries weights =
                loadFloats(weightsOf(first + mine) + token * offsets_.tokenBytes, queries_.count);
            // A page may hold any bits outside the unit.
            const Bool isSound = isEdge && codedValues_ ? within(unit.first + first + mine + token,
                                                                 unit.begin, unit.end)
                                                        : Bool(true);
            for (const auto [channel, sums] : llvm::zip(channels_, outputs_)) {
              const F32 value = select(isSound, valueAt(token, channel), F32(0.0F));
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
    syncShared();
  }

  // Writes the sum of the totals and the outputs to `rows_`. The four lanes that have the same
  // channels take turns.
  void sumIntoRows() {
    eachTotal([](const Var<F32>& total, Address inRows) { store(inRows, F32(total)); });
    syncShared();
    const TensorLayout& values = pass_.layout.values;
    const I32 mine = laneShift(values, team_.lane).channel;
    loop(0, 4, 1, [&](I32 turn) {
      when(team_.lane % 4 == turn, [&] {
        for (const auto [channel, sums] : llvm::zip(channels_, outputs_)) {
          const I32 place = codedValues_ ? unsorted(values, mine + channel) : mine + channel;
          for (int query = 0; query < queries_.count; ++query) {
            const Address total = rows_.at(0, place) + 4 * query * rows_.stride;
            store(total, loadFloat(total) + sums[query]);
          }
        }
      });
      syncShared();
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
