#include "tests/reference/layout.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <format>
#include <numeric>

namespace kvx::reference {
namespace {

// A few roundings in fp32, relative to the size of what was added up.
constexpr float kRoundings = 0x1p-21F;
constexpr long kCodesPerMiss = 10000;

struct Span {
  int begin, end;
};

Group describe(const Matrix& rows, Span tokens, Span channels, int bits, Type model) {
  Group group{.min = INFINITY,
              .max = -INFINITY,
              .bits = bits,
              .model = model,
              .values = {channels.end - channels.begin}};
  for (int token = tokens.begin; token < tokens.end; ++token) {
    const auto row = rows[token].subspan(channels.begin, channels.end - channels.begin);
    group.values.append(row);
    for (const float x : row) {
      group.min = std::min(group.min, x);
      group.max = std::max(group.max, x);
      if (std::abs(x) > std::abs(group.peak)) group.peak = x;
    }
  }
  return group;
}

float signOf(const Rotation& rotation, unsigned channel) {
  std::uint32_t hash = (channel + 1) * 0x9E3779B1U;
  hash = (hash ^ hash >> 15) * 0x85EBCA6BU;
  return rotation.isSigned && hash >> 31 ? -1 : 1;
}

// The outputs lie side by side from `first`, and the inputs a stride apart from `source`.
struct Transform {
  int first, size, source;
};

std::vector<Transform> transformsOf(const Rotation& rotation, int columns) {
  std::vector<Transform> all;
  const int run = rotation.size * rotation.stride;
  for (int first = 0; run && first < columns / run * run; first += all.back().size) {
    if (std::has_single_bit<unsigned>(rotation.size)) {
      all.push_back({first, rotation.size, first / run * run + first % run / rotation.size});
    } else {
      all.push_back({first, static_cast<int>(std::bit_floor<unsigned>(columns - first)), first});
    }
  }
  return all;
}

// The same as `rotated`, but by butterflies in fp32. A sum or a mean that is then rounded to 16
// bits can tell the two apart.
Matrix rotatedInFloats(const Rotation& rotation, Matrix rows) {
  const std::vector<Transform> transforms = transformsOf(rotation, rows.columns);
  for (int row = 0; rotation.size && row < rows.rows(); ++row) {
    const std::vector<float> before(rows[row].begin(), rows[row].end());
    for (const auto [first, size, source] : transforms) {
      float* x = &rows.cells[static_cast<std::size_t>(row) * rows.columns + first];
      for (int i = 0; i < size; ++i) {
        const int from = source + i * rotation.stride;
        x[i] = before[from] * signOf(rotation, from);
      }
      for (int half = 1; half < size; half *= 2) {
        for (int i = 0; i < size; ++i) {
          if (!(i & half))
            std::tie(x[i], x[i + half]) = std::pair(x[i] + x[i + half], x[i] - x[i + half]);
        }
      }
      for (int i = 0; i < size; ++i) x[i] *= static_cast<float>(1 / std::sqrt(size));
    }
  }
  return rows;
}

float normOf(std::span<const float> row) {
  const auto square = [](double x) { return x * x; };
  return static_cast<float>(
      std::sqrt(std::transform_reduce(row.begin(), row.end(), 0.0, std::plus(), square)));
}

// Whether moving x and its group's extremes by `noise` can make x decode to about `got`.
bool noiseExplains(const Format& format, const Group& group, float x, float got, float noise) {
  float least = INFINITY, most = -INFINITY;
  for (const float toMin : {-noise, 0.0F, noise}) {
    for (const float toMax : {-noise, 0.0F, noise}) {
      Group moved = group;
      moved.min += toMin;
      moved.max = std::max(moved.min, moved.max + toMax);
      moved.peak = -moved.min > moved.max ? moved.min : moved.max;
      const Quantizer quantizer(format, moved);
      for (const float toX : {-noise, noise}) {
        least = std::min(least, quantizer.decode(x + toX));
        most = std::max(most, quantizer.decode(x + toX));
      }
    }
  }
  return got >= least - noise && got <= most + noise;
}

// Compares quantized tokens, once both sides are rotated and have lost any mean.
class GroupChecker {
 public:
  GroupChecker(const Layout& layout, Type model, const Matrix& originals, const Matrix& decoded,
               std::span<const int> slots, Division division)
      : layout_(layout),
        model_(model),
        originals_(rotatedInFloats(layout.rotation, originals)),
        decoded_(rotated(layout.rotation, decoded)),
        meanNorms_(originals.rows()),
        rowOfSlot_(originals.rows(), kAbsent),
        approximate_(division == Division::Approximate) {
    for (int row = 0; row < decoded.rows(); ++row) {
      if (slots[row] >= layout.exactFirst) rowOfSlot_[slots[row]] = row;
    }
    leaveOutFirstTokens();
    for (int end = layout.meanTokens; end && end <= originals.rows(); end += layout.meanTokens) {
      const Span tokens{end - layout.meanTokens, end};
      if (absent(tokens) == layout.meanTokens) continue;
      centre(tokens, layout.sharedMean.empty() ? meanOf(layout, model, originals, tokens.begin)
                                               : layout.sharedMean);
    }
  }

  std::string check(int quantized) {
    const int dim = originals_.columns, height = layout_.groupTokens;
    const int width = layout_.groupChannels == kWholeRow ? dim : layout_.groupChannels;
    const long codes = (quantized - absent({0, quantized})) * dim;
    missesLeft_ = approximate_ ? (codes + kCodesPerMiss - 1) / kCodesPerMiss : 0;
    for (int token = 0; token < quantized; token += height) {
      const Span tokens = {token, token + height};
      if (absent(tokens) == height) continue;
      const float noise = layout_.rotation.size || layout_.meanTokens
                              ? kRoundings * (largestNorm(tokens) + meanNorms_[token])
                              : 0;
      for (int channel = 0; channel < dim; channel += width) {
        std::string found = checkGroup(tokens, {channel, std::min(dim, channel + width)}, noise);
        if (!found.empty()) return found;
      }
    }
    return "";
  }

 private:
  static constexpr int kAbsent = -1;

  // The first token that is not exact stands in for those that are, in a group that has both.
  void leaveOutFirstTokens() {
    const int exact = layout_.exactFirst;
    for (int token = exact - exact % layout_.groupTokens;
         token < exact && exact < originals_.rows(); ++token) {
      std::ranges::copy(originals_[exact],
                        originals_.cells.begin() + long{token} * originals_.columns);
    }
  }

  void centre(Span tokens, const std::vector<float>& mean) {
    for (int token = tokens.begin; token < tokens.end; ++token) {
      meanNorms_[token] = normOf(mean);
      for (std::size_t c = 0; c < mean.size(); ++c) {
        originals_.cells[token * mean.size() + c] -= mean[c];
        if (rowOfSlot_[token] != kAbsent)
          decoded_.cells[rowOfSlot_[token] * mean.size() + c] -= mean[c];
      }
    }
  }

  [[nodiscard]] long absent(Span tokens) const {
    return std::count(rowOfSlot_.begin() + tokens.begin, rowOfSlot_.begin() + tokens.end, kAbsent);
  }

  [[nodiscard]] float largestNorm(Span tokens) const {
    float largest = 0;
    for (int token = tokens.begin; token < tokens.end; ++token) {
      largest = std::max(largest, normOf(originals_[token]));
      const float read = rowOfSlot_[token] == kAbsent ? 0 : normOf(decoded_[rowOfSlot_[token]]);
      if (std::isfinite(read)) largest = std::max(largest, read);
    }
    return largest;
  }

  std::string checkGroup(Span tokens, Span channels, float noise) {
    const Group group = describe(originals_, tokens, channels, layout_.bits, model_);
    const Quantizer quantizer(*layout_.format, group);
    const float slack = noise + (approximate_ ? kRoundings * std::abs(group.peak) : 0);
    for (int token = tokens.begin; token < tokens.end; ++token) {
      if (rowOfSlot_[token] == kAbsent) continue;
      for (int channel = channels.begin; channel < channels.end; ++channel) {
        const float x = originals_[token][channel], got = decoded_[rowOfSlot_[token]][channel];
        const auto isAt = [&](float level) {
          return std::abs(got - quantizer.valueOf(level)) <= slack ||
                 got == quantizer.valueOf(level, true);
        };
        const float level = quantizer.levelOf(x);
        if (isAt(level)) continue;
        if (noise > 0 && noiseExplains(*layout_.format, group, x, got, noise)) continue;
        const bool near =
            isAt(quantizer.neighbour(level, -1)) || isAt(quantizer.neighbour(level, 1));
        if (near && missesLeft_-- > 0) continue;
        return std::format(
            "quantized token {}, channel {}{}: read {}, not {} (level {}){}; it was {}, in a group "
            "from {} to {}",
            token, channel, noise > 0 ? " after rotation" : "", got, quantizer.valueOf(level),
            level, near ? ", one level off" : "", x, group.min, group.max);
      }
    }
    return "";
  }

  const Layout& layout_;
  Type model_;
  Matrix originals_, decoded_;
  std::vector<float> meanNorms_;
  std::vector<int> rowOfSlot_;
  bool approximate_;
  long missesLeft_ = 0;
};

}  // namespace

int quantizedTokens(const Layout& layout, int length) {
  if (!layout.format) return 0;
  const Residual& residual = layout.residual;
  if (residual.block) return length / residual.tokens * residual.tokens;
  return std::max(0, length - residual.tokens) / layout.tokensTogether() * layout.tokensTogether();
}

Matrix rotated(const Rotation& rotation, Matrix rows) {
  const std::vector<Transform> transforms = transformsOf(rotation, rows.columns);
  for (int row = 0; rotation.size && row < rows.rows(); ++row) {
    const std::vector<float> before(rows[row].begin(), rows[row].end());
    for (const auto [first, size, source] : transforms) {
      for (int output = 0; output < size; ++output) {
        double sum = 0;
        for (int i = 0; i < size; ++i) {
          const int from = source + i * rotation.stride;
          const float term = before[from] * signOf(rotation, from);
          sum += std::popcount<unsigned>(i & output) % 2 ? -term : term;
        }
        rows.cells[row * before.size() + first + output] =
            static_cast<float>(sum / std::sqrt(size));
      }
    }
  }
  return rows;
}

std::vector<float> meanOf(const Layout& layout, Type model, const Matrix& originals, int first) {
  const int end = first + layout.meanTokens, begin = std::clamp(layout.exactFirst, first, end);
  Matrix mean{originals.columns, std::vector<float>(originals.columns)};
  for (int c = 0; c < mean.columns; ++c) {
    for (int token = begin; token < end; ++token) mean.cells[c] += originals[token][c] / 128;
    mean.cells[c] *= 128 / static_cast<float>(std::max(end - begin, 1));
  }
  std::vector<float> stored = rotatedInFloats(layout.rotation, mean).cells;
  for (float& x : stored) x = saturateTo(model, x);
  return stored;
}

std::string findMismatch(const Layout& layout, Type model, const Matrix& originals, int quantized,
                         const Matrix& decoded, std::span<const int> slots, Division division) {
  for (int row = 0; row < decoded.rows(); ++row) {
    if (slots[row] < quantized && slots[row] >= layout.exactFirst) continue;
    const auto original = originals[slots[row]];
    if (const auto [want, got] = std::ranges::mismatch(original, decoded[row]);
        want != original.end()) {
      return std::format("exact token {}, channel {}: read {}, not {}", slots[row],
                         want - original.begin(), *got, *want);
    }
  }
  return GroupChecker(layout, model, originals, decoded, slots, division).check(quantized);
}

std::string findMismatch(const Layout& layout, Type model, const Matrix& originals,
                         const Matrix& decoded, Division division) {
  std::vector<int> slots(decoded.rows());
  std::iota(slots.begin(), slots.end(), originals.rows() - decoded.rows());
  return findMismatch(layout, model, originals, quantizedTokens(layout, originals.rows()), decoded,
                      slots, division);
}

}  // namespace kvx::reference
