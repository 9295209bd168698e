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
  Group group{.min = INFINITY, .max = -INFINITY, .bits = bits, .model = model};
  for (int token = tokens.begin; token < tokens.end; ++token) {
    for (const float x : rows[token].subspan(channels.begin, channels.end - channels.begin)) {
      group.min = std::min(group.min, x);
      group.max = std::max(group.max, x);
      if (std::abs(x) > std::abs(group.peak)) group.peak = x;
    }
  }
  return group;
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

// Compares quantized tokens, both sides being rotated already.
class GroupChecker {
 public:
  GroupChecker(const Layout& layout, Type model, const Matrix& originals, const Matrix& decoded,
               std::span<const int> slots, Division division)
      : layout_(layout),
        model_(model),
        originals_(originals),
        decoded_(decoded),
        rowOfSlot_(originals.rows(), kAbsent),
        approximate_(division == Division::Approximate) {
    for (int row = 0; row < decoded.rows(); ++row) rowOfSlot_[slots[row]] = row;
  }

  std::string check(int quantized) {
    const int dim = originals_.columns, height = layout_.groupTokens;
    const int width = layout_.groupChannels == kWholeRow ? dim : layout_.groupChannels;
    const long codes = (quantized - absent({0, quantized})) * dim;
    missesLeft_ = approximate_ ? (codes + kCodesPerMiss - 1) / kCodesPerMiss : 0;
    for (int token = 0; token < quantized; token += height) {
      const Span tokens = {token, token + height};
      if (absent(tokens) == height) continue;
      const float noise = layout_.rotation.size ? kRoundings * largestNorm(tokens) : 0;
      for (int channel = 0; channel < dim; channel += width) {
        std::string found = checkGroup(tokens, {channel, std::min(dim, channel + width)}, noise);
        if (!found.empty()) return found;
      }
    }
    return "";
  }

 private:
  static constexpr int kAbsent = -1;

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
  const Matrix& originals_;
  const Matrix& decoded_;
  std::vector<int> rowOfSlot_;
  bool approximate_;
  long missesLeft_ = 0;
};

}  // namespace

int quantizedTokens(const Layout& layout, int length) {
  if (!layout.format) return 0;
  const Residual& residual = layout.residual;
  if (residual.block) return length / residual.tokens * residual.tokens;
  return std::max(0, length - residual.tokens) / layout.groupTokens * layout.groupTokens;
}

Matrix rotated(const Rotation& rotation, Matrix rows) {
  const unsigned size = rotation.size, stride = rotation.stride, run = size * stride;
  if (!size) return rows;
  for (int row = 0; row < rows.rows(); ++row) {
    const std::vector<float> before(rows[row].begin(), rows[row].end());
    for (unsigned channel = 0; channel < before.size() / run * run; ++channel) {
      const unsigned start = channel / run * run + channel % run / size;
      double sum = 0;
      for (unsigned i = 0; i < size; ++i) {
        const float term = before[start + i * stride];
        sum += std::popcount(i & channel % size) % 2 ? -term : term;
      }
      rows.cells[row * before.size() + channel] = static_cast<float>(sum / std::sqrt(size));
    }
  }
  return rows;
}

std::string findMismatch(const Layout& layout, Type model, const Matrix& originals, int quantized,
                         const Matrix& decoded, std::span<const int> slots, Division division) {
  for (int row = 0; row < decoded.rows(); ++row) {
    if (slots[row] < quantized) continue;
    const auto original = originals[slots[row]];
    if (const auto [want, got] = std::ranges::mismatch(original, decoded[row]);
        want != original.end()) {
      return std::format("exact token {}, channel {}: read {}, not {}", slots[row],
                         want - original.begin(), *got, *want);
    }
  }
  return GroupChecker(layout, model, rotated(layout.rotation, originals),
                      rotated(layout.rotation, decoded), slots, division)
      .check(quantized);
}

std::string findMismatch(const Layout& layout, Type model, const Matrix& originals,
                         const Matrix& decoded, Division division) {
  std::vector<int> slots(decoded.rows());
  std::iota(slots.begin(), slots.end(), originals.rows() - decoded.rows());
  return findMismatch(layout, model, originals, quantizedTokens(layout, originals.rows()), decoded,
                      slots, division);
}

}  // namespace kvx::reference
