#include "tests/reference/shared_means.h"

#include <algorithm>
#include <format>

namespace kvx::reference {
namespace {

constexpr double kMostDrift = 2;
constexpr double kDoubt = 1.05;  // near the limit, rounding decides

Matrix rowsOf(const Matrix& rows, int begin, int end) {
  Matrix some{rows.columns};
  for (int row = begin; row < std::min(end, rows.rows()); ++row) some.append(rows[row]);
  return some;
}

double squaredDistance(std::span<const float> a, std::span<const float> b) {
  double sum = 0;
  for (std::size_t c = 0; c < a.size(); ++c) sum += (double{a[c]} - b[c]) * (double{a[c]} - b[c]);
  return sum;
}

struct Run {
  Run(Layout layout, Type model, const Matrix& originals, int first, int leftOut) {
    layout.exactFirst = leftOut;
    mean = meanOf(layout, model, originals, first);
    const Matrix rows = rotated(
        layout.rotation, rowsOf(originals, std::max(first, leftOut), first + layout.meanTokens));
    for (int row = 0; row < rows.rows(); ++row) {
      variance += squaredDistance(rows[row], mean) / rows.rows();
    }
  }

  [[nodiscard]] bool isNear(std::span<const float> other, double factor) const {
    return squaredDistance(mean, other) < factor * kMostDrift * variance;
  }

  std::vector<float> mean;
  double variance = 0;
};

}  // namespace

void SharedMeans::note(const Layout& layout, const Matrix& originals, int quantized,
                       bool areFirst) {
  const int tokens = layout.meanTokens;
  leftOut_ = areFirst ? std::min(layout.exactFirst, tokens / 2) : 0;
  for (int first = 0; tokens && first + tokens <= quantized; first += tokens) {
    const Run run(layout, model_, originals, first, leftOut_);
    if (areFirst && first == 0) first_ = run.mean;
    all_.insert(run.mean);
    mayDiffer_ |= run.mean != first_ && (first_.empty() || !run.isNear(first_, 1 / kDoubt));
  }
}

std::string SharedMeans::findMismatch(Layout layout, const Matrix& originals, int quantized,
                                      const Matrix& decoded, std::span<const int> slots) const {
  if (!mayDiffer_) {
    layout.sharedMean = first_;
    return reference::findMismatch(layout, model_, originals, quantized, decoded, slots, division_);
  }
  const int tokens = layout.meanTokens, exactFirst = layout.exactFirst;
  for (int row = 0; row < decoded.rows();) {
    const int first = slots[row] / tokens * tokens;
    Matrix read{decoded.columns};
    std::vector<int> inRun;
    for (; row < decoded.rows() && slots[row] < first + tokens; ++row) {
      read.append(decoded[row]);
      inRun.push_back(slots[row] - first);
    }
    layout.exactFirst = std::max(exactFirst - first, 0);
    const Matrix given = rowsOf(originals, first, first + tokens);
    const auto mismatchWith = [&](const Mean& mean) {
      layout.sharedMean = mean;
      return reference::findMismatch(layout, model_, given, first < quantized ? tokens : 0, read,
                                     inRun, division_);
    };
    std::string wrong;
    if (first >= quantized) {
      wrong = mismatchWith({});
    } else {
      const Run run(layout, model_, originals, first, leftOut_);
      const auto fits = [&](const Mean& mean) {
        return run.isNear(mean, kDoubt) && mismatchWith(mean).empty();
      };
      if (std::ranges::none_of(all_, fits)) wrong = mismatchWith(run.mean);
    }
    if (!wrong.empty()) return std::format("in the run from slot {}, {}", first, wrong);
  }
  return "";
}

}  // namespace kvx::reference
