// Where the tokens of a layer class's head streams lie, as a function of their length.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "abi/kernel_abi.h"

namespace kvx {

inline std::uint32_t queryDimOf(const kvx_abi_layer_class& layer) {
  return layer.tensors[KVX_ABI_KEYS].dim +
         (layer.is_latent ? layer.tensors[KVX_ABI_VALUES].dim : 0);
}

struct PageRange {
  std::uint32_t begin = 0;
  std::uint32_t end = 0;

  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] std::uint32_t size() const { return empty() ? 0 : end - begin; }
  [[nodiscard]] bool contains(std::uint32_t page) const { return begin <= page && page < end; }
  [[nodiscard]] bool contains(PageRange other) const {
    return other.empty() || (begin <= other.begin && other.end <= end);
  }
  [[nodiscard]] PageRange hull(PageRange other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  [[nodiscard]] PageRange overlap(PageRange other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

inline constexpr std::uint32_t kDefaultMaxDrop = 16;

struct ClassLayout {
  kvx_abi_layer_class abi{};
  std::uint32_t layers = 0;   // of this class in the cache
  std::uint32_t kvHeads = 0;  // in the cache, which may hold only some of the model's
  std::uint32_t maxDrop = 0;
  // With a policy, a length says only roughly where tokens lie.
  const kvx_abi_policy* policy = nullptr;

  [[nodiscard]] std::uint32_t headRatio() const { return abi.q_heads / abi.kv_heads; }
  // A sequence's head streams are numbered head * layers + layer.
  [[nodiscard]] std::size_t headStreams() const { return std::size_t{kvHeads} * layers; }
  // The bytes of one head stream's header and rings.
  [[nodiscard]] std::size_t recordBytes() const;
  // Where a tensor's ring starts in that record. The exact first rows follow the ring's own.
  [[nodiscard]] std::size_t ringOffset(int tensor) const;
  [[nodiscard]] std::uint32_t ringTokens(int tensor) const {
    return kvx_abi_ring_tokens(&abi.tensors[tensor], maxDrop);
  }
  // The bytes of one token's key and value in 16 bits.
  [[nodiscard]] std::uint32_t tokenBytes() const;

  [[nodiscard]] std::uint32_t flushed(int tensor, std::uint32_t length) const {
    return kvx_abi_flushed(&abi.tensors[tensor], length);
  }
  // The tokens that leave a tensor's residual buffer together.
  [[nodiscard]] std::uint32_t flushUnit(int tensor) const {
    const kvx_abi_tensor& of = abi.tensors[tensor];
    return of.residual_kind == KVX_ABI_RESIDUAL_BLOCK ? of.residual_tokens : of.group_tokens;
  }
  // Otherwise each token is flushed by the step that brings it, and the ring's one row is unused.
  [[nodiscard]] bool hasRing(int tensor) const {
    return flushUnit(tensor) > 1 || flushed(tensor, 1) == 0;
  }
  // The pages that hold any codes, and those that hold all of their keys and values.
  [[nodiscard]] std::uint32_t usedPages(std::uint32_t length) const;
  [[nodiscard]] std::uint32_t fullPages(std::uint32_t length) const;
  // The pages that flushes write while a head stream grows from one length to another.
  [[nodiscard]] PageRange writtenPages(std::uint32_t from, std::uint32_t to) const;

  // How many of `length` tokens the last of them sees.
  [[nodiscard]] std::uint32_t inWindow(std::uint32_t length) const {
    if (abi.window == 0 || length <= abi.window) return length;
    return abi.is_chunked ? (length - 1) % abi.window + 1 : abi.window;
  }
  [[nodiscard]] std::uint32_t beforeWindow(std::uint32_t length) const {
    return length - inWindow(length);
  }
  // The oldest slot that the next token sees.
  [[nodiscard]] std::uint32_t firstVisible(std::uint32_t length) const;
  // The pages that a sliding window has left for good, whatever is dropped later.
  [[nodiscard]] std::uint32_t deadPages(std::uint32_t length) const;
  // The dead pages that kernels have given up, since no drop can take their tokens back to a ring.
  [[nodiscard]] std::uint32_t retiredPages(std::uint32_t length) const;

  // The bytes of codes, scales and residual buffer that a step must read from one head stream.
  [[nodiscard]] double visibleBytes(std::uint32_t length) const;
};

}  // namespace kvx
