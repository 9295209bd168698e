#include "codegen/library/schedule_space.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/FormatVariadic.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "codegen/kernels/eviction/row_products.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/shared_layout.h"

namespace kvx {
namespace {

Schedule promptSchedule(Role kernel, int warps, int blocks, int rows = 2 * ir::kWarpRows) {
  return {.warps = warps,
          .queries = 0,
          .blocks = blocks,
          .rows = kernel == Role::Score ? rows : 0,
          .kernel = kernel};
}

int chunksOfKey(const LayerSpec& layer) {
  return roundUp(PageLayout(layer).keys.dim, ir::kChunkChannels) / ir::kChunkChannels;
}

int sharedBytes(const Schedule& schedule, const LayerSpec& layer, const Target& target) {
  if (schedule.kernel == Role::Score) return scoreSharedBytes(layer, target, schedule);
  return SharedLayout(PageLayout(layer), target, schedule).bytes;
}

// The queries and the output stay in registers; the rest is what ptxas was seen to need.
int registersWanted(const PageLayout& layout, int queries) {
  const int perOperand = layout.keys.paddedDim / 8 + layout.values.paddedDim / 4;
  return (queries % 8 == 0 ? queries / 8 : queries / 4) * perOperand + queries * 6 + 56;
}

int blocksThatFit(int bytes, const Target& target) {
  return target.sharedPerUnit > 0 ? target.sharedPerUnit / (bytes + 1024) : kMostBlocksPerUnit;
}

// The same schedule with fewer warps, if a thread block has no room for them all.
Schedule shrunkToFit(Schedule schedule, const LayerSpec& layer, const Target& target) {
  while (schedule.warps > 1 && (sharedBytes(schedule, layer, target) > target.sharedPerBlock ||
                                schedule.warps * kLanes > target.threadsPerBlock)) {
    --schedule.warps;
  }
  return schedule;
}

llvm::Error refuse(const Schedule& schedule, const llvm::Twine& why) {
  return llvm::createStringError("schedule '" + schedule.text() + "' " + why);
}

// A lane keeps an eighth of each query's output in registers.
std::vector<Schedule> portableSchedules(const LayerSpec& layer) {
  constexpr int kOutputRegisters = 64;
  const int most = std::clamp(8 * kOutputRegisters / PageLayout(layer).values.paddedDim, 1, 8);
  const int passes = roundUp(layer.headRatio(), most) / most;
  std::vector<Schedule> schedules;
  for (int queries = roundUp(layer.headRatio(), passes) / passes; queries >= 1; queries /= 2) {
    for (const int blocks : {8, 16, 12, 32}) {
      for (const int stages : {1, 0}) schedules.push_back({1, stages, queries, blocks});
    }
  }
  return schedules;
}

// Without page copies, only many warps hide the loads' latency.
constexpr std::array<std::array<int, 2>, 9> kWarpsAndBlocksInPlace{
    {{6, 2}, {4, 3}, {12, 1}, {4, 2}, {8, 1}, {4, 4}, {4, 1}, {2, 2}, {1, 4}}};

// The likeliest first. A warp should have a page on its way while it works on another, unless pages
// are so large that asking for two only delays the first.
std::array<int, 4> stageCountsFor(const PageLayout& layout) {
  if (layout.bytes <= 4 << 10) return {2, 3, 1, 0};
  if (layout.bytes <= 16 << 10) return {2, 1, 3, 0};
  return {1, 2, 3, 0};
}

std::vector<Schedule> tensorCoreSchedules(const LayerSpec& layer, const Target& target) {
  const PageLayout layout(layer);
  // As measured on Hopper: twelve warps leave room in the registers.
  constexpr std::array<std::array<int, 2>, 9> kWarpsAndBlocks{
      {{6, 2}, {8, 2}, {4, 2}, {12, 1}, {4, 3}, {5, 2}, {8, 1}, {16, 1}, {4, 1}}};
  const bool copies = target.pageCopy != PageCopy::None;
  std::vector<Schedule> schedules;
  for (const int queries : {4, 8, 16}) {
    for (const auto [warps, blocks] : copies ? kWarpsAndBlocks : kWarpsAndBlocksInPlace) {
      int tried = 0;
      for (const int stages : stageCountsFor(layout)) {
        const Schedule schedule{warps, stages, queries, blocks};
        const bool fits = !llvm::errorToBool(checkSchedule(schedule, layer, target));
        // Eight warps a unit already have every register that a thread can use.
        const bool roomy = registerBudget(schedule) >= registersWanted(layout, queries) ||
                           (queries == 4 && warps * blocks <= 8);
        if (!fits || !roomy || (copies && stages == 0 && tried > 0)) continue;
        schedules.push_back(schedule);
        if (++tried == 2) break;
      }
    }
  }
  const auto work = [&](const Schedule& s) {
    return roundUp(layer.headRatio(), s.queries) / s.queries * pageWork(layer, target, s);
  };
  std::ranges::stable_sort(schedules, {}, [&](const Schedule& s) {
    return std::tuple(copies && s.stages == 0, work(s), s.queries);
  });
  return schedules;
}

// The default, and then the others by how far their warps on a compute unit are from the default's.
std::vector<Schedule> promptSchedules(const Schedule& usual, const LayerSpec& layer,
                                      const Target& target) {
  constexpr int kOtherRegisters = 64;  // beside the rows that a warp holds
  std::vector<Schedule> others;
  const auto offer = [&](int warps, int blocks, int rows) {
    const Schedule schedule = promptSchedule(usual.kernel, warps, blocks, rows);
    const int held = schedule.rows * chunksOfKey(layer) / 2;
    if (schedule == usual || llvm::is_contained(others, schedule) ||
        llvm::errorToBool(checkSchedule(schedule, layer, target)) ||
        (target.hasMma() && registerBudget(schedule) < held + kOtherRegisters)) {
      return;
    }
    others.push_back(schedule);
  };
  if (target.hasMma()) {
    for (const int warps : {4, 8, 6, 2}) {
      for (const int resident : {8, 12, 16, 20, 24, 32}) {
        if (resident % warps != 0) continue;
        for (const int rows : {32, 16}) offer(warps, resident / warps, rows);
      }
    }
  } else {
    for (const int blocks : {8, 32, 4}) offer(1, blocks, usual.rows);
  }
  std::ranges::stable_sort(others, {}, [&](const Schedule& s) {
    return std::abs(s.warps * s.blocks - usual.warps * usual.blocks);
  });
  others.insert(others.begin(), usual);
  return others;
}

}  // namespace

llvm::Error checkSchedule(const Schedule& schedule, const LayerSpec& layer, const Target& target) {
  if (target.hasMma() && schedule.queries % 4 != 0) {
    return refuse(schedule, "needs a multiple of 4 queries on " + target.name);
  }
  if (target.hasMma() && schedule.warps * schedule.blocks > 32) {
    return refuse(schedule, "has over 32 warps on a compute unit");
  }
  if (!target.hasMma() && schedule.warps != 1) {
    return refuse(schedule, "needs warps=1 on " + target.name);
  }
  if (target.pageCopy == PageCopy::None && schedule.stages > 1) {
    return refuse(schedule, "needs stages=0 or 1 on " + target.name);
  }
  if (schedule.warps * kLanes > target.threadsPerBlock) {
    return refuse(schedule, "has more threads than a block of " + target.name);
  }
  if (schedule.kernel == Role::Score) {
    if (!layer.eviction || !describeLedger(layer).readsAttention) {
      return refuse(schedule, "needs a policy that reads attention");
    }
    if (schedule.rows != 32 && (schedule.rows != 16 || !target.hasMma())) {
      return refuse(schedule, (target.hasMma() ? "needs rows=16 or 32 on " : "needs rows=32 on ") +
                                  target.name);
    }
    // A library needs the default score kernel in any case, even if its thread blocks must take
    // turns.
    if (schedule == scoreSchedule(layer, target)) return llvm::Error::success();
  }
  const int shared = sharedBytes(schedule, layer, target);
  if (shared > target.sharedPerBlock || blocksThatFit(shared, target) < schedule.blocks) {
    return refuse(schedule,
                  llvm::formatv("needs {0} bytes of shared memory a block, more than {1} has",
                                shared, target.name));
  }
  return llvm::Error::success();
}

std::vector<Schedule> candidateSchedules(const LayerSpec& layer, const Target& target,
                                         Role kernel) {
  if (kernel == Role::Append) return promptSchedules(appendSchedule(layer, target), layer, target);
  if (kernel == Role::Score) {
    if (!layer.eviction || !describeLedger(layer).readsAttention) return {};
    return promptSchedules(scoreSchedule(layer, target), layer, target);
  }
  if (target.hasMma()) return tensorCoreSchedules(layer, target);
  std::vector<Schedule> schedules = portableSchedules(layer);
  std::erase_if(schedules, [&](const Schedule& schedule) {
    return llvm::errorToBool(checkSchedule(schedule, layer, target));
  });
  return schedules;
}

Schedule appendSchedule(const LayerSpec& layer, const Target& target) {
  if (!target.hasMma()) return promptSchedule(Role::Append, 1, 16);
  Schedule schedule = shrunkToFit(promptSchedule(Role::Append, 4, 1), layer, target);
  schedule.blocks = std::min(5, blocksThatFit(sharedBytes(schedule, layer, target), target));
  return schedule;
}

Schedule scoreSchedule(const LayerSpec& layer, const Target& target) {
  if (!target.hasMma()) return promptSchedule(Role::Score, 1, 16);
  return shrunkToFit(promptSchedule(Role::Score, 6, 2, chunksOfKey(layer) > 4 ? 16 : 32), layer,
                     target);
}

}  // namespace kvx
