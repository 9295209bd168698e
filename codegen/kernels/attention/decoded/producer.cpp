#include "codegen/kernels/attention/decoded/producer.h"

#include "codegen/kernels/source/page_pipeline.h"

namespace kvx::ir {

Producer::Producer(const KernelContext& context, const SharedLayout& shared, Access access,
                   SweepQueue& queue)
    : context_(context),
      team_(context.team),
      shared_(shared),
      queue_(queue),
      sweeps_(queue.sweeps),
      access_(access),
      bulk_(team_.target.pageCopy == PageCopy::Bulk),
      landed_(queue.otherMbarriers()),
      stage_(queue.schedule.stages) {
  when(team_.thread < stage_.size,
       [&] { mbarrierInit(landed_ + team_.thread * 8, bulk_ ? sweeps_.pages : kLanes); });
}

void Producer::produce(const SweptSegment& segment, Parameters& parameters) {
  if (!segment.coded[kKeys] && !segment.coded[kValues]) {
    return loop(0, segment.count, 1, [&](I32 sweep) {
      queue_.awaitFree();
      decodeSweep(segment, sweep, 0, parameters);
      queue_.publish();
    });
  }
  const Bool fetches = team_.warp == 0;
  Var<I64> nextPages = I64(0);
  when(fetches, [&] {
    std::vector<I64> pages;
    for (int sweep = 0; sweep <= stage_.size; ++sweep) pages.push_back(lookUp(segment, sweep));
    if (bulk_) copyFence();
    for (int sweep = 0; sweep < stage_.size; ++sweep) {
      when(sweep < segment.count,
           [&] { fetch((stage_.index + sweep) % stage_.size, pages[sweep]); });
    }
    nextPages = pages.back();
  });
  mbarrierWait(landed_ + stage_.index * 8, stage_.parity);

  // While they decode a sweep, the producers together prepare the next. If that one is not whole or
  // needs a lower gain, as the first may, it is prepared again.
  const I32 lastWhole = segment.slots.end - sweeps_.pages * context_.layout.tokens;
  Var<Bool> isPrepared = false;
  loop(0, segment.count, 1, [&](I32 sweep) {
    when(!isPrepared, [&] { prepareAlone(segment, sweep, parameters); });
    const I32 stage = stage_.index;
    stage_.advance();
    const I32 next = sweep + 1;
    when(next < segment.count, [&] { mbarrierWait(landed_ + stage_.index * 8, stage_.parity); });
    queue_.awaitFree();
    std::array<std::vector<PageParameters::Vector>, 2> shares;
    for (const Side side : {kKeys, kValues}) {
      if (!segment.coded[side]) continue;
      shares[side] = parameters[side].loadShare(pagesIn(stage_.index), kProducerWarps * kLanes);
    }
    decodeSweep(segment, sweep, stage, parameters);
    const I32 start = segment.firstSlot(next) - firstToken(segment, next);
    Bool fails = !within(start, segment.slots.begin, lastWhole + 1);
    for (const Side side : {kKeys, kValues}) {
      fails =
          fails | parameters[side].storeShare(shares[side], prepared(next, sweeps_.prepared[side]));
    }
    queue_.publish();
    // The warp's own vote shows the driver's compiler that its lanes agree.
    isPrepared = !anyLane(anyOfFirstWarpgroup(fails));
    const I32 later = sweep + stage_.size;
    when(fetches & (later < segment.count), [&] {
      fetch(stage, nextPages);
      nextPages = lookUp(segment, later + 1);
    });
  });
}

// Where a sweep starts in its first page.
I32 Producer::firstToken(const SweptSegment& segment, I32 sweep) const {
  const int pageTokens = context_.layout.tokens;
  return sweeps_.tokens < pageTokens ? segment.firstSlot(sweep) % pageTokens : I32(0);
}

Address Producer::page(I32 stage, I32 index) const {
  return queue_.at((stage * sweeps_.pages + index) * context_.layout.bytes + sweeps_.stages);
}

Address Producer::prepared(I32 sweep, int byte) const {
  return queue_.at(sweep % 2 * sweeps_.preparedBytes + byte);
}

// Lane i gets the address of the sweep's page i. Pages past the segment's end repeat its last.
I64 Producer::lookUp(const SweptSegment& segment, I32 sweep) const {
  const int pageTokens = context_.layout.tokens;
  return segment.pass.source.page(min(segment.firstSlot(sweep) / pageTokens + team_.lane,
                                      (segment.slots.end - 1) / pageTokens));
}

void Producer::fetch(I32 stage, I64 pages) const {
  const int bytes = context_.layout.bytes;
  const Address mbarrier = landed_ + stage * 8;
  if (bulk_) {
    when(team_.lane < sweeps_.pages,
         [&] { copyBulk(page(stage, team_.lane), pages, bytes, mbarrier, access_); });
    return;
  }
  for (int i = 0; i < sweeps_.pages; ++i) {
    copyByLanes(team_, page(stage, i), shuffle(pages, i), bytes);
  }
  copyArrive(mbarrier);
}

std::vector<Address> Producer::pagesIn(I32 stage) const {
  std::vector<Address> pages(sweeps_.pages);
  for (int i = 0; i < sweeps_.pages; ++i) pages[i] = page(stage, i);
  return pages;
}

// Every warp looks at all the scales, and so all come to the same gains.
void Producer::prepareAlone(const SweptSegment& segment, I32 sweep, Parameters& parameters) const {
  const I32 start = segment.firstSlot(sweep) - firstToken(segment, sweep);
  for (const Side side : {kKeys, kValues}) {
    if (!segment.coded[side]) continue;
    PageParameters::prepare(
        {{&parameters[side], prepared(sweep, sweeps_.prepared[side])}}, pagesIn(stage_.index),
        false, {segment.slots.begin - start, segment.slots.end - start}, team_.warp == 0);
  }
  anyOfFirstWarpgroup(false);
}

Producer::Strip Producer::stripOf(const SweptSegment& segment, Side side, I32 sweep, I32 stage,
                                  I32 index) const {
  const Pass& pass = segment.pass;
  const Decoding decoding(pass.layout[side], pass.layer.dtype);
  const int tokens = segment.coded[side] ? pass.layout[side].stripTokens : kTile;
  const I32 token = firstToken(segment, sweep) + index * tokens;
  const I32 nth = sweeps_.pages > 1 ? token / pass.layout.tokens : I32(0);
  const PreparedPage from{page(stage, nth),
                          prepared(sweep, sweeps_.prepared[side]) + nth * decoding.preparedBytes};
  DecodedTiles tiles = segment.coded[side]
                           ? DecodedTiles(pass, decoding, side, tokens / kTile, from,
                                          token - nth * pass.layout.tokens,
                                          Address::shared(shared_.levelTables[side]))
                           : DecodedTiles(pass, side, 1);
  tiles.restrict(segment.firstSlot(sweep) + index * tokens, segment.slots);
  return {side, index * (tokens / kTile), tiles};
}

void Producer::decodeSweep(const SweptSegment& segment, I32 sweep, I32 stage,
                           const Parameters& parameters) const {
  const TensorLayout& keys = context_.layout.keys;
  const Decoding decoding(keys, context_.layer.dtype);
  const bool hasOffsets = segment.coded[kKeys] && decoding.keepsOffsetsApart;
  const int spans = hasOffsets ? keys.paddedDim / keys.span : 0;
  std::vector<Words> offsets;
  for (int first = 0; first < spans; first += kProducerWarps) {
    offsets.push_back(offsetTokens(context_, prepared(sweep, sweeps_.prepared[kKeys]),
                                   firstToken(segment, sweep), sweeps_.tokens,
                                   min(team_.warp + first, spans - 1) * keys.span));
  }

  // A thread passes on two of the scales.
  const bool passesScales = segment.coded[kKeys] && decoding.scalesLogits;
  const I32 paired = min(team_.thread * 2, sweeps_.tokens - 2);
  I32 scales;
  if (passesScales) {
    const I32 token = firstToken(segment, sweep) + paired;
    const int pageTokens = context_.layout.tokens;
    scales = loadWord(prepared(sweep, sweeps_.prepared[kKeys]) +
                      (token / pageTokens * decoding.preparedBytes + token % pageTokens * 2));
  }

  constexpr int kRegistersForExactRows = 104;
  std::vector<Strip> ofEveryWarp;
  for (const Side side : {kKeys, kValues}) {
    const int strips =
        sweeps_.tokens / (segment.coded[side] ? context_.layout[side].stripTokens : kTile);
    if (strips % kProducerWarps != 0) {
      loop((team_.warp + 2 * side) % kProducerWarps, strips, kProducerWarps,
           [&](I32 index) { decode({stripOf(segment, side, sweep, stage, index)}, parameters); });
      continue;
    }
    // The driver's compiler would start all loads of exact rows at once, whatever the registers.
    if (side == kValues && !segment.coded[kKeys] && !segment.coded[kValues] &&
        sweeps_.producerRegisters < kRegistersForExactRows) {
      decode(std::exchange(ofEveryWarp, {}), parameters);
      team_.syncLanes();
    }
    for (int first = 0; first < strips; first += kProducerWarps) {
      ofEveryWarp.push_back(stripOf(segment, side, sweep, stage, team_.warp + first));
    }
  }
  decode(std::move(ofEveryWarp), parameters);

  for (int first = 0; first < spans; first += kProducerWarps) {
    const I32 span = team_.warp + first;
    when(first + kProducerWarps <= spans ? Bool(true) : span < spans, [&] {
      for (const auto [i, pair] : llvm::enumerate(offsets[first / kProducerWarps])) {
        queue_.buffer(kKeys).store(sweeps_.tokens / kTile,
                                   span * (keys.span / 8) + static_cast<int>(i), pair);
      }
    });
  }
  when(passesScales ? paired == team_.thread * 2 : Bool(false),
       [&] { store(queue_.keyScales() + paired * 2, scales); });
  when(team_.thread == 0,
       [&] { storeWords(queue_.gains(), {parameters[kKeys].gain(), parameters[kValues].gain()}); });
}

// The driver's compiler lets no load pass a store, so loads are made some fragments ahead.
void Producer::decode(std::vector<Strip> strips, const Parameters& parameters) const {
  constexpr int kAhead = 6;
  std::vector<std::tuple<Strip*, int, int>> fragments;
  for (Strip& strip : strips) {
    for (int tile = 0; tile < strip.tiles.count; ++tile) {
      for (int c = 0; c < strip.tiles.tensor.channelTiles; ++c)
        fragments.emplace_back(&strip, tile, c);
    }
  }
  for (int i = -kAhead; i < std::ssize(fragments); ++i) {
    if (i + kAhead < std::ssize(fragments)) {
      const auto [strip, tile, c] = fragments[i + kAhead];
      strip->tiles.loadEarly(tile, c);
    }
    if (i < 0) continue;
    const auto [strip, tile, c] = fragments[i];
    const OperandBuffer to = queue_.buffer(strip->side);
    int depth = c;
    for (const Fragment& term : strip->tiles.terms(tile, c, parameters[strip->side].gain())) {
      if (strip->side == kKeys) {
        to.store(strip->first + tile, depth, term);
      } else {
        to.store(c, strip->first + tile, term);
      }
      depth += strip->tiles.tensor.channelTiles;
    }
  }
}

}  // namespace kvx::ir
