// The part of a CheckedCache that changes a sequence between steps.
#include <algorithm>
#include <format>

#include "tests/conformance/checked_cache.h"

namespace kvx::conformance {
namespace {

// A reopened row has been rounded to the model's type. One that a ring still had is as it was
// given, or as an earlier rewind left it.
bool isKept(Type type, std::span<const float> now, std::span<const float> before,
            std::span<const float> original, std::span<const float> earlier) {
  const auto isRounded = [&](float a, float b) { return a == roundTo(type, b); };
  return std::ranges::equal(now, before) || std::ranges::equal(now, before, isRounded) ||
         std::ranges::equal(now, original) || std::ranges::equal(now, earlier);
}

std::string findChange(Type type, const reference::Tokens& now, const reference::Tokens& before,
                       const reference::Tokens& originals, const reference::Tokens& rewound) {
  int found = 0;
  for (int row = 0; row < before.count() && before.positions[row] < originals.count(); ++row) {
    const int position = before.positions[row];
    const auto at = std::ranges::find(now.positions, position) - now.positions.begin();
    if (at == now.count()) return std::format("position {} is gone", position);
    const auto then = std::ranges::find(rewound.positions, position) - rewound.positions.begin();
    for (const auto side : {&reference::Tokens::keys, &reference::Tokens::values}) {
      const auto earlier =
          then < rewound.count() ? (rewound.*side)[then] : std::span<const float>();
      if (!isKept(type, (now.*side)[at], (before.*side)[row], (originals.*side)[position],
                  earlier)) {
        return std::format("position {} has changed", position);
      }
    }
    ++found;
  }
  // Older tokens may come back into a sliding window.
  const int oldest = before.count() > 0 ? before.positions.front() : originals.count();
  const auto since = now.positions.end() - std::ranges::lower_bound(now.positions, oldest);
  return since == found ? "" : "a token has come back";
}

}  // namespace

void CheckedCache::rewind(Sequence& sequence, int tokens) {
  const Contents before = read(sequence);
  must(kvx_sequence_rewind(sequence.handle, tokens, stream_));
  sequence.length -= tokens;
  sequence.greatestLength = std::min(sequence.greatestLength, sequence.length + maxDrop_);
  sequence.seed = nextSeed_++;
  sequence.isRewound = true;
  sequence.evictor.reset();
  sequence.held.reset();
  const Contents& after = read(sequence);
  const Contents earlier = std::exchange(sequence.rewound, after);
  for (int layer = 0; layer < layerCount(); ++layer) {
    for (int head = 0; head < models_[layer].kvHeads; ++head) {
      reference::Tokens& originals = sequence.originals[layer][head];
      originals.keepOldest(sequence.length);
      const std::string change =
          findChange(model().type, after[layer][head], before[layer][head], originals,
                     (earlier.empty() ? before : earlier)[layer][head]);
      if (change.empty()) continue;
      fail(std::format("rewind of {} tokens to {}, layer {}, KV head {}: {}", tokens,
                       sequence.length, layer, head, change));
    }
  }
}

std::vector<std::byte> CheckedCache::exportOf(const Sequence& sequence) const {
  std::size_t bytes = 0;
  must(kvx_sequence_export(sequence.handle, nullptr, 0, stream_, &bytes));
  std::vector<std::byte> data(bytes);
  must(kvx_sequence_export(sequence.handle, data.data(), data.size(), stream_, &bytes));
  if (bytes != data.size()) fail("an export changed its size");
  return data;
}

Sequence& CheckedCache::import(std::span<const std::byte> data, const Sequence& like) {
  Sequence sequence = like;
  must(kvx_sequence_import(handle(), data.data(), data.size(), stream_, &sequence.handle));
  sequence.held.reset();
  return sequences_.emplace_back(std::move(sequence));
}

void CheckedCache::moveThroughHost(Sequence& sequence) {
  const Contents before = read(sequence);
  const std::vector<std::byte> data = exportOf(sequence);
  kvx_sequence_release(sequence.handle);
  must(kvx_sequence_import(handle(), data.data(), data.size(), stream_, &sequence.handle));
  sequence.held.reset();
  if (read(sequence) != before) fail("an imported sequence reads otherwise than it did");
  if (exportOf(sequence) != data) fail("an imported sequence exports other bytes");
}

void CheckedCache::replaceHints(Sequence& sequence) {
  if (sequence.length == 0) return;
  Sequence other{.seed = nextSeed_++};
  for (int layer = 0; layer < layerCount(); ++layer) {
    const int heads = models_[layer].kvHeads;
    Tensor hints(dataTypeOf(Type::F32), {sequence.length, heads}, stream_);
    hints.upload(makeUpHintRows(other, layer, true, 0, sequence.length));
    must(kvx_sequence_set_hints(sequence.handle, numberOf(layer), hints.get(), stream_));
    must(kvx_device_wait(device(), stream_));
    for (int head = 0; sequence.evictor && head < heads; ++head) {
      sequence.evictor->setHints(layer, head, makeUpHints(other, layer, head, 0, sequence.length));
    }
  }
  sequence.held.reset();
}

void CheckedCache::evict(Sequence& sequence) {
  read(sequence);
  must(kvx_sequence_evict(sequence.handle, stream_));
  sequence.held.reset();
  if (!sequence.evictor || sequence.length == 0) return;
  if (const auto wrong = sequence.evictor->followEviction(readUnchecked(sequence));
      !wrong.empty()) {
    fail(std::format("eviction at once after {} tokens, {}", sequence.length, wrong));
  }
}

}  // namespace kvx::conformance
