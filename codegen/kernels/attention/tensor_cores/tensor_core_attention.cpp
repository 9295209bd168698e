// Attention by mma on codes that are never dequantized.
#include "codegen/kernels/attention/attention.h"
#include "codegen/kernels/attention/tensor_cores/weighted_sum.h"

namespace kvx::ir {
namespace {

constexpr int kTokensBetweenFolds = 256;

class TensorCoreAttention : public Attention {
 public:
  TensorCoreAttention(const Pass& pass, const Queries& queries, const SharedLayout& shared)
      : pass_(pass),
        queries_(queries),
        shared_(shared),
        quad_(pass.team),
        exponents_(queryExponents(pass, queries)),
        sum_(pass, queries.count) {}

  [[nodiscard]] int unitTokens() const override { return pass_.layout.stripTokens; }

  void attendUnit(const Unit& unit) override {
    const int count = unitTokens() / kTile;
    const Address page = pass_.source.page(unit.first / pass_.layout.tokens);
    const auto tilesOf = [&](Side side, bool coded) {
      Tiles tiles = coded ? codedTiles(side, count, page, unit.first % pass_.layout.tokens)
                          : Tiles(pass_, side, count);
      tiles.restrict(unit.first, {unit.begin, unit.end});
      return tiles;
    };
    const Words loaded = loadForHook(pass_, unit.first, unitTokens());
    // The values' scales are loaded now, so that they share a round trip with the keys.
    Tiles values = tilesOf(kValues, codedValues_);
    const ScaleWords valueScales = values.scalesInOperand();
    const int quartets = queries_.count / kQuartet;
    std::vector<Var<F32>> scores(2UL * quartets * count, Var<F32>(0.0F));
    const auto score = [&](bool coded) {
      Tiles keys = tilesOf(kKeys, coded);
      const Scorer scorer(pass_, queries_, coded, exponents_,
                          gainFor(pass_.team.target, keys, keys.scalesInOperand()));
      auto next = scores.begin();
      for (const auto& tiles : scorer.score(keys)) {
        for (const auto& rows : tiles) next = std::copy(rows.begin(), rows.end(), next);
      }
    };
    when(unit.codedKeys, [&] { score(true); }, [&] { score(false); });

    Logits logits(quartets, std::vector<std::array<F32, 2>>(count));
    for (int b = 0; b < quartets; ++b) {
      const Slots visible = Queries::visibleTo(pass_, quad_.t + b * kQuartet);
      for (int half = 0; half < 2 * count; ++half) {
        const Bool seen = within(unit.first + quad_.g + 8 * half, max(unit.begin, visible.begin),
                                 min(unit.end, visible.end));
        logits[b][half / 2][half % 2] = select(seen, scores[2 * count * b + half], kMasked);
      }
    }
    mask(pass_, logits, loaded);
    record(pass_, logits, unit.first, Slots{unit.begin, unit.end});
    sum_.prepareFor(logits, valueScales);
    sum_.add(logits, values);
    sum_.fold();
  }

  void switchToCodedValues() override {
    codedValues_ = true;
    sum_.switchToCodedValues(
        {Address::shared(pass_.team.warp * shared_.scratchBytes + shared_.scratch),
         queryStride(pass_.layout.values)});
  }

  void attendPages(PagePipeline& pipeline, const Pass& pass, const PageRange& range) override {
    const int pageTokens = pass_.layout.tokens;
    const int sweep = sweepTokens();
    const int foldEvery = std::max(1, kTokensBetweenFolds / pageTokens);
    RunningGain keyGain(TileKind(pass_.layout.keys, pass_.layer.dtype, true));
    Scorer scorer(pass, queries_, true, exponents_, keyGain.exponent());
    const Words firstLoaded = loadForHook(pass, range.first * pageTokens, sweep);
    std::vector<Var<I32>> ahead(firstLoaded.begin(), firstLoaded.end());
    const auto scalesOf = [&](Side side, Address page) {
      return codedTiles(side, sweep / kTile, page, 0).scalesInOperand();
    };
    const auto makeRoomForKeys = [&](const ScaleWords& scales) {
      keyGain.makeRoomFor(largestMagnitude(pass.team.target, scales),
                          [&](float factor) { scorer.lowerGain(factor); });
    };
    const auto makeRoomForBoth = [&](const ScaleWords& ofKeys, const ScaleWords& ofValues) {
      const Target& target = pass.team.target;
      const Bool isNeeded = keyGain.needsRoomFor(largestMagnitude(target, ofKeys)) |
                            sum_.gain().needsRoomFor(largestMagnitude(target, ofValues));
      when(constantOf(isNeeded) ? isNeeded : anyLane(isNeeded), [&] {
        makeRoomForKeys(ofKeys);
        sum_.makeRoomFor(ofValues);
      });
    };
    // In device memory, scales are looked at as late as can be, when their lines have been touched.
    const bool inPlace = pipeline.readsInPlace();
    when(inPlace ? range.first < range.end : Bool(false),
         [&] { makeRoomForKeys(scalesOf(kKeys, pass.source.page(range.first))); });
    pipeline.forEach(pass.source, range, [&](Address page, I32 before) {
      if (!inPlace) {
        const ScaleWords ofKeys = scalesOf(kKeys, page);
        makeRoomForBoth(ofKeys, scalesOf(kValues, page));
      }
      loop(0, pageTokens, sweep, [&](I32 firstToken) {
        const I32 first = (range.first + before * range.stride) * pageTokens + firstToken;
        const I32 skipped =
            select(firstToken + sweep < pageTokens, I32(0), (range.stride - 1) * pageTokens);
        const Words loaded(ahead.begin(), ahead.end());
        llvm::copy(loadForHook(pass, first + sweep + skipped, sweep), ahead.begin());

        Tiles keys = codedTiles(kKeys, sweep / kTile, page, firstToken);
        Tiles values = codedTiles(kValues, sweep / kTile, page, firstToken);
        Logits logits = scorer.score(keys);
        mask(pass, logits, loaded);
        sum_.prepareFor(logits, inPlace ? scalesOf(kValues, page) : ScaleWords());
        if (pass.hook.takesFragments()) {
          for (int b = 0; b < std::ssize(logits); ++b) {
            pass.hook.recordFragments(quad_.t + b * kQuartet, first, quad_.g, logits[b],
                                      sum_.maximum(b));
          }
        } else {
          record(pass, logits, first, std::nullopt);
        }
        sum_.add(logits, values);
      });
      if (inPlace) makeRoomForBoth(scalesOf(kKeys, pipeline.nextPage()), {});
      when(before % foldEvery == foldEvery - 1, [&] { sum_.fold(); });
    });
  }

  void writePartial(const Rows& partial) override { sum_.write(partial); }

 private:
  [[nodiscard]] Tiles codedTiles(Side side, int count, Address page, I32 firstToken) const {
    const Address table = Address::shared(shared_.levelTables[side]);
    Tiles tiles(pass_, side, count, page, firstToken, table);
    if (shared_.hasPairTable[side]) tiles.lookUpPairsIn(table);
    return tiles;
  }

  // `token` is the first token of the logit's half tile.
  void eachLogit(Logits& logits,
                 llvm::function_ref<void(I32 query, int token, F32& logit)> body) const {
    for (int b = 0; b < std::ssize(logits); ++b) {
      for (int half = 0; half < 2 * std::ssize(logits[b]); ++half) {
        body(quad_.t + b * kQuartet, 8 * half, logits[b][half / 2][half % 2]);
      }
    }
  }

  void mask(const Pass& pass, Logits& logits, const Words& loaded) const {
    if (!pass.hook.masks()) return;
    std::map<int, I32> ofRow;
    eachLogit(logits, [&](I32 query, int token, F32& logit) {
      if (!ofRow.contains(token)) {
        ofRow[token] = shuffle(loaded[token / kLanes], quad_.g + token % kLanes);
      }
      logit = select(pass.hook.sees(query, ofRow[token]), logit, kMasked);
    });
  }

  // Records the logits of the slots from `first`, or only of those among them that are in `mine`.
  void record(const Pass& pass, Logits& logits, I32 first, std::optional<Slots> mine) const {
    pass.hook.recordLogits([&](AttentionHook::Recorder recordOne) {
      eachLogit(logits, [&](I32 query, int token, F32& logit) {
        const I32 slot = first + quad_.g + token;
        when(mine ? within(slot, mine->begin, mine->end) : Bool(true),
             [&] { recordOne(query, slot, logit); });
      });
    });
  }

  // A sweep is the part of a page that is attended to without a loop, and with one update of the
  // online softmax.
  [[nodiscard]] int sweepTokens() const {
    const PageLayout& layout = pass_.layout;
    const int most = queries_.count > 8 ? 32 : 64;
    int tokens = layout.stripTokens;
    for (int more = tokens; more <= most; more += layout.stripTokens) {
      if (layout.tokens % more == 0) tokens = more;
    }
    return tokens;
  }

  const Pass& pass_;
  const Queries& queries_;
  const SharedLayout& shared_;
  Quad quad_;
  std::vector<I32> exponents_;
  WeightedSum sum_;
  bool codedValues_ = false;
};

}  // namespace

std::unique_ptr<Attention> attendOnTensorCores(const Pass& pass, const Queries& queries,
                                               const SharedLayout& shared) {
  return std::make_unique<TensorCoreAttention>(pass, queries, shared);
}

}  // namespace kvx::ir
