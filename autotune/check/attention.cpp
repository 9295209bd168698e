#include "autotune/check/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace kvx::autotune {

int64_t oldestSeen(const kvx_layer_info& layer, int64_t position) {
  if (layer.chunk != 0) return position - position % layer.chunk;
  return layer.sliding_window != 0 ? std::max<int64_t>(position + 1 - layer.sliding_window, 0) : 0;
}

void HostHead::add(int64_t position, const float* key, const float* value) {
  positions_.push_back(position);
  keys_.insert(keys_.end(), key, key + keyDim_);
  values_.insert(values_.end(), value, value + valueDim_);
}

std::vector<double> HostHead::attend(const float* query, int64_t position,
                                     const kvx_layer_info& layer, std::optional<float> sink) const {
  const size_t latentDim = layer.query_dim - keyDim_;
  std::vector<size_t> visible;
  std::vector<double> logits;
  double largest = sink.value_or(-std::numeric_limits<float>::infinity());
  for (size_t token = 0; token < positions_.size(); ++token) {
    if (positions_[token] > position || positions_[token] < oldestSeen(layer, position)) continue;
    double logit = 0;
    for (size_t c = 0; c < latentDim; ++c)
      logit += double{query[c]} * values_[token * valueDim_ + c];
    for (size_t c = 0; c < keyDim_; ++c)
      logit += double{query[latentDim + c]} * keys_[token * keyDim_ + c];
    logit *= layer.scale;
    if (layer.softcap != 0) logit = layer.softcap * std::tanh(logit / layer.softcap);
    largest = std::max(largest, logit);
    visible.push_back(token);
    logits.push_back(logit);
  }

  std::vector<double> out(valueDim_);
  double total = sink ? std::exp(*sink - largest) : 0;
  for (size_t i = 0; i < visible.size(); ++i) {
    const double weight = std::exp(logits[i] - largest);
    total += weight;
    for (size_t c = 0; c < valueDim_; ++c) out[c] += weight * values_[visible[i] * valueDim_ + c];
  }
  for (double& channel : out) channel /= total;
  return out;
}

double RelativeError::value() const {
  return difference_ == 0 ? 0 : std::sqrt(difference_ / magnitude_);
}

double errorBound(DLDataType type) { return type.code == kDLBfloat ? 1e-2 : 2e-3; }

}  // namespace kvx::autotune
