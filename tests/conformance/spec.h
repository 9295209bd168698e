// A cache's spec, known both to the reference and, as text or flags, to kvx-gen.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kvx/kvx.h"
#include "tests/reference/policy.h"
#include "tests/reference/stream.h"

namespace kvx::conformance {

using reference::Budget;
using reference::Layer;
using reference::Layout;
using reference::Policy;
using reference::Type;

struct Model {
  int qHeads = 8, kvHeads = 2;
  int keyDim = 128;
  int valueDim = 0;  // 0: as the keys
  Type type = Type::F16;
  bool sinks = false;

  [[nodiscard]] int headRatio() const { return qHeads / kvHeads; }
  [[nodiscard]] int outDim() const { return valueDim ? valueDim : keyDim; }
};

struct Spec {
  std::vector<Layer> layers;
  Model model;
  std::string preset;                  // if given, kvx-gen is told this in place of `layers`
  std::vector<std::string> schedules;  // to compile in, in place of the usual ones
  std::optional<Policy> policy;
};

// The shipped file of that name, with one layer.
Spec preset(const std::string& name, const Model& model = {});

// KIVI's layout, whose residual may be shortened so that short inputs are quantized.
Layer kivi(int bits = 2, int residual = 128);

// KIVI with a short residual. Most tests use it, so that they share kernels.
inline Spec shortKivi(const Model& model = {}) { return {{kivi(2, 32)}, model}; }

// With a shipped policy. Settings that the test then changes go into the spec's text.
Spec evicting(Spec spec, const std::string& policy);

// Of a Vulkan device that has the matrix path. If not, bf16 specs are compiled for the packed one.
bool matricesTakeBf16();

// What kvx-gen is given, to be read by a person.
std::string describe(const Spec& spec);

// What kvx-gen prints for the spec with these further flags.
std::string generate(const Spec& spec, const std::vector<std::string>& flags);

// Those that kvx-gen offers, the best first.
std::vector<std::string> schedulesOf(const Spec& spec);
std::vector<std::string> schedulesOf(const Spec& spec, const std::string& method);

// Generates the library, unless that was done before by the same kvx-gen.
std::shared_ptr<kvx_library> libraryFor(const Spec& spec);

}  // namespace kvx::conformance
