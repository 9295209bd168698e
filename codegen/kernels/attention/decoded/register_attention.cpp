#include "codegen/kernels/attention/decoded/register_attention.h"

#include "codegen/kernels/attention/decoded/decoded_tiles.h"
#include "codegen/kernels/attention/decoded/page_parameters.h"
#include "codegen/kernels/attention/decoded/scaled_weights.h"

namespace kvx::ir {
namespace {

Address parkedQueries(const SharedLayout& shared, const QueryForm& form, bool codedKeys, I32 tile) {
  return Address::shared(tile * form.bytes() + (codedKeys ? shared.codedQueries : shared.queries));
}

// By the output, and by the logits of 64 tokens.
int heldRegisters(const LayerSpec& layer, const Schedule& schedule) {
  return schedule.queries / kTile * (roundUp(layer.values.dim, kTile) / 2 + 36);
}

// A long sweep spreads the cost of the offsets and of the softmax, but its logits need registers.
int registerSweepTokens(const LayerSpec& layer, const Schedule& schedule) {
  const int wanted = registerBudget(schedule) >= heldRegisters(layer, schedule) + 64 ? 64 : 32;
  return sweepTokensFor(PageLayout(layer), layer.dtype, wanted, 1);
}

class RegisterAttention : public Attention {
 public:
  RegisterAttention(const Pass& pass, const Schedule& schedule, const SharedLayout& shared)
      : pass_(pass),
        schedule_(schedule),
        shared_(shared),
        tiles_(schedule.queries / kTile),
        values_(pass.layout.values, pass.layer.dtype, schedule.method),
        parameters_{PageParameters(pass, kKeys), PageParameters(pass, kValues, schedule.method)},
        softmax_(pass, 0, tiles_, schedule.method) {}

  [[nodiscard]] int unitTokens() const override { return pass_.layout.stripTokens; }

  void attendUnit(const Unit& unit) override {
    const I32 firstToken = unit.first % pass_.layout.tokens;
    const Address page = pass_.source.page(unit.first / pass_.layout.tokens);
    const Sweep sweep{unit.first, unitTokens(), {unit.begin, unit.end},
                      false,      {0, 0},       loadForHook(pass_, unit.first, unitTokens())};
    const auto tilesOf = [&](Side side, bool coded) {
      DecodedTiles tiles = coded ? codedTiles(side, sweep, page, firstToken)
                                 : DecodedTiles(pass_, side, sweep.tokens / kTile);
      tiles.restrict(sweep.first, sweep.live);
      return tiles;
    };
    // As far as registers allow, every load starts before the first is waited for.
    const auto attendTo = [&](bool coded) {
      DecodedTiles keys = tilesOf(kKeys, coded);
      DecodedTiles values = tilesOf(kValues, codedValues_);
      keys.loadEarly();
      if (registerBudget(schedule_) >=
          heldRegisters(pass_.layer, schedule_) + pass_.layout.values.paddedDim / 2) {
        values.loadEarly();
      }
      std::vector<PageParameters::Destination> sides;
      if (coded) sides.push_back(destination(kKeys));
      if (codedValues_) sides.push_back(destination(kValues));
      const I32 start = unit.first - firstToken;
      PageParameters::prepare(sides, page, false, {unit.begin - start, unit.end - start});
      pass_.team.syncLanes();
      const std::vector<QueryFragments> queries = queriesFor(coded);
      const KeyProducts products = score(keys, queries, sweep, firstToken);
      add(softmax_.weigh(pass_, sweep, products, valueType(), valueGain()), values);
    };
    when(unit.codedKeys, [&] { attendTo(true); }, [&] { attendTo(false); });
    pass_.team.syncLanes();
  }

  void switchToCodedValues() override {
    codedValues_ = true;
    softmax_.rotateOutput(
        {Address::shared(pass_.team.warp * shared_.scratchBytes + shared_.scratch),
         queryStride(pass_.layout.values)});
    if (values_.scalesWeights) softmax_.startCountingInCodes();
  }

  void attendPages(PagePipeline& pipeline, const Pass& pass, const PageRange& range) override {
    const int pageTokens = pass_.layout.tokens;
    const int tokens = registerSweepTokens(pass_.layer, schedule_);
    const std::vector<QueryFragments> queries = queriesFor(true);
    pipeline.forEach(pass.source, range, [&](Address page, I32 before) {
      const auto prepare = [&](llvm::ArrayRef<PageParameters::Destination> sides) {
        PageParameters::prepare(sides, page, true, {0, pageTokens});
        pass_.team.syncLanes();
      };
      pipeline.copiesBySides() ? prepare(destination(kKeys))
                               : prepare({destination(kKeys), destination(kValues)});
      loop(0, pageTokens, tokens, [&](I32 firstToken) {
        const I32 first = (range.first + before * range.stride) * pageTokens + firstToken;
        const Slots all{0, std::numeric_limits<int>::max()};
        const Sweep sweep{first, tokens, all, true, all, loadForHook(pass, first, tokens)};
        const KeyProducts products =
            score(codedTiles(kKeys, sweep, page, firstToken), queries, sweep, firstToken);
        if (pipeline.copiesBySides()) {
          pipeline.turnToValues();
          prepare(destination(kValues));
        }
        DecodedTiles values = codedTiles(kValues, sweep, page, firstToken);
        add(softmax_.weigh(pass, sweep, products, valueType(), valueGain()), values);
      });
      if (pipeline.readsInPlace()) pass_.team.syncLanes();
    });
  }

  void writePartial(const Rows& partial) override {
    if (values_.scalesWeights) softmax_.stopCountingInCodes();
    softmax_.write(partial);
  }

 private:
  [[nodiscard]] Address prepared(Side side) const {
    return Address::shared(pass_.team.warp * shared_.workspaceBytes +
                           (shared_.workspaces + shared_.prepared[side]));
  }

  PageParameters::Destination destination(Side side) {
    return {&parameters_[side], prepared(side)};
  }

  [[nodiscard]] DecodedTiles codedTiles(Side side, const Sweep& sweep, Address page,
                                        I32 firstToken) const {
    return {pass_,
            Decoding(pass_.layout[side], pass_.layer.dtype, schedule_.method),
            side,
            sweep.tokens / kTile,
            {page, prepared(side)},
            firstToken,
            Address::shared(shared_.levelTables[side])};
  }

  [[nodiscard]] std::vector<QueryFragments> queriesFor(bool codedKeys) const {
    const QueryForm form(pass_.layout.keys, pass_.layer.dtype, codedKeys);
    std::vector<QueryFragments> queries;
    queries.reserve(tiles_);
    for (int tile = 0; tile < tiles_; ++tile) {
      queries.emplace_back(pass_.team, form, parkedQueries(shared_, form, codedKeys, tile));
    }
    return queries;
  }

  [[nodiscard]] FloatType valueType() const {
    return codedValues_ ? values_.type : pass_.layer.dtype;
  }
  [[nodiscard]] I32 valueGain() const { return codedValues_ ? parameters_[kValues].gain() : 0; }

  [[nodiscard]] KeyProducts score(const DecodedTiles& keys, llvm::ArrayRef<QueryFragments> queries,
                                  const Sweep& sweep, I32 firstToken) const {
    const TensorLayout& tensor = pass_.layout.keys;
    const QueryForm form(tensor, pass_.layer.dtype, keys.coded);
    const int runs = keys.coded ? keys.decoding().offsetRuns(sweep.tokens) : 0;
    const I32 gain = keys.coded ? parameters_[kKeys].gain() : 0;
    std::optional<LogitScales> scales;
    if (keys.coded && keys.decoding().scalesLogits) {
      scales.emplace(pass_, queries, form.mayDropTerm, prepared(kKeys) + firstToken * 2,
                     sweep.tokens, gain);
    }
    const auto multiply = [&](RowSums& sums, int firstTerm, int endTerm, bool withKeys,
                              bool withOffsets) {
      DecodedTiles tiles = keys;
      Words offsets;
      for (int c = 0; c < tensor.channelTiles; ++c) {
        if (withOffsets && c * kTile % tensor.span == 0) {
          llvm::append_range(
              offsets, offsetTokens(pass_, prepared(kKeys), firstToken, sweep.tokens, c * kTile));
        }
        RowFragments terms(tiles_);
        for (const auto [ofTile, fragments] : llvm::zip(queries, terms)) {
          for (int term = firstTerm; term < endTerm; ++term)
            fragments.push_back(ofTile.at(term, c));
        }
        for (int tile = 0; tile < tiles.count && withKeys; ++tile) {
          const std::vector<Fragment> keyTerms = tiles.terms(tile, c, gain);
          for (const auto [row, fragments] : llvm::zip(sums, terms)) {
            addTermProducts(form.type, fragments, keyTerms, &row[2UL * tile]);
          }
        }
        for (int tile = 0; tile < tiles_ && withOffsets; ++tile) {
          for (const Fragment& query : terms[tile]) {
            sums[tile].back() =
                mma(form.type, query, {offsets[2 * c], offsets[2 * c + 1]}, sums[tile].back());
          }
        }
      }
    };
    RowSums sums(tiles_, std::vector(sweep.tokens / 8 + (runs > 0 ? 1 : 0), zeros()));
    if (form.mayDropTerm) {
      const Bool forKeys = scales.value().needsSecondTerm();
      const Bool forMeans =
          runs > 0 ? scales.value().meansNeedSecondTerm(pass_, prepared(kKeys)) : Bool(false);
      sums = changedIf(forKeys | forMeans, sums, [&](RowSums& all) {
        multiply(all, 1, 2, /*withKeys=*/false, runs > 0);
        all = changedIf(forKeys, all,
                        [&](RowSums& more) { multiply(more, 1, 2, true, /*withOffsets=*/false); });
      });
    }
    multiply(sums, 0, form.mayDropTerm ? 1 : form.terms, true, runs > 0);
    return {sums, queries, gain, runs, scales};
  }

  void add(const RowFragments& weights, DecodedTiles& values) {
    if (codedValues_ && values_.scalesWeights) return addByScaledWeights(weights, values, softmax_);
    RowSums sums = softmax_.output();
    for (int tile = 0; tile < values.count; ++tile) {
      for (int c = 0; c < pass_.layout.values.channelTiles; ++c) {
        const Fragment fragment = values.terms(tile, c, valueGain())[0];
        for (const auto [row, ofTile] : llvm::zip(sums, weights)) {
          addProducts(valueType(), ofTile[tile], fragment, &row[2UL * c]);
        }
      }
    }
    softmax_.setOutput(sums);
  }

  const Pass& pass_;
  const Schedule& schedule_;
  const SharedLayout& shared_;
  int tiles_;  // of 16 queries
  Decoding values_;
  std::array<PageParameters, 2> parameters_;
  RowSoftmax softmax_;
  bool codedValues_ = false;
};

}  // namespace

bool copiesBySides(const LayerSpec& layer, const Target& target, const Schedule& schedule) {
  return schedule.method == Method::Registers && schedule.stages == 1 &&
         target.pageCopy != PageCopy::None &&
         registerSweepTokens(layer, schedule) == PageLayout(layer).tokens;
}

void stageQueryFragments(const KernelContext& context, const Item& item, const Schedule& schedule,
                         const SharedLayout& shared, Address scratch) {
  std::vector<QueryFragments::Parking> parkings;
  for (const bool coded : {true, false}) {
    if (!coded && shared.queries == shared.codedQueries) continue;
    const QueryForm form(context.layout.keys, context.layer.dtype, coded);
    parkings.push_back({form, parkedQueries(shared, form, coded, 0)});
  }
  loop(context.team.warp, schedule.queries / 8, context.team.warps,
       [&](I32 octet) { QueryFragments::parkEight(context, item, octet, parkings, scratch); });
}

std::unique_ptr<Attention> attendInRegisters(const Pass& pass, const Schedule& schedule,
                                             const SharedLayout& shared) {
  return std::make_unique<RegisterAttention>(pass, schedule, shared);
}

}  // namespace kvx::ir
