#include "codegen/kernels/attention/decoded/shared_sweeps.h"

#include "codegen/kernels/attention/decoded/operand_buffer.h"
#include "codegen/kernels/attention/level_table.h"

namespace kvx {

SharedSweeps::SharedSweeps(const LayerSpec& layer, const Target& target, const Schedule& schedule)
    : consumers(schedule.warps - kProducerWarps),
      queryTiles(schedule.queries / consumers / kTile),
      producerRegisters(registerBudget(schedule)),
      consumerRegisters(producerRegisters) {
  if (constexpr int kEnough = 232;
      schedule.method == Method::Wgmma && consumerRegisters < kEnough) {
    const int all = consumerRegisters * schedule.warps;
    producerRegisters = std::min(producerRegisters, layer.values.dim > 128 ? 72
                                                    : schedule.blocks > 1  ? 80
                                                                           : 104);
    consumerRegisters =
        std::min(kEnough, (all - kProducerWarps * producerRegisters) / consumers / 8 * 8);
    producerRegisters = (all - consumers * consumerRegisters) / kProducerWarps / 8 * 8;
  }

  constexpr int kOtherBytes = 1536;  // for the records, the mbarriers and the driver
  int room = target.sharedPerUnit / schedule.blocks - kOtherBytes;
  for (const TensorSpec* tensor : {&layer.keys, &layer.values}) room -= ir::tableBytes(*tensor);
  const bool isNarrow = queryTiles * layer.values.dim <= 64 && consumerRegisters >= 168;
  // A third set lets one warpgroup of consumers run behind another.
  for (int wanted = isNarrow ? 128 : 64; wanted >= kTile; wanted /= 2) {
    for (sets = consumers > 4 ? kMostSets : 2; sets >= 2; --sets) {
      place(layer, schedule, wanted);
      if (bytes <= room) return;
    }
  }
}

void SharedSweeps::place(const LayerSpec& layer, const Schedule& schedule, int wantedTokens) {
  constexpr int kMostPages = 4;
  const PageLayout layout(layer);
  const Decoding keys(layout.keys, layer.dtype);
  tokens = sweepTokensFor(layout, layer.dtype, wantedTokens, kMostPages);
  pages = roundUp(tokens, layout.tokens) / layout.tokens;
  keyColumns = tokens + (keys.keepsOffsetsApart ? 8 : 0);

  bytes = 0;
  const auto take = [&](int size, int alignment = 16) {
    bytes = roundUp(bytes, alignment) + size;
    return bytes - size;
  };
  operands[kKeys] = take(
      ir::OperandBuffer::bytes(schedule.method, keyColumns, keys.terms * layout.keys.channelTiles));
  operands[kValues] =
      take(ir::OperandBuffer::bytes(schedule.method, layout.values.paddedDim, tokens / kTile));
  setBytes = bytes;
  take((sets - 1) * setBytes);
  stages = take(schedule.stages * pages * layout.bytes);
  gains = take(sets * 8);
  keyScales = take(keys.scalesLogits ? sets * tokens * 2 : 0);

  for (const Side side : {kKeys, kValues}) {
    prepared[side] = take(pages * Decoding(layout[side], layer.dtype).preparedBytes);
  }
  preparedBytes = bytes - prepared[kKeys];
  take(preparedBytes);

  constexpr int kOtherRegisters = 36;
  const QueryForm queries(layout.keys, layer.dtype, true);
  const int needed = queryTiles * (layout.values.paddedDim / 2 + keyColumns / 2 +
                                   queries.registers() / queries.terms);
  heldTerms = needed + kOtherRegisters <= consumerRegisters ? 1 : 0;
  ownBytes = heldTerms < queries.terms ? queryTiles * queries.bytes(heldTerms) : 0;
  for (const Side side : {kKeys, kValues}) {
    if (!ir::interleaves(layout[side])) continue;
    ownBytes = std::max(ownBytes, kRotatedQueries * queryStride(layout[side]) * 4);
  }
  own = take(consumers * ownBytes);
}

}  // namespace kvx
