// Where the tokens of a layer class's streams lie, as a function of their length.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "abi/library_abi.h"

namespace kvx::runtime {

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

struct ClassLayout {
  kvx_abi_layer_class abi{};
  std::uint32_t layers = 0;  // of this class in the cache
  std::uint32_t kvHeads = 0;
  std::uint32_t headRatio = 0;
  std::uint32_t maxDrop = 0;
  // With one, a length says only roughly where tokens lie.
  const kvx_abi_policy* policy = nullptr;

  // A sequence's streams are numbered head * layers + layer.
  [[nodiscard]] std::size_t streams() const { return std::size_t{kvHeads} * layers; }
  // Of one stream's header and rings.
  [[nodiscard]] std::size_t recordBytes() const;
  // Of one token's key and value in 16 bits.
  [[nodiscard]] std::uint32_t tokenBytes() const;

  [[nodiscard]] std::uint32_t flushed(int tensor, std::uint32_t length) const {
    return kvx_abi_flushed(&abi.tensors[tensor], length);
  }
  // The pages that hold any codes, and those that hold all of their keys and values.
  [[nodiscard]] std::uint32_t usedPages(std::uint32_t length) const;
  [[nodiscard]] std::uint32_t fullPages(std::uint32_t length) const;
  // The pages that flushes write while a stream grows from one length to another.
  [[nodiscard]] PageRange writtenPages(std::uint32_t from, std::uint32_t to) const;

  // The oldest slot that the next token sees.
  [[nodiscard]] std::uint32_t firstVisible(std::uint32_t length) const;
  // The pages that a window has left for good, whatever is dropped later.
  [[nodiscard]] std::uint32_t deadPages(std::uint32_t length) const;

  // The codes, scales and residual that a step must read from one stream.
  [[nodiscard]] double visibleBytes(std::uint32_t length) const;

  // Between prompts TIDY would free what the window has left. Layers that keep one set must still
  // hold the same tokens when the next prompt makes them choose again.
  [[nodiscard]] bool hidesWindowFromTidy() const {
    return abi.window && policy && policy->scope == KVX_ABI_ONE_SET &&
           policy->when == KVX_ABI_AFTER_PROMPT;
  }
};

}  // namespace kvx::runtime
