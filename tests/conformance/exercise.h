// The one scenario that every layout and geometry goes through.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>

#include "tests/conformance/checked_cache.h"

namespace kvx::conformance {

// The first length from `least` on at which one more token makes the layer flush.
int beforeFlush(const Layer& layer, int least);

// A long prompt appended and a short one attended to; then ragged steps, in which a decode step
// and a step of several tokens each flush, and a sequence joins. The long prompt has about
// `quantized` tokens in pages; by default, as many as suit the device.
void exercise(const Spec& spec, const kvx_cache_options& options = {}, int quantized = 0);

// One bit a number, as a table with no scale, one of whose levels fp16 cannot hold.
inline reference::Layout unscaledSigns() {
  return {std::make_shared<reference::Format>(
              reference::Format{.name = "signs",
                                .definition = "kvx.format @signs levels table [-1.00045, 1.0] {\n"
                                              "  kvx.encode (%x, %top) { kvx.yield %x }\n}\n",
                                .levels = reference::Levels::Table,
                                .table = {-1.00045F, 1.0F},
                                .encode = [](float x, auto&&...) { return x; }}),
          1};
}

// Short KIVI under a shipped policy, in a model that is quick to follow step by step.
inline constexpr Model kSmallModel = {.qHeads = 4, .kvHeads = 2, .keyDim = 64};
inline Spec smallEvicting(const std::string& policy) {
  return evicting(shortKivi(kSmallModel), policy);
}

// Adds a second layer where the policy treats layers differently, or together.
inline Spec withEnoughLayers(Spec spec) {
  if (spec.policy->pyramid || spec.policy->scope == reference::Scope::OneSet) {
    spec.layers.push_back(Layer(spec.layers.front()));
  }
  return spec;
}

inline Budget inTokens(int heavy, int recent, int pinFirst = 0, int slack = 0) {
  return {.heavyTokens = heavy, .recentTokens = recent, .pinFirst = pinFirst, .slack = slack};
}

// A test's parameter with a name for it.
template <class Value>
struct Named {
  std::string name;
  Value value;
};

inline std::vector<Named<Spec>> underEachPolicy() {
  std::vector<Named<Spec>> specs;
  for (const auto& [name, policy] : reference::policies()) {
    specs.push_back({name, withEnoughLayers(smallEvicting(name))});
  }
  return specs;
}

template <class Value>
void PrintTo(const Named<Value>& named, std::ostream* out) {
  *out << named.name;
}

inline const auto kByName = [](const auto& info) {
  std::string name = info.param.name;
  std::ranges::replace(name, '-', '_');
  return name;
};

}  // namespace kvx::conformance
