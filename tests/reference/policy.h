// Eviction policies as closures, and their budgets.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "tests/reference/interval.h"

namespace kvx::reference {

enum class Signal : std::uint8_t {
  Attention,
  LastAttention,
  MaxAttention,
  Queries,
  KeyNorm,
  ValueNorm,
  Hint,
  Votes,  // the last that is kept for each token
  Age,
  Recency,
  Prompt,
};
inline constexpr std::array kSignalNames = {
    "attention", "last_attention", "max_attention", "queries", "key_norm", "value_norm",
    "hint",      "votes",          "age",           "recency", "prompt"};
inline const char* nameOf(Signal signal) { return kSignalNames.at(static_cast<int>(signal)); }

using Signals = std::map<Signal, Column>;

// A count of tokens is used if it is not negative, and otherwise its ratio of the prompts.
struct Budget {
  double heavyRatio = 0.25, recentRatio = 0.25;
  int heavyTokens = -1, recentTokens = -1;
  int pinFirst = 0, slack = 0, minLength = 0;
  float threshold = 0;  // if the policy has one

  [[nodiscard]] bool hasRatio() const { return heavyTokens < 0 || recentTokens < 0; }
};

enum class Scope : std::uint8_t { EachHead, SharedBudget, OneSetPerLayer, OneSet };
enum class Pooling : std::uint8_t { None, Average, Maximum };

struct Policy {
  std::string name;
  std::string definition;  // as a kvx.policy; empty if kvx ships it
  std::set<Signal> reads;
  std::function<Column(const Signals&)> priority;
  bool always = false;  // else only after each prompt
  Budget budget;
  Scope scope = Scope::EachHead;
  bool simulates = false;
  bool hasThreshold = false;
  int observedQueries = 0;  // of the prompt's observed queries; 0: all
  int every = 1;
  float decay = 1;
  Pooling pooling = Pooling::None;
  int poolSize = 1;
  int pyramid = 0;  // heavy falls over the layers to 1 / pyramid of its mean
  double sureShare = 0;

  [[nodiscard]] bool readsAttention() const;
};

// The shipped ones, by name.
const std::map<std::string, Policy>& policies();

// A budget in tokens, for one layer of one sequence.
struct Quota {
  int pinFirst = 0, recent = 0, heavy = 0;

  [[nodiscard]] int total() const { return pinFirst + recent + heavy; }
  bool operator==(const Quota&) const = default;
};

// `prompt` counts the tokens of all prompts so far.
Quota quotaOf(const Policy& policy, const Budget& budget, int prompt, int layer, int layers);
// Whether nothing is evicted, whatever the quota.
bool isSpared(const Policy& policy, const Budget& budget, int prompt);

}  // namespace kvx::reference
