#include "runtime/plan/schedule_choice.h"

#include <algorithm>
#include <vector>

#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

// As measured on Hopper, in the bytes that a compute unit could read meanwhile. Each query tile
// ends in a tail that waits on memory, and a thread block takes its tails one after another.
double tailBytes(const kvx_abi_kernel& kernel) {
  return (130 + 10 * std::min(kernel.queries, 48U)) << 10;
}
constexpr std::uint32_t kMostQueriesOfAWarp = 32;
// If each query tile can have a compute unit, one large thread block there ends a tail sooner.
constexpr double kCrowdingFactor = 1.1;

TuningWorkload workloadOf(const ClassLayout& layout, std::span<const SequenceWork> work) {
  std::uint64_t context = 0;
  std::uint64_t tokens = 0;
  for (const SequenceWork& sequence : work) {
    context += sequence.length;
    tokens += sequence.tokens;
  }
  const std::size_t batch = std::max<std::size_t>(work.size(), 1);
  return {static_cast<std::uint32_t>(batch), static_cast<std::uint32_t>(context / batch),
          layout.kvHeads, static_cast<std::uint32_t>(std::max<std::uint64_t>(tokens / batch, 1))};
}

double tailsInTurn(const kvx_abi_kernel& kernel, std::uint64_t tiles, std::uint32_t units) {
  return static_cast<double>(divideUp(tiles, std::uint64_t{units} * kernel.blocks_per_unit));
}

// How long a step takes, in the same unit. It ranks kernels, and predicts no time.
double estimate(const ClassLayout& layout, const kvx_abi_kernel& kernel,
                std::span<const SequenceWork> work, std::uint32_t units) {
  std::uint64_t tiles = 0;
  double bytes = 0;
  for (const auto [length, tokens] : work) {
    if (tokens == 0) continue;
    const std::uint64_t passes = queryTiles(layout, tokens, kernel.queries);
    // A warp that decodes for itself takes the step's own tokens at less than half the pace of
    // pages.
    const double own = divideUp(tokens, 2) * (kernel.queries > kMostQueriesOfAWarp ? 1.2 : 2.5);
    const double seen = length - layout.firstVisible(length) + own;
    tiles += passes * layout.kvHeads;
    // Later passes find the pages in the device's cache.
    bytes += seen / layout.abi.page_tokens * layout.kvHeads *
             static_cast<double>(
                 std::max<std::uint64_t>(layout.abi.page_bytes, passes * kernel.page_work));
  }
  const double tails = tailsInTurn(kernel, tiles, units);
  const bool isCrowded = kernel.blocks_per_unit > 1 && tiles <= units;
  return (bytes / units + tails * tailBytes(kernel)) * (isCrowded ? kCrowdingFactor : 1);
}

// An entry for a cache of the same size may have had far fewer head streams. Its kernel can then
// have a tail more to take in turn than the rival has, which the entry never saw.
bool isOutgrown(const ClassLayout& layout, const kvx_abi_kernel& tuned, const kvx_abi_kernel& rival,
                const TuningWorkload& timed, std::span<const SequenceWork> work,
                std::uint32_t units) {
  constexpr double kMargin = 1.15;
  const auto hasMoreTails = [&](const TuningWorkload& at) {
    const auto tails = [&](const kvx_abi_kernel& kernel) {
      return tailsInTurn(
          kernel, queryTiles(layout, at.tokens, kernel.queries) * at.batch * at.kvHeads, units);
    };
    return tails(tuned) > tails(rival);
  };
  return tuned.blocks_per_unit < rival.blocks_per_unit && !hasMoreTails(timed) &&
         hasMoreTails(workloadOf(layout, work)) &&
         estimate(layout, tuned, work, units) > kMargin * estimate(layout, rival, work, units);
}

TuningChoice lookUp(const TuningDatabase& database, const DeviceProperties& device,
                    const ClassLayout& layout, std::span<const kvx_abi_kernel* const> kernels,
                    const TuningWorkload& workload) {
  std::vector<CompiledSchedule> compiled;
  for (const kvx_abi_kernel* kernel : kernels)
    compiled.push_back({kernel->schedule, kernel->content});
  TuningQuery query{device.name, kernels[0]->target, layout.abi.shape, workload, compiled};
  TuningChoice own = database.lookup(query);
  if (own.match != TuningMatch::Default || !layout.abi.similar_shape) return own;
  query.shape = layout.abi.similar_shape;
  query.isBorrowed = true;
  TuningChoice borrowed = database.lookup(query);
  return borrowed.match == TuningMatch::Default ? own : borrowed;
}

kvx_tuning tuningOf(TuningMatch match) {
  if (match == TuningMatch::Default) return KVX_TUNING_DEFAULT;
  return match == TuningMatch::Exact ? KVX_TUNING_EXACT : KVX_TUNING_NEAREST;
}

}  // namespace

const kvx_abi_kernel* findSchedule(std::span<const kvx_abi_kernel* const> kernels,
                                   std::string_view schedule) {
  std::string known;
  for (const kvx_abi_kernel* kernel : kernels) {
    if (kernel->schedule == schedule) return kernel;
    known += concat(known.empty() ? "'" : ", '", kernel->schedule, "'");
  }
  fail(KVX_INVALID_ARGUMENT, "schedule '", schedule,
       "' is not among the library's for this device: ", known);
}

std::size_t untunedKernel(const ClassLayout& layout, std::span<const kvx_abi_kernel* const> kernels,
                          std::span<const SequenceWork> work, std::uint32_t computeUnits) {
  std::vector<double> estimates;
  for (const kvx_abi_kernel* kernel : kernels) {
    estimates.push_back(estimate(layout, *kernel, work, computeUnits));
  }
  return std::ranges::min_element(estimates) - estimates.begin();
}

ScheduleChoice choosePromptSchedule(const TuningDatabase& database, const DeviceProperties& device,
                                    const ClassLayout& layout,
                                    std::span<const kvx_abi_kernel* const> kernels,
                                    std::span<const SequenceWork> work) {
  std::uint32_t prompts = 0;
  std::uint64_t tokens = 0;
  for (const SequenceWork& sequence : work) {
    if (sequence.tokens <= kLongestDecodeStep) continue;
    ++prompts;
    tokens += sequence.tokens;
  }
  if (prompts == 0) return {};
  TuningChoice tuned =
      lookUp(database, device, layout, kernels,
             {prompts, static_cast<std::uint32_t>(tokens / prompts), layout.kvHeads});
  return {tuned.schedule, tuningOf(tuned.match), std::move(tuned.reason)};
}

ScheduleChoice chooseSchedule(const TuningDatabase& database, const DeviceProperties& device,
                              const ClassLayout& layout,
                              std::span<const kvx_abi_kernel* const> kernels,
                              std::span<const SequenceWork> work) {
  TuningChoice tuned = lookUp(database, device, layout, kernels, workloadOf(layout, work));
  ScheduleChoice choice{tuned.schedule, tuningOf(tuned.match), std::move(tuned.reason)};
  const bool found = tuned.match != TuningMatch::Default;
  // An entry knows best how to serve steps as long as those that it timed.
  const bool timed = found && std::ranges::all_of(work, [&](const SequenceWork& sequence) {
                       return sequence.tokens <= tuned.workload.tokens;
                     });
  if ((timed && tuned.match == TuningMatch::Exact) || work.empty()) return choice;
  const std::size_t best = untunedKernel(layout, kernels, work, device.computeUnits);
  if (timed) {
    if (!isOutgrown(layout, *kernels[choice.index], *kernels[best], tuned.workload, work,
                    device.computeUnits)) {
      return choice;
    }
    return {best, KVX_TUNING_DEFAULT, "the nearest entry is for far fewer head streams"};
  }
  if (kernels[best]->queries > kernels[choice.index]->queries) {
    return {best, KVX_TUNING_DEFAULT,
            concat("not tuned for such steps; tiles of ", kernels[best]->queries,
                   " queries take fewer passes over the cache")};
  }
  if (!found) choice.index = best;
  return choice;
}

}  // namespace kvx::runtime
