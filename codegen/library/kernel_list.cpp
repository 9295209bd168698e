#include "codegen/library/kernel_list.h"

#include <algorithm>

#include "codegen/failure.h"
#include "codegen/library/hashes.h"

namespace kvx {
namespace {

bool fits(const Schedule& schedule, const LayerSpec& layer, const Target& target) {
  return !llvm::errorToBool(checkSchedule(schedule, layer, target));
}

void addOnce(std::vector<Schedule>& schedules, const Schedule& schedule) {
  if (!llvm::is_contained(schedules, schedule)) schedules.push_back(schedule);
}

std::vector<Schedule> usualSchedules(const LayerSpec& layer, const Target& target,
                                     const TuningDatabase& tuning) {
  const std::vector<Schedule> candidates = candidateSchedules(layer, target);
  if (candidates.empty()) return {};
  std::vector<Schedule> schedules = {candidates.front()};
  addOnce(schedules, *std::ranges::max_element(candidates, {}, &Schedule::queries));
  const std::string shape = hashShape(layer);
  for (const TuningEntry& entry : tuning.entries()) {
    if (entry.shape != shape || entry.target != target.name) continue;
    const auto schedule = llvm::expectedToOptional(Schedule::parse(entry.schedule));
    if (schedule && fits(*schedule, layer, target)) addOnce(schedules, *schedule);
  }
  return schedules;
}

llvm::Error checkFitsSomewhere(const Schedule& schedule, const CacheSpec& cache,
                               llvm::ArrayRef<Target> targets) {
  for (const Target& target : targets) {
    for (const LayerSpec& layer : cache.classes) {
      if (fits(schedule, layer, target)) return llvm::Error::success();
    }
  }
  return failure("--schedule {0}: {1}", schedule.text(),
                 llvm::toString(checkSchedule(schedule, cache.classes.front(), targets.front())));
}

}  // namespace

std::string KernelRequest::name() const {
  std::string text = nameOf(role);
  if (layerClass) text += "." + std::to_string(*layerClass);
  if (schedule) text += "." + schedule->text();
  std::erase(text, '=');
  std::ranges::replace(text, ',', '-');
  return text + "." + target.name;
}

llvm::Expected<std::vector<KernelRequest>> listKernels(const CacheSpec& cache,
                                                       llvm::ArrayRef<Target> targets,
                                                       llvm::ArrayRef<Schedule> forced,
                                                       const TuningDatabase& tuning) {
  for (const Schedule& schedule : forced) {
    if (llvm::Error error = checkFitsSomewhere(schedule, cache, targets)) return error;
  }
  std::vector<KernelRequest> requests;
  for (const Target& target : targets) {
    for (const auto [index, layer] : llvm::enumerate(cache.classes)) {
      std::vector<Schedule> schedules;
      for (const Schedule& schedule : forced) {
        if (fits(schedule, layer, target)) addOnce(schedules, schedule);
      }
      if (schedules.empty()) schedules = usualSchedules(layer, target, tuning);
      if (schedules.empty()) {
        return failure("no schedule fits this layout on {0}: try smaller groups", target.name);
      }
      for (const Schedule& schedule : schedules) {
        requests.push_back({target, Role::Step, index, schedule});
      }
      requests.push_back({target, Role::Append, index});
      requests.push_back({target, Role::Read, index});
    }
    requests.push_back({target, Role::Copy});
    requests.push_back({target, Role::Scan});
  }
  return requests;
}

KernelModule buildKernel(mlir::MLIRContext& context, const CacheSpec& cache,
                         const KernelRequest& request) {
  const Target& target = request.target;
  KernelModule module;
  if (!request.layerClass) {
    module = request.role == Role::Copy ? buildCopyKernel(context, target)
                                        : buildScanKernel(context, target);
  } else if (const LayerSpec& layer = cache.classes.at(*request.layerClass); request.schedule) {
    module = buildStepKernel(context, layer, target, *request.schedule);
  } else {
    module = request.role == Role::Append ? buildAppendKernel(context, layer, target)
                                          : buildReadKernel(context, layer, target);
  }
  return module;
}

}  // namespace kvx
