// A cache's layers of one class: their kernels, and the work lists of the current plan.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "runtime/device/device.h"
#include "runtime/device/step_tensors.h"
#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"
#include "runtime/plan/planner.h"
#include "runtime/plan/schedule_choice.h"
#include "runtime/plan/work_list.h"

namespace kvx::runtime {

class LayerClass {
 public:
  // What a plan decided, and the memory that its lists lie in.
  struct Work {
    ScheduleChoices choice;
    std::string pinnedReason;  // replaces the choice's reason once a graph holds the kernel
    std::vector<Allocation> memory;
    // The slices of each role's items. A role has none unless one launch would take too long.
    std::array<std::vector<Slice>, KVX_ABI_EVICT + 1> slices;
  };
  // Fills in the fields of an item that belong to the sequence with this index.
  using Binder = std::function<void(std::uint32_t sequence, kvx_abi_item& item)>;

  struct Launch {
    const kvx_abi_kernel* abi = nullptr;
    const Kernel* kernel = nullptr;
    std::uint32_t grid = 0;
  };
  // The library's kernels for one shape. Classes that differ only in a sliding window's length, a
  // scale or a soft cap's value have the same shape, since kernels read those at run time.
  struct Kernels {
    // Loads every kernel that the library's class with this index may ever launch.
    Kernels(const Library& library, Device& device, std::uint32_t index,
            const kvx_cache_options& options);

    std::string forced;  // the kernel whose schedule the options name, if any
    std::vector<Launch> steps;
    std::vector<Launch> appends;
    Launch read;
    std::vector<Launch> scores;  // these two only if the policy needs them
    Launch evict;
  };

  LayerClass(const Library& library, Driver& driver, Heap& heap, Kernels kernels,
             const ClassLayout& layout, std::uint32_t splits, Address faultWord);

  [[nodiscard]] const ClassLayout& layout() const { return layout_; }
  [[nodiscard]] const ScheduleChoices& choice() const { return work_.choice; }
  [[nodiscard]] const char* schedule() const {
    return kernels_.steps[choice().step.index].abi->schedule;
  }
  [[nodiscard]] const char* appendSchedule() const {
    return kernels_.appends[choice().append.index].abi->schedule;
  }
  [[nodiscard]] const char* scoreSchedule() const {
    return kernels_.scores.empty() ? "" : kernels_.scores[choice().score.index].abi->schedule;
  }
  [[nodiscard]] const char* reason(bool pinned) const {
    return (pinned ? work_.pinnedReason : choice().step.reason).c_str();
  }

  // With `pinned`, a graph holds the current schedules, so this only says how well they suit.
  [[nodiscard]] ScheduleChoices choose(std::span<const SequenceWork> work, bool pinned) const;
  // `work` has the tokens that each sequence attends with, and `stored` has only those that a
  // policy may leave to be stored.
  [[nodiscard]] Work prepare(ScheduleChoices choice, std::span<const SequenceWork> work,
                             std::span<const SequenceWork> stored, std::uint32_t steps,
                             bool appendOnly, const Binder& bind, Edits& edits) const;
  void apply(Work&& work) noexcept { work_ = std::move(work); }
  // Keeps the choice of schedules, whose strings a caller may hold until the next plan.
  void replaceLists(Work&& work) noexcept {
    work_.memory = std::move(work.memory);
    work_.slices = std::move(work.slices);
  }
  [[nodiscard]] std::uint64_t listBytes() const;

  // These add the arguments that belong to the class.
  void launch(Action action, kvx_abi_step_args arguments, kvx_stream stream) const;
  void launchRead(kvx_abi_read_args arguments, kvx_stream stream) const;
  void launchPolicy(std::uint32_t phases, kvx_abi_policy_args arguments, kvx_stream stream) const;
  // For the phases that run between steps. `arguments.items` has an item for each head.
  void launchBetweenSteps(kvx_abi_policy_args arguments, kvx_stream stream) const;

 private:
  template <typename Arguments>
  void launchItems(const Launch& launch, const Allocation& firstItems, Arguments& arguments,
                   kvx_stream stream) const;

  const Library& library_;
  Driver& driver_;
  Heap& heap_;
  ClassLayout layout_;
  std::uint32_t splits_;
  Address faultWord_;
  Kernels kernels_;
  Allocation constants_;
  // Each thread block's first item. These never move, so a captured graph serves later plans too.
  Allocation stepFirstItems_;
  Allocation appendFirstItems_;
  Allocation scoreFirstItems_;
  Allocation evictFirstItems_;
  Work work_;
};

}  // namespace kvx::runtime
