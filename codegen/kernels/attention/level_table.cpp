#include "codegen/kernels/attention/level_table.h"

#include <cmath>

namespace kvx::ir {

int tableExponent(const TensorSpec& spec) {
  const std::vector<float>& table = spec.format->table;
  const float largest = std::max(std::abs(table.front()), std::abs(table.back()));
  return largest > 0 ? std::ilogb(largest) : 0;
}

void stageLevelTable(const KernelContext& context, Side side, FloatType type, Address to) {
  const TensorSpec& spec = *context.layout[side].spec;
  if (!hasTable(spec)) return;
  const std::vector<float>& table = spec.format->table;
  context.team.eachThread(1 << spec.bits, [&](I32 code) {
    F32 level = 0.0F;
    for (int i = 0; i < std::ssize(table); ++i) {
      level = select(code == i, F32(std::ldexp(table[i], -tableExponent(spec))), level);
    }
    store(to + code * 4, context.team.target.hasMma()
                             ? pack(type, level, level - roundTo(type, level))
                             : bitsOf(level));
  });
}

}  // namespace kvx::ir
