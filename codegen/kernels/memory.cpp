// The kernels that know nothing of caches: the runtime's copies, and the benchmark's yardstick.
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/records.h"

namespace kvx {
namespace ir {
namespace {

constexpr int kCopyThreads = 128;
constexpr int kInFlight = 4;

// Calls `use` with the `words` words at each index from `begin` by `step`, loading several first.
void loadAhead(Address from, I32 begin, I32 end, I32 step, int words, Access access,
               llvm::function_ref<void(I32, const Words&)> use) {
  loop(begin, end, step * kInFlight, [&](I32 first) {
    std::vector<std::vector<Var<I32>>> loaded(kInFlight, std::vector(words, Var<I32>(0)));
    for (int i = 0; i < kInFlight; ++i) {
      const I32 index = first + step * i;
      when(index < end, [&] {
        std::ranges::copy(loadWords(from.at(index, 4 * words), words, access), loaded[i].begin());
      });
    }
    for (int i = 0; i < kInFlight; ++i) use(first + step * i, {loaded[i].begin(), loaded[i].end()});
  });
}

void copy() {
  const CopyArguments arguments;
  loop(blockId(), arguments.count, gridSize(), [&](I32 index) {
    const CopyCommand command(Address(arguments.commands).at(index, sizeof(kvx_abi_copy)));
    const I32 count = command.bytes / 4;
    const auto write = [&](I32 word, const Words& value) {
      when(word < count, [&] { storeWords(Address(command.to).at(word, 4), value); });
    };
    when(
        isNonZero(command.from),
        [&] { loadAhead(command.from, threadId(), count, kCopyThreads, 1, Access::Plain, write); },
        [&] { loop(threadId(), count, kCopyThreads, [&](I32 word) { write(word, {0}); }); });
  });
}

void scan(int threads) {
  const ScanArguments arguments;
  Var<I32> mixed = 0;
  loadAhead(arguments.from, blockId() * threads + threadId(), arguments.vectors,
            gridSize() * threads, 4, Access::Streaming, [&](I32 /*index*/, const Words& words) {
              for (const I32 word : words) mixed = mixed ^ word;
            });
  // The store almost never happens, but it keeps the compiler from removing the loads.
  when(mixed == 0x6b767821, [&] { store(arguments.checksum, mixed); });
}

}  // namespace
}  // namespace ir

KernelModule buildCopyKernel(mlir::MLIRContext& context) {
  ir::Kernel kernel(context);
  ir::copy();
  return kernel.finish("kvx_copy", {.threads = ir::kCopyThreads});
}

KernelModule buildScanKernel(mlir::MLIRContext& context, const Target& target) {
  ir::Kernel kernel(context);
  // Every Vulkan device allows 128 threads.
  const int threads = target.backend == Backend::Cuda ? 512 : 128;
  ir::scan(threads);
  return kernel.finish("kvx_scan", {.threads = threads});
}

}  // namespace kvx
