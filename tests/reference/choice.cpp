#include "tests/reference/choice.h"

#include <format>
#include <optional>
#include <tuple>

namespace kvx::reference {
namespace {

struct Candidate {
  int position;
  std::size_t head;
  Interval priority;

  // The lowest goes first: by priority, then the older, then the higher head.
  [[nodiscard]] auto rank(double end) const {
    return std::tuple(!priority.isNan(), priority.isNan() ? 0 : end, position, -long(head));
  }
  [[nodiscard]] auto lowestRank() const { return rank(priority.low); }
  [[nodiscard]] auto highestRank() const { return rank(priority.high); }
  [[nodiscard]] std::string text() const {
    return std::format("position {} of head {} (priority {:.7} to {:.7})", position, head,
                       priority.low, priority.high);
  }
};

struct Outcome {
  std::vector<Candidate> evicted, kept;

  // `decides` says that the budget alone would have evicted fewer.
  [[nodiscard]] std::string findAcross(float threshold, bool decides) const {
    for (const Candidate& token : kept) {
      if (token.priority.isNan() || token.priority.high < threshold) {
        return std::format("{} was kept, though below {}", token.text(), threshold);
      }
    }
    for (const Candidate& token : evicted) {
      if (decides && !token.priority.isNan() && token.priority.low >= threshold) {
        return std::format("{} was evicted, though not below {}", token.text(), threshold);
      }
    }
    return "";
  }

  [[nodiscard]] std::string findInversion() const {
    if (evicted.empty() || kept.empty()) return "";
    const Candidate best = std::ranges::max(evicted, {}, &Candidate::lowestRank);
    const Candidate worst = std::ranges::min(kept, {}, &Candidate::highestRank);
    if (best.lowestRank() < worst.highestRank()) return "";
    return std::format("{} was evicted, though {} was kept", best.text(), worst.text());
  }
};

Interval averageOf(std::span<const Interval> near, int size) {
  Interval sum = 0;
  double magnitude = 0;  // terms may cancel, and their order is the device's
  for (const Interval x : near) {
    sum = sum + x;
    magnitude += std::max(std::abs(x.low), std::abs(x.high));
  }
  return sum.widened(0, magnitude * 0x1p-21) / size;
}

}  // namespace

void pool(const Policy& policy, int seen, Ballot& ballot) {
  if (policy.pooling == Pooling::None) return;
  const long count = std::ranges::lower_bound(ballot.positions, seen - policy.observedQueries) -
                     ballot.positions.begin();
  const Column before = ballot.priorities;
  for (long i = 0, reach = policy.poolSize / 2; i < count; ++i) {
    const std::span near(before.begin() + std::max(0L, i - reach),
                         before.begin() + std::min(count, i + reach + 1));
    if (policy.pooling == Pooling::Average) {
      ballot.priorities[i] = averageOf(near, policy.poolSize);
    } else {
      for (const Interval x : near) ballot.priorities[i] = larger(ballot.priorities[i], x);
    }
  }
}

std::string findWrongChoice(std::span<const Ballot> ballots, const Quota& quota, int sure, int seen,
                            const Due& causes) {
  const bool due = causes.overBudget || causes.threshold;
  Outcome contested;  // without the heads that have only what they are sure of
  long live = 0, evictable = 0;
  for (std::size_t head = 0; head < ballots.size(); ++head) {
    const Ballot& ballot = ballots[head];
    if (!std::ranges::includes(ballot.positions, ballot.kept)) {
      return std::format("head {} holds a token that was not live, or is out of order", head);
    }
    Outcome own;
    for (std::size_t i = 0; i < ballot.positions.size(); ++i) {
      const Candidate token{ballot.positions[i], head, ballot.priorities[i]};
      const bool kept = std::ranges::binary_search(ballot.kept, token.position);
      if (due && token.position >= quota.pinFirst && token.position < seen - quota.recent) {
        (kept ? own.kept : own.evicted).push_back(token);
      } else if (!kept) {
        return std::format("{} was evicted, though {}", token.text(),
                           due ? "it is pinned or recent" : "no eviction was due");
      }
    }
    if (std::string wrong = own.findInversion(); !wrong.empty()) return wrong;
    if (!own.evicted.empty() && std::ssize(own.kept) < sure) {
      return std::format("head {} kept {} heavy tokens, not {}", head, own.kept.size(), sure);
    }
    live += std::ssize(ballot.positions);
    evictable += std::max(0L, std::ssize(own.kept) + std::ssize(own.evicted) - sure);
    contested.evicted.insert(contested.evicted.end(), own.evicted.begin(), own.evicted.end());
    if (std::ssize(own.kept) <= sure) continue;
    contested.kept.insert(contested.kept.end(), own.kept.begin(), own.kept.end());
  }
  const long over = causes.overBudget ? live - long{quota.total()} * std::ssize(ballots) : 0;
  const long wanted = std::clamp(over, 0L, evictable);
  const long evicted = std::ssize(contested.evicted);
  if (causes.threshold && evicted >= wanted) {
    const std::string wrong = contested.findAcross(*causes.threshold, evicted > wanted);
    return wrong.empty() ? contested.findInversion() : wrong;
  }
  if (evicted == wanted) return contested.findInversion();
  return std::format("{} of {} tokens were evicted, not {}", contested.evicted.size(), live,
                     wanted);
}

Column countVotes(std::span<const Column> voters, int votes) {
  Column counts(voters.front().size());
  for (const Column& voter : voters) {
    for (std::size_t i = 0; i < voter.size(); ++i) {
      int surelyBetter = 0, perhapsBetter = 0;
      for (std::size_t j = 0; j < voter.size(); ++j) {
        surelyBetter += std::pair(voter[j].low, j) > std::pair(voter[i].high, i);
        perhapsBetter += j != i && std::pair(voter[j].high, j) > std::pair(voter[i].low, i);
      }
      counts[i].low += perhapsBetter < votes;
      counts[i].high += surelyBetter < votes;
    }
  }
  return counts;
}

}  // namespace kvx::reference
