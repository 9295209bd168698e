#include "runtime/plan/schedule_choice.h"

#include <algorithm>
#include <vector>

#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

// A wider pass is slower, so it must bring the tokens read down to this fraction.
constexpr double kWorthwhileFraction = 0.75;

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

double tokensRead(const ClassLayout& layout, std::span<const SequenceWork> work,
                  std::uint32_t queries) {
  double read = 0;
  for (const auto [length, tokens] : work) {
    const std::uint32_t seen = length - layout.firstVisible(length) + divideUp(tokens, 2);
    read += static_cast<double>(queryTiles(layout, tokens, queries)) * seen;
  }
  return read;
}

// The narrowest schedule that saves enough passes over every narrower one, starting from `chosen`.
std::size_t widen(const ClassLayout& layout, std::span<const kvx_abi_kernel* const> kernels,
                  std::span<const SequenceWork> work, std::size_t chosen) {
  const double toBeat = tokensRead(layout, work, kernels[chosen]->queries) * kWorthwhileFraction;
  std::size_t wider = chosen;
  for (std::size_t index = 0; index < kernels.size(); ++index) {
    const std::uint32_t queries = kernels[index]->queries;
    if (queries > kernels[chosen]->queries && tokensRead(layout, work, queries) <= toBeat &&
        (wider == chosen || queries < kernels[wider]->queries)) {
      wider = index;
    }
  }
  return wider == chosen ? chosen : widen(layout, kernels, work, wider);
}

TuningChoice lookUp(const TuningDatabase& database, std::string_view device,
                    const ClassLayout& layout, std::span<const kvx_abi_kernel* const> kernels,
                    const TuningWorkload& workload) {
  std::vector<CompiledSchedule> compiled;
  for (const kvx_abi_kernel* kernel : kernels)
    compiled.push_back({kernel->schedule, kernel->content});
  return database.lookup({device, kernels[0]->target, layout.abi.shape, workload, compiled});
}

kvx_tuning tuningOf(TuningMatch match) {
  if (match == TuningMatch::Default) return KVX_TUNING_DEFAULT;
  return match == TuningMatch::Exact ? KVX_TUNING_EXACT : KVX_TUNING_NEAREST;
}

}  // namespace

ScheduleChoice choosePromptSchedule(const TuningDatabase& database, std::string_view device,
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

ScheduleChoice chooseSchedule(const TuningDatabase& database, std::string_view device,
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
  if (timed || work.empty()) return choice;
  const std::size_t wider = widen(layout, kernels, work, choice.index);
  if (wider == choice.index) return choice;
  return {wider, KVX_TUNING_DEFAULT,
          concat("not tuned for such steps; tiles of ", kernels[wider]->queries,
                 " queries take fewer passes over the cache")};
}

}  // namespace kvx::runtime
