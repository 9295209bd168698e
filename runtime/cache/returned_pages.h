// The host-visible rings through which kernels hand back the pages that a policy has freed.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"

namespace kvx::runtime {

// Plans are numbered, and the device writes each one's number to the host as it gets there.
using PlanNumber = std::uint32_t;

class ReturnedPages {
 public:
  using Taker = std::function<void(Address page, std::uint32_t head, std::uint32_t layer)>;

  // Starts a larger ring if the current one has fewer entries than `pages`. Launches before `plan`
  // go on writing to the old one.
  void makeRoom(std::uint64_t pages, std::uint32_t heads, PlanNumber plan, Heap& heap,
                Edits& edits);
  void describe(std::uint32_t head, kvx_abi_ledger& ledger) const;
  // `reached` must have been read from the device before this call.
  void collect(PlanNumber reached, const Taker& take) noexcept;

 private:
  struct Ring {
    Block entries;
    Block count;
    std::uint32_t mask = 0;
    std::uint32_t next = 0;
    std::uint32_t firstTag = 0;  // that of head 0
    std::uint32_t heads = 0;
    PlanNumber since = 0;
  };

  static void drain(Ring& ring, const Taker& take) noexcept;

  std::vector<Ring> rings_;  // the current one last
};

}  // namespace kvx::runtime
