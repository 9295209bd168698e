// Attention for heads too wide for one warp's registers, and for latents. A thread block takes one
// page at a time, of which each warp decodes a slice of the channels. The warps add up their parts
// of the logits in shared memory, all come to the same weights, and each sums its slice of the
// values.
#include "codegen/kernels/attention/block_attention.h"
#include "codegen/kernels/attention/decoded/decoded_tiles.h"
#include "codegen/kernels/attention/decoded/page_parameters.h"
#include "codegen/kernels/attention/decoded/row_softmax.h"
#include "codegen/kernels/attention/decoded/slice_queries.h"
#include "codegen/kernels/attention/edges.h"

namespace kvx::ir {
namespace {

// A sweep's tokens, and where they lie.
struct Tokens {
  Sweep sweep;
  Address page;
  I32 firstInPage;
  bool isEdge;
};

class SliceAttention : public Attention {
 public:
  SliceAttention(const Pass& pass, const ChannelSlices& slices, const SharedLayout& shared)
      : pass_(pass),
        team_(pass.team),
        slices_(slices),
        shared_(shared),
        common_(Address::shared(shared.workspaces + slices.common)),
        own_(Address::shared(team_.warp * slices.ownBytes + (shared.workspaces + slices.own))),
        parameters_{PageParameters(pass, kKeys), PageParameters(pass, kValues)},
        softmax_(pass, 0, 1, Method::Channels) {
    stageSliceQueries(pass, pass.item, slices, common_, own_);
  }

  [[nodiscard]] int unitTokens() const override { return pass_.layout.stripTokens; }
  [[nodiscard]] bool takesWholeBlock() const override { return true; }

  void attendUnit(const Unit& unit) override {
    const Tokens tokens{{unit.first,
                         unitTokens(),
                         {unit.begin, unit.end},
                         false,
                         {0, 0},
                         loadForHook(pass_, unit.first, unitTokens())},
                        pass_.source.page(unit.first / pass_.layout.tokens),
                        unit.first % pass_.layout.tokens,
                        true};
    const auto attendTo = [&](bool codedKeys) {
      std::vector<PageParameters::Destination> sides;
      if (codedKeys) sides.push_back(destination(kKeys));
      if (codedValues_) sides.push_back(destination(kValues));
      const I32 start = unit.first - tokens.firstInPage;
      PageParameters::prepare(sides, tokens.page, false, {unit.begin - start, unit.end - start});
      team_.syncLanes();
      attend(pass_, tokens, codedKeys, parkedQueries(codedKeys));
    };
    when(unit.codedKeys, [&] { attendTo(true); }, [&] { attendTo(false); });
  }

  void switchToCodedValues() override {
    codedValues_ = true;
    const Rows rows{common_, queryStride(pass_.layout.values)};
    softmax_.rotateSlices(rows, [&] { rotateTogether(pass_.layout.values, team_, rows); });
  }

  void attendPages(PagePipeline& pipeline, const Pass& pass, const PageRange& range) override {
    const int pageTokens = pass_.layout.tokens;
    std::vector<QueryFragments> queries = parkedQueries(true);
    for (QueryFragments& ofSide : queries) ofSide.unpark();
    pipeline.forEach(pass.source, range, [&](Address page, I32 before) {
      PageParameters::prepare({destination(kKeys), destination(kValues)}, page, true,
                              {0, pageTokens});
      team_.syncLanes();
      loop(0, pageTokens, slices_.tokens, [&](I32 firstInPage) {
        const I32 first = (range.first + before) * pageTokens + firstInPage;
        const Slots all{0, std::numeric_limits<int>::max()};
        const Sweep sweep{
            first, slices_.tokens, all, true, all, loadForHook(pass, first, slices_.tokens)};
        attend(pass, {sweep, page, firstInPage, false}, true, queries);
      });
    });
  }

  void writePartial(const Rows& partial) override {
    syncShared();
    softmax_.write(partial);
  }

 private:
  PageParameters::Destination destination(Side side) {
    return {&parameters_[side], own_ + slices_.prepared[side]};
  }

  // By side.
  [[nodiscard]] std::vector<QueryFragments> parkedQueries(bool codedKeys) const {
    std::vector<QueryFragments> queries;
    for (const Side side : slices_.scored) {
      const bool coded = side == kKeys ? codedKeys : codedValues_;
      queries.emplace_back(team_, slices_.form(side, coded), own_ + slices_.parkedAt(side, coded));
    }
    return queries;
  }

  [[nodiscard]] DecodedTiles tilesOf(Side side, const Tokens& tokens, bool coded) const {
    const int count = tokens.sweep.tokens / kTile;
    Decoding decoding(pass_.layout[side], pass_.layer.dtype);
    if (slices_.scoresLatentExactly) decoding.terms = decoding.exactTerms;
    DecodedTiles tiles =
        coded ? DecodedTiles(pass_, decoding, side, count,
                             {tokens.page, own_ + slices_.prepared[side]}, tokens.firstInPage,
                             Address::shared(shared_.levelTables[side]))
              : DecodedTiles(pass_, side, count);
    if (slices_.areAlike[side]) tiles.takeSlice(team_.warp, slices_.tiles[side]);
    if (tokens.isEdge) tiles.restrict(tokens.sweep.first, tokens.sweep.live);
    return tiles;
  }

  [[nodiscard]] FloatType valueType() const { return slices_.form(kValues, codedValues_).type; }
  [[nodiscard]] I32 gainOf(Side side, bool coded) const {
    return coded ? parameters_[side].gain() : 0;
  }

  // Slices that are alike all count as the first. Otherwise each warp has code of its own, which is
  // slow to fetch.
  void forOwnSlice(Side side, llvm::function_ref<void(int slice)> body, int first = 0) const {
    if (slices_.areAlike[side] || first == team_.warps - 1) return body(first);
    when(team_.warp == first, [&] { body(first); }, [&] { forOwnSlice(side, body, first + 1); });
  }

  [[nodiscard]] KeyProducts multiplyKeys(int slice, const Tokens& tokens, bool coded,
                                         const QueryFragments& queries) const {
    const TensorLayout& tensor = pass_.layout.keys;
    const QueryForm& form = slices_.form(kKeys, coded);
    const int count = tokens.sweep.tokens;
    const int runs = coded ? Decoding(tensor, pass_.layer.dtype).offsetRuns(count) : 0;
    DecodedTiles keys = tilesOf(kKeys, tokens, coded);
    std::vector sums(count / 8 + (runs > 0 ? 1 : 0), zeros());
    Words offsets;
    const int first = slice * form.channelTiles;
    const I32 start = slices_.areAlike[kKeys] ? team_.warp * form.channelTiles : I32(0);
    for (int c = first; c < std::min(first + form.channelTiles, tensor.channelTiles); ++c) {
      const int inSpan = c % (tensor.span / kTile);
      if (runs > 0 && (inSpan == 0 || c == first)) {
        offsets = offsetTokens(pass_, own_ + slices_.prepared[kKeys], tokens.firstInPage, count,
                               (start + (c - inSpan)) * kTile);
      }
      std::vector<Fragment> terms(form.terms);
      for (int term = 0; term < form.terms; ++term) terms[term] = queries.at(term, c - first);
      for (int tile = 0; tile < keys.count; ++tile) {
        addTermProducts(form.type, terms, keys.terms(tile, c, gainOf(kKeys, coded)),
                        &sums[2UL * tile]);
      }
      for (const Fragment& query : llvm::ArrayRef(terms).take_front(runs > 0 ? form.terms : 0)) {
        sums.back() =
            mma(form.type, query, {offsets[2 * inSpan], offsets[2 * inSpan + 1]}, sums.back());
      }
    }
    std::optional<LogitScales> scales;
    if (coded && keys.decoding().scalesLogits) {
      scales.emplace(pass_, queries, form.mayDropTerm,
                     own_ + slices_.prepared[kKeys] + tokens.firstInPage * 2, count,
                     gainOf(kKeys, coded));
    }
    return {{sums}, queries, gainOf(kKeys, coded), runs, scales};
  }

  // By tile of tokens, and then of the slice's channels. `take` also gets the further terms.
  RowFragments decodeValues(
      int slice, const Tokens& tokens,
      llvm::function_ref<void(int tile, int channelTile, llvm::ArrayRef<Fragment>)> take = {})
      const {
    DecodedTiles values = tilesOf(kValues, tokens, codedValues_);
    RowFragments fragments(values.count);
    const int first = slice * slices_.tiles[kValues];
    for (int tile = 0; tile < values.count; ++tile) {
      for (int c = 0; c < slices_.tiles[kValues]; ++c) {
        const auto terms = values.terms(tile, first + c, gainOf(kValues, codedValues_));
        fragments[tile].push_back(terms[0]);
        if (take) take(tile, c, terms);
      }
    }
    return fragments;
  }

  // Returns the slice's latents, and its part of the logits. Transposed, a fragment of values is
  // one of keys.
  [[nodiscard]] std::pair<RowFragments, KeyProducts> multiplyLatents(
      int slice, const Tokens& tokens, const QueryFragments& queries) const {
    const QueryForm& form = slices_.form(kValues, codedValues_);
    std::vector sums(tokens.sweep.tokens / 8, zeros());
    const RowFragments latents =
        decodeValues(slice, tokens, [&](int tile, int c, llvm::ArrayRef<Fragment> terms) {
          std::vector<Fragment> ofQuery(form.terms), asKeys;
          for (int term = 0; term < form.terms; ++term) ofQuery[term] = queries.at(term, c);
          for (const Fragment& f : terms)
            asKeys.push_back({transpose(f[0]), transpose(f[2]), transpose(f[1]), transpose(f[3])});
          addTermProducts(form.type, ofQuery, asKeys, &sums[2UL * tile]);
        });
    return {latents, {{sums}, queries, gainOf(kValues, codedValues_), 0, std::nullopt}};
  }

  void addValues(const std::vector<Fragment>& weights, const RowFragments& values) {
    RowSums sums = softmax_.output();
    for (const auto [ofTile, fragments] : llvm::zip(weights, values)) {
      for (const auto [c, fragment] : llvm::enumerate(fragments)) {
        addProducts(valueType(), ofTile, fragment, &sums[0][2 * c]);
      }
    }
    softmax_.setOutput(sums);
  }

  // Every warp adds in the same order, so that all get the same bits.
  [[nodiscard]] std::vector<F32> sumOverWarps(const std::vector<Var<F32>>& mine) const {
    constexpr int kVector = 4;
    const int count = static_cast<int>(mine.size());
    const auto at = [&](I32 warp, int first) {
      return common_ + (warp * (count * kLanes * 4) + team_.lane * (kVector * 4)) +
             first * kLanes * 4;
    };
    for (int first = 0; first < count; first += kVector) {
      storeFloats(at(team_.warp, first), {mine.begin() + first, mine.begin() + first + kVector});
    }
    syncShared();
    std::vector<F32> sums;
    for (int first = 0; first < count; first += kVector) {
      std::vector<F32> vector = loadFloats(at(0, first), kVector);
      for (int warp = 1; warp < team_.warps; ++warp) {
        for (const auto [sum, part] : llvm::zip(vector, loadFloats(at(warp, first), kVector))) {
          sum = sum + part;
        }
      }
      llvm::append_range(sums, vector);
    }
    return sums;
  }

  void attend(const Pass& pass, const Tokens& tokens, bool codedKeys,
              llvm::ArrayRef<QueryFragments> queries) {
    const Sweep& sweep = tokens.sweep;
    const bool isLatent = pass_.layer.isLatent;
    std::vector parts(sweep.tokens / 2, Var<F32>(0.0F));
    // A latent is decoded once, and waits in registers for its weights.
    std::vector held(isLatent ? sweep.tokens / kTile : 0,
                     std::vector(slices_.tiles[kValues], std::vector(4, Var<I32>(0))));
    forOwnSlice(kKeys, [&](int slice) {
      const KeyProducts products = multiplyKeys(slice, tokens, codedKeys, queries[kKeys]);
      llvm::copy(softmax_.scaled(pass, sweep, products), parts.begin());
    });
    if (isLatent) {
      forOwnSlice(kValues, [&](int slice) {
        const auto [latents, products] = multiplyLatents(slice, tokens, queries[kValues]);
        for (const auto [part, more] : llvm::zip(parts, softmax_.scaled(pass, sweep, products))) {
          part = part + more;
        }
        for (const auto [to, from] : llvm::zip(held, latents)) {
          for (const auto [words, fragment] : llvm::zip(to, from))
            llvm::copy(fragment, words.begin());
        }
      });
    }
    RowFragments latents(held.size());
    for (const auto [to, from] : llvm::zip(latents, held)) {
      for (const auto& words : from) to.push_back({words[0], words[1], words[2], words[3]});
    }
    const RowFragments weights = softmax_.weigh(pass, sweep, sumOverWarps(parts), valueType(),
                                                gainOf(kValues, codedValues_));
    if (isLatent) {
      addValues(weights[0], latents);
    } else {
      forOwnSlice(kValues, [&](int slice) { addValues(weights[0], decodeValues(slice, tokens)); });
    }
    syncShared();  // the logits and the page may now be replaced
  }

  const Pass& pass_;
  const Team& team_;
  const ChannelSlices& slices_;
  const SharedLayout& shared_;
  Address common_, own_;
  std::array<PageParameters, 2> parameters_;
  RowSoftmax softmax_;
  bool codedValues_ = false;
};

class ChannelAttention : public BlockAttention {
 public:
  ChannelAttention(const KernelContext& context, const Schedule& schedule,
                   const SharedLayout& shared, Access access)
      : shared_(shared),
        slices_(context.layer, schedule),
        workspaces_(Address::shared(shared.workspaces)),
        pipeline_(context, schedule.stages, PagePipeline::Mode::ForBlock, access, workspaces_,
                  Address::shared(shared.mbarriers)) {}

  void start(const Pass& pass) override {
    const PageRange range = pagesOf(pass);
    pipeline_.lookUp(pass.source, range.first, range.stride);
    pipeline_.start(range);
  }

  void attend(NewPass newPass) override {
    const Pass& now = newPass();
    SliceAttention attention(now, slices_, shared_);
    attendEdges(now, kTile, attention);
    const Pass& later = newPass();
    attention.attendPages(pipeline_, later, pagesOf(later));
    attention.writePartial({workspaces_, queryStride(now.layout.values)});
  }

 private:
  static PageRange pagesOf(const Pass& pass) {
    const Slots pages = pagesOfPiece(pass, fullPages(pass, kTile));
    return {pages.begin, pages.end, 1};
  }

  const SharedLayout& shared_;
  const ChannelSlices slices_;
  const Address workspaces_;
  PagePipeline pipeline_;
};

}  // namespace

std::unique_ptr<BlockAttention> attendByChannels(const KernelContext& context,
                                                 const Schedule& schedule,
                                                 const SharedLayout& shared, Access access) {
  return std::make_unique<ChannelAttention>(context, schedule, shared, access);
}

}  // namespace kvx::ir
