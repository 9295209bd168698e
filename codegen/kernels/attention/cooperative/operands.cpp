#include "codegen/kernels/attention/cooperative/operands.h"

namespace kvx::ir {

I32 termOf(int term, int terms, std::array<F32, 2> numbers) {
  for (F32& number : numbers) {
    if (terms > 1) number = term == 0 ? truncatedToHalf(number) : number - truncatedToHalf(number);
  }
  return packLoosely(FloatType::F16, numbers[0], numbers[1]);
}

I32 Operands::firstToken(const Pass& pass) const {
  const int strip = pass.layout.stripTokens;
  const I32 first = pass.team.warp * strip;
  return pass.team.warps * strip == workspace_.tokens ? first
                                                      : min(first, workspace_.tokens - strip);
}

Words Operands::fetchStrip(const Pass& pass, Side side, Address page, I32 firstInPage) const {
  return fetchCoded(pass, side, page, firstInPage + firstToken(pass), pass.layout.stripTokens);
}

CodedPage Operands::decodable(const Pass& pass, Side side, const Words& strip) const {
  return {
      I64(0), Address::shared(shared_.levelTables[side]), {0, 0}, strip, pass.layout.stripTokens};
}

void Operands::eachPair(const Pass& pass, Side side,
                        llvm::function_ref<void(const Pair&, Address)> body) const {
  const TensorLayout& tensor = pass.layout[side];
  const Team& team = pass.team;
  const bool keys = side == kKeys;
  const int strip = pass.layout.stripTokens;
  const int stride = workspace_.stride[side];
  const Address mine = Address::shared(team.lane / 4 * stride + team.lane % 4 * 4 +
                                       firstToken(pass) * (keys ? stride : 2) + shared_.workspaces);
  when(team.warps * strip == workspace_.tokens ? Bool(true) : team.warp < workspace_.tokens / strip,
       [&] {
         for (int token = 0; token < strip; token += 8) {
           for (int half = 0; half < 2 * tensor.channelTiles; ++half) {
             const int channel = tensor.channelAt(half, 0);
             const Cell<int> second =
                 keys ? Cell<int>{token, channel + 1} : Cell<int>{token + 1, channel};
             body({Cell<int>{token, channel}, second},
                  mine + (keys ? token * stride + half * 16 : half * 8 * stride + token * 2));
           }
         }
       });
}

void Operands::writeLevels(const Pass& pass, Side side, const Words& strip) const {
  const Numbers pairAt = codedParts(pass, side, decodable(pass, side, strip), Part::PairOfLevels);
  eachPair(pass, side, [&](const Pair& pair, Address to) {
    store(to, pairAt(pair[0].token, pair[0].channel));
  });
}

F32 Operands::writeNumbers(const Pass& pass, Side side, const Words& strip,
                           const SweptTokens& tokens, I32 gain) const {
  const Unit& unit = tokens.unit;
  const bool coded = !strip.empty();
  const int terms = coded ? workspace_.terms[side] : 1;
  const I32 first = unit.first + firstToken(pass);
  const Numbers numberAt = coded ? codedNumbers(pass, side, decodable(pass, side, strip))
                                 : exactNumbers(pass, side, {first, 0}, {unit.begin, unit.end});
  const I32 firstSlot = first + laneShift(pass.layout[side], pass.team.lane).token;
  const F32 factor = powerOfTwo(gain);
  Var<F32> largest = 0.0F;
  eachPair(pass, side, [&](const Pair& pair, Address to) {
    std::array<F32, 2> numbers;
    for (const auto [cell, scaled] : llvm::zip(pair, numbers)) {
      // A page may hold any bits outside the unit.
      const Bool isSound = coded && tokens.isEdge
                               ? within(firstSlot + cell.token, unit.begin, unit.end)
                               : Bool(true);
      const F32 number = select(isSound, numberAt(cell.token, cell.channel), F32(0.0F));
      largest = max(largest, abs(number));
      scaled = number * factor;
    }
    for (int term = 0; term < terms; ++term) {
      store(to + term * workspace_.termBytes[side], termOf(term, terms, numbers));
    }
  });
  return largest;
}

}  // namespace kvx::ir
