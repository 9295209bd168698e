#include "autotune/measure/timing.h"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>
#include <vector>

#include "runtime/api/internal.h"

namespace kvx::autotune {
namespace {

using client::Tensor;

constexpr std::array<uint32_t, 6> kScanBlocksPerUnit = {1, 2, 4, 8, 16, 32};
constexpr uint32_t kGridTrialSteps = 32;
constexpr uint64_t kVectorBytes = 16;
// A copy this many times the rotation needs no other to push it out of the L2 cache.
constexpr uint64_t kLoneCopyRatio = 4;

struct Experiment {
  uint32_t launches = 1;
  std::function<void(kvx_stream)> record;
};

Timing measure(const Rig& rig, const Experiment& experiment, uint32_t replays) {
  const auto recording = runtime::driverOf(rig.device()).record(experiment.record);
  recording->replay();  // warms up
  return timeInTurn(1, replays, 0, [&](size_t) {
    rig.pulse();
    return recording->replay() / experiment.launches;
  })[0];
}

Timing summarize(std::vector<double> times) {
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  return {.microseconds = median,
          .spread = (times.back() - times.front()) / median,
          .fastest = times.front()};
}

}  // namespace

uint32_t Effort::copiesOf(uint64_t bytes) const {
  if (bytes >= kLoneCopyRatio * rotateBytes) return 1;
  return std::clamp<uint64_t>(1 + rotateBytes / std::max<uint64_t>(bytes, 1), 2, maxCopies);
}

std::vector<Timing> timeInTurn(size_t count, uint32_t replays, double giveUpAbove,
                               const std::function<double(size_t)>& replay) {
  std::vector<std::vector<double>> times(count);
  const auto isBehind = [&](const std::vector<double>& own) {
    return own.size() >= 2 && std::ranges::min(own) > giveUpAbove;
  };
  for (uint32_t turn = 0; turn < replays; ++turn) {
    for (size_t index = 0; index < count; ++index) times[index].push_back(replay(index));
    if (giveUpAbove != 0 && std::ranges::all_of(times, isBehind)) break;
  }
  std::vector<Timing> timings(count);
  std::ranges::transform(times, timings.begin(), summarize);
  return timings;
}

StepReplays::StepReplays(const Rig& rig, const Variant& variant, FilledCache first,
                         const Effort& effort)
    : rig_(rig), steps_(effort.steps) {
  copies_.push_back(std::move(first));
  plan();
  const kvx_stats stats = client::statsOf(copies_[0].cache.get(), rig.layer());
  facts_ = {.bytes = stats.step_bytes,
            .copies = effort.copiesOf(stats.step_bytes),
            .schedule = stats.schedule,
            .tuning = stats.tuning};
  while (copies_.size() < facts_.copies) copies_.push_back(rig.fill(variant));

  plan();
  recording_ = runtime::driverOf(rig.device()).record([&](kvx_stream stream) {
    for (uint32_t step = 0; step < steps_; ++step) {
      for (const FilledCache& copy : copies_) rig.step(copy.cache.get(), rig.inputs(step), stream);
    }
  });
  rig.pulse();
  recording_->replay();  // warms up
}

// Every replay takes the same steps on new forks, so lengths do not creep and `bytes` holds.
void StepReplays::plan() {
  forks_.clear();
  for (const FilledCache& copy : copies_) forks_.push_back(rig_.planOnForks(copy, steps_));
}

double StepReplays::replay() {
  plan();
  return recording_->replay() / (steps_ * facts_.copies);
}

PagedReplays::PagedReplays(const Rig& rig, const Variant& variant, const Effort& effort)
    : steps_(effort.steps) {
  const uint32_t more = steps_ / 2 * rig.workload().tokens;
  const FilledPool& first = copies_.emplace_back(rig, variant, more);
  facts_ = {.bytes = first.bytes(),
            .copies = effort.copiesOf(first.bytes()),
            .schedule = first.work().schedule,
            .tuning = first.work().tuning};
  while (copies_.size() < facts_.copies) copies_.emplace_back(rig, variant, more);
  recording_ = runtime::driverOf(rig.device()).record([&](kvx_stream stream) {
    for (uint32_t step = 0; step < steps_; ++step) {
      for (const FilledPool& copy : copies_) copy.step(rig.inputs(step), stream);
    }
  });
  rig.pulse();
  recording_->replay();  // warms up
}

Timing timeReadOnly(const Rig& rig, const kvx_library* library, uint64_t bytes,
                    const Effort& effort) {
  runtime::Driver& driver = runtime::driverOf(rig.device());
  const auto kernel = driver.load(runtime::scanKernelOf(library, rig.device()));
  const auto vectors = static_cast<uint32_t>(std::max<uint64_t>(bytes / kVectorBytes, 1));
  const Tensor checksum(rig.device(), client::kInt32, {1});
  std::vector<Tensor> copies;
  while (copies.size() < effort.copiesOf(bytes)) {
    copies.push_back(rig.noise(vectors * kVectorBytes / sizeof(uint16_t), copies.size()));
  }

  const auto timeGrid = [&](uint32_t blocksPerUnit, uint32_t steps, uint32_t replays) {
    const runtime::DeviceProperties& limits = driver.properties();
    const uint32_t blocks = std::min(blocksPerUnit * limits.computeUnits, limits.maxBlocks);
    const auto scan = [&](kvx_stream stream) {
      for (uint32_t step = 0; step < steps; ++step) {
        for (const Tensor& copy : copies) {
          const kvx_abi_scan_args arguments{
              .from = copy.address(), .checksum = checksum.address(), .vectors = vectors};
          driver.launch(*kernel, blocks, arguments, stream);
        }
      }
    };
    return measure(rig, {.launches = steps * effort.copiesOf(bytes), .record = scan}, replays);
  };
  std::vector<std::pair<double, uint32_t>> grids;
  grids.reserve(kScanBlocksPerUnit.size());
  for (const uint32_t grid : kScanBlocksPerUnit) {
    grids.emplace_back(timeGrid(grid, std::min(effort.steps, kGridTrialSteps), 1).microseconds,
                       grid);
  }
  return timeGrid(std::ranges::min(grids).second, effort.steps, effort.replays);
}

AppendReplays::AppendReplays(const Rig& rig, const Variant& variant, const Effort& effort)
    : rig_(rig) {
  const uint64_t rows = rig.workload().totalContext();
  do {
    sources_.push_back(rig.prompts(rows, 0));
    caches_.push_back({.cache = rig.emptyCache(variant)});
  } while (sources_.size() < effort.copiesOf(bytes()));

  plan();
  recording_ = runtime::driverOf(rig.device()).record([&](kvx_stream stream) {
    for (size_t i = 0; i < caches_.size(); ++i) {
      rig.append(caches_[i].cache.get(), sources_[i], 0, static_cast<int64_t>(rows), stream);
    }
  });
  rig.pulse();
  recording_->replay();  // warms up
}

void AppendReplays::plan() {
  for (auto& [cache, sequences] : caches_) {
    sequences = rig_.emptySequences(cache.get());
    client::plan(cache.get(), sequences, rig_.workload().lengths(), {.append_only = 1});
  }
}

double AppendReplays::replay() {
  plan();
  return recording_->replay() / static_cast<double>(caches_.size());
}

AppendTiming timeAppend(const Rig& rig, const Variant& variant, const Effort& effort) {
  std::optional<AppendReplays> appends(std::in_place, rig, variant, effort);
  const kvx_stats stats = appends->stats();
  AppendTiming timing{.bytes = appends->bytes(),
                      .schedule = stats.append_schedule,
                      .scoreSchedule = stats.score_schedule,
                      .tuning = stats.append_tuning,
                      .scoreTuning = stats.score_tuning};
  timing.append = timeInTurn(1, effort.replays, 0, [&](size_t) { return appends->replay(); })[0];
  const std::vector<Prompts> sources = appends->sources();
  const auto copies = static_cast<uint32_t>(sources.size());
  appends.reset();

  std::vector<std::pair<Tensor, Tensor>> moves;
  for (const Prompts& source : sources) {
    for (const Tensor& from : {source.k, source.v}) {
      moves.emplace_back(
          Tensor(rig.device(), rig.model().dtype, {static_cast<int64_t>(from.elements())}), from);
    }
  }
  const auto copy = [&](kvx_stream stream) {
    for (const auto& [to, from] : moves) rig.copy(to, from, stream);
  };
  timing.copy = measure(rig, {.launches = copies, .record = copy}, effort.replays);
  return timing;
}

}  // namespace kvx::autotune
