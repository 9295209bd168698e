// Times a step, an append and their yardsticks alike: as launches recorded once and replayed,
// rotating among enough copies of the data that the device's L2 cache never holds it.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "autotune/measure/filled_pool.h"
#include "autotune/measure/rig.h"
#include "runtime/device/driver.h"

namespace kvx::autotune {

struct Effort {
  uint32_t steps = 128;                // consecutive ones on each copy, in one replay
  uint32_t replays = 7;                // after one that warms up
  uint64_t rotateBytes = 512'000'000;  // the copies add up to this; 0: one copy
  uint32_t maxCopies = 128;

  [[nodiscard]] uint32_t copiesOf(uint64_t bytes) const;
};

// Enough to rank schedules on a CPU, where a step takes a thousand times as long.
inline constexpr Effort kCpuEffort{.steps = 4, .replays = 3, .rotateBytes = 0};

struct Timing {
  double microseconds = 0;  // of one launch: the median over the replays
  double spread = 0;        // the slowest replay less the fastest, over the median
  double fastest = 0;
};

// Calls `replay` for each of `count` experiments in turn, so that drift touches all alike. Stops
// after two turns if every replay took more than `giveUpAbove` microseconds, unless that is 0.
std::vector<Timing> timeInTurn(size_t count, uint32_t replays, double giveUpAbove,
                               const std::function<double(size_t)>& replay);

// A variant's steps, recorded and warmed up.
class StepReplays {
 public:
  struct Facts {
    uint64_t bytes = 0;  // that the steps must read, on average
    uint32_t copies = 1;
    std::string schedule;
    kvx_tuning tuning = KVX_TUNING_DEFAULT;
  };

  // `first` is the first copy, from rig.fill(variant).
  StepReplays(const Rig& rig, const Variant& variant, FilledCache first, const Effort& effort);

  [[nodiscard]] const Facts& facts() const { return facts_; }
  // The microseconds of a step.
  double replay();

 private:
  void plan();

  const Rig& rig_;
  uint32_t steps_;
  Facts facts_;
  std::vector<FilledCache> copies_;
  std::vector<Sequences> forks_;
  std::unique_ptr<runtime::Recording> recording_;
};

// The same for a paged library. An engine plans once for all its layers, so the plan is not timed.
// Every launch takes the middle one of the steps that StepReplays would take.
class PagedReplays {
 public:
  PagedReplays(const Rig& rig, const Variant& variant, const Effort& effort);

  [[nodiscard]] const StepReplays::Facts& facts() const { return facts_; }
  double replay() { return recording_->replay() / (steps_ * facts_.copies); }

 private:
  uint32_t steps_;
  StepReplays::Facts facts_;
  std::deque<FilledPool> copies_;
  std::unique_ptr<runtime::Recording> recording_;
};

// The library's kernel that only reads, on the best of several grids.
Timing timeReadOnly(const Rig& rig, const kvx_library* library, uint64_t bytes,
                    const Effort& effort);

// A variant's append of all the workload's prompts in one call, recorded and warmed up.
class AppendReplays {
 public:
  AppendReplays(const Rig& rig, const Variant& variant, const Effort& effort);

  // Of one copy's 16-bit keys and values.
  [[nodiscard]] uint64_t bytes() const { return sources_[0].k.bytes() + sources_[0].v.bytes(); }
  [[nodiscard]] const std::vector<Prompts>& sources() const { return sources_; }
  [[nodiscard]] kvx_stats stats() const {
    return client::statsOf(caches_[0].cache.get(), rig_.layer());
  }
  // The microseconds of an append.
  double replay();

 private:
  void plan();

  const Rig& rig_;
  std::vector<Prompts> sources_;
  std::vector<FilledCache> caches_;
  std::unique_ptr<runtime::Recording> recording_;
};

struct AppendTiming {
  Timing append;  // of the whole workload's prompts, in one call
  Timing copy;    // of the same 16-bit keys and values, within the device
  uint64_t bytes = 0;
  std::string schedule, scoreSchedule;
  kvx_tuning tuning = KVX_TUNING_DEFAULT, scoreTuning = KVX_TUNING_DEFAULT;
};

AppendTiming timeAppend(const Rig& rig, const Variant& variant, const Effort& effort);

}  // namespace kvx::autotune
