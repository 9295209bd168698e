// Holds what a step kernel leaves in a cache against what the default leaves: the tokens that it
// stores and flushes, and the attention that it reports to an eviction policy.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "autotune/measure/rig.h"

namespace kvx::autotune {

// A workload's own steps may never flush, so this has short sequences that are about to.
class StoreCheck {
 public:
  // `usual` is the default step, and `tokens` what a sequence gets in one. See Rig for the rest.
  StoreCheck(Variant usual, kvx_device* device, uint32_t layer, uint32_t tokens, RigHooks hooks);

  // Says what is wrong with the candidate, if anything.
  [[nodiscard]] std::optional<std::string> problem(const Variant& candidate);

 private:
  struct Outcome {
    FilledCache filled;
    std::vector<float> attention;  // what the steps added to the policy's signal, if it has one
  };

  [[nodiscard]] Outcome takeSteps(const Variant& variant) const;
  // [sequences, KV heads, positions]; 0 where there is no token.
  [[nodiscard]] std::vector<double> signalsByPosition(const FilledCache& filled) const;

  Variant usual_;
  const char* signal_;
  std::vector<uint32_t> lengths_;
  uint32_t steps_;
  Rig rig_;
  Prompts prompts_;
  uint32_t checks_ = 0;
};

}  // namespace kvx::autotune
