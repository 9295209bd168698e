// Attention by mma on codes that are never dequantized.
#include "codegen/kernels/attention/attention.h"
#include "codegen/kernels/attention/tensor_cores/weighted_sum.h"
#include "codegen/kernels/eviction/observation.h"

namespace kvx::ir {
namespace {

constexpr int kTokensBetweenFolds = 256;

class TensorCoreAttention : public Attention {
 public:
  TensorCoreAttention(const Step& step, const Queries& queries, const SharedPlan& shared)
      : step_(step),
        queries_(queries),
        shared_(shared),
        quad_(step.team),
        gains_(queryGains(step, queries)),
        sum_(step, queries.count) {}

  [[nodiscard]] int unitTokens() const override { return step_.layout.stripTokens; }

  void attendUnit(const Unit& unit) override {
    const int count = unitTokens() / kTile;
    const Address page = step_.stream.page(unit.first / step_.layout.tokens);
    const auto tilesOf = [&](Side side, bool coded) {
      Tiles tiles = coded ? codedTiles(side, count, page, unit.first % step_.layout.tokens)
                          : Tiles(step_, side, count);
      tiles.restrict(unit.first, {unit.begin, unit.end});
      return tiles;
    };
    const Words loaded = loadForObserver(step_, unit.first, unitTokens());
    const int blocks = queries_.count / kQueriesPerBlock;
    std::vector<Var<F32>> scores(2UL * blocks * count, Var<F32>(0.0F));
    const auto score = [&](bool coded) {
      Tiles keys = tilesOf(kKeys, coded);
      auto next = scores.begin();
      for (const auto& tiles : Scorer(step_, queries_, coded, gains_).score(keys)) {
        for (const auto& rows : tiles) next = std::copy(rows.begin(), rows.end(), next);
      }
    };
    when(unit.codedKeys, [&] { score(true); }, [&] { score(false); });

    Logits logits(blocks, std::vector<std::array<F32, 2>>(count));
    for (int b = 0; b < blocks; ++b) {
      const Slots visible = Queries::visibleTo(step_, quad_.t + b * kQueriesPerBlock);
      for (int half = 0; half < 2 * count; ++half) {
        const Bool seen = within(unit.first + quad_.g + 8 * half, max(unit.begin, visible.begin),
                                 min(unit.end, visible.end));
        logits[b][half / 2][half % 2] = select(seen, scores[2 * count * b + half], kMasked);
      }
    }
    mask(step_, logits, loaded);
    record(step_, logits, unit.first, Slots{unit.begin, unit.end});
    sum_.raiseTops(logits);
    Tiles values = tilesOf(kValues, codedValues_);
    sum_.add(logits, values);
    sum_.fold();
  }

  void switchToCodedValues() override {
    codedValues_ = true;
    sum_.switchToCodedValues(
        {Address::shared(step_.team.warp * shared_.scratchBytes + shared_.scratch),
         queryStride(step_.layout.values)});
  }

  void attendPages(PagePipeline& pipeline, const Step& step, const PageRange& range) override {
    const int pageTokens = step_.layout.tokens;
    const int sweep = sweepTokens();
    const int foldEvery = std::max(1, kTokensBetweenFolds / pageTokens);
    const Scorer scorer(step_, queries_, true, gains_);
    const Words firstLoaded = loadForObserver(step, range.first * pageTokens, sweep);
    std::vector<Var<I32>> ahead(firstLoaded.begin(), firstLoaded.end());
    pipeline.forEach(step.stream, range, [&](Address page, I32 before) {
      loop(0, pageTokens, sweep, [&](I32 firstToken) {
        const I32 first = (range.first + before * range.stride) * pageTokens + firstToken;
        const I32 skipped =
            select(firstToken + sweep < pageTokens, I32(0), (range.stride - 1) * pageTokens);
        const Words loaded(ahead.begin(), ahead.end());
        llvm::copy(loadForObserver(step, first + sweep + skipped, sweep), ahead.begin());

        Tiles keys = codedTiles(kKeys, sweep / kTile, page, firstToken);
        Tiles values = codedTiles(kValues, sweep / kTile, page, firstToken);
        Logits logits = scorer.score(keys);
        mask(step, logits, loaded);
        sum_.raiseTops(logits);
        if (const PackedLogits packed(step); packed.areUsed()) {
          for (int b = 0; b < std::ssize(logits); ++b) {
            packed.record(quad_.t + b * kQueriesPerBlock, first, quad_.g, logits[b], sum_.top(b));
          }
        } else {
          record(step, logits, first, std::nullopt);
        }
        sum_.add(logits, values);
      });
      when(before % foldEvery == foldEvery - 1, [&] { sum_.fold(); });
    });
  }

  void writePartial(const Rows& partial) override { sum_.write(partial); }

 private:
  [[nodiscard]] Tiles codedTiles(Side side, int count, Address page, I32 firstToken) const {
    return {step_, side, count, page, firstToken, Address::shared(shared_.levelTables[side])};
  }

  // A slot to a lane.
  static Words loadForObserver(const Step& step, I32 first, int tokens) {
    Words loaded;
    for (int done = 0; done < tokens && step.ledger; done += kLanes) {
      loaded.push_back(Observer(step).load(first + step.team.lane + done));
    }
    return loaded;
  }

  // `token` is the first of the half tile.
  void eachLogit(Logits& logits,
                 llvm::function_ref<void(I32 query, int token, F32& logit)> body) const {
    for (int b = 0; b < std::ssize(logits); ++b) {
      for (int half = 0; half < 2 * std::ssize(logits[b]); ++half) {
        body(quad_.t + b * kQueriesPerBlock, 8 * half, logits[b][half / 2][half % 2]);
      }
    }
  }

  void mask(const Step& step, Logits& logits, const Words& loaded) const {
    if (!step.ledger) return;
    std::map<int, I32> ofRow;
    eachLogit(logits, [&](I32 query, int token, F32& logit) {
      if (!ofRow.contains(token)) {
        ofRow[token] = shuffle(loaded[token / kLanes], quad_.g + token % kLanes);
      }
      logit = select(Observer(step).sees(query, ofRow[token]), logit, kMasked);
    });
  }

  // Of the slots from `first`, those that are `mine`.
  void record(const Step& step, Logits& logits, I32 first, std::optional<Slots> mine) const {
    Observer(step).recordLogits([&](Observer::Recorder recordOne) {
      eachLogit(logits, [&](I32 query, int token, F32& logit) {
        const I32 slot = first + quad_.g + token;
        when(mine ? within(slot, mine->begin, mine->end) : Bool(true),
             [&] { recordOne(query, slot, logit); });
      });
    });
  }

  // How much of a page is one piece of straight code, with one update of the softmax.
  [[nodiscard]] int sweepTokens() const {
    const PageLayout& layout = step_.layout;
    const int most = queries_.count > 8 ? 32 : 64;
    int tokens = layout.stripTokens;
    for (int more = tokens; more <= most; more += layout.stripTokens) {
      if (layout.tokens % more == 0) tokens = more;
    }
    return tokens;
  }

  const Step& step_;
  const Queries& queries_;
  const SharedPlan& shared_;
  Quad quad_;
  std::vector<I32> gains_;
  WeightedSum sum_;
  bool codedValues_ = false;
};

}  // namespace

std::unique_ptr<Attention> attendOnTensorCores(const Step& step, const Queries& queries,
                                               const SharedPlan& shared) {
  return std::make_unique<TensorCoreAttention>(step, queries, shared);
}

}  // namespace kvx::ir
