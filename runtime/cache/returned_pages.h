// The host-visible queues through which kernels hand back the pages that a policy has freed.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "runtime/cache/status.h"
#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"

namespace kvx::runtime {

class ReturnedPages {
 public:
  using Taker = std::function<void(Address page, std::uint32_t head, std::uint32_t layer)>;

  // Starts a larger queue if the current one has fewer entries than `pages`. Launches before `plan`
  // go on writing to the old one.
  void makeRoom(std::uint64_t pages, std::uint32_t heads, PlanNumber plan, Heap& heap,
                Edits& edits);
  void describe(std::uint32_t head, kvx_abi_ledger& ledger) const;
  // `reached` must have been read from the device before this call.
  void collect(PlanNumber reached, const Taker& take) noexcept;

 private:
  struct Queue {
    Allocation entries;
    Allocation count;
    std::uint32_t mask = 0;
    std::uint32_t next = 0;
    std::uint32_t firstTag = 0;  // that of head 0
    std::uint32_t heads = 0;
    PlanNumber since = 0;
  };

  static void drain(Queue& queue, const Taker& take) noexcept;

  std::vector<Queue> queues_;  // the current one last
};

}  // namespace kvx::runtime
