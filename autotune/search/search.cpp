#include "autotune/search/search.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "autotune/search/schedule_order.h"

namespace kvx::autotune {
namespace {

constexpr size_t kFinalists = 3;
constexpr double kFinalistRatio = 1.1;
// A tile is given up once this many of its schedules were all this much slower than the best.
constexpr int kTriesOfTile = 3;
constexpr double kHopelessRatio = 1.25;

// Digits beyond these are noise, in a database that is kept under version control.
double rounded(double value) { return std::round(value * 1e3) / 1e3; }

}  // namespace

bool Search::hasTried(const std::string& schedule) const { return candidates_.contains(schedule); }

bool Search::isHopeless(const std::string& schedule) const {
  if (schedule == usual || schedule == first || schedule == known) return false;
  const std::vector<const Trial*> ranked = ranking(/*isFinal=*/false);
  const auto isAlike = [&](const Trial* trial) {
    return tileOf(trial->schedule) == tileOf(schedule);
  };
  return std::ranges::count_if(ranked, isAlike) >= kTriesOfTile &&
         (*std::ranges::find_if(ranked, isAlike))->stepUs > kHopelessRatio * ranked[0]->stepUs;
}

void Search::add(const Candidate& candidate, Trial trial) {
  candidates_[candidate.schedule] = candidate;
  trials_.push_back(std::move(trial));
}

bool Search::resume(std::span<const Candidate> candidates, bool isFinal) {
  const auto earlier = [&](const Candidate& candidate) {
    return std::ranges::find_if(journalled, [&](const Trial& trial) {
      return trial.schedule == candidate.schedule && trial.content == candidate.content &&
             trial.isFinal == isFinal;
    });
  };
  if (std::ranges::count(candidates, journalled.end(), earlier) != 0) return false;
  for (const Candidate& candidate : candidates) add(candidate, *earlier(candidate));
  resumed_ += candidates.size();
  return true;
}

std::vector<const Trial*> Search::ranking(bool isFinal) const {
  std::vector<const Trial*> ranked;
  for (const Trial& trial : trials_) {
    const bool rejected = std::ranges::any_of(trials_, [&](const Trial& other) {
      return other.schedule == trial.schedule && other.rejection;
    });
    if (trial.isFinal == isFinal && !rejected) ranked.push_back(&trial);
  }
  std::ranges::stable_sort(ranked, {}, &Trial::stepUs);
  return ranked;
}

std::vector<Candidate> Search::finalists() const {
  const std::vector<const Trial*> ranked = ranking(/*isFinal=*/false);
  std::vector<Candidate> chosen;
  for (const Trial* trial : ranked) {
    const bool close =
        chosen.size() < kFinalists && trial->stepUs <= kFinalistRatio * ranked[0]->stepUs;
    if (chosen.size() < room && (close || trial->schedule == usual)) {
      chosen.push_back(candidates_.at(trial->schedule));
    }
  }
  return chosen;
}

const Trial* Search::best() const {
  for (const bool isFinal : {true, false}) {
    if (const auto ranked = ranking(isFinal); !ranked.empty()) return ranked[0];
  }
  return nullptr;
}

std::optional<TuningEntry> Search::entry(const std::string& compiler) const {
  const Trial* winner = best();
  if (winner == nullptr) return std::nullopt;
  double readOnly = 0;
  double usualTime = 0;
  for (const Trial& trial : trials_) {
    if (trial.isFinal != winner->isFinal) continue;
    if (trial.readOnlyUs != 0) readOnly = trial.readOnlyUs;
    if (trial.schedule == usual) usualTime = trial.stepUs;
  }
  // The library may come from another kvx-gen than the candidates, and than its successor.
  const bool recompiled = hasTried(first) && !candidates_.at(first).content.empty();
  return TuningEntry{.device = key.device,
                     .target = key.target,
                     .shape = key.shape,
                     .content = winner->content,
                     .schedule = winner->schedule,
                     .workload = {key.batch, key.context, key.kvHeads, key.tokens},
                     .stepUs = rounded(winner->stepUs),
                     .spread = rounded(winner->spread),
                     .share = rounded(readOnly / winner->stepUs),
                     .driver = key.driver,
                     .compiler = compiler,
                     .name = key.name,
                     .defaultUs = rounded(usualTime),
                     .baseline = recompiled ? candidates_.at(first).content : baseline};
}

}  // namespace kvx::autotune
