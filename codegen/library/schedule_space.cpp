#include "codegen/library/schedule_space.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/Support/FormatVariadic.h>

#include <algorithm>
#include <bit>

#include "codegen/kernels/attention/decoded/shared_sweeps.h"
#include "codegen/kernels/eviction/ledger.h"
#include "codegen/kernels/eviction/row_products.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/shared_layout.h"
#include "codegen/library/step_schedules.h"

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
  return SharedLayout(layer, target, schedule).bytes;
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

// The default, and then the others by how far their warps on a compute unit are from the default's.
std::vector<Schedule> promptSchedules(const Schedule& usual, const LayerSpec& layer,
                                      const Target& target) {
  constexpr int kOtherRegisters = 64;  // beside the rows that a warp holds
  std::vector<Schedule> others;
  const auto offer = [&](int warps, int blocks, int rows) {
    const Schedule schedule = promptSchedule(usual.kernel, warps, blocks, rows);
    const int held = schedule.rows * chunksOfKey(layer) / 2;
    if (schedule == usual || llvm::is_contained(others, schedule) ||
        !fits(schedule, layer, target) ||
        (target.hasMma() && registerBudget(schedule) < held + kOtherRegisters)) {
      return;
    }
    others.push_back(schedule);
  };
  if (target.hasMma() || (usual.kernel == Role::Append && target.warpIsSubgroup())) {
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

llvm::Error checkMethod(const Schedule& schedule, const Target& target) {
  const int queries = schedule.queries;
  if (schedule.method == Method::Codes || schedule.method == Method::Plain) {
    if (queries > kTile) return refuse(schedule, "needs another method for over 16 queries");
    if (!target.hasMma() || queries % 4 == 0) return llvm::Error::success();
    return refuse(schedule, "needs a multiple of 4 queries on " + target.name);
  }
  if (schedule.method == Method::Cooperative && target.opaqueMatrix) {
    const unsigned threads = schedule.warps * kLanes;
    if (std::has_single_bit(threads) && threads % target.subgroupSize == 0 &&
        std::has_single_bit<unsigned>(queries) && queries <= static_cast<int>(threads)) {
      return llvm::Error::success();
    }
    return refuse(schedule, "needs powers of two: whole subgroups, and a thread for each query");
  }
  if (!target.hasMma() || schedule.method == Method::Cooperative ||
      (schedule.sharesPages() && target.pageCopy == PageCopy::None) ||
      (schedule.method == Method::Wgmma && !target.hasWarpgroups)) {
    return refuse(schedule, "has a method that " + target.name + " lacks");
  }
  if (schedule.method == Method::Registers) {
    if (queries == kTile || queries == 2 * kTile) return llvm::Error::success();
    return refuse(schedule, "needs 16 or 32 queries");
  }
  if (schedule.method == Method::Channels) {
    if (queries == kTile && schedule.stages > 0) return llvm::Error::success();
    return refuse(schedule, "needs 16 queries, and a stage or more");
  }
  if (schedule.stages < 2) return refuse(schedule, "needs 2 stages or more");
  const int tiles = schedule.warps - kProducerWarps;
  if (schedule.method == Method::Wgmma) {
    if ((tiles == 4 || tiles == 8) && queries == kTile * tiles) return llvm::Error::success();
    return refuse(schedule, "needs 8 warps for 64 queries, or 12 for 128");
  }
  if (queries == kTile * tiles || queries == 2 * kTile * tiles) return llvm::Error::success();
  return refuse(schedule, "needs 4 warps, and one more for every 16 or every 32 queries");
}

}  // namespace

llvm::Error checkSchedule(const Schedule& schedule, const LayerSpec& layer, const Target& whole) {
  const Target target =
      schedule.kernel == Role::Step ? targetForStep(layer, schedule.method, whole) : whole;
  if (layer.isLatent &&
      !llvm::is_contained({Method::Codes, Method::Plain, Method::Channels}, schedule.method)) {
    return refuse(schedule, "has a method that cannot attend to a latent");
  }
  if (llvm::Error error = checkMethod(schedule, target)) return error;
  // The kernel that reads the recorded logits expects them as the target's tensor cores hold them.
  if (whole.hasMma() && !target.hasMma() && layer.eviction && ir::LedgerLayout(layer).packsLogits) {
    return refuse(schedule, "cannot record this policy's attention on " + whole.name);
  }
  if (schedule.method == Method::Wgmma && layer.values.dim > 256) {
    return refuse(schedule, "needs values of at most 256 channels");
  }
  if (const int tiles = PageLayout(layer).values.channelTiles;
      schedule.method == Method::Channels && tiles % schedule.warps != 0) {
    return refuse(
        schedule,
        llvm::formatv("needs warps that divide the values' {0} tiles of 16 channels", tiles));
  }
  if (target.hasMma() && schedule.warps * schedule.blocks > 32) {
    return refuse(schedule, "has over 32 warps on a compute unit");
  }
  const bool takesWarps = schedule.kernel == Role::Score
                              ? target.hasMma()
                              : target.warpIsSubgroup() || schedule.method == Method::Cooperative;
  if (!takesWarps && schedule.warps != 1) {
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
    if (schedule.rows != 32 && schedule.rows != 16 && (schedule.rows != 8 || target.hasMma())) {
      return refuse(schedule,
                    (target.hasMma() ? "needs rows=16 or 32 on " : "needs rows=8, 16 or 32 on ") +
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
  return stepSchedules(layer, target);
}

Schedule appendSchedule(const LayerSpec& layer, const Target& target) {
  if (!target.warpIsSubgroup()) return promptSchedule(Role::Append, 1, 16);
  Schedule schedule = shrunkToFit(promptSchedule(Role::Append, 4, 1), layer, target);
  schedule.blocks = std::min(5, blocksThatFit(sharedBytes(schedule, layer, target), target));
  return schedule;
}

Schedule scoreSchedule(const LayerSpec& layer, const Target& target) {
  if (!target.hasMma()) {
    Schedule schedule = promptSchedule(Role::Score, 1, 16);
    while (schedule.rows > 8 && sharedBytes(schedule, layer, target) > target.sharedPerBlock) {
      schedule.rows /= 2;
    }
    return schedule;
  }
  return shrunkToFit(promptSchedule(Role::Score, 6, 2, chunksOfKey(layer) > 4 ? 16 : 32), layer,
                     target);
}

}  // namespace kvx
