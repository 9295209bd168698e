// Finds the fastest correct schedule for each workload.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "autotune/deadline.h"
#include "autotune/generator.h"
#include "autotune/output_check.h"
#include "autotune/rig.h"
#include "autotune/timing.h"
#include "runtime/tuning_db.h"

namespace kvx::autotune {

struct Trial {
  std::string schedule;
  std::string content;
  std::optional<std::string> rejection;
  Timing timing;  // unless rejected
};

// The trials of one workload on one layer.
class Search {
 public:
  Search(const kvx_library* library, kvx_device* device, uint32_t layer, const Workload& workload,
         const Effort& effort, const Deadline& deadline);
  Search(const Search&) = delete;
  Search& operator=(const Search&) = delete;

  // Checks and times the candidates' schedule of that index for this layer. False if there is none.
  bool tryCandidate(const CompiledCandidates& candidates, size_t index);

  [[nodiscard]] const Rig& rig() const { return rig_; }
  [[nodiscard]] const std::vector<Trial>& trials() const { return trials_; }
  // Null until a candidate has passed.
  [[nodiscard]] const Trial* best() const;
  [[nodiscard]] std::optional<TuningEntry> entry() const;

 private:
  void checkAndTime(const Variant& variant, Trial& trial);

  const kvx_library* library_;
  Rig rig_;
  Effort effort_;
  std::optional<OutputCheck> check_;
  std::optional<Timing> readOnly_;
  std::vector<Trial> trials_;
};

// Gives each search each schedule in turn, the likeliest first, so that all workloads have an
// answer early. Throws OutOfTime at the deadline, which it brings forward to leave time for
// emitting the library.
void runSearches(std::deque<Search>& searches, Generator& generator, const std::string& target,
                 std::span<const std::string> schedules, Deadline& deadline);

}  // namespace kvx::autotune
