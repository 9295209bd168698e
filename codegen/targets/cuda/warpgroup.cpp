#include "codegen/targets/cuda/warpgroup.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FormatVariadic.h>

namespace kvx::cuda {
namespace {

constexpr llvm::StringLiteral kDefiningMacro = "KVX_WARPGROUP_MMA";

// `format` for each number from `first`.
std::string numbered(const char* format, unsigned first, unsigned count) {
  const auto spell = [&](unsigned number) { return llvm::formatv(format, number).str(); };
  return llvm::join(llvm::map_to_vector(llvm::seq(first, first + count), spell), ",");
}

}  // namespace

std::string wrapperName(lane::WarpgroupMmaOp op) {
  return llvm::formatv("warpgroup_{0}_{1}_{2}x{3}_of{4}", op.getC().empty() ? "mul" : "mma",
                       stringifyEnum(op.getElement()), 4 * op.getA().size(), 2 * op.getNumResults(),
                       op.getStride());
}

std::string wrapperDefinition(lane::WarpgroupMmaOp op) {
  const unsigned sums = op.getNumResults();
  const unsigned steps = op.getA().size() / 4;
  const bool adds = !op.getC().empty();
  const llvm::StringRef type = stringifyEnum(op.getElement());
  std::string text;
  llvm::raw_string_ostream out(text);
  out << llvm::formatv("{0}({1}, {2}, {3}, {4}, {5}, {6},\n", kDefiningMacro, wrapperName(op), type,
                       2 * sums, steps, op.getStride(), adds)
      << "  \"wgmma.fence.sync.aligned;\"\n";
  for (unsigned step = 0; step < steps; ++step) {
    out << llvm::formatv("  \"wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} ", 2 * sums, type)
        << '{' << numbered("%{0}", 0, sums) << "},{" << numbered("%{0}", sums + 4 * step, 4)
        << "},%" << sums + 4 * steps + step << (adds || step > 0 ? ",1" : ",0") << ",1,1,0;\"\n";
  }
  const std::string descriptor = "\"l\"(descriptor(b," + std::to_string(op.getStride()) + ",{0}))";
  out << "  \"wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;\"\n"
      << "  : " << numbered(adds ? "\"+f\"(d[{0}])" : "\"=f\"(d[{0}])", 0, sums) << "\n"
      << "  : " << numbered("\"r\"(a[{0}])", 0, 4 * steps) << ",\n"
      << "    " << numbered(descriptor.c_str(), 0, steps) << ")\n";
  return text;
}

bool usesWarpgroups(llvm::StringRef source) { return source.contains(kDefiningMacro); }

}  // namespace kvx::cuda
