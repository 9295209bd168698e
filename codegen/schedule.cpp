#include "codegen/schedule.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FormatVariadic.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "codegen/kernels/shared_plan.h"

namespace kvx {
namespace {

struct Field {
  llvm::StringRef name;
  int Schedule::* member;
  int least, most;
};
constexpr std::array<Field, 4> kFields{{{"warps", &Schedule::warps, 1, 32},
                                        {"stages", &Schedule::stages, 0, 8},
                                        {"queries", &Schedule::queries, 1, 16},
                                        {"blocks", &Schedule::blocks, 1, 32}}};

// The queries and the output stay in registers; the rest is what ptxas was seen to need.
int registersWanted(const PageLayout& layout, int queries) {
  const int perOperand = layout.keys.paddedDim / 8 + layout.values.paddedDim / 4;
  return (queries % 8 == 0 ? queries / 8 : queries / 4) * perOperand + queries * 6 + 56;
}

int blocksThatFit(const SharedPlan& shared, const Target& target) {
  return target.sharedPerUnit / (shared.bytes + 1024);
}

llvm::Error refuse(const Schedule& schedule, const llvm::Twine& why) {
  return llvm::createStringError("schedule '" + schedule.text() + "' " + why);
}

std::vector<Schedule> portableSchedules(int headRatio) {
  std::vector<Schedule> schedules;
  for (int queries = std::min(headRatio, 8); queries >= 1; queries /= 2) {
    for (const int blocks : {16, 8, 32}) schedules.push_back({1, 0, queries, blocks});
  }
  return schedules;
}

std::vector<Schedule> tensorCoreSchedules(const LayerSpec& layer, const Target& target) {
  const PageLayout layout(layer);
  // As measured on Hopper: twelve warps leave room in the registers, and more than about 8 KiB in
  // flight for each only lengthens the wait for everything else.
  constexpr std::array<std::array<int, 2>, 9> kWarpsAndBlocks{
      {{6, 2}, {8, 2}, {4, 2}, {12, 1}, {4, 3}, {5, 2}, {8, 1}, {16, 1}, {4, 1}}};
  constexpr int kBytesInFlight = 8 << 10;
  std::array stageCounts{1, 2, 3, 4, 0};
  std::ranges::stable_sort(stageCounts, {}, [&](int stages) {
    return std::pair(stages == 0, std::abs(stages * layout.bytes - kBytesInFlight));
  });
  std::vector<Schedule> schedules;
  for (const int queries : {4, 8, 16}) {
    for (const auto [warps, blocks] : kWarpsAndBlocks) {
      int tried = 0;
      for (const int stages : stageCounts) {
        const Schedule schedule{warps, stages, queries, blocks};
        const bool fits = !llvm::errorToBool(checkSchedule(schedule, layer, target));
        // Eight warps a unit already have every register that a thread can use.
        const bool roomy = registerBudget(schedule) >= registersWanted(layout, queries) ||
                           (queries == 4 && warps * blocks <= 8);
        if (!fits || !roomy || (stages == 0 && tried > 0)) continue;
        schedules.push_back(schedule);
        if (++tried == 2) break;
      }
    }
  }
  const auto passes = [&](const Schedule& s) {
    return roundUp(layer.headRatio, s.queries) / s.queries;
  };
  std::ranges::stable_sort(schedules, {}, [&](const Schedule& s) {
    return std::tuple(s.stages == 0, passes(s), s.queries);
  });
  return schedules;
}

}  // namespace

std::string Schedule::text() const {
  return llvm::join(
      llvm::map_range(kFields,
                      [&](const Field& field) {
                        return (field.name + "=" + llvm::Twine(this->*field.member)).str();
                      }),
      ",");
}

llvm::Expected<Schedule> Schedule::parse(llvm::StringRef text) {
  Schedule schedule;
  for (const llvm::StringRef part : llvm::split(text, ',')) {
    const auto [name, number] = part.split('=');
    const auto* field =
        llvm::find_if(kFields, [&](const Field& f) { return f.name == name.trim(); });
    if (field == kFields.end()) {
      return llvm::createStringError("schedule '" + text + "' has no field '" + name +
                                     "'; one reads like " + Schedule{8, 2, 4, 2}.text());
    }
    int& value = schedule.*field->member;
    if (number.trim().getAsInteger(10, value) || value < field->least || value > field->most) {
      return llvm::createStringError(llvm::formatv("schedule '{0}': {1} must be from {2} to {3}",
                                                   text, field->name, field->least, field->most));
    }
  }
  return schedule;
}

// A compute unit's four schedulers each have 512 registers a lane, given out in eights.
int registerBudget(const Schedule& schedule) {
  const int warpsPerScheduler = roundUp(schedule.warps * schedule.blocks, 4) / 4;
  return std::min(255, 512 / warpsPerScheduler / 8 * 8);
}

llvm::Error checkSchedule(const Schedule& schedule, const LayerSpec& layer, const Target& target) {
  if (target.tensorCores && schedule.queries % 4 != 0) {
    return refuse(schedule, "needs a multiple of 4 queries on " + target.name);
  }
  if (target.tensorCores && schedule.warps * schedule.blocks > 32) {
    return refuse(schedule, "has over 32 warps on a compute unit");
  }
  if (!target.tensorCores && schedule.warps != 1) {
    return refuse(schedule, "needs warps=1 on " + target.name);
  }
  if (target.pageCopy == PageCopy::None && schedule.stages != 0) {
    return refuse(schedule, "needs stages=0 on " + target.name);
  }
  const SharedPlan shared(PageLayout(layer), target, schedule);
  if (shared.bytes > target.sharedPerBlock ||
      (target.sharedPerUnit > 0 && blocksThatFit(shared, target) < schedule.blocks)) {
    return refuse(schedule,
                  llvm::formatv("needs {0} bytes of shared memory a block, more than {1} has",
                                shared.bytes, target.name));
  }
  return llvm::Error::success();
}

std::vector<Schedule> candidateSchedules(const LayerSpec& layer, const Target& target) {
  if (target.tensorCores) return tensorCoreSchedules(layer, target);
  std::vector<Schedule> schedules = portableSchedules(layer.headRatio);
  std::erase_if(schedules, [&](const Schedule& schedule) {
    return llvm::errorToBool(checkSchedule(schedule, layer, target));
  });
  return schedules;
}

Schedule appendSchedule(const LayerSpec& layer, const Target& target) {
  if (!target.tensorCores) return {.warps = 1, .stages = 0, .queries = 0, .blocks = 16};
  Schedule schedule{.warps = 4, .stages = 0, .queries = 0, .blocks = 1};
  schedule.blocks =
      std::min(5, blocksThatFit(SharedPlan(PageLayout(layer), target, schedule), target));
  return schedule;
}

}  // namespace kvx
