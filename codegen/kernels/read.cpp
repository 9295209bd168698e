// The kernel that decodes a stream: a block takes a token, a thread a channel.
#include "codegen/kernels/codec.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/rotation.h"
#include "codegen/kernels/stream.h"

namespace kvx {
namespace ir {
namespace {

constexpr int kThreads = 64;

void readStream(const LayerSpec& layer) {
  const ReadArguments arguments;
  const PageLayout layout(layer);
  const Stream stream(layout, arguments.stream, arguments.table, arguments.tableMask, 0,
                      arguments.maxDrop);
  const Header header(stream.record());
  const I32 first = layer.window > 0 ? max(header.length - arguments.window, 0) : I32(0);

  const auto valueOf = [&](Side side, I32 slot, I32 channel) -> F32 {
    Var<F32> value = 0.0F;
    const auto fromPage = [&] {
      const Address page = stream.page(slot / layout.tokens);
      value = unrotated(layout[side], channel, [&](I32 stored) {
        return decode(layout[side], layer.dtype, page, slot % layout.tokens, stored);
      });
    };
    when(slot < header.flushed[side], fromPage, [&] {
      when(slot < header.length,
           [&] { value = loadNumber(layer.dtype, stream.ringRow(side, slot) + channel * 2); });
    });
    return value;
  };

  loop(blockId(), arguments.rows, gridSize(), [&](I32 row) {
    const I32 slot = first + row;
    for (const Side side : {kKeys, kValues}) {
      const I64 to = side == kKeys ? arguments.keys : arguments.values;
      const int dim = layout[side].dim;
      loop(threadId(), select(isNonZero(to), I32(dim), I32(0)), kThreads, [&](I32 channel) {
        store(Address(to).at(row, 4 * dim) + channel * 4, valueOf(side, slot, channel));
      });
    }
    when(isNonZero(arguments.positions) & (threadId() == 0), [&] {
      store(Address(arguments.positions).at(row, 4),
            select(slot < header.length, slot + (header.position - header.length), I32(-1)));
    });
  });
}

}  // namespace
}  // namespace ir

KernelModule buildReadKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                             const Target& /*target*/) {
  ir::Kernel kernel(context);
  ir::readStream(layer);
  return kernel.finish("kvx_read", {.threads = ir::kThreads});
}

}  // namespace kvx
