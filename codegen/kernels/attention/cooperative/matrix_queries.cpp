#include "codegen/kernels/attention/cooperative/matrix_queries.h"

#include "codegen/kernels/attention/cooperative/operands.h"

namespace kvx::ir {

MatrixQueries::MatrixQueries(const Pass& pass, const QueryThreads& threads,
                             const MatrixGrid& logits, const CooperativeWorkspace& workspace,
                             Address start)
    : pass_(pass),
      threads_(threads),
      logits_(logits),
      workspace_(workspace),
      start_(start),
      ownChannels_(2 * threads.turns(pass.layout.keys.paddedDim / 2).size(), Var<F32>(0.0F)) {}

void MatrixQueries::start() {
  if (!pass_.layout.keys.spec->rotation) load(false);
}

void MatrixQueries::prepare(Bool codedKeys) {
  if (!pass_.layout.keys.spec->rotation) return;
  const I32 wanted = select(codedKeys, I32(1), I32(0));
  when(held_ != wanted, [&] { load(codedKeys); });
  held_ = wanted;
}

F32 MatrixQueries::timesMean(const Words& means) const {
  F32 sum = 0.0F;
  for (const auto [i, number] : llvm::enumerate(ownChannels_)) {
    sum = fma(number, unpack(pass_.layer.dtype, means[i / 2], static_cast<int>(i % 2)), sum);
  }
  return sum;
}

void MatrixQueries::load(Bool rotated) {
  const TensorLayout& keys = pass_.layout.keys;
  const int queries = threads_.queries;
  const Rows rows{start_, queryStride(keys)};
  QueryChannels(pass_, pass_.item, kKeys, 0, queries).store(rows);
  syncShared();
  when(rotated, [&] { rotateInPlace(keys, pass_.team.asOneWarp(), rows, queries); });

  const std::vector<QueryThreads::Turn> pairs = threads_.turns(keys.paddedDim / 2);
  F32 peak = kLeastPeak;
  for (const auto [i, number] : llvm::enumerate(ownChannels_)) {
    const I32 channel = channelAtPosition(keys, pairs[i / 2].index * 2) + static_cast<int>(i % 2);
    const I32 place = select(rotated, unsorted(keys, channel), channel);
    number = select(pairs[i / 2].exists, loadFloat(rows.at(threads_.query, place)), F32(0.0F));
    peak = max(peak, abs(number));
  }
  threads_.share(QueryThreads::kMagnitudes, peak);
  syncShared();
  const I32 gain = kTopExponent - exponentOf(threads_.ofQuery(QueryThreads::kMagnitudes));
  factor_ = powerOfTwo(0 - gain) * logitFactor(pass_);
  for (Var<F32>& number : ownChannels_) number = number * powerOfTwo(gain);

  const Lines columns{start_, workspace_.stride[kKeys]};
  for (int i = 0; i < std::ssize(pairs); ++i) {
    when(pairs[i].exists, [&] {
      for (int term = 0; term < workspace_.queryTerms; ++term) {
        store(columns.first +
                  ((threads_.query + term * queries) * columns.stride + pairs[i].index * 4),
              termOf(term, workspace_.queryTerms,
                     {ownChannels_[2UL * i], ownChannels_[2UL * i + 1]}));
      }
    });
  }
  syncShared();
  logits_.loadB(columns, keys.paddedDim, 0);
  syncShared();
}

}  // namespace kvx::ir
