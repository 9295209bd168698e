// A cache's spec, known both to the reference and, as text or flags, to kvx-gen.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "kvx/kvx.h"
#include "tests/conformance/data.h"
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
  bool latent = false;

  [[nodiscard]] int headRatio() const { return qHeads / kvHeads; }
  [[nodiscard]] int outDim() const { return valueDim ? valueDim : keyDim; }
  [[nodiscard]] int queryDim() const { return keyDim + (latent ? outDim() : 0); }
};

inline int dimOf(const Model& model, Role role) {
  return role == Role::Query ? model.queryDim() : role == Role::Key ? model.keyDim : model.outDim();
}

struct Spec {
  std::vector<Layer> layers;
  Model model;
  std::string preset;                  // if given, kvx-gen is told this in place of `layers`
  std::vector<std::string> schedules;  // to compile in, in place of the usual ones
  std::optional<Policy> policy;
  bool paged = false;
  std::map<int, Model> unlike;  // the layers with other heads than `model`, of the same type
  int period = 1;  // of so many of the model's layers, only the last is one of `layers`

  [[nodiscard]] const Model& modelOf(int layer) const {
    return unlike.contains(layer) ? unlike.at(layer) : model;
  }
  [[nodiscard]] int numberOf(int layer) const { return (layer + 1) * period - 1; }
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
