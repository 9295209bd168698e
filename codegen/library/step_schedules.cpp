#include "codegen/library/step_schedules.h"

#include <algorithm>
#include <array>
#include <span>
#include <tuple>

#include "codegen/kernels/attention/bare_levels.h"
#include "codegen/kernels/attention/cooperative/matrix_grid.h"
#include "codegen/kernels/attention/cooperative/workspace.h"
#include "codegen/kernels/attention/decoded/channel_slices.h"
#include "codegen/kernels/attention/decoded/register_attention.h"
#include "codegen/kernels/attention/decoded/shared_sweeps.h"
#include "codegen/kernels/attention/portable/workspace.h"
#include "codegen/library/schedule_space.h"
#include "codegen/library/step_cost.h"

namespace kvx {
namespace {

struct Occupancy {
  int warps, blocks;
};

// Each list is in the order of its merit, as measured on Hopper. Twelve warps on a compute unit
// leave room in the registers, and without page copies only many warps hide the loads' latency.
constexpr auto kWithCopies = std::to_array<Occupancy>(
    {{6, 2}, {8, 2}, {4, 2}, {12, 1}, {4, 3}, {5, 2}, {8, 1}, {16, 1}, {4, 1}});
constexpr auto kInPlace = std::to_array<Occupancy>(
    {{6, 2}, {4, 3}, {12, 1}, {4, 2}, {8, 1}, {4, 4}, {4, 1}, {2, 2}, {1, 4}});
constexpr auto kDecoding = std::to_array<Occupancy>({{6, 2}, {4, 2}, {12, 1}, {8, 1}, {4, 1}});
constexpr auto kFewWarps = std::to_array<Occupancy>({{3, 1}, {2, 1}, {1, 1}});
constexpr auto kDecodingInPlace = std::to_array<Occupancy>({{4, 2}});

constexpr auto kOneWarp = std::to_array<Occupancy>({{1, 8}, {1, 16}, {1, 12}, {1, 32}});
constexpr auto kBySubgroups =
    std::to_array<Occupancy>({{4, 2}, {8, 1}, {8, 2}, {4, 3}, {6, 2}, {2, 4}, {1, 8}});
constexpr auto kCooperating =
    std::to_array<Occupancy>({{4, 2}, {8, 2}, {2, 4}, {2, 2}, {2, 3}, {4, 3}, {4, 1}});

// Each further slice adds to the logits that the warps exchange.
constexpr auto kBySlices =
    std::to_array<Occupancy>({{2, 4}, {4, 3}, {4, 2}, {3, 2}, {5, 1}, {8, 1}, {4, 1}});
// The values' channels of 16 queries' output that fit in a warp's registers.
constexpr int kWidestForWarp = 256;

// A lane keeps an eighth of each query's output in registers.
std::vector<Schedule> portableSchedules(const LayerSpec& layer, const Target& target) {
  constexpr int kOutputRegisters = 64;
  const int most = std::clamp(8 * kOutputRegisters / PageLayout(layer).values.paddedDim, 1, 8);
  const int passes = roundUp(layer.headRatio(), most) / most;
  // Loads that are already on their way would wait for the touches of the next page.
  const int stages = fetchesAhead(layer, PageLayout(layer), target) ? 0 : 1;
  std::vector<Schedule> schedules;
  for (int queries = roundUp(layer.headRatio(), passes) / passes; queries >= 1; queries /= 2) {
    for (const auto [warps, blocks] :
         target.warpIsSubgroup() ? std::span<const Occupancy>(kBySubgroups) : kOneWarp) {
      for (const int each : {stages, 1 - stages})
        schedules.push_back({warps, each, queries, blocks});
    }
  }
  std::erase_if(schedules, [&](const Schedule& each) { return !fits(each, layer, target); });
  return schedules;
}

// The output stays in registers, and so do the queries where codes are multiplied as they are. The
// rest is what ptxas was seen to need.
bool hasRegistersFor(const Schedule& schedule, const LayerSpec& layer, const Target& target) {
  const PageLayout layout(layer);
  const int queries = schedule.queries;
  if (schedule.method == Method::Codes) {
    const int operands = queries % 8 == 0 ? queries / 8 : queries / 4;
    const int perOperand = layout.keys.paddedDim / 8 + layout.values.paddedDim / 4;
    // Eight warps a unit already have every register that a thread can use.
    return registerBudget(schedule) >= operands * perOperand + queries * 6 + 56 ||
           (queries == 4 && schedule.warps * schedule.blocks <= 8);
  }
  if (schedule.method == Method::Channels) {
    return registerBudget(schedule) >= ChannelSlices(layer, schedule).registers + 60;
  }
  const int perTile = layout.values.paddedDim / 2 + 20;
  if (!schedule.sharesPages()) return registerBudget(schedule) >= queries / kTile * perTile + 72;
  const SharedSweeps sweeps(layer, target, schedule);
  return sweeps.consumerRegisters >= sweeps.queryTiles * perTile + 60;
}

// The likeliest first. A warp should have a page on its way while it works on another, unless pages
// are so large that asking for two only delays the first.
std::array<int, 4> stageCountsFor(Schedule schedule, const LayerSpec& layer, const Target& target) {
  if (schedule.sharesPages()) return {4, 3, 2, schedule.hasProducers() ? 0 : 1};
  schedule.stages = 1;
  if (ir::copiesBySides(layer, target, schedule) && schedule.warps * schedule.blocks > 8) {
    return {1, 2, 3, 0};
  }
  const PageLayout layout(layer);
  if (layout.bytes <= 4 << 10) return {2, 3, 1, 0};
  if (layout.bytes <= 16 << 10) return {2, 1, 3, 0};
  return {1, 2, 3, 0};
}

// The least work for a KV head's queries comes first.
void sortByWork(std::vector<Schedule>& schedules, const LayerSpec& layer, const Target& target) {
  const bool copies = target.pageCopy != PageCopy::None;
  const auto work = [&](const Schedule& s) {
    return roundUp(layer.headRatio(), s.queries) / s.queries * pageWork(layer, target, s);
  };
  std::ranges::stable_sort(schedules, {}, [&](const Schedule& s) {
    return std::tuple(copies && s.stages == 0, work(s), s.queries);
  });
}

// A lane holds its share of the queries and of the output in matrices.
std::vector<Schedule> cooperativeSchedules(const LayerSpec& layer, const Target& target) {
  constexpr int kMostRegisters = 96;
  const PageLayout layout(layer);
  std::vector<Schedule> schedules;
  for (const int queries : {4, 8, 16, 32, 64}) {
    for (const auto [warps, blocks] : kCooperating) {
      Schedule schedule{warps, 1, queries, blocks, 0, Role::Step, Method::Cooperative};
      if (!fits(schedule, layer, target)) continue;
      const CooperativeWorkspace workspace(layer, target, schedule);
      const GridShape logits(target, warps * kLanes, workspace.tokens, workspace.columns[kKeys]);
      const GridShape output(target, warps * kLanes, layout.values.paddedDim,
                             workspace.columns[kValues]);
      const int words = output.tileColumns * (logits.ownColumns * layout.keys.paddedDim / 2 +
                                              output.ownColumns * output.ownRows * output.tileRows);
      if (words > kMostRegisters * target.subgroupSize) continue;
      for (const int stages : {0, 1}) {
        schedule.stages = stages;
        schedules.push_back(schedule);
      }
    }
  }
  // Four warps are the faster, but Mesa's compilers spill least with eight.
  const bool isLight = layout.values.paddedDim <= 128 && target.subgroupSize >= kLanes &&
                       hasBareLevels(layout.keys, layout.stripTokens);
  std::ranges::stable_partition(schedules, [&](const Schedule& s) {
    return s.warps == (isLight && s.queries <= 16 ? 4 : 8);
  });
  return schedules;
}

std::vector<Schedule> tensorCoreSchedules(const LayerSpec& layer, const Target& target) {
  const bool copies = target.pageCopy != PageCopy::None;
  std::vector<Schedule> schedules;
  const auto offer = [&](Method method, int queries, std::span<const Occupancy> occupancies) {
    for (const auto [warps, blocks] : occupancies) {
      Schedule schedule{.warps = warps, .queries = queries, .blocks = blocks, .method = method};
      int tried = 0;
      for (const int stages : stageCountsFor(schedule, layer, target)) {
        schedule.stages = stages;
        const bool isLastResort = tried == 0 && method == Method::Codes;
        if ((copies && stages == 0 && !isLastResort) || !fits(schedule, layer, target) ||
            !hasRegistersFor(schedule, layer, target)) {
          continue;
        }
        schedules.push_back(schedule);
        if (++tried == 2) break;
      }
    }
  };
  if (layer.isLatent) {
    offer(Method::Channels, kTile, kBySlices);
    return schedules;
  }
  for (const int queries : {4, 8, 16})
    offer(Method::Codes, queries, copies ? kWithCopies : kInPlace);
  if (schedules.empty()) offer(Method::Codes, 4, kFewWarps);
  if (layer.values.dim > kWidestForWarp) offer(Method::Channels, kTile, kBySlices);
  for (const int queries : {16, 32})
    offer(Method::Registers, queries,
          copies ? std::span<const Occupancy>(kDecoding) : kDecodingInPlace);
  offer(Method::Wgmma, 64, {{{8, 2}, {8, 1}}});
  offer(Method::Wgmma, 128, {{{12, 1}}});
  offer(Method::Shared, 64, {{{8, 1}}});
  offer(Method::Shared, 128, {{{12, 1}, {8, 1}}});
  sortByWork(schedules, layer, target);
  return schedules;
}

}  // namespace

Target targetForStep(const LayerSpec& layer, Method method, Target target) {
  if (method != Method::Plain && (!layer.isLatent || method == Method::Channels)) return target;
  target.f16Matrix = target.bf16Matrix = std::nullopt;
  target.opaqueMatrix = std::nullopt;
  target.pageCopy = PageCopy::None;
  return target;
}

std::vector<Schedule> stepSchedules(const LayerSpec& layer, const Target& target) {
  std::vector<Schedule> schedules;
  if (target.hasMma()) schedules = tensorCoreSchedules(layer, target);
  if (target.opaqueMatrix) schedules = cooperativeSchedules(layer, target);
  if (!target.hasMma() || (layer.isLatent && schedules.empty())) {
    llvm::append_range(schedules, portableSchedules(layer, target));
  }
  // For a few queries, decoding into shared memory can cost more than the matrices save.
  if (target.opaqueMatrix) sortByWork(schedules, layer, target);
  return schedules;
}

}  // namespace kvx
