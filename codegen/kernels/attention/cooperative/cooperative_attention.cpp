// Attention on cooperative matrices of any shape, whose lanes are unknown. A thread block takes one
// sweep at a time, and passes everything through shared memory: its warps write the keys, its
// subgroups multiply them, its threads weigh the logits, and so on for the values.
#include <cmath>

#include "codegen/kernels/attention/block_attention.h"
#include "codegen/kernels/attention/cooperative/matrix_output.h"
#include "codegen/kernels/attention/cooperative/matrix_queries.h"
#include "codegen/kernels/attention/cooperative/operands.h"
#include "codegen/kernels/attention/edges.h"
#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

// A side's gain starts this high, and falls as larger numbers come.
constexpr int kFirstGain = 100;
constexpr int kWeightGain = kTopExponent - kMaximumSlack + 1;

using enum QueryThreads::Share;

// A gain cannot help a number that is not finite, and must not spoil the others for it.
F32 finiteOrZero(F32 magnitude) {
  return select(exponentOf(magnitude) < 128, magnitude, F32(0.0F));
}

std::vector<I32*> wordsOf(std::array<std::optional<Fetched>, 2>& sides) {
  std::vector<I32*> words;
  for (std::optional<Fetched>& side : sides) {
    auto& [ofStrip, scales, means] = side.value();
    for (I32& word : llvm::concat<I32>(ofStrip, scales, means)) words.push_back(&word);
  }
  return words;
}

class MatrixAttention : public Attention {
 public:
  MatrixAttention(const Pass& pass, const Schedule& schedule, const CooperativeWorkspace& workspace,
                  const SharedLayout& shared)
      : pass_(pass),
        workspace_(workspace),
        start_(Address::shared(shared.workspaces)),
        operands_(workspace, shared),
        threads_(pass.team, schedule.queries, workspace, start_),
        output_(pass, threads_, workspace, start_),
        logits_(pass.team, workspace.tokens, workspace.columns[kKeys], output_.sums()),
        queries_(pass, threads_, logits_, workspace, start_),
        softmax_(pass.team.target) {
    syncShared();  // a flush may have used the workspaces
    when(pass.team.thread == 0, [&] { storeWords(flag(kKeys), {I32(0), I32(0)}); });
    output_.clear();
    queries_.start();
  }

  [[nodiscard]] int unitTokens() const override { return workspace_.tokens; }
  [[nodiscard]] bool takesWholeBlock() const override { return true; }

  void attendUnit(const Unit& unit) override {
    const int pageTokens = pass_.layout.tokens;
    queries_.prepare(unit.codedKeys);
    attend(pass_,
           {unit, pass_.source.page(unit.first / pageTokens), unit.first % pageTokens, true});
  }

  void switchToCodedValues() override {
    output_.switchToCodedValues();
    codedValues_ = true;
  }

  void attendPages(PagePipeline& pipeline, const Pass& pass, const PageRange& range) override {
    const int pageTokens = pass_.layout.tokens;
    queries_.prepare(true);
    // Few thread blocks fit a compute unit, so each fetches a sweep while it attends to the one
    // before. With more words than this, or on Intel's narrow subgroups, Mesa's compilers spill.
    constexpr std::size_t kMostWordsAhead = 48;
    const auto fetchBoth = [&](Address page, I32 token) {
      return std::array{std::optional(fetch(pass, kKeys, page, token)),
                        std::optional(fetch(pass, kValues, page, token))};
    };
    std::array form = fetchBoth(I64(0), 0);
    std::vector ahead(wordsOf(form).size(), Var<I32>(0));
    const bool fetchesAhead =
        pass.team.target.subgroupSize >= kLanes && ahead.size() <= kMostWordsAhead;
    const auto fetchAhead = [&](Address page, I32 token) {
      std::array next = fetchBoth(page, token);
      for (const auto [word, loaded] : llvm::zip(ahead, wordsOf(next))) word = *loaded;
    };
    when(fetchesAhead ? range.first < range.end : Bool(false),
         [&] { fetchAhead(pass.source.page(range.first), 0); });
    pipeline.forEach(pass.source, range, [&](Address page, I32 before) {
      loop(0, pageTokens, unitTokens(), [&](I32 token) {
        const I32 first = (range.first + before) * pageTokens + token;
        SweptTokens tokens{{first, first, first + unitTokens(), true}, page, token, false};
        if (fetchesAhead) {
          tokens.fetched = form;
          for (const auto [word, early] : llvm::zip(wordsOf(tokens.fetched), ahead)) *word = early;
          std::apply(fetchAhead, pipeline.after(page, token + unitTokens()));
        }
        attend(pass, tokens);
      });
    });
  }

  // `partial` lies where the output's rows do.
  void writePartial(const Rows& partial) override {
    const TensorLayout& values = pass_.layout.values;
    threads_.share(kAddends, softmax_.sum);
    output_.toRows(powerOfTwo(0 - (gains_[kValues] + kWeightGain)), codedValues_);
    when(threads_.rank == 0, [&] {
      storeFloats(partial.at(threads_.query, values.paddedDim),
                  {softmax_.maximum, threads_.ofQuery(kAddends)});
    });
    unrotateInPlace(values, pass_.team.asOneWarp(), partial, threads_.queries);
  }

 private:
  [[nodiscard]] Address flag(Side side) const { return start_ + (workspace_.flags + 4 * side); }
  [[nodiscard]] Lines operand(Side side, int term) const {
    return {start_ + term * workspace_.termBytes[side], workspace_.stride[side]};
  }
  [[nodiscard]] Lines logitLines() const {
    return {start_ + workspace_.logits, workspace_.logitStride};
  }
  // A thread has pairs of a sweep's tokens.
  [[nodiscard]] std::vector<QueryThreads::Turn> ownPairs() const {
    return threads_.turns(unitTokens() / 2);
  }
  [[nodiscard]] Words ownTokens() const {
    Words tokens;
    for (const QueryThreads::Turn& pair : ownPairs())
      tokens.insert(tokens.end(), {pair.index * 2, pair.index * 2 + 1});
    return tokens;
  }

  // Calls `write`, which must end by saying whether the thread found the gain too high or a maximum
  // too low. While any thread does, all call `adjust`, which has barriers, and write again.
  void untilInRange(Side side, llvm::function_ref<Bool()> write, Body share, Body adjust) const {
    Var<Bool> again = true;
    loopWhile([&]() -> Bool { return again; },
              [&] {
                when(write(), [&] { store(flag(side), I32(1)); });
                syncShared();
                again = loadWord(flag(side)) != 0;
                when(again, [&] {
                  share();
                  syncShared();
                  when(pass_.team.thread == 0, [&] { store(flag(side), I32(0)); });
                  adjust();
                });
              });
  }

  // The gain falls one octave further than is needed, so that slightly larger numbers fit as well.
  void lowerGain(Side side, int topExponent) {
    const I32 exponent = exponentOf(threads_.ofBlock(kMagnitudes));
    gains_[side] =
        select(exponent + gains_[side] > topExponent, topExponent - 1 - exponent, gains_[side]);
  }

  [[nodiscard]] Fetched fetch(const Pass& pass, Side side, Address page, I32 firstInPage) const {
    const TensorLayout& tensor = pass.layout[side];
    Fetched fetched{operands_.fetchStrip(pass, side, page, firstInPage), {}, {}};
    if (!workspace_.keepsScalesApart[side]) return fetched;
    const auto wordAt = [&](I32 byte) {
      return loadWords(page + (byte & ~3), 1, Access::Streaming)[0];
    };
    for (const I32 token : ownTokens())
      fetched.scales.push_back(wordAt(tensor.scaleByte<I32>(firstInPage + token, 0)));
    if (!tensor.meanType) return fetched;
    for (const QueryThreads::Turn& pair : threads_.turns(tensor.paddedDim / 2)) {
      fetched.means.push_back(
          wordAt(tensor.means().scaleByte(firstInPage, channelAtPosition(tensor, pair.index * 2))));
    }
    return fetched;
  }

  // Empty for exact tokens.
  [[nodiscard]] Fetched fetched(const Pass& pass, Side side, bool coded,
                                const SweptTokens& tokens) const {
    if (!coded) return {};
    const std::optional<Fetched>& early = tokens.fetched[side];
    return early ? *early : fetch(pass, side, tokens.page, tokens.firstInPage);
  }

  // The scales of the thread's tokens. Those outside the unit may be any bits, and become zeros.
  [[nodiscard]] std::vector<F32> scalesIn(const Words& words, Side side,
                                          const SweptTokens& tokens) const {
    const TensorLayout& tensor = pass_.layout[side];
    const Unit& unit = tokens.unit;
    std::vector<F32> scales;
    for (const auto [word, token] : llvm::zip(words, ownTokens())) {
      const FloatType type = *tensor.scaleType;
      const I32 bits = word >> (tensor.scaleByte<I32>(token, 0) % 4 * 8);
      const F32 scale = type == FloatType::F32 ? fromBits(word)
                        : bytesOf(type) == 1   ? fromByte(type, bits & 0xff)
                                               : unpack(type, bits, 0);
      const Bool isSound =
          tokens.isEdge ? within(unit.first + token, unit.begin, unit.end) : Bool(true);
      scales.push_back(select(isSound, scale, F32(0.0F)));
    }
    return scales;
  }

  // The products of the thread's query with the keys of its tokens, as `capped` takes them.
  [[nodiscard]] std::vector<F32> multiplyKeys(const Pass& pass, const SweptTokens& tokens,
                                              bool coded) {
    const TensorLayout& keys = pass_.layout.keys;
    const bool isApart = coded && workspace_.keepsScalesApart[kKeys];
    const bool hasMeans = isApart && keys.meanType;
    const Fetched words = fetched(pass, kKeys, coded, tokens);
    const std::vector<F32> scales = scalesIn(words.scales, kKeys, tokens);
    if (isApart) {
      const F32 ofMean = hasMeans ? queries_.timesMean(words.means) : F32(0.0F);
      operands_.writeLevels(pass, kKeys, words.ofStrip);
      if (hasMeans) threads_.share(kAddends, ofMean);
      syncShared();
    } else {
      F32 largest;
      const auto write = [&] {
        largest =
            finiteOrZero(operands_.writeNumbers(pass, kKeys, words.ofStrip, tokens, gains_[kKeys]));
        return exponentOf(largest) + gains_[kKeys] > kTopExponent;
      };
      untilInRange(
          kKeys, write, [&] { threads_.share(kMagnitudes, largest); },
          [&] {
            lowerGain(kKeys, kTopExponent);
            syncShared();
          });
    }
    when(logits_.isNeeded(), [&] {
      logits_.clear();
      for (int term = 0; term < (coded ? workspace_.terms[kKeys] : 1); ++term) {
        logits_.multiply(operand(kKeys, term), keys.paddedDim, 0);
      }
      logits_.store(logitLines());
    });
    const F32 ofMean = hasMeans ? threads_.ofQuery(kAddends) : F32(-0.0F);
    syncShared();

    std::vector<F32> products;
    for (const QueryThreads::Turn& pair : ownPairs()) {
      const Lines lines = logitLines();
      const Address mine = lines.first + (threads_.query * lines.stride + pair.index * 8);
      std::vector<F32> sums = loadFloats(mine, 2);
      if (workspace_.queryTerms > 1) {
        for (const auto [sum, more] :
             llvm::zip(sums, loadFloats(mine + threads_.queries * lines.stride, 2))) {
          sum = sum + more;
        }
      }
      for (const F32 sum : sums) {
        const F32 scale = isApart ? scales[products.size()] : powerOfTwo(0 - gains_[kKeys]);
        products.push_back(fma(sum, scale, ofMean) * queries_.factor());
      }
    }
    return products;
  }

  void attend(const Pass& pass, const SweptTokens& tokens) {
    const Unit& unit = tokens.unit;
    const std::vector<QueryThreads::Turn> pairs = ownPairs();
    const Words own = ownTokens();
    const auto slotOf = [&](std::size_t i) { return unit.first + own[i]; };
    std::vector logits(2 * pairs.size(), Var<F32>(0.0F));
    Words observed;
    for (std::size_t i = 0; i < logits.size(); ++i) observed.push_back(pass.hook.load(slotOf(i)));
    const Fetched values = fetched(pass, kValues, codedValues_, tokens);

    const auto multiply = [&](bool coded) {
      llvm::copy(multiplyKeys(pass, tokens, coded), logits.begin());
    };
    when(unit.codedKeys, [&] { multiply(true); }, [&] { multiply(false); });
    const Slots visible = Queries::visibleTo(pass, threads_.query);
    const auto isMine = [&](std::size_t i) {
      return pairs[i / 2].exists &
             (tokens.isEdge ? within(slotOf(i), unit.begin, unit.end) : Bool(true));
    };
    for (const auto [i, logit] : llvm::enumerate(logits)) {
      const Bool seen = tokens.isEdge ? within(slotOf(i), visible.begin, visible.end) : Bool(true);
      logit = select(isMine(i) & seen & pass.hook.sees(threads_.query, observed[i]),
                     capped(pass, logit), kMasked);
    }
    pass.hook.recordLogits([&](AttentionHook::Recorder record) {
      for (std::size_t i = 0; i < logits.size(); ++i) {
        when(isMine(i), [&] { record(threads_.query, slotOf(i), logits[i]); });
      }
    });
    weigh(pass, tokens, {logits.begin(), logits.end()}, values);

    const int firstSlot = logits_.slotsOfB(pass_.layout.keys.paddedDim);
    output_.loadB({start_ + workspace_.weights, workspace_.stride[kValues]}, unitTokens(),
                  firstSlot);
    for (int term = 0; term < (codedValues_ ? workspace_.terms[kValues] : 1); ++term) {
      output_.multiply(operand(kValues, term), unitTokens(), firstSlot);
    }
    syncShared();
  }

  // Writes the values and their weights.
  void weigh(const Pass& pass, const SweptTokens& tokens, const std::vector<F32>& logits,
             const Fetched& values) {
    const std::vector<F32> scales = scalesIn(values.scales, kValues, tokens);
    const int topExponent = scales.empty() ? kTopExponent : 0;
    F32 highest = kMasked;
    for (const F32 logit : logits) highest = max(highest, logit);
    F32 largest = 0.0F;
    for (const F32 scale : scales) largest = max(largest, abs(scale));
    if (!scales.empty()) operands_.writeLevels(pass, kValues, values.ofStrip);

    Var<F32> sum = 0.0F;
    const auto write = [&] {
      if (scales.empty()) {
        largest = operands_.writeNumbers(pass, kValues, values.ofStrip, tokens, gains_[kValues]);
      }
      largest = finiteOrZero(largest);
      sum = writeWeights(logits, scales);
      return (exponentOf(largest) + gains_[kValues] > topExponent) |
             (highest - softmax_.maximum > static_cast<float>(kMaximumSlack));
    };
    const auto share = [&] {
      threads_.share(kMagnitudes, largest);
      threads_.share(kLogits, highest);
    };
    untilInRange(kValues, write, share, [&] {
      const I32 before = gains_[kValues];
      lowerGain(kValues, topExponent);
      const F32 keep = softmax_.raiseMaximum(max(softmax_.maximum, threads_.ofQuery(kLogits)));
      // The factors take the place of the logits.
      output_.scaleColumns(keep * powerOfTwo(gains_[kValues] - before), logitLines());
    });
    softmax_.sum = fma(sum, std::ldexp(1.0F, -kWeightGain), softmax_.sum);
  }

  // Returns their sum, without any scales.
  [[nodiscard]] F32 writeWeights(const std::vector<F32>& logits,
                                 const std::vector<F32>& scales) const {
    F32 sum = 0.0F;
    std::size_t next = 0;
    for (const QueryThreads::Turn& pair : ownPairs()) {
      std::array<F32, 2> weights;
      for (F32& weight : weights) {
        weight = softmax_.weight(logits[next], kWeightGain);
        if (scales.empty()) weight = roundedToHalf(weight);
        sum = sum + weight;
        if (!scales.empty())
          weight = roundedToHalf(weight * (scales[next] * powerOfTwo(gains_[kValues])));
        ++next;
      }
      when(pair.exists, [&] {
        store(start_ + (threads_.query * workspace_.stride[kValues] + pair.index * 4) +
                  workspace_.weights,
              termOf(0, 1, weights));
      });
    }
    return sum;
  }

  const Pass& pass_;
  const CooperativeWorkspace& workspace_;
  Address start_;
  Operands operands_;
  QueryThreads threads_;
  MatrixOutput output_;
  MatrixGrid logits_;
  MatrixQueries queries_;
  bool codedValues_ = false;
  OnlineSoftmax softmax_;  // of the thread's query, whose sum is over the thread's own tokens
  std::array<Var<I32>, 2> gains_{kFirstGain, kFirstGain};
};

class CooperativeAttention : public BlockAttention {
 public:
  CooperativeAttention(const KernelContext& context, const Schedule& schedule,
                       const SharedLayout& shared, Access access)
      : schedule_(schedule),
        shared_(shared),
        workspace_(context.layer, context.team.target, schedule),
        pipeline_(context, schedule.stages, PagePipeline::Mode::ForBlock, access,
                  Address::shared(shared.workspaces), Address::shared(shared.mbarriers)) {}

  void attend(NewPass newPass) override {
    const Pass& now = newPass();
    MatrixAttention attention(now, schedule_, workspace_, shared_);
    attendEdges(now, schedule_.queries, attention);
    const Pass& later = newPass();
    const Slots pages = pagesOfPiece(later, fullPages(later, schedule_.queries));
    attention.attendPages(pipeline_, later, {pages.begin, pages.end, 1});
    attention.writePartial({Address::shared(shared_.workspaces), queryStride(now.layout.values)});
  }

 private:
  const Schedule& schedule_;
  const SharedLayout& shared_;
  const CooperativeWorkspace workspace_;
  PagePipeline pipeline_;
};

}  // namespace

std::unique_ptr<BlockAttention> attendCooperatively(const KernelContext& context,
                                                    const Schedule& schedule,
                                                    const SharedLayout& shared, Access access) {
  return std::make_unique<CooperativeAttention>(context, schedule, shared, access);
}

}  // namespace kvx::ir
