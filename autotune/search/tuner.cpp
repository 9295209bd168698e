#include "autotune/search/tuner.h"

#include <algorithm>
#include <filesystem>
#include <format>
#include <iterator>
#include <stdexcept>
#include <thread>
#include <utility>

#include "abi/spills.h"
#include "support/terminal.h"

namespace kvx::autotune {
namespace {

// Screening only has to find the finalists.
constexpr Effort kScreening{.steps = 32, .replays = 3, .maxCopies = 16};
constexpr uint64_t kScreeningCacheMultiple = 3;
// A candidate whose first two replays are this much slower than the best gets no more.
constexpr double kGiveUpRatio = 1.1;

// What is enough for one replay, over all the copies. Launches count where a step is bound by
// latency, and bytes where it is not.
struct ReplaySize {
  uint64_t launches, bytes;
};
constexpr ReplaySize kScreeningReplay{.launches = 256, .bytes = 8'000'000'000};
constexpr ReplaySize kFullReplay{.launches = 1280, .bytes = 32'000'000'000};
constexpr uint64_t kFewestSteps = 4;
// Of a budget's time after the first compile. An exhaustive search's trials are as long as finals.
constexpr double kFinalsShare = 0.3;
constexpr double kExhaustiveFinalsShare = 0.1;
// Emitting one target, against the first compile.
constexpr double kEmitRatio = 1.25;

Effort shortened(Effort effort, uint64_t copyBytes, ReplaySize enough) {
  const uint64_t launches =
      std::min(enough.launches, enough.bytes / std::max<uint64_t>(copyBytes, 1));
  effort.steps = std::min<uint64_t>(effort.steps,
                                    std::max(launches / effort.copiesOf(copyBytes), kFewestSteps));
  return effort;
}

Effort screeningEffort(Effort full, const DeviceFacts& device) {
  full.steps = std::min(full.steps, kScreening.steps);
  full.replays = std::min(full.replays, kScreening.replays);
  full.maxCopies = kScreening.maxCopies;
  if (device.cacheBytes != 0) {
    full.rotateBytes = std::min(full.rotateBytes, kScreeningCacheMultiple * device.cacheBytes);
  }
  return full;
}

// The candidates come from the folder's spec, and the searches from its library.
void requireSameShapes(std::span<const Search> searches, std::span<const Candidate> candidates,
                       const std::filesystem::path& folder) {
  if (candidates.empty()) return;
  for (const Search& search : searches) {
    if (std::ranges::count(candidates, search.key.shape, &Candidate::shape) != 0) continue;
    throw std::runtime_error(
        std::format("{} does not describe the library beside it; run kvx-gen again",
                    (folder / "spec.mlir").lexically_normal().string()));
  }
}

}  // namespace

Tuner::Tuner(std::span<Search> searches, Generator& generator, Worker& worker,
             JournalWriter& journal, TunerOptions options, const Deadline& deadline)
    : searches_(searches),
      generator_(generator),
      worker_(worker),
      journal_(journal),
      options_(std::move(options)),
      screening_(deadline),
      finals_(deadline) {
  for (const Search& search : searches_) {
    for (const Trial& trial : search.journalled) {
      earlierSeconds_ = std::max(earlierSeconds_, trial.seconds);
    }
  }
}

bool Tuner::run(std::vector<std::string> schedules) {
  bool finished = true;
  try {
    screenAll(std::move(schedules));
  } catch (const OutOfTime&) {
    finished = false;
  }
  Progress progress("timing the finalists of workload");
  try {
    for (size_t index = 0; index < searches_.size(); ++index) {
      progress.show(index + 1, searches_.size());
      holdFinal(searches_[index]);
      if (finished) options_.onFinished(searches_[index]);
    }
  } catch (const OutOfTime&) {
    finished = false;
  }
  return finished;
}

void Tuner::screenAll(std::vector<std::string> schedules) {
  const size_t total = schedules.size();
  // Rounds double, so that little is compiled and never tried.
  size_t count = std::max(2U, std::thread::hardware_concurrency());
  if (options_.exhaustive && !finals_.exists()) count = total;
  std::unique_ptr<Compilation> round = compileNext(schedules, count);
  for (bool first = true; round; first = false) {
    const Stopwatch compiling;
    const std::vector<Candidate> candidates = collect(*round);
    requireSameShapes(searches_, candidates, generator_.folder());
    if (first) reserveTime(compiling.seconds());
    const size_t done = total - schedules.size() - round->schedules().size();
    count *= 2;
    // On a CPU, compiling would disturb the timing.
    round = worker_.device().isCpu ? nullptr : compileNext(schedules, count);

    Progress progress("trying schedule");
    for (size_t index = 0; index < candidates.size(); ++index) {
      progress.show(std::min(done + index + 1, total), total);
      for (Search& search : searches_) screen(search, candidates[index]);
    }
    if (!round) round = compileNext(schedules, count);
  }
}

std::unique_ptr<Compilation> Tuner::compileNext(std::vector<std::string>& schedules, size_t count) {
  std::erase_if(schedules, [&](const std::string& schedule) {
    return std::ranges::all_of(searches_, [&](const Search& search) {
      return search.skipped || (!options_.exhaustive && search.isHopeless(schedule));
    });
  });
  if (schedules.empty()) return nullptr;
  // Each round also compiles the library's other kernels, which is not worth it for a few more.
  const bool takesAll = schedules.size() < count + count / 2;
  const auto end = takesAll ? schedules.end() : schedules.begin() + static_cast<ptrdiff_t>(count);
  auto compilation = generator_.compile(worker_.device().target, {schedules.begin(), end});
  schedules.erase(schedules.begin(), end);
  return compilation;
}

// A schedule that breaks the compiler is found by halving, and costs only itself.
std::vector<Candidate> Tuner::collect(Compilation& compilation) {
  const std::span<const std::string> schedules = compilation.schedules();
  try {
    const Progress progress("compiling " + counted(schedules.size(), "schedule"));
    return compilation.wait(screening_);
  } catch (const GeneratorError& error) {
    if (schedules.size() == 1) {
      for (Search& search : searches_) {
        if (!search.skipped) record(search, {schedules[0]}, {.rejection = error.what()});
      }
      return {};
    }
  }
  std::vector<Candidate> candidates;
  const size_t half = schedules.size() / 2;
  for (const auto part : {schedules.first(half), schedules.subspan(half)}) {
    std::ranges::move(collect(*generator_.compile(worker_.device().target, part)),
                      std::back_inserter(candidates));
  }
  return candidates;
}

void Tuner::reserveTime(double compileSeconds) {
  if (!finals_.exists()) return;
  const double emitting = kEmitRatio * compileSeconds * static_cast<double>(options_.targets);
  finals_.bringForward(std::min(emitting, finals_.left() / 2));
  screening_ = finals_;
  screening_.bringForward((options_.exhaustive ? kExhaustiveFinalsShare : kFinalsShare) *
                          finals_.left());
}

Effort Tuner::fullEffort(const Search& search) const {
  return options_.mayShorten ? shortened(options_.effort, search.copyBytes, kFullReplay)
                             : options_.effort;
}

void Tuner::screen(Search& search, const Candidate& candidate) {
  if (search.skipped || candidate.shape != search.key.shape ||
      search.hasTried(candidate.schedule) || search.resume({&candidate, 1}, /*isFinal=*/false)) {
    return;
  }
  if (Schedule parsed; parsed.read(candidate.schedule)
                           ? candidate.localBytes != 0
                           : spillsTooMuch(parsed, candidate.localBytes)) {
    record(
        search, candidate,
        {.rejection = std::format("it spills to {} bytes of local memory", candidate.localBytes)});
    return;
  }
  const Trial* best = search.best();
  Request request{.effort = fullEffort(search), .candidates = {candidate}, .timeReadOnly = !best};
  if (!options_.exhaustive) {
    if (search.isHopeless(candidate.schedule)) return;
    request.effort = shortened(screeningEffort(options_.effort, worker_.device()), search.copyBytes,
                               kScreeningReplay);
    if (best != nullptr) request.giveUpAbove = kGiveUpRatio * best->stepUs;
  }
  measure(search, std::move(request), /*isFinal=*/false);
}

void Tuner::holdFinal(Search& search) {
  while (!search.skipped) {
    Request request{
        .effort = fullEffort(search), .candidates = search.finalists(), .timeReadOnly = true};
    if (request.candidates.empty() || search.resume(request.candidates, /*isFinal=*/true)) return;
    if (measure(search, std::move(request), /*isFinal=*/true)) return;
  }
}

bool Tuner::measure(Search& search, Request request, bool isFinal) {
  request.layer = search.layer;
  request.workload = search.workload;
  // A budget with no time for finals should still give each workload an answer.
  const Deadline& deadline = isFinal || search.best() == nullptr ? finals_ : screening_;
  try {
    const Measurement result = worker_.measure(request, options_.patience, deadline);
    for (size_t index = 0; index < request.candidates.size(); ++index) {
      const Timing& timing = result.steps.at(index);
      // A busy host can only add to a replay, and a few short ones have no reliable median.
      const bool isQuick = !isFinal && !options_.exhaustive;
      record(search, request.candidates[index],
             {.isFinal = isFinal,
              .stepUs = isQuick ? timing.fastest : timing.microseconds,
              .spread = timing.spread,
              .readOnlyUs = result.readOnlyUs});
    }
    return true;
  } catch (const Rejection& rejection) {
    record(search, request.candidates.at(rejection.candidate),
           {.isFinal = isFinal, .rejection = rejection.what()});
  } catch (const DoesNotFit& full) {
    if (request.candidates.size() > 1) {
      search.room = request.candidates.size() - 1;
    } else {
      search.skipped = full.what();
    }
  }
  return false;
}

void Tuner::record(Search& search, const Candidate& candidate, Trial trial) {
  trial.schedule = candidate.schedule;
  trial.content = candidate.content;
  trial.seconds = earlierSeconds_ + finals_.elapsed();
  journal_.add(search.key, trial);
  search.add(candidate, std::move(trial));
}

}  // namespace kvx::autotune
