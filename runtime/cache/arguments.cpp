#include "runtime/cache/arguments.h"

#include <algorithm>
#include <numeric>

#include "runtime/device/tensors.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr Axis kRows{"row"};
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
      require(layout_.policy && layout_.policy->reads_hints,
              "hints is given, but the library has no policy that reads hints");
      hints_ = add(step.hints, {"hints", {kFloat32}, {kRows}}, {});
    }
    return {arguments_, hints_};
  }

 private:
  [[nodiscard]] bool observes() const { return layout_.policy && layout_.policy->reads_attention; }
  [[nodiscard]] Axis queryHeads() const { return {"head", layout_.kvHeads * layout_.headRatio()}; }
  [[nodiscard]] Axis channels(int tensor) const {
    return {"channel", layout_.abi.tensors[tensor].dim};
  }

  Address add(const DLTensor* tensor, const TensorRule& rule, std::span<std::uint32_t> strides) {
    const TensorView view = checkTensor(tensor, rule, driver_);
    require(view.rows >= neededRows_, rule.name, " has ", view.rows,
            view.rows == 1 ? " row" : " rows", ", but the plan has ", neededRows_, " tokens");
    arguments_.rows = std::min(arguments_.rows, view.rows);
    std::copy_n(view.strides.begin(), strides.size(), strides.begin());
    return view.address;
  }

  Address addStored(const DLTensor* tensor, const char* name, int index,
                    std::span<std::uint32_t> strides) {
    return add(tensor,
               {.name = name,
                .types = {dtype_},
                .axes = {kRows, {"head", layout_.kvHeads}, channels(index)},
                .alignment = std::gcd(channels(index).extent, kVectorElements)},
               strides);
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
    const Axis keys = channels(KVX_ABI_KEYS);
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
  Address hints_ = 0;
};

}  // namespace

StepTensors checkStep(Action action, const kvx_step& step, const ClassLayout& layout,
                      DLDataType dtype, std::uint32_t neededRows, Driver& driver) {
  return StepArguments(layout, dtype, neededRows, driver).build(action, step);
}

std::uint32_t signalOf(const kvx_read& read, const Library& library) {
  if (!read.scores) return 0;
  const kvx_abi_policy* policy = library.abi().policy;
  require(policy && policy->signal_count > 0,
          "scores is given, but the library has no policy that keeps a signal");
  for (std::uint32_t index = 0; index < policy->signal_count; ++index) {
    if (!read.signal || read.signal == std::string_view(policy->signals[index])) return index;
  }
  fail(KVX_INVALID_ARGUMENT, "signal '", read.signal, "' is not among those that policy ",
       policy->name, " keeps: ", library.signals());
}

kvx_abi_read_args checkRead(const kvx_read& read, const ClassLayout& layout,
                            std::uint32_t liveTokens, Driver& driver) {
  std::optional<std::uint32_t> rows;
  const auto add = [&](const DLTensor* tensor, const char* name, DLDataType type,
                       std::initializer_list<Axis> axes) -> Address {
    if (!tensor) return 0;
    const TensorView view = checkTensor(
        tensor, {.name = name, .types = {type}, .axes = axes, .contiguous = true}, driver);
    require(view.rows >= liveTokens, name, " has ", view.rows, " rows, but the sequence has ",
            layout.policy ? "up to " : "", liveTokens, " live tokens");
    require(view.rows == rows.value_or(view.rows), name, " has ", view.rows,
            " rows, but the other tensors have ", rows.value_or(0));
    rows = view.rows;
    return view.address;
  };
  const Axis heads{"head", layout.kvHeads};
  const auto& [keys, values] = layout.abi.tensors;
  kvx_abi_read_args arguments{
      .keys = add(read.keys, "keys", kFloat32, {heads, kRows, {"channel", keys.dim}}),
      .values = add(read.values, "values", kFloat32, {heads, kRows, {"channel", values.dim}}),
      .positions = add(read.positions, "positions", kInt32, {heads, kRows}),
      .scores = add(read.scores, "scores", kFloat32, {heads, kRows})};
  arguments.rows = rows.value_or(0);
  return arguments;
}

}  // namespace kvx::runtime
