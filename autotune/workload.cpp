#include "autotune/workload.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <format>
#include <numeric>
#include <stdexcept>

namespace kvx::autotune {
namespace {

constexpr double kRaggedRatio = 100;

// 0 unless the whole text is a number up to `limit`.
uint32_t countOf(std::string_view text, uint32_t limit) {
  uint32_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  return error == std::errc() && end == text.data() + text.size() && count <= limit ? count : 0;
}

}  // namespace

Workload Workload::parse(std::string_view text) {
  const size_t cross = text.find_first_of("xX");
  if (cross != std::string_view::npos) {
    const Workload workload{.batch = countOf(text.substr(0, cross), kMaxBatch),
                            .context = countOf(text.substr(cross + 1), kMaxContext)};
    if (workload.totalContext() != 0) return workload;
  }
  throw std::invalid_argument(
      std::format("'{}' is not BATCHxCONTEXT, with a batch of 1 to {} and a context of 1 to {}",
                  text, kMaxBatch, kMaxContext));
}

std::string Workload::text() const { return std::format("{}x{}", batch, context); }

std::vector<uint32_t> Workload::lengths() const {
  std::vector<uint32_t> result(batch, context);
  if (!ragged || batch == 1) return result;

  std::vector<double> weights(batch);
  for (uint32_t i = 0; i < batch; ++i) weights[i] = std::pow(kRaggedRatio, i / (batch - 1.0));
  const double unit =
      static_cast<double>(totalContext()) / std::accumulate(weights.begin(), weights.end(), 0.0);
  if (weights.back() * unit > kMaxContext) {
    throw std::invalid_argument(std::format(
        "--ragged: the longest sequence of {} would have over {} tokens", text(), kMaxContext));
  }
  std::ranges::transform(weights, result.begin(),
                         [&](double weight) { return static_cast<uint32_t>(weight * unit); });
  result.back() += totalContext() - std::accumulate(result.begin(), result.end(), uint64_t{0});
  return result;
}

}  // namespace kvx::autotune
