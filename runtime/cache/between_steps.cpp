// The calls of a cache that act on one sequence, after its last planned step.
#include "runtime/cache/cache.h"
#include "runtime/cache/exported_sequence.h"
#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime {

void Cache::pause(Sequence& sequence, const char* call, kvx_stream stream) {
  refuseCapture(stream, call);
  plans_.requireNoStepsLeft(sequence, call);
  plans_.noteSteps();
  if (sequence.member) plans_.end();
  forgetReleased(stream);
}

Sequence& Cache::fork(Sequence& parent, kvx_stream stream) {
  refuseCapture(stream, "fork");
  plans_.requireNoStepsLeft(parent, "fork");
  plans_.noteSteps();
  // The child may get a released sequence's records, which later steps must then leave alone.
  if (!parent.member) forgetReleased(stream);
  Sequence& child = createSequence();
  child.length = parent.length;
  child.greatestLength = parent.greatest();
  child.furthestLength = parent.furthest();
  try {
    withRoom(stream, [&](bool deviceIsIdle) {
      child.pages = parent.pages->fork(plans_.taken(parent), deviceIsIdle, stream);
    });
  } catch (...) {
    release(child);
    throw;
  }
  if (parent.member) plans_.end();
  return child;
}

void Cache::drop(Sequence& sequence, std::uint32_t tokens, kvx_stream stream) {
  if (tokens == 0) return;
  pause(sequence, "drop", stream);
  require(tokens <= sequence.length, "cannot drop ", tokens, " tokens of ", sequence.length);
  require(sequence.length - tokens >= excess(sequence.greatest(), layers_.maxDrop()),
          "cannot drop ", tokens, " tokens of ", sequence.length, ": max_drop is ",
          layers_.maxDrop(), ", and the sequence has reached ", sequence.greatest());
  sequence.pages->requireDrop(tokens);
  rewind(sequence, tokens, stream);
}

void Cache::rewind(Sequence& sequence, std::uint32_t tokens, kvx_stream stream) {
  if (tokens == 0) return;
  pause(sequence, "rewind", stream);
  require(tokens <= sequence.length, "cannot rewind ", tokens, " tokens of ", sequence.length);
  const std::uint32_t kept = sequence.length - tokens;
  if (const Layer* layer = layers_.thatHasLost(kept, sequence.furthest())) {
    fail(KVX_INVALID_ARGUMENT, "cannot rewind to ", kept, " tokens a sequence that has reached ",
         sequence.furthest(), ": the window of layer ", layer->number,
         " has moved on, and freed the tokens that it would need; fork the sequence where you "
         "will want to return, or raise max_drop");
  }
  sequence.pages->rewind(sequence.length, tokens, kept >= sequence.shortestExact(layers_.maxDrop()),
                         stream);
  sequence.furthestLength = sequence.furthest();
  // No drop may go further, since it would not be exact.
  sequence.greatestLength = std::min(sequence.greatest(), kept + layers_.maxDrop());
  sequence.length = kept;
}

std::size_t Cache::exportSequence(Sequence& sequence, std::span<std::byte> to, kvx_stream stream) {
  pause(sequence, "export", stream);
  status_.reportFault();
  return writeExport(resources_, sequence, to, stream);
}

Sequence& Cache::importSequence(std::span<const std::byte> data, kvx_stream stream) {
  refuseCapture(stream, "import");
  Sequence& sequence = createSequence();
  try {
    CheckedExport checked = readExport(resources_, data, sequence);
    if (checked.streams.empty()) return sequence;
    forgetReleased(stream);
    withRoom(stream, [&](bool deviceIsIdle) {
      sequence.pages->restore(checked.streams, deviceIsIdle, stream);
    });
    uploadExport(resources_, checked, stream);
  } catch (...) {
    release(sequence);
    throw;
  }
  return sequence;
}

void Cache::setHints(Sequence& sequence, std::uint32_t layerNumber, const DLTensor* hints,
                     kvx_stream stream) {
  const Layer& layer = layers_.at(layerNumber);
  const auto [address, rows, strides] =
      checkHints(hints, layers_.classOf(layer).layout(), driver());
  pause(sequence, "set hints for", stream);
  require(rows == sequence.length, "hints has ", rows, " rows, but the sequence has seen ",
          sequence.length, " tokens");
  if (rows == 0) return;
  sequence.pages->amend(
      layer,
      {.hints = address, .hint_strides = {strides[0], strides[1]}, .phases = KVX_ABI_SET_HINTS},
      stream);
}

void Cache::evict(Sequence& sequence, kvx_stream stream) {
  requirePolicy("it cannot evict");
  pause(sequence, "evict from", stream);
  if (sequence.length == 0) return;
  withRoom(stream, [&](bool deviceIsIdle) { sequence.pages->evict(deviceIsIdle, stream); });
}

void Cache::setFirstKeys(Sequence& sequence, std::uint32_t layerNumber, const DLTensor* keys,
                         kvx_stream stream) {
  requirePolicy("its first keys need no other positions");
  const Layer& layer = layers_.at(layerNumber);
  const ClassLayout& layout = layers_.classOf(layer).layout();
  const auto [address, rows, strides] =
      checkStored(keys, "keys", KVX_ABI_KEYS, layout, library_->dtype(), driver());
  pause(sequence, "set the first keys of", stream);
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
