#include "codegen/kernels/shared_layout.h"

#include <algorithm>

#include "codegen/kernels/attention/level_table.h"
#include "codegen/kernels/attention/portable/workspace.h"
#include "codegen/kernels/store/flush.h"

namespace kvx {

SharedLayout::SharedLayout(const PageLayout& layout, const Target& target,
                           const Schedule& schedule) {
  const auto take = [&](int size, int alignment = 16) {
    const int offset = roundUp(bytes, alignment);
    bytes = offset + size;
    return offset;
  };
  records = take(ir::kRecordsBytes);
  flags = take(8);
  mbarriers = take(schedule.warps * schedule.stages * 8);

  const int queryBytes = schedule.queries * queryStride(layout.keys) * 4;
  queries = take(queryBytes);
  rotatedQueries = layout.keys.spec->rotation ? take(queryBytes) : queries;
  for (const Side side : {kKeys, kValues}) {
    levelTables[side] = take(ir::hasTable(*layout[side].spec) ? 4 << layout[side].bits : 0);
  }

  const int partial = partialBytes(layout, schedule.queries);
  scratchBytes = target.hasMma() && layout.values.spec->rotation ? partial : 0;
  scratch = take(schedule.warps * scratchBytes);

  const int pageBuffers = target.pageCopy == PageCopy::None ? 0 : schedule.stages * layout.bytes;
  const int attention =
      target.hasMma() ? partial : PortableWorkspace(layout, schedule.queries).bytes;
  workspaceBytes = roundUp(
      std::max({pageBuffers, attention, ir::flushScratchBytes(layout, target.sparesShared())}),
      128);
  workspaces = take(schedule.warps * workspaceBytes, 128);
}

}  // namespace kvx
