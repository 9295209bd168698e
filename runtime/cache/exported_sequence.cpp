#include "runtime/cache/exported_sequence.h"

#include <algorithm>

#include "runtime/cache/export_check.h"

namespace kvx::runtime {
namespace {

// What two caches must agree on, each with the words that name it in an error.
using Facts = std::vector<std::pair<std::string, std::string>>;

Facts factsOf(const Layers& layers) {
  const kvx_abi_library& library = layers.library().abi();
  Facts facts{{"the type", library.dtype == KVX_ABI_BF16 ? "bf16" : "f16"},
              {"the policy", library.policy ? library.policy->name : "none"},
              {"max_drop", concat(layers.maxDrop())},
              {"the number of layers", concat(layers.all().size())}};
  for (const Layer& layer : layers.all()) {
    const ClassLayout& layout = layers.classOf(layer).layout();
    const kvx_abi_layer_class& abi = layout.abi;
    const std::string of = concat(" of layer ", layer.number);
    facts.insert(facts.end(),
                 {{"the number" + of, concat(layer.number)},
                  {"the geometry" + of, concat(layout.kvHeads, " KV heads of ", abi.tensors[0].dim,
                                               " and ", abi.tensors[1].dim, " channels")},
                  {"the bits" + of, concat(abi.tensors[0].bits, " and ", abi.tensors[1].bits)},
                  {"the window" + of, concat(abi.window)},
                  {"the exact first tokens" + of, concat(abi.exact_first)},
                  {"the page layout's version" + of, concat(abi.page_layout_version)},
                  {"the hash of the layout and the policy" + of, abi.shape}});
  }
  return facts;
}

void requireSameCache(const Layers& layers, ExportReader& reader) {
  const std::string library = reader.takeText();
  for (const auto& [name, ours] : factsOf(layers)) {
    if (const std::string theirs = reader.takeText(); theirs != ours) {
      fail(KVX_INCOMPATIBLE, "the sequence was exported from a cache of ", library,
           " that is unlike this one of ", layers.library().abi().name, ": ", name, " was ", theirs,
           ", and is ", ours, " here");
    }
  }
}

// The header's fields that an export holds. The others follow from them.
template <typename Header>
auto countsOf(Header& header) {
  return std::array{&header.length,        &header.flushed[0], &header.flushed[1],
                    &header.settled[0],    &header.settled[1], &header.holes,
                    &header.removed_slots, &header.later_steps};
}

// A ring's other rows were never written, and may hold another sequence's tokens.
void addRing(const ClassLayout& layout, const HeadStream& stream, int side,
             std::vector<Piece>& pieces) {
  const kvx_abi_tensor& tensor = layout.abi.tensors[side];
  const kvx_abi_header& header = stream.header;
  const std::size_t rowBytes = std::size_t{tensor.dim} * 2;
  const std::uint32_t ring = layout.ringTokens(side);
  const std::size_t own =
      layout.hasRing(side) ? std::min(ring, header.length + header.removed_slots) : 0;
  const std::size_t first = std::min(header.flushed[side], layout.abi.exact_first);
  const Address start = stream.record + layout.ringOffset(side);
  // Rows of an odd width may begin or end within a word.
  const std::size_t ownEnd = roundUp(own * rowBytes, kWordBytes);
  const std::size_t firstBegin = std::max(ownEnd, ring * rowBytes / kWordBytes * kWordBytes);
  const std::size_t firstEnd = roundUp((ring + first) * rowBytes, kWordBytes);
  pieces.push_back({start, ownEnd});
  if (first > 0) pieces.push_back({start + firstBegin, firstEnd - firstBegin});
}

void addMemory(const ClassLayout& layout, const HeadStream& stream, std::vector<Piece>& pieces) {
  const kvx_abi_policy* policy = layout.policy;
  const std::uint32_t arrays = policy ? policy->ledger_words - policy->working_words : 0;
  for (std::uint32_t array = 0; array < arrays; ++array) {
    pieces.push_back(
        {stream.ledger + array * stream.ledgerStride, stream.header.length * kWordBytes});
  }
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) addRing(layout, stream, side, pieces);
  for (const Address page : stream.pages) pieces.push_back({page, layout.abi.page_bytes});
}

std::vector<Piece> memoryOf(const Layers& layers, const HeadStreams& streams) {
  std::vector<Piece> pieces;
  for (std::size_t index = 0; index < streams.size(); ++index) {
    const ClassLayout& layout = layers.classOf(layers.all()[index]).layout();
    for (const HeadStream& stream : streams[index]) addMemory(layout, stream, pieces);
  }
  return pieces;
}

void readLengths(const Layers& layers, ExportReader& reader, Sequence& sequence) {
  sequence.length = reader.takeCount("the length", kMaxLength);
  sequence.greatestLength = reader.takeCount("the greatest length", kMaxLength);
  sequence.furthestLength = reader.takeCount("the furthest length", kMaxLength);
  const std::uint32_t shortest = excess(sequence.greatestLength, layers.maxDrop());
  requireSound(shortest <= sequence.length && sequence.length <= sequence.greatestLength &&
                   sequence.greatestLength <= sequence.furthestLength &&
                   !layers.thatHasLost(shortest, sequence.furthestLength),
               "its lengths contradict each other");
}

HeadStreams readCounts(const Layers& layers, ExportReader& reader, const Sequence& sequence) {
  HeadStreams streams;
  for (const Layer& layer : layers.all()) {
    const ClassLayout& layout = layers.classOf(layer).layout();
    for (HeadStream& stream : streams.emplace_back(layout.kvHeads)) {
      kvx_abi_header& header = stream.header;
      for (std::uint32_t* count : countsOf(header)) *count = reader.take<std::uint32_t>();
      header.position = sequence.length;
      checkCounts(layout, header);
      if (layout.policy) continue;
      stream.firstPage =
          std::min(layout.deadPages(sequence.furthestLength), stream.usedPages(layout));
    }
  }
  return streams;
}

}  // namespace

std::size_t writeExport(const CacheResources& cache, const Sequence& sequence,
                        std::span<std::byte> to, kvx_stream stream) {
  ExportWriter writer;
  writer.putText(cache.layers.library().abi().name);
  for (const auto& [name, fact] : factsOf(cache.layers)) writer.putText(fact);
  for (const std::uint32_t length : {sequence.length, sequence.greatest(), sequence.furthest()}) {
    writer.put(length);
  }
  sequence.pages->save(writer);
  HeadStreams streams;
  if (sequence.length > 0) {
    streams = sequence.pages->inspect(sequence.length, sequence.furthest(), stream);
  }
  for (const std::vector<HeadStream>& heads : streams) {
    for (const HeadStream& head : heads) {
      for (const std::uint32_t* count : countsOf(head.header)) writer.put(*count);
    }
  }

  const std::vector<Piece> pieces = memoryOf(cache.layers, streams);
  const std::size_t bytes = writer.bytes().size() + bytesOf(pieces);
  if (!to.data()) return bytes;
  require(to.size() >= bytes, "the export takes ", bytes, " bytes, but capacity is ", to.size());
  to = to.first(bytes);
  std::ranges::copy(writer.bytes(), to.begin());
  download(pieces, to.subspan(writer.bytes().size()), cache.driver, cache.staging, stream);
  sealExport(to);
  return bytes;
}

CheckedExport readExport(const CacheResources& cache, std::span<const std::byte> data,
                         Sequence& sequence) {
  const Layers& layers = cache.layers;
  ExportReader reader(data);
  requireSameCache(layers, reader);
  readLengths(layers, reader, sequence);
  sequence.pages->load(reader, sequence.length);
  CheckedExport checked;
  if (sequence.length > 0) checked.streams = readCounts(layers, reader, sequence);

  checked.memory = reader.rest();
  Positions positions;
  for (std::size_t index = 0; index < checked.streams.size(); ++index) {
    const ClassLayout& layout = layers.classOf(layers.all()[index]).layout();
    positions.emplace_back();
    for (HeadStream& stream : checked.streams[index]) {
      // The pages are listed only once the data is known to have them.
      const std::size_t pages = stream.usedPages(layout) - stream.firstPage;
      std::vector<Piece> pieces;
      addMemory(layout, stream, pieces);
      const std::span memory = reader.takeBytes(bytesOf(pieces) + pages * layout.abi.page_bytes);
      stream.pages.resize(pages);
      if (!layout.policy) continue;
      std::vector<std::int32_t>& words = positions.back().emplace_back(stream.header.length);
      std::ranges::copy(memory.first(words.size() * kWordBytes),
                        std::as_writable_bytes(std::span(words)).begin());
    }
  }
  requireSound(reader.rest().empty(), "it has more bytes than its counts need");
  checkStreams(layers, sequence, checked.streams, positions);
  return checked;
}

void uploadExport(const CacheResources& cache, const CheckedExport& checked, kvx_stream stream) {
  upload(memoryOf(cache.layers, checked.streams), checked.memory, cache.staging, stream);
  Edits edits(cache.staging);
  for (const std::vector<HeadStream>& heads : checked.streams) {
    for (const HeadStream& head : heads) edits.write(head.record, std::span(&head.header, 1));
  }
  edits.submit(stream);
}

}  // namespace kvx::runtime
