#include "runtime/layer_class.h"

#include <algorithm>
#include <string_view>

#include "runtime/error.h"
#include "runtime/work_list.h"

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kReadBlocksPerUnit = 4;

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

std::uint32_t windowArgument(const ClassLayout& layout) {
  return layout.abi.window ? layout.abi.window : KVX_ABI_NO_WINDOW;
}

template <typename Arguments>
void addClassArguments(const ClassLayout& layout, Arguments& arguments) {
  arguments.max_drop = layout.maxDrop;
  arguments.window = windowArgument(layout);
  arguments.scale = layout.abi.scale;
  arguments.softcap = layout.abi.softcap;
}

}  // namespace

LayerClass::LayerClass(const std::shared_ptr<const Library>& library, Device& device, Heap& heap,
                       std::uint32_t index, const ClassLayout& layout,
                       const kvx_cache_options& options)
    : library_(*library),
      driver_(device.driver()),
      heap_(heap),
      layout_(layout),
      splits_(options.splits),
      forced_(options.schedule != nullptr) {
  const DeviceProperties& properties = driver_.properties();
  const auto load = [&](const kvx_abi_kernel* kernel) {
    const std::uint32_t filling = properties.computeUnits * kernel->blocks_per_unit;
    return Launch{kernel, &device.kernel(library, *kernel),
                  options.blocks ? options.blocks : std::min(filling, properties.maxBlocks)};
  };
  std::vector<const kvx_abi_kernel*> steps = library->kernelsFor(driver_, KVX_ABI_STEP, index);
  if (forced_) steps = {findSchedule(steps, options.schedule)};
  std::ranges::transform(steps, std::back_inserter(steps_), load);
  append_ = load(library->kernelsFor(driver_, KVX_ABI_APPEND, index).front());
  read_ = load(library->kernelsFor(driver_, KVX_ABI_READ, index).front());
  read_.grid = properties.computeUnits * kReadBlocksPerUnit;

  const std::uint32_t largestGrid = std::ranges::max(steps_, {}, &Launch::grid).grid;
  stepHeads_ = heap.take(Use::Bookkeeping, largestGrid * sizeof(kvx_abi_item));
  appendHeads_ = heap.take(Use::Bookkeeping, append_.grid * sizeof(kvx_abi_item));
  if (layout.policy) {
    evict_ = load(library->kernelsFor(driver_, KVX_ABI_EVICT, index).front());
    evictHeads_ = heap.take(Use::Bookkeeping, evict_.grid * sizeof(kvx_abi_item));
  }
  if (layout.policy && layout.policy->reads_attention) {
    score_ = load(library->kernelsFor(driver_, KVX_ABI_SCORE, index).front());
    scoreHeads_ = heap.take(Use::Bookkeeping, score_.grid * sizeof(kvx_abi_item));
  }
  work_.choice = forced_ ? choose({}, false) : ScheduleChoice{.reason = "nothing is planned yet"};
}

ScheduleChoice LayerClass::choose(std::span<const SequenceWork> work, bool pinned) const {
  if (forced_) return {0, KVX_TUNING_FORCED, "named in the cache's options"};
  std::vector<const kvx_abi_kernel*> kernels;
  kernels.reserve(steps_.size());
  for (const Launch& step : steps_) kernels.push_back(step.abi);
  if (pinned) kernels = {kernels[choice().index]};
  ScheduleChoice chosen =
      chooseSchedule(library_.tuning(), driver_.properties().name, layout_, kernels, work);
  if (pinned) chosen.index = choice().index;
  return chosen;
}

LayerClass::Work LayerClass::prepare(ScheduleChoice choice, std::span<const SequenceWork> work,
                                     std::span<const SequenceWork> stored, std::uint32_t steps,
                                     bool appendOnly, const Binder& bind, Edits& edits) const {
  const Launch& step = steps_[choice.index];
  Work prepared{std::move(choice)};
  prepared.pinnedReason = "pinned by a captured graph; " + prepared.choice.reason;
  const auto write = [&](std::vector<PlannedItem> items, const Block& heads, const Launch& launch) {
    for (PlannedItem& planned : items) bind(planned.sequence, planned.item);
    // A list gives scratch to every item of several pieces, whether or not its kernel uses any.
    writeWorkList(items, heads.address(), launch.grid, std::max(launch.abi->partial_bytes, 1U),
                  heap_, edits, prepared.memory);
  };
  const StepGeometry geometry{step.grid, step.abi->queries, steps, splits_};
  write(planStep(layout_, appendOnly ? work.first(0) : work, geometry), stepHeads_, step);
  write(planAppend(layout_, stored, append_.grid), appendHeads_, append_);
  if (evict_.abi) write(planEviction(layout_, work, evict_.grid), evictHeads_, evict_);
  if (score_.abi) {
    write(planScores(layout_, work, score_.grid, score_.abi->queries), scoreHeads_, score_);
  }
  return prepared;
}

std::uint64_t LayerClass::listBytes() const {
  std::uint64_t bytes =
      stepHeads_.bytes() + appendHeads_.bytes() + scoreHeads_.bytes() + evictHeads_.bytes();
  for (const Block& block : work_.memory) bytes += block.bytes();
  return bytes;
}

void LayerClass::launch(Action action, kvx_abi_step_args arguments, kvx_stream stream) const {
  const bool attends = action == Action::Step;
  const Launch& launch = attends ? steps_[choice().index] : append_;
  arguments.items = (attends ? stepHeads_ : appendHeads_).address();
  addClassArguments(layout_, arguments);
  driver_.launch(*launch.kernel, launch.grid, arguments, stream);
}

void LayerClass::launchPolicy(std::uint32_t phases, kvx_abi_policy_args arguments,
                              kvx_stream stream) const {
  const bool scores = phases == KVX_ABI_NORMALIZE || phases == KVX_ABI_OBSERVE;
  const Launch& launch = scores ? score_ : evict_;
  arguments.items = (scores ? scoreHeads_ : evictHeads_).address();
  arguments.phases = phases;
  addClassArguments(layout_, arguments);
  driver_.launch(*launch.kernel, launch.grid, arguments, stream);
}

void LayerClass::launchDrop(kvx_abi_policy_args arguments, kvx_stream stream) const {
  arguments.phases = KVX_ABI_DROP;
  arguments.layers = layout_.layers;
  addClassArguments(layout_, arguments);
  driver_.launch(*evict_.kernel, layout_.kvHeads, arguments, stream);
}

void LayerClass::launchRead(kvx_abi_read_args arguments, kvx_stream stream) const {
  arguments.max_drop = layout_.maxDrop;
  arguments.window = windowArgument(layout_);
  driver_.launch(*read_.kernel, std::min(read_.grid, arguments.rows), arguments, stream);
}

}  // namespace kvx::runtime
