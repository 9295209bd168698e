#include "tests/conformance/layer_reader.h"

#include <algorithm>
#include <format>

#include "tests/conformance/environment.h"

namespace kvx::conformance {

constexpr int kRowsPastTheEnd = 3;

int LayerReader::rowsToRead() const {
  std::uint32_t rows = 0;
  must(kvx_sequence_get_rows(sequence, layer, &rows));
  return static_cast<int>(rows) + kRowsPastTheEnd;
}

std::vector<reference::Tokens> LayerReader::tokens(int length) const {
  const int rows = rowsToRead();
  const DLDataType f32 = dataTypeOf(Type::F32);
  Tensor keys(f32, {model.kvHeads, rows, model.keyDim}, stream);
  Tensor values(f32, {model.kvHeads, rows, model.outDim()}, stream);
  Tensor positions(kInt32, {model.kvHeads, rows}, stream);
  for (Tensor* tensor : {&keys, &values, &positions}) tensor->upload({});
  const kvx_read request{sizeof request, static_cast<std::uint32_t>(layer), keys.get(),
                         values.get(), positions.get()};
  must(kvx_sequence_read(sequence, &request, stream));

  const reference::Matrix allKeys{model.keyDim, keys.download()};
  const reference::Matrix allValues{model.outDim(), values.download()};
  const std::vector<float> allPositions = positions.download();
  std::vector<reference::Tokens> heads(model.kvHeads,
                                       {.keys = {model.keyDim}, .values = {model.outDim()}});
  for (int index = 0; index < model.kvHeads * rows; ++index) {
    reference::Tokens& held = heads[index / rows];
    const auto position = static_cast<long>(allPositions[index]);
    const auto isZero = [](float x) { return x == 0; };
    if (position >= 0 && position < length && held.count() == index % rows) {
      held.positions.push_back(static_cast<int>(position));
      held.keys.append(allKeys[index]);
      held.values.append(allValues[index]);
    } else if (position != -1 || !std::ranges::all_of(allKeys[index], isZero) ||
               !std::ranges::all_of(allValues[index], isZero)) {
      fail(std::format("read of {} tokens: row {}, with position {}, is neither live nor blank",
                       length, index % rows, position));
    }
  }
  return heads;
}

std::vector<float> LayerReader::scores(reference::Signal signal) const {
  Tensor tensor(dataTypeOf(Type::F32), {model.kvHeads, rowsToRead()}, stream);
  tensor.upload({});
  const kvx_read request{.struct_size = sizeof request,
                         .layer = static_cast<std::uint32_t>(layer),
                         .scores = tensor.get(),
                         .signal = nameOf(signal)};
  must(kvx_sequence_read(sequence, &request, stream));
  return tensor.download();
}

}  // namespace kvx::conformance
