#include "codegen/library/step_cost.h"

#include <algorithm>

#include "codegen/kernels/attention/cooperative/workspace.h"
#include "codegen/kernels/attention/decoded/query_fragments.h"
#include "codegen/kernels/attention/level_table.h"
#include "codegen/library/step_schedules.h"

namespace kvx {
namespace {

// Costs are measured on Hopper, as the bits that could be read for each of a tensor's numbers.

double decodingCost(const TensorLayout& tensor, FloatType dtype) {
  const Decoding decoding(tensor, dtype);
  if (!tensor.spec->format) return 0.2;
  if (ir::hasTable(*tensor.spec)) return 16;
  if (decoding.scalesLogits) return 1.6;
  return decoding.inPairs ? 1.6 + 0.7 * decoding.terms : 5.4 + 1.6 * decoding.terms;
}

// Without arithmetic in bf16, the products with scales take many instructions.
double costOnCodes(const TensorLayout& tensor, FloatType dtype, const Target& target, int queries) {
  double cost = std::max(3.0, 0.46 * queries + 0.4);
  if (ir::hasTable(*tensor.spec)) cost *= 1.4;
  const bool emulates = !target.hasBf16Arithmetic && dtype == FloatType::BF16;
  return emulates && tensor.scaling == Scaling::Columns ? cost + 0.5 * queries : cost;
}

// How many times each number goes through the tensor cores, once decoded.
int productsOf(const TensorLayout& tensor, FloatType dtype) {
  if (tensor.side == kValues) return 1;
  const QueryForm queries(tensor, dtype, true);
  return queries.mayDropTerm ? 1 : Decoding(tensor, dtype).terms + queries.terms - 1;
}

// A warp decodes a strip, so a short sweep leaves warps idle. A thread block's phases wait for one
// another, so one that is alone on its unit is slower.
double costOnOpaqueMatrices(const CooperativeWorkspace& workspace, Side side,
                            const Schedule& schedule) {
  const int terms = workspace.terms[side];
  const double decoding = workspace.keepsScalesApart[side] ? 4 : 12 + 8 * terms;
  const double products = 3.0 * terms * workspace.columns[side] / kTile;
  return ((decoding + 2) * std::max(1.0, 64.0 / workspace.tokens) + products +
          0.6 * schedule.queries) *
         (schedule.blocks == 1 ? 1.6 : 1);
}

double costByFma(const Target& target, const Schedule& schedule) {
  return (4 + 3 * schedule.queries) * (target.warpIsSubgroup() ? 1 : 1.5);
}

double costOf(const TensorLayout& tensor, FloatType dtype, const Target& target,
              const Schedule& schedule) {
  const double tiles = static_cast<double>(schedule.queries) / kTile;
  const double decoding = decodingCost(tensor, dtype);
  const int products = productsOf(tensor, dtype);
  switch (schedule.method) {
    case Method::Codes: return costOnCodes(tensor, dtype, target, schedule.queries);
    case Method::Registers:
      // Where no page is copied ahead, each warp waits for its page's scales.
      return (decoding + tiles * (1.7 * products + 1.0)) *
             (target.pageCopy == PageCopy::None ? 2.2 : 1);
    // Its warps work in step, and each repeats the softmax.
    case Method::Channels: return 1.3 * (decoding + 1.7 * products + 1.5);
    case Method::Cooperative:
    case Method::Plain: break;
    case Method::Shared: return 1.3 * decoding + tiles * (2.4 * products + 1.4);
    case Method::Wgmma: return 1.3 * decoding + tiles * (1.2 * products + 0.4);
  }
  llvm_unreachable("no method of tensor cores");
}

}  // namespace

int pageWork(const LayerSpec& layer, const Target& target, const Schedule& schedule) {
  const PageLayout layout(layer);
  const bool isCooperative = schedule.method == Method::Cooperative;
  const bool hasMma = targetForStep(layer, schedule.method, target).hasMma();
  double bits = 0;
  for (const Side side : {kKeys, kValues}) {
    const double cost = isCooperative
                            ? costOnOpaqueMatrices({layer, target, schedule}, side, schedule)
                        : hasMma ? costOf(layout[side], layer.dtype, target, schedule)
                                 : costByFma(target, schedule);
    bits += cost * layout[side].paddedDim;
  }
  return static_cast<int>(bits / 8 * layout.tokens);
}

}  // namespace kvx
