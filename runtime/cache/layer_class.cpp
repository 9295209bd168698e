#include "runtime/cache/layer_class.h"

#include <algorithm>
#include <string_view>

#include "abi/schedule.h"
#include "runtime/error.h"
#include "runtime/plan/slices.h"

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kReadBlocksPerUnit = 4;

std::uint32_t windowArgument(const ClassLayout& layout) {
  return layout.abi.window ? layout.abi.window : KVX_ABI_NO_WINDOW;
}

// A lone thread block with one stage waits for each page of codes. With heads of 256 channels or
// more, its pages are then so slow that a tail is worth fewer of them. This was measured on Hopper.
PieceCosts pieceCostsOf(const kvx_abi_kernel& step, const ClassLayout& layout) {
  constexpr std::uint32_t kWideTokenBytes = 1024;
  PieceCosts costs = pieceCosts(step.blocks_per_unit);
  Schedule schedule;
  const bool waitsForPages =
      !schedule.read(step.schedule) && schedule.stages == 1 && schedule.method == Method::Codes;
  if (waitsForPages && step.blocks_per_unit == 1 && layout.tokenBytes() >= kWideTokenBytes) {
    costs.tail = 130 << 10;
  }
  return costs;
}

}  // namespace

LayerClass::Kernels::Kernels(const Library& library, Device& device, std::uint32_t index,
                             const kvx_cache_options& options)
    : forced(options.schedule ? kernelOfSchedule(options.schedule) : "") {
  const Driver& driver = device.driver();
  const DeviceProperties& properties = driver.properties();
  const auto load = [&](const kvx_abi_kernel* kernel) {
    const std::uint32_t filling = properties.computeUnits * kernel->blocks_per_unit;
    return Launch{kernel, &device.kernel(library, *kernel),
                  std::min(options.blocks ? options.blocks : filling, properties.maxBlocks)};
  };
  const kvx_abi_policy* policy = library.abi().policy;
  const bool observes = policy && policy->reads_attention;
  // A schedule for a kernel that the library lacks is looked up among the step's, and so refused.
  if (options.schedule && forced != "append" && (forced != "score" || !observes)) forced = "step";
  const auto loadAll = [&](std::uint32_t role, std::string_view name) {
    std::vector<const kvx_abi_kernel*> kernels = library.kernelsFor(driver, role, index);
    if (forced == name) kernels = {findSchedule(kernels, options.schedule)};
    std::vector<Launch> launches;
    std::ranges::transform(kernels, std::back_inserter(launches), load);
    return launches;
  };
  steps = loadAll(KVX_ABI_STEP, "step");
  appends = loadAll(KVX_ABI_APPEND, "append");
  read = load(library.kernelsFor(driver, KVX_ABI_READ, index).front());
  read.grid = std::min(properties.computeUnits * kReadBlocksPerUnit, properties.maxBlocks);
  if (policy) evict = load(library.kernelsFor(driver, KVX_ABI_EVICT, index).front());
  if (observes) scores = loadAll(KVX_ABI_SCORE, "score");
}

LayerClass::LayerClass(const Library& library, Driver& driver, Heap& heap, Kernels kernels,
                       const ClassLayout& layout, std::uint32_t splits, Address faultWord)
    : library_(library),
      driver_(driver),
      heap_(heap),
      layout_(layout),
      splits_(splits),
      faultWord_(faultWord),
      kernels_(std::move(kernels)),
      constants_(heap.take(Use::Bookkeeping, sizeof(kvx_abi_constants))) {
  const auto firstItemsFor = [&](std::span<const Launch> launches) {
    const std::uint32_t largestGrid = std::ranges::max(launches, {}, &Launch::grid).grid;
    return heap.take(Use::Bookkeeping, largestGrid * sizeof(kvx_abi_item));
  };
  stepFirstItems_ = firstItemsFor(kernels_.steps);
  appendFirstItems_ = firstItemsFor(kernels_.appends);
  if (kernels_.evict.abi) evictFirstItems_ = firstItemsFor({&kernels_.evict, 1});
  if (!kernels_.scores.empty()) scoreFirstItems_ = firstItemsFor(kernels_.scores);
  work_.choice = choose({}, false);
  if (kernels_.forced != "step") work_.choice.step = {.reason = "nothing is planned yet"};
}

ScheduleChoices LayerClass::choose(std::span<const SequenceWork> work, bool pinned) const {
  const auto among = [&](const std::vector<Launch>& launches, std::string_view name,
                         const ScheduleChoice& current) -> ScheduleChoice {
    if (kernels_.forced == name) return {0, KVX_TUNING_FORCED, "named in the cache's options"};
    const bool isStep = name == "step";
    // If the append or the score kernel is forced, the other keeps its default, so that every
    // candidate is measured beside the same kernel.
    const bool keepsDefault = !isStep && !kernels_.forced.empty() && kernels_.forced != "step";
    if (launches.empty() || keepsDefault) return {};
    std::vector<const kvx_abi_kernel*> kernels(launches.size());
    std::ranges::transform(launches, kernels.begin(), &Launch::abi);
    if (pinned) kernels = {kernels[current.index]};
    ScheduleChoice chosen = (isStep ? chooseSchedule : choosePromptSchedule)(
        library_.tuning(), driver_.properties(), layout_, kernels, work);
    if (pinned) chosen.index = current.index;
    return chosen;
  };
  return {among(kernels_.steps, "step", choice().step),
          among(kernels_.appends, "append", choice().append),
          among(kernels_.scores, "score", choice().score)};
}

LayerClass::Work LayerClass::prepare(ScheduleChoices choice, std::span<const SequenceWork> work,
                                     std::span<const SequenceWork> stored, std::uint32_t steps,
                                     bool appendOnly, const Binder& bind, Edits& edits) const {
  const Launch& step = kernels_.steps[choice.step.index];
  const Launch& append = kernels_.appends[choice.append.index];
  Work prepared{std::move(choice)};
  prepared.pinnedReason = "pinned by a captured graph; " + prepared.choice.step.reason;
  // Every plan writes the constants, since a cache is created with no CUDA stream to write on.
  const kvx_abi_constants constants{faultWord_, layout_.maxDrop, windowArgument(layout_),
                                    layout_.abi.scale, layout_.abi.softcap};
  edits.write(constants_.address(), std::span(&constants, 1));
  const std::uint32_t recordBytes = layout_.recordBytes();
  const auto write = [&](std::vector<PlannedItem> items, const Slicer& slicer,
                         const Allocation& firstItems, const Launch& launch) {
    for (PlannedItem& planned : items) {
      planned.item.record_bytes = recordBytes;
      bind(planned.sequence, planned.item);
    }
    // A list gives scratch to every item of several pieces, whether or not its kernel uses any.
    writeWorkList(items, firstItems.address(), launch.grid, std::max(launch.abi->partial_bytes, 1U),
                  heap_, edits, prepared.memory);
    prepared.slices.at(launch.abi->role) =
        writeSlices(items, slicer.cut(items, *launch.abi), heap_, edits, prepared.memory);
  };
  const DeviceProperties& device = driver_.properties();
  const Slicer attending(layout_, appendOnly ? work.first(0) : work, device);
  const Slicer whole(layout_, work, device);
  const StepGeometry geometry{
      step.grid,
      step.abi->queries,
      steps,
      splits_,
      pieceCostsOf(*step.abi, layout_),
      step.abi->page_work,
      step.abi->shares_merge ? KVX_ABI_MOST_PIECES : kMostPiecesForOneBlock};
  write(attending.planStep(geometry, step.abi->partial_bytes), attending, stepFirstItems_, step);
  write(planAppend(layout_, stored, append.grid), {layout_, stored, device}, appendFirstItems_,
        append);
  if (kernels_.evict.abi)
    write(planEviction(layout_, work, kernels_.evict.grid), whole, evictFirstItems_,
          kernels_.evict);
  if (!kernels_.scores.empty()) {
    const Launch& score = kernels_.scores[prepared.choice.score.index];
    write(whole.planScores(score.grid, score.abi->queries), whole, scoreFirstItems_, score);
  }
  return prepared;
}

std::uint64_t LayerClass::listBytes() const {
  std::uint64_t bytes = stepFirstItems_.bytes() + appendFirstItems_.bytes() +
                        scoreFirstItems_.bytes() + evictFirstItems_.bytes();
  for (const Allocation& part : work_.memory) bytes += part.bytes();
  return bytes;
}

template <typename Arguments>
void LayerClass::launchItems(const Launch& launch, const Allocation& firstItems,
                             Arguments& arguments, kvx_stream stream) const {
  arguments.constants = constants_.address();
  std::span<const Slice> slices = work_.slices.at(launch.abi->role);
  // A graph outlives this plan's slices, so it must launch the whole list.
  const Slice whole{firstItems.address(), launch.grid};
  if (slices.empty() || driver_.mayBeReplayed(stream)) slices = {&whole, 1};
  for (const auto [items, count] : slices) {
    arguments.items = items;
    driver_.launch(*launch.kernel, count, arguments, stream, launch.abi->argument_bytes);
  }
}

void LayerClass::launch(Action action, kvx_abi_step_args arguments, kvx_stream stream) const {
  const bool attends = action == Action::Step;
  const Launch& launch =
      attends ? kernels_.steps[choice().step.index] : kernels_.appends[choice().append.index];
  launchItems(launch, attends ? stepFirstItems_ : appendFirstItems_, arguments, stream);
}

void LayerClass::launchPolicy(std::uint32_t phases, kvx_abi_policy_args arguments,
                              kvx_stream stream) const {
  const bool scores = phases == KVX_ABI_NORMALIZE || phases == KVX_ABI_OBSERVE;
  const Launch& launch = scores ? kernels_.scores[choice().score.index] : kernels_.evict;
  arguments.phases = phases;
  launchItems(launch, scores ? scoreFirstItems_ : evictFirstItems_, arguments, stream);
}

void LayerClass::launchBetweenSteps(kvx_abi_policy_args arguments, kvx_stream stream) const {
  arguments.constants = constants_.address();
  for (std::uint32_t left = layout_.kvHeads; left > 0;) {
    const std::uint32_t blocks = std::min(left, driver_.properties().maxBlocks);
    driver_.launch(*kernels_.evict.kernel, blocks, arguments, stream,
                   kernels_.evict.abi->argument_bytes);
    arguments.items += blocks * sizeof(kvx_abi_item);
    left -= blocks;
  }
}

void LayerClass::launchRead(kvx_abi_read_args arguments, kvx_stream stream) const {
  arguments.max_drop = layout_.maxDrop;
  arguments.window = windowArgument(layout_);
  const std::uint32_t rows =
      std::max({arguments.rows, arguments.reopen_end[0] - arguments.reopen_begin[0],
                arguments.reopen_end[1] - arguments.reopen_begin[1]});
  driver_.launch(*kernels_.read.kernel, std::min(kernels_.read.grid, rows), arguments, stream,
                 kernels_.read.abi->argument_bytes);
}

}  // namespace kvx::runtime
