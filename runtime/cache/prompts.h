// Which of a sequence's tokens an eviction policy treats as prompt.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/cache/export_format.h"
#include "support/arithmetic.h"

namespace kvx::runtime {

inline constexpr std::uint32_t kMaxLength = 1 << 30;

class Prompts {
 public:
  // Positions from `start` up to `end`.
  struct Span {
    std::uint32_t start = 0;
    std::uint32_t end = 0;

    bool operator==(const Span&) const = default;
  };

  // From the next plan on, the tokens up to position `end` are one prompt.
  void declare(std::uint32_t end) { declaredEnd_ = end; }
  [[nodiscard]] bool anyWasDeclared() const { return declaredEnd_.has_value(); }
  [[nodiscard]] std::uint32_t declaredTokensLeft(std::uint32_t length) const {
    return excess(declaredEnd_.value_or(0), length);
  }

  // The device is told of one prompt for each plan, so a plan's steps are never several prompts.
  void plan(std::uint32_t length, std::uint32_t tokens, std::uint32_t steps,
            std::uint32_t maxDrop) {
    const bool resumes = latest().start < length && length < latest().end;
    const std::uint32_t start = resumes ? latest().start : length;
    // A caller that declares its prompts can also step through drafts, which it may then drop.
    const std::uint32_t longestDecode = anyWasDeclared() ? std::max(maxDrop, 1U) : 1;
    std::uint32_t end = length + declaredTokensLeft(length);
    if (tokens > longestDecode) {
      end = std::max(end, length + tokens * steps);
    } else if (end == length && (resumes || length == 0)) {
      end = length + tokens;  // the first step, or one after a prompt's last steps were cancelled
    }
    forgetFrom(start);
    if (spans_.size() > kSpansForRewinds && spans_.front().end + maxDrop < length) {
      spans_.erase(spans_.begin());
    }
    if (end == length) return;
    spans_.push_back({start, end});
    tokens_ += end - start;
  }

  void drop(std::uint32_t length, std::uint32_t tokens) noexcept {
    if (anyWasDeclared() && declaredTokensLeft(length) == 0) declaredEnd_ = 0;
    if (length >= latest().end) forgetFrom(length - tokens);
  }

  // Unlike a drop, it also ends a declared prompt, whose tokens may never come.
  void rewind(std::uint32_t length) noexcept {
    if (anyWasDeclared()) declaredEnd_ = 0;
    forgetFrom(length);
    tokens_ = std::min(tokens_, length);
  }

  void save(ExportWriter& writer) const {
    writer.put(static_cast<std::uint32_t>(spans_.size()));
    for (const auto [start, end] : spans_) {
      writer.put(start);
      writer.put(end);
    }
    writer.put(tokens_);
    writer.put(declaredEnd_ ? *declaredEnd_ + 1 : 0U);
  }

  void load(ExportReader& reader, std::uint32_t length) {
    std::uint32_t spanned = 0;
    for (auto left = reader.take<std::uint32_t>(); left > 0; --left) {
      const std::uint32_t start = reader.takeCount("a prompt's start", kMaxLength);
      const std::uint32_t end = reader.takeCount("a prompt's end", kMaxLength);
      requireSound(latest().end <= start && start < end, "its prompts are out of order");
      spans_.push_back({start, end});
      spanned += end - start;
    }
    tokens_ = reader.takeCount("the number of prompt tokens", std::max(length, latest().end));
    requireSound(spanned <= tokens_, "its prompts have more than ", tokens_, " tokens");
    if (const std::uint32_t after = reader.takeCount("a declared prompt's end", kMaxLength + 1)) {
      declaredEnd_ = after - 1;
    }
  }

  // The prompt in progress, or else one that has ended or is empty.
  [[nodiscard]] Span latest() const { return spans_.empty() ? Span{} : spans_.back(); }
  // The tokens of all prompts so far, including the whole of the one in progress.
  [[nodiscard]] std::uint32_t tokens() const { return tokens_; }

 private:
  // A rewind past so many prompts counts the earlier ones as if they reached to where it stops.
  static constexpr std::size_t kSpansForRewinds = 64;

  void forgetFrom(std::uint32_t position) noexcept {
    while (latest().end > position) {
      Span& span = spans_.back();
      const std::uint32_t end = std::max(span.start, position);
      tokens_ -= span.end - end;
      span.end = end;
      if (span.start == span.end) spans_.pop_back();
    }
  }

  std::vector<Span> spans_;  // the latest, and all that a drop can still reach
  std::optional<std::uint32_t> declaredEnd_;
  std::uint32_t tokens_ = 0;
};

}  // namespace kvx::runtime
