#include "codegen/kernels/attention/cooperative/matrix_output.h"

#include "codegen/kernels/attention/cooperative/operands.h"

namespace kvx::ir {

MatrixOutput::MatrixOutput(const Pass& pass, const QueryThreads& threads,
                           const CooperativeWorkspace& workspace, Address start)
    : MatrixGrid(pass.team, pass.layout.values.paddedDim, workspace.columns[kValues], 0),
      pass_(pass),
      threads_(threads),
      rows_{start, queryStride(pass.layout.values)} {}

void MatrixOutput::switchToCodedValues() const {
  const TensorLayout& values = pass_.layout.values;
  when(values.spec->rotation ? pass_.item.isLastPiece() : Bool(false), [&] {
    toRows(1.0F, /*areCoded=*/false);
    rotateInPlace(values, pass_.team.asOneWarp(), rows_, threads_.queries);
    reorder([&](I32 position) { return unsorted(values, channelAtPosition(values, position)); },
            [](I32 position) { return position; }, 1.0F);
    load(lines());
    syncShared();
  });
}

void MatrixOutput::scaleColumns(F32 factor, const Lines& scratch) const {
  for (const QueryThreads::Turn& row : threads_.turns(tileRows)) {
    when(row.exists, [&] {
      ir::store(scratch.first + (threads_.query * scratch.stride + row.index * 4), factor);
    });
  }
  syncShared();
  scale(scratch, sums());
}

void MatrixOutput::toRows(F32 factor, bool areCoded) const {
  const TensorLayout& values = pass_.layout.values;
  store(lines());
  syncShared();
  const auto placeOf = [&](I32 position) {
    const I32 channel = channelAtPosition(values, position);
    return areCoded ? unsorted(values, channel) : channel;
  };
  reorder([](I32 position) { return position; }, placeOf, factor);
}

void MatrixOutput::reorder(Place from, Place to, F32 factor) const {
  const std::vector<QueryThreads::Turn> turns = threads_.turns(pass_.layout.values.paddedDim);
  std::vector<F32> numbers;
  numbers.reserve(turns.size());
  for (const QueryThreads::Turn& turn : turns) {
    numbers.push_back(loadFloat(rows_.at(threads_.query, from(turn.index))) * factor);
  }
  syncShared();
  for (std::size_t i = 0; i < turns.size(); ++i) {
    when(turns[i].exists,
         [&] { ir::store(rows_.at(threads_.query, to(turns[i].index)), numbers[i]); });
  }
  syncShared();
}

}  // namespace kvx::ir
