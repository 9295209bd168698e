// What is known of one workload on one layer, and what follows from it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "abi/tuning_db.h"
#include "autotune/measure/workload.h"
#include "autotune/trial.h"

namespace kvx::autotune {

class Search {
 public:
  SearchKey key;
  uint32_t layer = 0;
  Workload workload;
  std::string usual;                   // the schedule that runs this workload untuned
  std::string first;                   // the library's first schedule
  std::string baseline;                // the content of its kernel
  std::string known;                   // that of the nearest entry, if there is one
  std::vector<Trial> journalled;       // by a run that was cut short
  std::optional<std::string> skipped;  // why it does not fit
  uint64_t copyBytes = 0;              // about what one copy of its cache takes
  uint32_t room = 1;                   // for so many candidates' caches at once

  [[nodiscard]] const std::vector<Trial>& trials() const { return trials_; }
  [[nodiscard]] size_t resumed() const { return resumed_; }
  [[nodiscard]] bool hasTried(const std::string& schedule) const;
  // Enough schedules with its tile were far behind.
  [[nodiscard]] bool isHopeless(const std::string& schedule) const;

  void add(const Candidate& candidate, Trial trial);
  // Takes the journal's trials of these very kernels, if it has them all.
  bool resume(std::span<const Candidate> candidates, bool isFinal);

  // The few fastest, and the default to hold them against.
  [[nodiscard]] std::vector<Candidate> finalists() const;
  // Of the finalists once they are timed. Null until a candidate has passed.
  [[nodiscard]] const Trial* best() const;
  [[nodiscard]] std::optional<TuningEntry> entry(const std::string& compiler) const;

 private:
  // Of schedules that were never rejected, the fastest first.
  [[nodiscard]] std::vector<const Trial*> ranking(bool isFinal) const;

  std::vector<Trial> trials_;
  std::map<std::string, Candidate> candidates_;
  size_t resumed_ = 0;
};

}  // namespace kvx::autotune
