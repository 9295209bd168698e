#include "runtime/cache/rewind_ledgers.h"

#include <algorithm>

#include "runtime/cache/rewind.h"
#include "runtime/memory/transfers.h"

namespace kvx::runtime {
namespace {

// Those of all the head streams, one after another.
std::vector<std::int32_t> downloadPositions(const CacheResources& cache, const HeadStreams& streams,
                                            kvx_stream stream) {
  std::vector<Piece> pieces;
  for (const std::vector<HeadStream>& heads : streams) {
    for (const HeadStream& head : heads) {
      pieces.push_back({head.ledger, head.header.length * sizeof(std::int32_t)});
    }
  }
  std::vector<std::int32_t> words(bytesOf(pieces) / sizeof(std::int32_t));
  download(pieces, std::as_writable_bytes(std::span(words)), cache.driver, cache.staging, stream);
  return words;
}

// Gives the slots at which the reopened ones end.
BySide cutHeader(const ClassLayout& layout, std::span<const std::int32_t> words, std::uint32_t kept,
                 kvx_abi_header& header) {
  words = {words.begin(), std::ranges::lower_bound(words, kept, {}, positionIn)};
  header.length = words.size();
  header.holes = std::ranges::count_if(words, [](std::int32_t word) { return word < 0; });
  header.position = header.seen = kept;
  const BySide before = std::to_array(header.flushed);
  const BySide flushed = flushedWithin(layout, before, {header.length, header.length});
  std::ranges::copy(flushed, header.flushed);
  std::ranges::copy(flushed, header.settled);
  return {std::min(before[0], header.length), std::min(before[1], header.length)};
}

}  // namespace

void rewindLedgers(const CacheResources& cache, const PageOwner& pages, HeadStreams streams,
                   std::uint32_t kept, kvx_stream stream) {
  const std::vector<std::int32_t> positions = downloadPositions(cache, streams, stream);
  std::span words(positions);
  std::vector<std::pair<const LayerClass*, kvx_abi_read_args>> reopenings;
  Edits edits(cache.staging);
  for (const Layer& layer : cache.layers.all()) {
    const LayerClass& layerClass = cache.layers.classOf(layer);
    for (std::uint32_t head = 0; head < layerClass.layout().kvHeads; ++head) {
      HeadStream& each = streams[layer.inCache][head];
      const std::span own = words.first(each.header.length);
      words = words.subspan(own.size());
      const BySide end = cutHeader(layerClass.layout(), own, kept, each.header);
      edits.write(each.record, std::span(&each.header, 1));
      kvx_abi_read_args arguments{};
      if (!setReopenedSlots(std::to_array(each.header.flushed), end, arguments)) continue;
      pages.locate(layer, head, 0, arguments);
      reopenings.emplace_back(&layerClass, arguments);
    }
  }
  // The kernel decodes what the old header says is flushed.
  for (const auto& [layerClass, arguments] : reopenings) layerClass->launchRead(arguments, stream);
  edits.submit(stream);
}

}  // namespace kvx::runtime
