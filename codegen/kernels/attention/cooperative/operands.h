// Writes a sweep's keys or values to shared memory in fp16, as the A operand. A warp takes a strip
// of tokens, and its lanes the numbers that the page layout gives them. Channels keep the order of
// that layout's fragments, in which a warp's stores meet no conflict of banks.
#pragma once

#include "codegen/kernels/attention/attention.h"
#include "codegen/kernels/attention/cooperative/workspace.h"
#include "codegen/kernels/attention/portable/numbers.h"

namespace kvx::ir {

// The channel at this position of a row of keys, or in this row of values.
inline I32 channelAtPosition(const TensorLayout& tensor, I32 position) {
  return tensor.channelAt<I32>(position / 8, position % 8);
}

// Vulkan may convert to fp16 in either direction, and may drop a conversion that is undone. These
// give floats that convert exactly.
inline F32 truncatedToHalf(F32 number) { return fromBits(bitsOf(number) & ~0x1fff); }
// The factor adds between a third and three quarters of fp16's last place, in place of a half.
inline F32 roundedToHalf(F32 number) { return truncatedToHalf(number * (1 + 0x1.7p-12F)); }

// Splits each of two numbers into `terms` numbers in fp16, and gives the pair of those at `term`.
I32 termOf(int term, int terms, std::array<F32, 2> numbers);

// What a thread needs of one side's codes and parameters. The scales and the means are those that
// are kept apart, as whole words.
struct Fetched {
  Words ofStrip, scales, means;
};

struct SweptTokens {
  Unit unit;
  Address page;
  I32 firstInPage;
  bool isEdge;
  std::array<std::optional<Fetched>, 2> fetched = {};  // by side, if that was done ahead
};

class Operands {
 public:
  Operands(const CooperativeWorkspace& workspace, const SharedLayout& shared)
      : workspace_(workspace), shared_(shared) {}

  [[nodiscard]] Words fetchStrip(const Pass& pass, Side side, Address page, I32 firstInPage) const;
  // For a side that keeps its scales apart. `strip` is what was fetched.
  void writeLevels(const Pass& pass, Side side, const Words& strip) const;
  // Writes the numbers times 2^gain, and returns the largest magnitude among the thread's own. With
  // no strip they are exact.
  [[nodiscard]] F32 writeNumbers(const Pass& pass, Side side, const Words& strip,
                                 const SweptTokens& tokens, I32 gain) const;

 private:
  // A warp that has no strip fetches the last.
  [[nodiscard]] I32 firstToken(const Pass& pass) const;
  [[nodiscard]] CodedPage decodable(const Pass& pass, Side side, const Words& strip) const;
  // Calls `body` for each of the lane's pairs, with the cells that lane 0 has there.
  using Pair = std::array<Cell<int>, 2>;
  void eachPair(const Pass& pass, Side side,
                llvm::function_ref<void(const Pair&, Address to)> body) const;

  const CooperativeWorkspace& workspace_;
  const SharedLayout& shared_;
};

}  // namespace kvx::ir
