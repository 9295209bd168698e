#include "tests/reference/store.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <utility>

namespace kvx::reference {
namespace {

constexpr int kForgotten = -1;
// A repack may take a common grid that moves a value this many times as far as a new one could.
constexpr int kRegrouping = 3;

Matrix rotatedRow(const Rotation& rotation, std::span<const float> row) {
  return rotated(rotation, {static_cast<int>(row.size()), {row.begin(), row.end()}});
}

}  // namespace

Store::Store(Layout layout, Type model, int dim, Division division)
    : layout_(std::move(layout)),
      model_(model),
      means_(model, division),
      originals_{dim},
      largest_(dim) {}

void Store::add(std::span<const int> positions, const Matrix& rows) {
  slots_.insert(slots_.end(), positions.begin(), positions.end());
  originals_.append(rows.cells);
  errors_.clear();
  flushIsDue_ = true;
  const std::vector<float> cells = rotated(layout_.rotation, rows).cells;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    float& largest = largest_[i % largest_.size()];
    largest = std::max(largest, std::abs(cells[i]));
  }
}

void Store::keepSlots(const std::function<bool(int)>& keeps) {
  std::vector<int> slots;
  Matrix originals{originals_.columns};
  for (int slot = 0; slot < std::ssize(slots_); ++slot) {
    if (!keeps(slot)) continue;
    slots.push_back(slots_[slot]);
    originals.append(originals_[slot]);
  }
  slots_ = std::move(slots);
  originals_ = std::move(originals);
}

void Store::dropFrom(int position) {
  keepSlots([&](int slot) { return slots_[slot] < position; });
  ruleStart_ = settled_;
  quantized_ = std::min(quantized_, quantizedByRule());
  const int firstExact = quantized_ < std::ssize(slots_) ? slots_[quantized_] : position;
  decoded_.erase(decoded_.lower_bound(firstExact), decoded_.end());
}

int Store::slotOf(int position) const {
  const auto found = std::ranges::lower_bound(slots_, position);
  return found != slots_.end() && *found == position ? static_cast<int>(found - slots_.begin())
                                                     : kForgotten;
}

int Store::quantizedByRule() const {
  std::vector<int> live;
  for (int slot = ruleStart_; slot < std::ssize(slots_); ++slot) {
    if (!holes_.contains(slots_[slot])) live.push_back(slot);
  }
  if (!layout_.format) return originals_.rows();  // with no residual, each goes straight to a page
  const int count = quantizedTokens(layout_, static_cast<int>(live.size()));
  return count ? (live[count - 1] + 1) / layout_.tokensTogether() * layout_.tokensTogether()
               : ruleStart_;
}

bool Store::ruleMeetsHoles() const {
  return ruleStart_ < std::ssize(slots_) && holes_.lower_bound(slots_[ruleStart_]) != holes_.end();
}

void Store::flush() {
  if (std::exchange(flushIsDue_, false)) quantized_ = std::max(quantized_, quantizedByRule());
}

bool Store::isExact(int position) const { return slotOf(position) >= quantized_; }

void Store::vanish(std::span<const int> positions) {
  // The originals of rows that have been read are needed no more.
  const int lastRead = decoded_.empty() ? -1 : decoded_.rbegin()->first;
  const auto read = static_cast<int>(std::ranges::upper_bound(slots_, lastRead) - slots_.begin());
  const int forgotten = read / layout_.tokensTogether() * layout_.tokensTogether();
  keepSlots([&](int slot) {
    return slot >= forgotten && !std::ranges::binary_search(positions, slots_[slot]);
  });
  quantized_ -= forgotten;
  layout_.exactFirst = std::max(0, layout_.exactFirst - forgotten);
  hasFirstSlots_ &= forgotten == 0;
  settled_ = ruleStart_ = quantized_;
}

void Store::leaveHoles(std::span<const int> positions) {
  holes_.insert(positions.begin(), positions.end());
}

// The fewest whole groups that hold every token which does not read as it was given.
int Store::inferQuantized(std::span<const int> positions, const Matrix& decoded) const {
  int count = quantized_;
  for (int row = 0; row < decoded.rows(); ++row) {
    const int slot = slotOf(positions[row]);
    if (slot >= count && !std::ranges::equal(originals_[slot], decoded[row])) count = slot + 1;
  }
  const int group = layout_.tokensTogether();
  return std::min((count + group - 1) / group, originals_.rows() / group) * group;
}

std::vector<float> Store::largestErrors() const {
  constexpr int kSamples = 509;
  constexpr float kMargin = 1.25;  // for rounded scales, and for groups that decode wider
  const auto errorWithin = [&](float size) {
    const Quantizer quantizer(*layout_.format,
                              {-size, size, size, layout_.bits, model_, {2, {-size, size}}});
    float error = 0;
    for (int i = -kSamples; i <= kSamples; ++i) {
      const float x = size * static_cast<float>(i) / kSamples;
      error = std::max(error, std::abs(quantizer.decode(x) - x));
    }
    return kMargin * error;
  };
  // What is left after a mean can be twice as large.
  const float size = std::ranges::max(largest_) * (layout_.meanTokens ? 2.0F : 1.0F);
  const float error = errorWithin(size);
  std::vector<float> errors(largest_.size(), error);
  for (std::size_t c = 0; layout_.groupChannels == 1 && c < errors.size(); ++c) {
    errors[c] = std::min(error, kMargin * error * largest_[c] / size);
  }
  return errors;
}

bool Store::wasRegrouped(std::span<const float> before, std::span<const float> after, int others) {
  if ((layout_.groupTokens == 1 && !means_.mayDiffer()) || holes_.empty()) return false;
  if (errors_.empty()) errors_ = largestErrors();
  const Matrix from = rotatedRow(layout_.rotation, before);
  const Matrix to = rotatedRow(layout_.rotation, after);
  for (std::size_t c = 0; c < errors_.size(); ++c) {
    if (!(std::abs(from.cells[c] - to.cells[c]) <=
          errors_[c] * static_cast<float>(kRegrouping + others))) {
      return false;
    }
  }
  return true;
}

std::string Store::check(std::span<const int> positions, const Matrix& decoded) {
  int quantized = std::max(quantized_, flushIsDue_ ? quantizedByRule() : 0);
  if (layout_.format && ruleMeetsHoles()) {
    quantized = std::max(quantized, inferQuantized(positions, decoded));
    const auto [block, residual] = layout_.residual;
    if (const int left = originals_.rows() - quantized;
        !block && quantized > quantized_ && left < residual) {
      return std::format("a flush has left {} slots, with a residual of {}", left, residual);
    }
  }

  means_.note(layout_, originals_, quantized, hasFirstSlots_);
  const bool repacksLose = layout_.groupChannels == 1 || means_.mayDiffer();
  Matrix fresh{decoded.columns};  // the rows that follow from their originals
  std::vector<int> freshSlots;
  std::map<int, std::vector<float>> remembered;
  for (int row = 0; row < decoded.rows(); ++row) {
    const int position = positions[row], slot = slotOf(position);
    if (slot < quantized) remembered[position].assign(decoded[row].begin(), decoded[row].end());
    if (const auto before = decoded_.find(position); before != decoded_.end()) {
      if (std::ranges::equal(before->second, decoded[row])) continue;
      if (repacksLose && wasRegrouped(before->second, decoded[row], 0)) continue;
      return std::format("the quantized token at position {} has changed", position);
    }
    if (slot == kForgotten) continue;  // a drop has brought it back into a window
    // It was flushed before this step's eviction, and so perhaps repacked.
    if (slot < settled_ && wasRegrouped(originals_[slot], decoded[row], 1)) continue;
    fresh.append(decoded[row]);
    freshSlots.push_back(slot);
  }
  const std::string wrong =
      means_.findMismatch(layout_, originals_, layout_.format ? quantized : 0, fresh, freshSlots);
  if (!wrong.empty()) {
    return std::format("{} (of {} slots from position {}, {} of them quantized)", wrong,
                       slots_.size(), slots_.front(), quantized);
  }
  if (ruleMeetsHoles()) ruleStart_ = quantized;
  quantized_ = quantized;
  flushIsDue_ = false;
  decoded_ = std::move(remembered);
  return "";
}

}  // namespace kvx::reference
