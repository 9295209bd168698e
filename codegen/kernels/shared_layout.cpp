#include "codegen/kernels/shared_layout.h"

#include <algorithm>

#include "codegen/kernels/attention/cooperative/workspace.h"
#include "codegen/kernels/attention/decoded/channel_slices.h"
#include "codegen/kernels/attention/decoded/query_fragments.h"
#include "codegen/kernels/attention/decoded/register_attention.h"
#include "codegen/kernels/attention/decoded/shared_sweeps.h"
#include "codegen/kernels/attention/level_table.h"
#include "codegen/kernels/attention/portable/workspace.h"
#include "codegen/kernels/attention/tensor_cores/packing.h"
#include "codegen/kernels/store/flush.h"

namespace kvx {

SharedLayout::SharedLayout(const LayerSpec& layer, const Target& target, const Schedule& schedule) {
  const PageLayout layout(layer);
  const auto take = [&](int size, int alignment = 16) {
    const int offset = roundUp(bytes, alignment);
    bytes = offset + size;
    return offset;
  };
  records = take(ir::kRecordsBytes);
  flags = take(8);
  mbarriersOfWarp = ir::copiesBySides(layer, target, schedule) ? 2 : schedule.stages;
  mbarriers = take(8 * (schedule.hasProducers()  ? SharedSweeps::mbarriers(schedule)
                        : schedule.sharesPages() ? schedule.stages
                                                 : schedule.warps * mbarriersOfWarp));
  for (const Side side : {kKeys, kValues}) {
    const TensorSpec& spec = *layout[side].spec;
    hasPairTable[side] = schedule.queries > 0 && schedule.method == Method::Codes &&
                         ir::suitsPairTable(spec, layer.dtype, target);
    const bool isSame = side == kValues && hasPairTable[kKeys] && hasPairTable[kValues] &&
                        spec.format->table == layer.keys.format->table;
    levelTables[side] = isSame
                            ? levelTables[kKeys]
                            : take(hasPairTable[side] ? ir::kPairTableBytes : ir::tableBytes(spec));
  }

  const int partial = partialBytes(layout, schedule.queries);
  const int flushing = ir::flushScratchBytes(
      layout, ir::scratchFor(target, schedule.warps, ir::flushSizeOf(target, schedule)));
  if (schedule.sharesPages()) {
    workspaceBytes = roundUp(flushing, 128);
    const int together = schedule.hasProducers() ? SharedSweeps(layer, target, schedule).bytes
                         : schedule.method == Method::Channels
                             ? ChannelSlices(layer, schedule).bytes
                             : CooperativeWorkspace(layer, target, schedule).bytes;
    workspaces = take(std::max({schedule.warps * workspaceBytes, partial, together}), 128);
    return;
  }

  int attending =
      target.hasMma() ? partial : PortableWorkspace(layer, layout, schedule.queries).bytes;
  const int queryBytes = queryStride(layout.keys) * 4;
  if (schedule.method == Method::Registers) {
    const QueryForm exact(layout.keys, layer.dtype, false);
    const QueryForm coded(layout.keys, layer.dtype, true);
    queries = take(schedule.queries / kTile * exact.bytes());
    codedQueries = coded == exact ? queries : take(schedule.queries / kTile * coded.bytes());
    if (ir::interleaves(layout.keys)) attending = std::max(attending, kRotatedQueries * queryBytes);
  } else {
    queries = take(schedule.queries * queryBytes);
    codedQueries = layout.keys.spec->rotation ? take(schedule.queries * queryBytes) : queries;
  }

  if (layer.isLatent) {
    latentQueries = take(partial);
    codedLatentQueries = layer.values.rotation ? take(partial) : latentQueries;
  }

  const int rotated = schedule.method == Method::Registers
                          ? kRotatedQueries
                          : std::min(schedule.queries, ir::kQuartet);
  scratchBytes =
      target.hasMma() && ir::interleaves(layout.values) ? partialBytes(layout, rotated) : 0;
  scratch = take(schedule.warps * scratchBytes);

  // The copies of scales lie behind the pages.
  int attendingToPages = target.pageCopy == PageCopy::None ? 0 : schedule.stages * layout.bytes;
  for (const Side side : {kKeys, kValues}) {
    prepared[side] = attendingToPages;
    if (schedule.method != Method::Registers) continue;
    attendingToPages += Decoding(layout[side], layer.dtype).preparedBytes;
  }
  workspaceBytes = roundUp(std::max({attendingToPages, attending, flushing}), 128);
  workspaces = take(schedule.warps * workspaceBytes, 128);
}

}  // namespace kvx
