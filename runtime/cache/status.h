// The host-visible words in which the device reports faults, and the latest plan that it reached.
#pragma once

#include <atomic>
#include <cstddef>

#include "runtime/error.h"
#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"

namespace kvx::runtime {

using PlanNumber = std::uint32_t;

class DeviceStatus {
 public:
  explicit DeviceStatus(Heap& heap) : words_(heap.take(Use::HostVisible, sizeof(Words))) {}

  [[nodiscard]] Address faultWord() const { return words_.address() + offsetof(Words, fault); }
  void clearFault() noexcept { std::atomic_ref(words().fault).store(0); }
  // Fails, once, if a kernel has refused a step.
  void reportFault() {
    const std::uint32_t fault = std::atomic_ref(words().fault).load();
    if (fault == 0) return;
    clearFault();
    fail(KVX_INVALID_STATE,
         fault == KVX_ABI_FAULT_UNPLANNED_STEP
             ? "a graph replayed more steps than were planned; they did nothing"
             : "a graph's tensors had too few rows for the plan; release the sequences that lay "
               "beyond them");
  }

  // Numbers a new plan. The device writes that number back when it runs the edits.
  void beginPlan(Edits& edits) {
    edits.write(words_.address() + offsetof(Words, plan), std::span(&++latestPlan_, 1));
  }
  [[nodiscard]] PlanNumber latestPlan() const { return latestPlan_; }
  [[nodiscard]] PlanNumber reachedPlan() const { return std::atomic_ref(words().plan).load(); }

 private:
  struct Words {
    std::uint32_t fault;
    PlanNumber plan;
  };
  [[nodiscard]] Words& words() const { return *reinterpret_cast<Words*>(words_.host()); }

  Allocation words_;
  PlanNumber latestPlan_ = 0;
};

}  // namespace kvx::runtime
