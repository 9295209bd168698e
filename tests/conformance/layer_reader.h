// Reads one layer of one sequence back through the C API.
#pragma once

#include <functional>

#include "tests/conformance/spec.h"
#include "tests/conformance/tensor.h"
#include "tests/reference/evictor.h"

namespace kvx::conformance {

struct LayerReader {
  // For each KV head. Every row must be blank, or else one of the sequence's `length` tokens.
  [[nodiscard]] std::vector<reference::Tokens> tokens(int length) const;
  // [KV head, row]
  [[nodiscard]] std::vector<float> scores(reference::Signal signal) const;
  [[nodiscard]] int rowsToRead() const;

  kvx_sequence* sequence;
  int layer;
  const Model& model;
  kvx_stream stream;
  std::function<void(const std::string&)> fail;
};

}  // namespace kvx::conformance
