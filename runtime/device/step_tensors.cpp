#include "runtime/device/step_tensors.h"

#include <algorithm>
#include <numeric>

#include "runtime/device/tensors.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kVectorElements = 8;

// Builds a step's arguments from its tensors, each of which needs `neededRows` rows.
class StepArguments {
 public:
  StepArguments(const ClassLayout& layout, DLDataType dtype, std::uint32_t neededRows,
                Driver& driver)
      : layout_(layout), dtype_(dtype), neededRows_(neededRows), driver_(driver) {}

  [[nodiscard]] StepTensors build(Action action, const kvx_step& step) {
    arguments_.rows = UINT32_MAX;
    arguments_.k = addStored(step.k, "k", KVX_ABI_KEYS, arguments_.k_strides);
    arguments_.v = addStored(step.v, "v", KVX_ABI_VALUES, arguments_.v_strides);
    if (action == Action::Step || observes()) addQueries(step);
    if (action == Action::Step) addResults(step);
    if (step.hints) {
      hints_ = checkHints(step.hints, layout_, driver_);
      add({.rows = hints_.rows}, "hints", {});
    }
    return {arguments_, hints_};
  }

 private:
  [[nodiscard]] bool observes() const { return layout_.policy && layout_.policy->reads_attention; }
  [[nodiscard]] Axis queryHeads() const { return {"head", layout_.kvHeads * layout_.headRatio()}; }
  [[nodiscard]] Axis channels(int tensor) const {
    return {"channel", layout_.abi.tensors[tensor].dim};
  }

  Address add(const TensorView& view, const char* name, std::span<std::uint32_t> strides) {
    require(view.rows >= neededRows_, name, " has ", view.rows, view.rows == 1 ? " row" : " rows",
            ", but the plan has ", neededRows_, " tokens");
    arguments_.rows = std::min(arguments_.rows, view.rows);
    std::copy_n(view.strides.begin(), strides.size(), strides.begin());
    return view.address;
  }

  Address add(const DLTensor* tensor, const TensorRule& rule, std::span<std::uint32_t> strides) {
    return add(checkTensor(tensor, rule, driver_), rule.name, strides);
  }

  Address addStored(const DLTensor* tensor, const char* name, int side,
                    std::span<std::uint32_t> strides) {
    return add(checkStored(tensor, name, side, layout_, dtype_, driver_), name, strides);
  }

  void addResults(const kvx_step& step) {
    const Axis heads = queryHeads();
    arguments_.out = add(step.out,
                         {.name = "out",
                          .types = {dtype_, kFloat32},
                          .axes = {kRows, heads, channels(KVX_ABI_VALUES)},
                          .written = true},
                         arguments_.out_strides);
    if (step.out->dtype.bits == kFloat32.bits) arguments_.flags |= KVX_ABI_OUT_IS_F32;
    if (step.lse) {
      arguments_.lse = add(
          step.lse, {.name = "lse", .types = {kFloat32}, .axes = {kRows, heads}, .written = true},
          {&arguments_.lse_stride, 1});
    }
  }

  void addQueries(const kvx_step& step) {
    const Axis heads = queryHeads();
    const Axis keys = {"channel", queryDimOf(layout_.abi)};
    if (observes()) {
      require(step.q != nullptr, "q is NULL, but policy ", layout_.policy->name,
              " reads attention");
    }
    arguments_.q = add(step.q,
                       {.name = "q",
                        .types = {dtype_},
                        .axes = {kRows, heads, keys},
                        .alignment = observes() ? std::gcd(keys.extent, kVectorElements) : 1},
                       arguments_.q_strides);
    if (layout_.abi.has_sinks) {
      require(step.sinks != nullptr, "sinks is NULL, but layer ", step.layer, " has sink logits");
      arguments_.sinks = checkTensor(step.sinks, {"sinks", {kFloat32}, {heads}}, driver_).address;
    } else {
      require(!step.sinks, "sinks is given, but layer ", step.layer, " has no sink logits");
    }
  }

  const ClassLayout& layout_;
  DLDataType dtype_;
  std::uint32_t neededRows_;
  Driver& driver_;
  kvx_abi_step_args arguments_{};
  Hints hints_;
};

}  // namespace

Hints checkHints(const DLTensor* hints, const ClassLayout& layout, Driver& driver) {
  require(layout.policy && layout.policy->reads_hints,
          "hints is given, but the library has no policy that reads hints");
  if (hints && hints->ndim == 2) {
    const TensorView view =
        checkTensor(hints, {"hints", {kFloat32}, {kRows, {"head", layout.kvHeads}}}, driver);
    return {view.address, view.rows, {view.strides[0], 1}};
  }
  const TensorView view = checkTensor(hints, {"hints", {kFloat32}, {kRows}}, driver);
  return {view.address, view.rows, {1, 0}};
}

TensorView checkStored(const DLTensor* tensor, const char* name, int side,
                       const ClassLayout& layout, DLDataType dtype, Driver& driver) {
  const std::uint32_t dim = layout.abi.tensors[side].dim;
  return checkTensor(tensor,
                     {.name = name,
                      .types = {dtype},
                      .axes = {kRows, {"head", layout.kvHeads}, {"channel", dim}},
                      .alignment = std::gcd(dim, kVectorElements)},
                     driver);
}

StepTensors checkStep(Action action, const kvx_step& step, const ClassLayout& layout,
                      DLDataType dtype, std::uint32_t neededRows, Driver& driver) {
  return StepArguments(layout, dtype, neededRows, driver).build(action, step);
}

}  // namespace kvx::runtime
