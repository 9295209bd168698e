// Attention in float64, and the distance of a result from it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kvx/kvx.h"

namespace kvx::autotune {

// The oldest position that a query at `position` sees.
int64_t oldestSeen(const kvx_layer_info& layer, int64_t position);

// One KV head's tokens, on the host.
class HostHead {
 public:
  HostHead(size_t keyDim, size_t valueDim) : keyDim_(keyDim), valueDim_(valueDim) {}

  void add(int64_t position, const float* key, const float* value);

  // What a query at `position` gets from the tokens that it may see.
  [[nodiscard]] std::vector<double> attend(const float* query, int64_t position,
                                           const kvx_layer_info& layer,
                                           std::optional<float> sink) const;

 private:
  size_t keyDim_;
  size_t valueDim_;
  std::vector<int64_t> positions_;
  std::vector<float> keys_;
  std::vector<float> values_;
};

// The L2 norm of the differences over that of the expected values.
class RelativeError {
 public:
  template <typename T>
  void add(const float* actual, std::span<const T> expected) {
    for (size_t i = 0; i < expected.size(); ++i) {
      const double wanted = expected[i];
      difference_ += (actual[i] - wanted) * (actual[i] - wanted);
      magnitude_ += wanted * wanted;
    }
  }

  // NaN if any value was.
  [[nodiscard]] double value() const;

 private:
  double difference_ = 0;
  double magnitude_ = 0;
};

// The most that kernels may differ from float64 attention over the decoded cache.
double errorBound(DLDataType type);

}  // namespace kvx::autotune
