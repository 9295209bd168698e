// Holds what an append or a score kernel leaves in a cache against the default's, and float64.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "autotune/check/output_check.h"
#include "autotune/measure/rig.h"

namespace kvx::autotune {

// The signal by which a library's score kernels can be checked, or null if its policy keeps none.
const char* checkedSignal(const kvx_library* library);

class PromptCheck {
 public:
  // `usual` is the default of the kernel whose candidates are to be checked.
  PromptCheck(const Rig& rig, Variant usual);

  // Says what is wrong with the candidate, if anything.
  [[nodiscard]] std::optional<std::string> problem(const Variant& candidate);

 private:
  // Stores the prompts that lie in `source` from element `offset` on, in the call that is timed.
  [[nodiscard]] FilledCache store(const Variant& variant, const Prompts& source,
                                  uint64_t offset) const;
  [[nodiscard]] std::optional<std::string> scoreProblem(const FilledCache& actual,
                                                        const FilledCache& expected) const;
  [[nodiscard]] std::optional<std::string> float64Problem(const FilledCache& actual) const;
  // The signal of each of the head stream's live tokens, oldest first.
  [[nodiscard]] std::vector<float> signals(const FilledCache& filled, HeadStream headStream) const;
  // The expected signals of the head stream's newest tokens, which only a few observed queries see.
  [[nodiscard]] std::vector<double> expectedSignals(const Prompts& source,
                                                    HeadStream headStream) const;

  const Rig& rig_;
  Variant usual_;
  const char* signal_;  // null for an append
  uint32_t checks_ = 0;
  std::optional<OutputCheck> outputs_;
  std::map<HeadStream, std::vector<double>> expected_;
};

}  // namespace kvx::autotune
