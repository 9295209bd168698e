// The kernel that decodes a head stream of an engine's pool. A thread block takes a row at a time.
#include "codegen/kernels/paged/paged_kernels.h"
#include "codegen/kernels/row_decoder.h"
#include "codegen/kernels/source/engine_pool.h"

namespace kvx {
namespace ir {
namespace {

void readPool(const LayerSpec& layer, const Team& team) {
  const PagedReadArguments arguments;
  const PageLayout layout(layer);
  const EnginePool pool(layer, layout, arguments.pool, arguments.request, arguments.kvHead,
                        arguments.length);
  const RowDecoder decoder(layer, layout, team, pool, Address::shared(0));
  const std::array tensors{arguments.keys, arguments.values};
  loop(blockId(), arguments.rows, gridSize(), [&](I32 row) {
    when(
        row < arguments.length - arguments.first,
        [&] { decoder.write(tensors, row, arguments.first + row); },
        [&] { decoder.write(tensors, row, std::nullopt); });
  });
}

}  // namespace
}  // namespace ir

KernelModule buildPagedReadKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                                  const Target& target) {
  ir::Kernel kernel(context);
  const ir::Team team(target, target.warpIsSubgroup() ? 4 : 1);
  ir::readPool(layer, team);
  return kernel.finish("kvx_paged_read", {team.threads, ir::RowDecoder::sharedBytes(layer)});
}

}  // namespace kvx
