// A head stream as the host sees it between steps: its header, and where its memory lies.
#pragma once

#include <vector>

#include "abi/class_layout.h"
#include "runtime/device/driver.h"
#include "support/arithmetic.h"

namespace kvx::runtime {

inline constexpr std::size_t kWordBytes = 4;

struct HeadStream {
  // Without a policy, `settled` is the oldest slot whose row the ring still has.
  kvx_abi_header header{};
  std::uint32_t firstPage = 0;  // a sliding window has left those before it
  std::vector<Address> pages;   // those from `firstPage` on that hold any codes
  Address record = 0;
  Address ledger = 0;  // under a policy, the first of its arrays
  std::size_t ledgerStride = 0;

  [[nodiscard]] std::uint32_t usedPages(const ClassLayout& layout) const {
    return divideUp(std::max(header.flushed[0], header.flushed[1]), layout.abi.page_tokens);
  }
};

using HeadStreams = std::vector<std::vector<HeadStream>>;  // [layer of the cache][KV head]

// In a ledger, an evicted token's slot holds the complement of its position.
inline std::uint32_t positionIn(std::int32_t word) { return word < 0 ? ~word : word; }

}  // namespace kvx::runtime
