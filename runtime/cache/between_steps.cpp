#include "runtime/cache/between_steps.h"

#include "runtime/cache/exported_sequence.h"
#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime {

void drop(Cache& cache, Sequence& sequence, std::uint32_t tokens, kvx_stream stream) {
  const Layers& layers = cache.resources().layers;
  if (tokens == 0) return;
  cache.pause(sequence, "drop", stream);
  require(tokens <= sequence.length, "cannot drop ", tokens, " tokens of ", sequence.length);
  require(sequence.length - tokens >= excess(sequence.greatest(), layers.maxDrop()), "cannot drop ",
          tokens, " tokens of ", sequence.length, ": max_drop is ", layers.maxDrop(),
          ", and the sequence has reached ", sequence.greatest());
  sequence.pages->requireDrop(tokens);
  rewind(cache, sequence, tokens, stream);
}

void rewind(Cache& cache, Sequence& sequence, std::uint32_t tokens, kvx_stream stream) {
  const Layers& layers = cache.resources().layers;
  if (tokens == 0) return;
  cache.pause(sequence, "rewind", stream);
  require(tokens <= sequence.length, "cannot rewind ", tokens, " tokens of ", sequence.length);
  const std::uint32_t kept = sequence.length - tokens;
  if (const Layer* layer = layers.thatHasLost(kept, sequence.furthest())) {
    fail(KVX_INVALID_ARGUMENT, "cannot rewind to ", kept, " tokens a sequence that has reached ",
         sequence.furthest(), ": the window of layer ", layer->number,
         " has moved on, and freed the tokens that it would need; fork the sequence where you "
         "will want to return, or raise max_drop");
  }
  sequence.pages->rewind(sequence.length, tokens, kept >= sequence.shortestExact(layers.maxDrop()),
                         stream);
  sequence.furthestLength = sequence.furthest();
  // No drop may go further, since it would not be exact.
  sequence.greatestLength = std::min(sequence.greatest(), kept + layers.maxDrop());
  sequence.length = kept;
}

std::size_t exportSequence(Cache& cache, Sequence& sequence, std::span<std::byte> to,
                           kvx_stream stream) {
  cache.pause(sequence, "export", stream);
  cache.resources().status.reportFault();
  return writeExport(cache.resources(), sequence, to, stream);
}

void setHints(Cache& cache, Sequence& sequence, std::uint32_t layerNumber, const DLTensor* hints,
              kvx_stream stream) {
  const Layers& layers = cache.resources().layers;
  const Layer& layer = layers.at(layerNumber);
  const auto [address, rows, strides] =
      checkHints(hints, layers.classOf(layer).layout(), cache.resources().driver);
  cache.pause(sequence, "set hints for", stream);
  require(rows == sequence.length, "hints has ", rows, " rows, but the sequence has seen ",
          sequence.length, " tokens");
  if (rows == 0) return;
  sequence.pages->amend(
      layer,
      {.hints = address, .hint_strides = {strides[0], strides[1]}, .phases = KVX_ABI_SET_HINTS},
      stream);
}

void evict(Cache& cache, Sequence& sequence, kvx_stream stream) {
  cache.requirePolicy("it cannot evict");
  cache.pause(sequence, "evict from", stream);
  if (sequence.length == 0) return;
  cache.withRoom(stream, [&](bool deviceIsIdle) { sequence.pages->evict(deviceIsIdle, stream); });
}

void setFirstKeys(Cache& cache, Sequence& sequence, std::uint32_t layerNumber, const DLTensor* keys,
                  kvx_stream stream) {
  const Layers& layers = cache.resources().layers;
  cache.requirePolicy("its first keys need no other positions");
  const Layer& layer = layers.at(layerNumber);
  const ClassLayout& layout = layers.classOf(layer).layout();
  const auto [address, rows, strides] = checkStored(
      keys, "keys", KVX_ABI_KEYS, layout, layers.library().dtype(), cache.resources().driver);
  cache.pause(sequence, "set the first keys of", stream);
  require(rows <= std::min(layout.abi.exact_first, sequence.length), "keys has ", rows,
          " rows, but the sequence has only ", std::min(layout.abi.exact_first, sequence.length),
          " exact first tokens");
  if (rows == 0) return;
  sequence.pages->amend(layer,
                        {.k = address,
                         .k_strides = {strides[0], strides[1]},
                         .rows = rows,
                         .phases = KVX_ABI_SET_FIRST_KEYS},
                        stream);
}

}  // namespace kvx::runtime
