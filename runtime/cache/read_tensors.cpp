#include "runtime/cache/read_tensors.h"

#include "runtime/device/tensors.h"
#include "runtime/error.h"

namespace kvx::runtime {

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
