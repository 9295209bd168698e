#include "codegen/kernels/attention/edges.h"

namespace kvx::ir {
namespace {

struct Segment {
  Slots slots;
  bool codedKeys;
};

// Deals the segments' units to `warps` warps in turn, and gives this warp's turn for what follows.
I32 deal(const std::vector<Segment>& segments, I32 turn, int warps, Bool takesPart,
         Attention& attention) {
  const int tokens = attention.unitTokens();
  std::vector<I32> starts{0};
  for (const auto& [slots, codedKeys] : segments) {
    const I32 units = divideUp(slots.end, tokens) - slots.begin / tokens;
    starts.push_back(starts.back() + select(slots.begin < slots.end, units, I32(0)));
  }
  loop(turn, select(takesPart, starts.back(), I32(0)), warps, [&](I32 index) {
    Slots slots = segments[0].slots;
    I32 start = 0;
    Bool codedKeys = segments[0].codedKeys;
    for (std::size_t i = 1; i < segments.size(); ++i) {
      const Bool reached = index >= starts[i];
      slots = {select(reached, segments[i].slots.begin, slots.begin),
               select(reached, segments[i].slots.end, slots.end)};
      start = select(reached, starts[i], start);
      if (segments[i].codedKeys != segments[i - 1].codedKeys) codedKeys = !reached;
    }
    const I32 first = (slots.begin / tokens + index - start) * tokens;
    attention.attendUnit(
        {first, max(first, slots.begin), min(first + tokens, slots.end), codedKeys});
  });
  return (turn + warps - starts.back() % warps) % warps;
}

I32 pastFirstSlots(const Pass& pass, I32 slot) {
  return pass.layer.exactFirst > 0 ? max(slot, pass.layer.exactFirst) : slot;
}

}  // namespace

Slots firstSlots(const Pass& pass, int queries) {
  const I32 end = min(Queries::visibleTo(pass, queries - 1).end, pass.layer.exactFirst);
  return {Queries::visibleTo(pass, 0).begin, select(pass.item.isLastPiece(), end, I32(0))};
}

Slots fullPages(const Pass& pass, int queries) {
  const int tokens = pass.layout.tokens;
  const I32 begin =
      divideUp(pastFirstSlots(pass, Queries::visibleTo(pass, queries - 1).begin), tokens);
  return {begin,
          max(begin, min(pass.source.flushed(kKeys), pass.source.flushed(kValues)) / tokens)};
}

Slots pagesOfPiece(const Pass& pass, const Slots& full) {
  const Item& item = pass.item;
  const auto stretched = [&](I32 page) {
    if (!pass.layer.eviction) return page;
    const F32 ratio = toFloat(full.end) / toFloat(max(item.expectedPages, 1));
    return truncate(toFloat(page) * ratio);
  };
  return {max(stretched(item.pageBegin), full.begin),
          select(item.isLastPiece(), full.end, min(stretched(item.pageEnd), full.end))};
}

Slots segmentOf(const Pass& pass, int queries, bool codedKeys, bool codedValues) {
  Slots slots{pastFirstSlots(pass, Queries::visibleTo(pass, 0).begin),
              Queries::visibleTo(pass, queries - 1).end};
  for (const auto [side, coded] : {std::pair{kKeys, codedKeys}, {kValues, codedValues}}) {
    if (coded) {
      slots.end = min(slots.end, pass.source.flushed(side));
    } else {
      slots.begin = max(slots.begin, pass.source.flushed(side));
    }
  }
  const Item& item = pass.item;
  if (!codedKeys || !codedValues) return {slots.begin, select(item.isLastPiece(), slots.end, 0)};
  const int tokens = pass.layout.tokens;
  const Slots pages = pagesOfPiece(pass, {0, slots.end / tokens});
  return {select(item.piece == 0, slots.begin,
                 max(slots.begin, min(pages.begin, slots.end / tokens) * tokens)),
          select(item.isLastPiece(), slots.end, pages.end * tokens)};
}

void attendEdges(const Pass& pass, int queries, Attention& attention) {
  const Team& team = pass.team;
  const I32 keys = pass.source.flushed(kKeys);
  const I32 values = pass.source.flushed(kValues);
  const I32 both = min(keys, values);
  const I32 begin = pastFirstSlots(pass, Queries::visibleTo(pass, 0).begin);
  const I32 end = Queries::visibleTo(pass, queries - 1).end;
  const Slots full = fullPages(pass, queries);

  // A small step waits for its last piece, so the first piece takes the coded slots that share a
  // page with exact first ones. kvx's own planner leaves it room for them.
  const Bool isLast = pass.item.isLastPiece();
  const bool firstHelps = pass.layer.exactFirst > 0 && pass.layer.window == 0 && !pass.layer.paged;
  const Bool hasStart = firstHelps ? pass.item.piece == 0 : isLast;
  const auto upTo = [&](I32 slot, Bool isMine) {
    return firstHelps ? select(isMine, slot, I32(0)) : slot;
  };

  // Within each list, segments with coded keys come first.
  std::vector<Segment> exact;
  if (pass.layout.keys.canLead) exact.push_back({{max(begin, values), upTo(keys, isLast)}, true});
  exact.push_back({{max(begin, max(keys, values)), upTo(end, isLast)}, false});
  if (pass.layer.exactFirst > 0) exact.push_back({firstSlots(pass, queries), false});
  std::vector<Segment> coded{{{full.end * pass.layout.tokens, upTo(both, isLast)}, true}};
  if (pass.layer.window > 0 || pass.layer.exactFirst > 0) {
    coded.push_back({{begin, upTo(min(full.begin * pass.layout.tokens, both), hasStart)}, true});
  }
  if (pass.layout.values.canLead)
    coded.push_back({{max(begin, keys), upTo(values, isLast)}, false});

  // The last warp has the flush to do, and the first warps may have one page more than the others.
  const bool together = attention.takesWholeBlock();
  const int warps = together ? 1 : team.warps > 4 ? team.warps - 1 : team.warps;
  const I32 warp = together ? I32(0) : team.warp;
  const Bool takesPart = (firstHelps ? isLast | hasStart : isLast) & (warp < warps);
  const I32 next = deal(exact, max(warps - 1 - warp, 0), warps, takesPart, attention);
  attention.switchToCodedValues();
  deal(coded, next, warps, takesPart, attention);
}

}  // namespace kvx::ir
