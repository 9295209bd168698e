#include "codegen/library/kernel_list.h"

#include <mlir/Dialect/GPU/IR/GPUDialect.h>
#include <mlir/IR/Builders.h>

#include <algorithm>
#include <limits>

#include "codegen/failure.h"
#include "codegen/ir/lane.h"
#include "codegen/kernels/attention/decoded/register_attention.h"
#include "codegen/kernels/paged/paged_kernels.h"
#include "codegen/library/hashes.h"
#include "codegen/library/schedule_space.h"
#include "codegen/library/step_cost.h"
#include "codegen/library/step_schedules.h"

namespace kvx {
namespace {

// Whether a thread has more registers, or less to keep in them.
bool isRoomier(const Schedule& schedule, const Schedule& other) {
  if (schedule.queries != other.queries) return schedule.queries < other.queries;
  return schedule.method != other.method || registerBudget(schedule) > registerBudget(other);
}

// Each fallback is roomier than all before it. The other candidates differ too little to be worth
// their compile time.
std::vector<Schedule> fallbacksOf(const Schedule& first, llvm::ArrayRef<Schedule> candidates) {
  std::vector<Schedule> tried = {first};
  for (const Schedule& candidate : candidates) {
    if (llvm::all_of(tried, [&](const Schedule& other) { return isRoomier(candidate, other); })) {
      tried.push_back(candidate);
    }
  }
  return {tried.begin() + 1, tried.end()};
}

// The kernels of one role, class and target, the default first.
class ScheduleList {
 public:
  ScheduleList(Role kernel, const Target& target, const LayerSpec& layer, int layerClass)
      : kernel_(kernel), target_(target), layer_(layer), layerClass_(layerClass) {}

  void addForced(llvm::ArrayRef<Schedule> forced) {
    for (const Schedule& schedule : forced) {
      if (suits(schedule)) add(schedule, /*essential=*/true);
    }
  }

  void addUsual() {
    std::vector<Schedule> candidates = candidateSchedules(layer_, target_, kernel_);
    if (candidates.empty()) return;
    const Schedule usual = candidates.front();
    if (kernel_ != Role::Step) {
      add(usual, /*essential=*/true).isUsual = true;
      return;
    }
    add(usual, /*essential=*/true).fallbacks = fallbacksOf(usual, candidates);
    if (usual.method == Method::Wgmma) addForLaterGpus(candidates);
    addForFewTiles(usual, candidates);
    addWider(usual, candidates);
  }

  // The similar shape's entries count only if the layer's own shape has none for this kernel.
  void addTuned(const TuningDatabase& tuning, const std::string& similarShape) {
    for (const std::string& shape : {hashShape(layer_), similarShape}) {
      bool isTuned = false;
      for (const TuningEntry& entry : tuning.entries()) {
        if (entry.shape != shape || entry.target != target_.name) continue;
        if (Schedule schedule; !schedule.read(entry.schedule) && suits(schedule)) {
          add(schedule, /*essential=*/false).tuned = shape != similarShape;
          isTuned = true;
        }
      }
      if (isTuned) return;
    }
  }

  [[nodiscard]] const std::vector<KernelRequest>& requests() const { return requests_; }

 private:
  [[nodiscard]] bool suits(const Schedule& schedule) const {
    return schedule.kernel == kernel_ && fits(schedule, layer_, target_);
  }

  // They run this target's PTX, which cannot hold wgmma.
  void addForLaterGpus(std::vector<Schedule> candidates) {
    std::erase_if(candidates, [](const Schedule& s) { return s.method == Method::Wgmma; });
    addFirst(candidates);
  }

  // With few query tiles, one large thread block on each compute unit needs fewer splits, and ends
  // a tile's tail sooner. A page on its way is worth more to it than more warps.
  void addForFewTiles(const Schedule& usual, std::vector<Schedule> candidates) {
    constexpr int kFewestWarps = 6;
    constexpr int kEnoughWarps = 8;
    // More warps that divide a page's channels only repeat more of the work.
    if (target_.pageCopy == PageCopy::None || usual.blocks == 1 || usual.method == Method::Channels)
      return;
    std::erase_if(candidates, [&](const Schedule& s) {
      return s.queries != usual.queries || s.method != usual.method || s.blocks != 1 ||
             s.warps < kFewestWarps;
    });
    std::ranges::stable_sort(candidates, {}, [&](const Schedule& s) {
      return std::pair(s.stages <= 1 && !ir::copiesBySides(layer_, target_, s),
                       s.warps > kEnoughWarps);
    });
    addFirst(candidates);
  }

  // For steps of several tokens: each size of query tile that is clearly cheaper for each query
  // than the size before it. The widest serves prompts, whose own tokens it takes much faster.
  void addWider(const Schedule& usual, const std::vector<Schedule>& candidates) {
    constexpr double kWorthwhile = 0.9;
    constexpr std::array kSizes{16, 32, 64, 128};
    double toBeat = std::numeric_limits<double>::infinity();
    for (const int queries : kSizes) {
      std::vector<Schedule> ofSize;
      llvm::copy_if(candidates, std::back_inserter(ofSize),
                    [&](const Schedule& s) { return s.queries == queries; });
      if (queries <= usual.queries || ofSize.empty()) continue;
      const double work = static_cast<double>(pageWork(layer_, target_, ofSize.front())) / queries;
      if (work >= toBeat && queries != kSizes.back()) continue;
      toBeat = kWorthwhile * work;
      addFirst(ofSize);
    }
  }

  void addFirst(llvm::ArrayRef<Schedule> candidates) {
    if (candidates.empty()) return;
    add(candidates.front(), /*essential=*/false).fallbacks =
        fallbacksOf(candidates.front(), candidates);
  }

  // Adds the request, or finds it if it is there already.
  KernelRequest& add(const Schedule& schedule, bool essential) {
    const auto found = std::ranges::find(requests_, schedule, &KernelRequest::schedule);
    if (found != requests_.end()) return *found;
    requests_.push_back({target_, kernel_, layerClass_, schedule, {}, essential});
    return requests_.back();
  }

  Role kernel_;
  const Target& target_;
  const LayerSpec& layer_;
  int layerClass_;
  std::vector<KernelRequest> requests_;
};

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

// A kernel for a sliding window also runs with KVX_ABI_NO_WINDOW. Where a model has both kinds of
// layer, using it for both halves the time to compile.
LayerSpec layerToCompile(const CacheSpec& cache, int layerClass) {
  const LayerSpec& layer = cache.classes.at(layerClass);
  for (const LayerSpec& other : cache.classes) {
    LayerSpec windowed = layer;
    windowed.window = other.window;
    windowed.isChunked = layer.window == 0 ? other.isChunked : layer.isChunked;
    if (other.window != 0 && hashShape(windowed) == hashShape(other)) return windowed;
  }
  return layer;
}

KernelModule buildAsWritten(mlir::MLIRContext& context, const CacheSpec& cache,
                            const KernelRequest& request) {
  const Target& target = request.target;
  const LayerSpec layer = layerToCompile(cache, request.layerClass.value_or(0));
  switch (request.role) {
    case Role::Step:
      return (layer.paged ? buildPagedAttendKernel : buildStepKernel)(
          context, layer, targetForStep(layer, request.schedule.value().method, target),
          request.schedule.value());
    case Role::Append:
      return (layer.paged ? buildPagedWriteKernel : buildAppendKernel)(context, layer, target,
                                                                       request.schedule.value());
    case Role::Read:
      return (layer.paged ? buildPagedReadKernel : buildReadKernel)(context, layer, target);
    case Role::Copy: return buildCopyKernel(context);
    case Role::Scan: return buildScanKernel(context, target);
    case Role::Score: return buildScoreKernel(context, layer, target, request.schedule.value());
    case Role::Evict: return buildEvictKernel(context, layer, target);
    case Role::Plan: return buildPlanKernel(context, layer, target);
  }
  llvm_unreachable("unknown role");
}

}  // namespace

std::string KernelRequest::name() const {
  std::string text = nameOf(role);
  if (layerClass) text += "." + std::to_string(*layerClass);
  if (schedule && !isUsual) {
    const std::string fields = schedule->text();
    text += "." + fields.substr(fields.find(':') + 1);  // all of a step's, which has no prefix
  }
  std::erase(text, '=');
  std::ranges::replace(text, ',', '-');
  return text + "." + target.name;
}

llvm::Expected<std::vector<KernelRequest>> listKernels(const CacheSpec& cache,
                                                       llvm::ArrayRef<Target> targets,
                                                       llvm::ArrayRef<Schedule> forced,
                                                       const TuningDatabase& tuning,
                                                       llvm::ArrayRef<std::string> similarShapes) {
  for (const Schedule& schedule : forced) {
    if (llvm::Error error = checkFitsSomewhere(schedule, cache, targets)) return error;
  }
  std::vector<KernelRequest> requests;
  for (const Target& target : targets) {
    for (const auto [index, layer] : llvm::enumerate(cache.classes)) {
      ScheduleList steps(Role::Step, target, layer, static_cast<int>(index));
      steps.addForced(forced);
      if (steps.requests().empty()) {
        steps.addUsual();
        if (steps.requests().empty()) {
          return failure(
              "no schedule fits this layout in {0}'s {1} bytes of shared memory: try smaller "
              "groups, or no rotation",
              target.name, target.sharedPerBlock);
        }
        steps.addTuned(tuning, similarShapes[index]);
      }
      llvm::append_range(requests, steps.requests());
      const auto addPromptKernels = [&](Role kernel) {
        ScheduleList list(kernel, target, layer, static_cast<int>(index));
        list.addForced(forced);
        if (list.requests().empty()) list.addUsual();
        // The paged runtime writes with its first kernel alone.
        if (forced.empty() && !layer.paged) list.addTuned(tuning, similarShapes[index]);
        llvm::append_range(requests, list.requests());
      };
      addPromptKernels(Role::Append);
      requests.push_back({target, Role::Read, index});
      if (layer.paged) requests.push_back({target, Role::Plan, index});
      if (!layer.eviction) continue;
      addPromptKernels(Role::Score);
      requests.push_back({target, Role::Evict, index});
    }
    if (!cache.classes.front().paged) requests.push_back({target, Role::Copy});
    requests.push_back({target, Role::Scan});
  }
  return requests;
}

std::optional<KernelRequest> fallbackOf(KernelRequest spilled, int threads, int blocksPerUnit) {
  if (spilled.isUsual || !spilled.schedule) {
    const Schedule crowded{.warps = (threads + kLanes - 1) / kLanes, .blocks = blocksPerUnit};
    for (Schedule fewer = crowded; --fewer.blocks > 0;) {
      if (spilled.schedule) {
        spilled.schedule->blocks = fewer.blocks;
      } else {
        spilled.fewerBlocks = fewer.blocks;
      }
      if (isRoomier(fewer, crowded)) return spilled;
    }
  }
  if (spilled.fallbacks.empty()) return std::nullopt;
  spilled.schedule = spilled.fallbacks.front();
  spilled.fallbacks.erase(spilled.fallbacks.begin());
  spilled.tuned = false;
  return spilled;
}

std::string recipeOf(const CacheSpec& cache, const KernelRequest& request) {
  if (!request.layerClass) return request.name();
  const KernelRequest classless{request.target, request.role, std::nullopt, request.schedule};
  return classless.name() + hashShape(layerToCompile(cache, *request.layerClass)) +
         std::to_string(request.fewerBlocks.value_or(0));
}

KernelModule buildKernel(mlir::MLIRContext& context, const CacheSpec& cache,
                         const KernelRequest& request) {
  KernelModule module = buildAsWritten(context, cache, request);
  if (const auto blocks = request.fewerBlocks) {
    module->walk([&](mlir::gpu::GPUFuncOp function) {
      function->setAttr(lane::kBlocksPerUnit, mlir::Builder(&context).getI32IntegerAttr(*blocks));
    });
  }
  return module;
}

}  // namespace kvx
