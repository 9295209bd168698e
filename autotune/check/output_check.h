// Holds a step's output against float64 attention over the decoded cache, and one cache against
// another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "autotune/measure/filled_pool.h"

namespace kvx::autotune {

using HeadStream = std::pair<uint32_t, uint32_t>;  // a sequence and a KV head

std::set<HeadStream> sampledHeadStreams(const Rig& rig);
// Names the first of the head streams whose tokens differ between two caches, if any does.
std::optional<std::string> storedProblem(const Rig& rig, const std::set<HeadStream>& headStreams,
                                         const FilledCache& actual, const FilledCache& expected);
// [KV heads, rows]: what a policy's signal is for the live tokens, oldest first.
client::Tensor readSignal(const Rig& rig, kvx_sequence* sequence, const char* signal);

// Works out a few head streams' results once; they then serve for every cache that the rig fills.
class OutputCheck {
 public:
  OutputCheck(const Rig& rig, const std::function<HeldTokens(uint32_t sequence)>& read);

  // Takes a step over a poisoned output, and says what is wrong with it, if anything.
  [[nodiscard]] std::optional<std::string> problem(const FilledCache& filled) const;
  [[nodiscard]] std::optional<std::string> problem(const FilledPool& filled) const;

 private:
  struct Row {
    size_t offset;  // in the output
    std::vector<double> values;
  };

  [[nodiscard]] std::vector<Row> expectedRows(const HeldTokens& held, uint32_t sequence,
                                              uint32_t kvHead) const;
  void poisonOutput() const;
  [[nodiscard]] std::optional<std::string> problemOfOutput() const;

  const Rig& rig_;
  std::vector<std::vector<Row>> headStreams_;
};

}  // namespace kvx::autotune
