#include "codegen/kernels/attention/level_table.h"

#include <cmath>

namespace kvx::ir {
namespace {

F32 levelOf(const TensorSpec& spec, I32 code) {
  const std::vector<float>& table = spec.format->table;
  F32 level = 0.0F;
  for (int i = 0; i < std::ssize(table); ++i) {
    level = select(code == i, F32(std::ldexp(table[i], -tableExponent(spec))), level);
  }
  return level;
}

}  // namespace

int tableExponent(const TensorSpec& spec) {
  const std::vector<float>& table = spec.format->table;
  const float largest = std::max(std::abs(table.front()), std::abs(table.back()));
  return largest > 0 ? std::ilogb(largest) : 0;
}

void stageLevelTable(const KernelContext& context, Side side, FloatType type, Address to) {
  const TensorSpec& spec = *context.layout[side].spec;
  if (!hasTable(spec)) return;
  context.team.eachThread(1 << spec.bits, [&](I32 code) {
    const F32 level = levelOf(spec, code);
    store(to + code * 4, context.team.target.hasMma()
                             ? pack(type, level, level - roundTo(type, level))
                             : bitsOf(level));
  });
}

bool suitsPairTable(const TensorSpec& spec, FloatType dtype, const Target& target) {
  if (!hasTable(spec) || spec.bits != 4 || !target.hasMma() || !target.hasByteInstructions)
    return false;
  const auto isExact = [&](float level) {
    const float entry = std::ldexp(level, -tableExponent(spec));
    if (entry == 0) return true;
    const float digits = std::ldexp(entry, (dtype == FloatType::F16 ? 10 : 7) - std::ilogb(entry));
    return std::ilogb(entry) >= -14 && digits == std::trunc(digits);
  };
  return target.sharedPerUnit >= 5 * kPairTableBytes && llvm::all_of(spec.format->table, isExact);
}

void stagePairTable(const KernelContext& context, Side side, Address to) {
  constexpr int kCodes = 16;
  constexpr int kStoreBytes = 16;
  const Team& team = context.team;
  const F32 mine = levelOf(*context.layout[side].spec, team.lane % kCodes);
  loop(team.warp * (kLanes * kStoreBytes), kPairTableBytes, team.threads * kStoreBytes,
       [&](I32 first) {
         const I32 byte = first + team.lane * kStoreBytes;
         const I32 codes = byte / kPairEntryBytes;
         const I32 entry = pack(context.layer.dtype, shuffle(mine, codes % kCodes),
                                shuffle(mine, codes / kCodes));
         storeWords(to + byte, Words(kStoreBytes / 4, entry));
       });
}

}  // namespace kvx::ir
