// Which steps are planned, and how many of them each layer has taken. It touches no device.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/cache/page_owner.h"

namespace kvx::runtime {
class Cache;
}

struct kvx_sequence {
  kvx::runtime::Cache* cache = nullptr;
  std::unique_ptr<kvx::runtime::PageOwner> pages;
  std::uint32_t length = 0;           // counting planned tokens
  std::uint32_t greatestLength = 0;   // reached under earlier plans
  std::uint32_t furthestLength = 0;   // the same before the latest rewind, which lowers that one
  std::optional<std::size_t> member;  // where the current plan lists it

  [[nodiscard]] std::uint32_t greatest() const { return std::max(greatestLength, length); }
  [[nodiscard]] std::uint32_t furthest() const { return std::max(furthestLength, greatest()); }
  // The least length that a drop can restore.
  [[nodiscard]] std::uint32_t shortestExact(std::uint32_t maxDrop) const {
    return std::max(kvx::excess(greatest(), maxDrop), pages->untouchedFrom());
  }
};

namespace kvx::runtime {

using Sequence = kvx_sequence;

// A caller's kvx_plan after it has been checked.
struct Plan {
  struct Member {
    Sequence* sequence;  // null once it has been released, or the plan has ended
    std::uint32_t firstRow;
    Forecast forecast;
  };

  std::vector<Member> members;  // only the sequences that get tokens
  std::uint32_t steps = 0;      // 0: there has been no plan
  std::uint32_t rows = 0;
  bool appendOnly = false;
  bool stepsNeedScores = false, appendsNeedScores = false;
};

class PlanState {
 public:
  explicit PlanState(const Layers& layers) : layers_(layers), stepsTaken_(layers.all().size()) {}

  [[nodiscard]] const Plan& current() const { return plan_; }
  // Whether any step was captured in a graph. Such a graph serves every later plan too.
  [[nodiscard]] bool isCaptured() const { return captured_; }

  // The current plan's steps run from a graph that serves only plans with the same schedules.
  void useOwnGraph();

  // The plan that would follow the current one, for the sequences of `cache`.
  [[nodiscard]] Plan check(const kvx_plan& request, const Cache* cache) const;
  // Ends the current plan, and applies the changes that the next one's members have prepared.
  void begin(Plan&& next) noexcept;
  // Cancels the steps that are left.
  void end() noexcept;
  // Forgets the plan without touching its sequences.
  void clear() noexcept;

  void release(const Sequence& sequence) noexcept;
  // Whether steps may still run whose work lists name a released sequence.
  [[nodiscard]] bool listsNameReleased() const;
  void noteListsRewritten() noexcept { listsNameReleased_ = false; }

  void requireStep(const Layer& layer, Action action, bool capturing) const;
  void requireOrderForOneSet(const Layer& layer) const;
  void countStep(const Layer& layer, bool capturing) noexcept;
  void requireNoStepsLeft(const Sequence& sequence, const char* call) const;
  // Calls each member's PageOwner::noteStep, if every layer has a step queued.
  void noteSteps() const noexcept;

  // The sequence's steps that every layer has taken, or that one layer has. A graph's replays
  // cannot be counted, so once a step is captured, all planned steps count as taken.
  [[nodiscard]] Steps taken(const Sequence& sequence) const;
  [[nodiscard]] Steps taken(const Sequence& sequence, const Layer& layer) const;

 private:
  [[nodiscard]] bool mayBeReplayed() const { return captured_ || hasOwnGraph_; }
  [[nodiscard]] std::uint32_t stepsDone() const;
  [[nodiscard]] Steps firstSteps(const Sequence& sequence, std::uint32_t count) const;
  void leavePlan(Sequence& sequence, std::uint32_t stepsDone) const noexcept;
  void requireLayersLevel() const;

  const Layers& layers_;
  Plan plan_;
  std::vector<std::uint32_t> stepsTaken_;  // by each layer, outside graphs
  bool ended_ = false;
  bool listsNameReleased_ = false;
  bool captured_ = false;
  bool hasOwnGraph_ = false;
};

}  // namespace kvx::runtime
