#include "autotune/search.h"

#include <algorithm>
#include <format>
#include <limits>
#include <thread>
#include <utility>

#include "autotune/step_kernels.h"
#include "runtime/internal.h"
#include "runtime/tools/terminal.h"

namespace kvx::autotune {
namespace {

// A candidate whose first replay is this much slower than the best gets no more.
constexpr double kHopelessRatio = 1.1;

}  // namespace

Search::Search(const kvx_library* library, kvx_device* device, uint32_t layer,
               const Workload& workload, const Effort& effort, const Deadline& deadline)
    : library_(library), rig_(library, device, layer, workload, deadline), effort_(effort) {}

bool Search::tryCandidate(const CompiledCandidates& candidates, size_t index) {
  const auto kernels = stepKernels(candidates.library.get(), rig_.device(), rig_.layer());
  if (index >= kernels.size()) return false;
  Trial trial{.schedule = kernels[index]->schedule, .content = kernels[index]->content};
  // A layer that none of a round's schedules fits is given its usual ones again.
  if (std::ranges::count(trials_, trial.schedule, &Trial::schedule) != 0) return true;

  if (const uint64_t bytes = candidates.localBytes.at(trial.content)) {
    trial.rejection = std::format("it spills to {} bytes of local memory", bytes);
  } else {
    try {
      checkAndTime({.library = candidates.library.get(), .schedule = trial.schedule}, trial);
    } catch (const runtime::Error& error) {
      if (error.status() != KVX_INCOMPATIBLE) throw;  // else it is past this device's limits
      trial.rejection = error.what();
    }
  }
  trials_.push_back(std::move(trial));
  return true;
}

void Search::checkAndTime(const Variant& variant, Trial& trial) {
  FilledCache filled = rig_.fill(variant);
  if (!check_) check_.emplace(rig_, filled);
  trial.rejection = check_->problem(filled);
  if (trial.rejection) return;

  const double giveUpAbove = best() != nullptr ? kHopelessRatio * best()->timing.microseconds
                                               : std::numeric_limits<double>::infinity();
  const StepTiming timing = timeStep(rig_, variant, std::move(filled), effort_, giveUpAbove);
  trial.timing = timing.step;
  if (!readOnly_) readOnly_ = timeReadOnly(rig_, library_, timing.bytes, effort_);
}

const Trial* Search::best() const {
  const Trial* fastest = nullptr;
  for (const Trial& trial : trials_) {
    if (trial.rejection) continue;
    if (fastest == nullptr || trial.timing.microseconds < fastest->timing.microseconds) {
      fastest = &trial;
    }
  }
  return fastest;
}

std::optional<TuningEntry> Search::entry() const {
  const Trial* winner = best();
  if (winner == nullptr) return std::nullopt;
  const runtime::DeviceProperties& device = runtime::driverOf(rig_.device()).properties();
  return TuningEntry{.device = device.name,
                     .target = runtime::scanKernelOf(library_, rig_.device()).target,
                     .shape = std::string(shapeOf(library_, rig_.layer())),
                     .content = winner->content,
                     .schedule = winner->schedule,
                     .workload = {.batch = rig_.workload().batch,
                                  .context = rig_.workload().context,
                                  .kvHeads = rig_.model().kv_heads,
                                  .tokens = rig_.workload().tokens},
                     .stepUs = winner->timing.microseconds,
                     .spread = winner->timing.spread,
                     .share = readOnly_->microseconds / winner->timing.microseconds,
                     .driver = device.driverVersion,
                     .compiler = runtime::descriptionOf(library_).compiler_version};
}

void runSearches(std::deque<Search>& searches, Generator& generator, const std::string& target,
                 std::span<const std::string> schedules, Deadline& deadline) {
  // Under a deadline, compile in rounds that double, so that little is compiled and never tried.
  size_t roundSize =
      deadline.exists() ? std::max(2U, std::thread::hardware_concurrency()) : schedules.size();
  for (size_t first = 0; first < schedules.size(); first += roundSize, roundSize *= 2) {
    const auto round = schedules.subspan(first, std::min(roundSize, schedules.size() - first));
    const Stopwatch compiling;
    const CompiledCandidates candidates = [&] {
      const tools::Progress progress("compiling " + tools::counted(round.size(), "schedule"));
      return generator.compile(target, round, deadline);
    }();
    if (first == 0) deadline.bringForward(std::min(compiling.seconds(), deadline.left() / 2));

    tools::Progress progress("trying schedule");
    bool more = true;
    for (size_t index = 0; more; ++index) {
      progress.show(first + std::min(index + 1, round.size()), schedules.size());
      more = false;
      for (Search& search : searches) more |= search.tryCandidate(candidates, index);
    }
  }
}

}  // namespace kvx::autotune
