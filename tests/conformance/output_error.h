// Holds one query's output against float64 attention.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "tests/conformance/spec.h"
#include "tests/reference/stream.h"

namespace kvx::conformance {

// A logit is summed in fp32, 16 channels at a time, by tensor cores that truncate. Its terms, a
// query times a key's codes or offset, may cancel; so each partial sum can lose an ulp of their
// total size, however small the logit is. That matters only where logits are in the thousands.
double logitRounding(const Layer& layer, std::span<const float> query, double largestKey);

struct QueryOutput {
  std::span<const float> out;
  Type type;
  std::optional<float> lse;
};

struct OutputError {
  double relative;
  std::string problem;  // empty if both the output and its log-sum-exp are within their bounds
};

// `rounding` is what logitRounding gives.
OutputError compareOutput(const QueryOutput& got, const reference::AttentionResult& want,
                          Type model, double rounding);

}  // namespace kvx::conformance
