// Holds a step's output against float64 attention over the decoded cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "autotune/rig.h"

namespace kvx::autotune {

// A few pairs of a sequence and a KV head.
std::set<std::pair<uint32_t, uint32_t>> sampledStreams(const Rig& rig);

// Works out a few streams' results once; they then serve for every cache that the rig fills.
class OutputCheck {
 public:
  OutputCheck(const Rig& rig, const FilledCache& filled);

  // Takes a step over a poisoned output, and says what is wrong with it, if anything.
  [[nodiscard]] std::optional<std::string> problem(const FilledCache& filled) const;

 private:
  struct Row {
    size_t offset;  // in the output
    std::vector<double> values;
  };

  [[nodiscard]] std::vector<Row> expectedRows(const FilledCache& filled, uint32_t sequence,
                                              uint32_t kvHead) const;

  const Rig& rig_;
  std::vector<std::vector<Row>> streams_;
};

}  // namespace kvx::autotune
