#include "runtime/cache/export_check.h"

#include <algorithm>

#include "runtime/cache/export_format.h"

namespace kvx::runtime {
namespace {

void checkSide(const ClassLayout& layout, const kvx_abi_header& header, int side) {
  const kvx_abi_tensor& tensor = layout.abi.tensors[side];
  const std::uint32_t flushed = header.flushed[side];
  const std::uint32_t unit = layout.policy ? tensor.group_tokens : layout.flushUnit(side);
  const std::uint32_t longest = layout.hasRing(side) ? layout.ringTokens(side) - layout.maxDrop : 0;
  requireSound(flushed <= header.length && header.length - flushed <= longest &&
                   flushed % unit == 0 &&
                   (!tensor.never_leads || flushed <= header.flushed[1 - side]),
               "a head stream of ", header.length, " slots cannot have flushed ", flushed);
  const std::uint32_t settled = header.settled[side];
  if (layout.policy) {
    // It counts down with the slots that are removed, even below zero.
    const std::int64_t signedSettled = static_cast<std::int32_t>(settled);
    requireSound(signedSettled <= header.length && -signedSettled <= header.removed_slots &&
                     signedSettled % unit == 0,
                 "a head stream of ", header.length, " slots cannot have settled ", signedSettled);
  } else {
    requireSound(flushed >= layout.flushed(side, header.length) && settled <= flushed &&
                     settled >= excess(header.length, layout.ringTokens(side)),
                 "the ring of a head stream of ", header.length, " slots cannot start at ",
                 settled);
  }
}

std::vector<std::int32_t> liveAmong(std::span<const std::int32_t> words) {
  std::vector<std::int32_t> live;
  std::ranges::copy_if(words, std::back_inserter(live),
                       [](std::int32_t word) { return word >= 0; });
  return live;
}

// Gives the live tokens.
std::vector<std::int32_t> checkLedger(const kvx_abi_header& header,
                                      std::span<const std::int32_t> words,
                                      std::uint32_t droppable) {
  std::vector<std::int32_t> live = liveAmong(words);
  requireSound(std::ranges::is_sorted(words, {}, positionIn) &&
                   std::ranges::adjacent_find(live) == live.end() &&
                   (words.empty() || positionIn(words.back()) < header.position),
               "a head stream's positions are out of order");
  requireSound(words.size() - live.size() == header.holes, "a head stream has ",
               words.size() - live.size(), " holes, not ", header.holes);
  const std::int64_t settled = std::max({static_cast<std::int32_t>(header.settled[0]),
                                         static_cast<std::int32_t>(header.settled[1]), 0});
  requireSound(
      settled + droppable <= header.length && liveAmong(words.last(droppable)).size() == droppable,
      "a head stream lacks the ", droppable, " newest tokens that a drop may remove");
  return live;
}

void checkUnderPolicy(const Layers& layers, const Sequence& sequence, const HeadStreams& streams,
                      const Positions& positions) {
  const std::uint32_t scope = layers.policy()->abi.scope;
  const std::uint32_t droppable = sequence.length - sequence.shortestExact(layers.maxDrop());
  for (const Layer& layer : layers.all()) {
    const ClassLayout& layout = layers.classOf(layer).layout();
    const auto& ledgers = positions[layer.inCache];
    for (std::size_t head = 0; head < ledgers.size(); ++head) {
      const auto live = checkLedger(streams[layer.inCache][head].header, ledgers[head], droppable);
      const auto oldest = static_cast<std::int32_t>(layout.beforeWindow(sequence.length));
      requireSound(live.end() - std::ranges::lower_bound(live, oldest) <=
                       sequence.pages->mostLive(layer, {sequence.length}),
                   "layer ", layer.number, " has more live tokens than its policy can have left");
      requireSound((scope != KVX_ABI_ONE_SET_PER_LAYER || ledgers[head] == ledgers[0]) &&
                       (scope != KVX_ABI_ONE_SET || live == liveAmong(positions[0][0])),
                   "heads that keep one set have different tokens");
    }
  }
}

// The host keeps one state for all the head streams of a class.
void checkWithoutPolicy(const Layers& layers, const HeadStreams& streams) {
  std::vector<const kvx_abi_header*> firstOfClass(layers.classes.size());
  for (const Layer& layer : layers.all()) {
    const kvx_abi_header*& first = firstOfClass[layer.layerClass];
    for (const HeadStream& stream : streams[layer.inCache]) {
      if (!first) first = &stream.header;
      requireSound(std::memcmp(first, &stream.header, sizeof *first) == 0,
                   "layers that are alike have different counts");
    }
  }
}

}  // namespace

void checkCounts(const ClassLayout& layout, const kvx_abi_header& header) {
  const bool isPossible =
      layout.policy ? header.length <= header.position && header.removed_slots < kMaxLength &&
                          header.removed_slots % layout.abi.page_tokens == 0 &&
                          header.later_steps <= kMaxLength
                    : header.length == header.position &&
                          (header.holes | header.removed_slots | header.later_steps) == 0;
  requireSound(isPossible, "a head stream's counts do not fit its ", header.position, " tokens");
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) checkSide(layout, header, side);
}

void checkStreams(const Layers& layers, const Sequence& sequence, const HeadStreams& streams,
                  const Positions& positions) {
  if (streams.empty()) return;
  if (layers.policy()) {
    checkUnderPolicy(layers, sequence, streams, positions);
  } else {
    checkWithoutPolicy(layers, streams);
  }
}

}  // namespace kvx::runtime
