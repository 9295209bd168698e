#include "codegen/kernels/shared_plan.h"

#include <algorithm>

#include "codegen/kernels/flush.h"

namespace kvx {

SharedPlan::SharedPlan(const PageLayout& layout, const Target& target, const Schedule& schedule) {
  const auto take = [&](int size, int alignment = 16) {
    const int offset = roundUp(bytes, alignment);
    bytes = offset + size;
    return offset;
  };
  records = take(ir::kRecordsBytes);
  flags = take(8);
  signals = take(schedule.warps * schedule.stages * 8);

  const int queryBytes = schedule.queries * queryStride(layout.keys) * 4;
  queries = take(queryBytes);
  rotatedQueries = layout.keys.spec->rotation ? take(queryBytes) : queries;
  for (const Side side : {kKeys, kValues}) {
    const std::optional<Format>& format = layout[side].spec->format;
    const bool looksUp = target.tensorCores() && format && format->levels == Levels::Table;
    levelTables[side] = take(looksUp ? 4 << layout[side].bits : 0);
  }

  const int partial = partialBytes(layout, schedule.queries);
  const int probabilities = target.tensorCores() ? 0 : ir::kLanes * schedule.queries * 4;
  scratchBytes = std::max(probabilities, layout.values.spec->rotation ? partial : 0);
  scratch = take(schedule.warps * scratchBytes);

  workspaceBytes = roundUp(
      std::max({schedule.stages * layout.bytes, partial, ir::flushScratchBytes(layout)}), 128);
  workspaces = take(schedule.warps * workspaceBytes, 128);
}

}  // namespace kvx
