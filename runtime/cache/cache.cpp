#include "runtime/cache/cache.h"

#include <algorithm>
#include <cmath>

#include "runtime/cache/exported_sequence.h"
#include "runtime/cache/launch.h"
#include "runtime/error.h"
#include "runtime/memory/heap_source.h"
#include "support/arithmetic.h"

namespace kvx::runtime {

Cache::Cache(std::shared_ptr<const Library> library, std::shared_ptr<Device> device,
             const kvx_cache_options& options)
    : library_(std::move(library)),
      device_(std::move(device)),
      target_(library_->chooseTarget(driver())),
      heap_(heapSourceFor(driver(), options)),
      staging_(driver(),
               device_->kernel(*library_, *library_->kernelsFor(driver(), KVX_ABI_COPY).front())),
      status_(heap_),
      layers_(*library_, *device_, heap_, options, status_.faultWord()),
      resources_{driver(), heap_, staging_, status_, layers_},
      plans_(layers_) {}

void Cache::refuseCapture(kvx_stream stream, const char* call) const {
  if (driver().isCapturing(stream)) {
    fail(KVX_INVALID_STATE, call,
         " cannot be captured in a graph; only step, attend and append can");
  }
}

void Cache::requirePolicy(const char* consequence) const {
  require(layers_.policy() != nullptr, "library ", library_->abi().name,
          " has no eviction policy, so ", consequence);
}

Sequence& Cache::createSequence() {
  auto sequence = std::make_unique<Sequence>(
      this, layers_.policy() ? ownPagesOnDevice(resources_) : ownPagesOnHost(resources_));
  Sequence& created = *sequence;
  sequences_.emplace(&created, std::move(sequence));
  return created;
}

void Cache::pause(Sequence& sequence, const char* call, kvx_stream stream) {
  refuseCapture(stream, call);
  plans_.requireNoStepsLeft(sequence, call);
  plans_.noteSteps();
  if (sequence.member) plans_.end();
  forgetReleased(stream);
}

Sequence& Cache::fork(Sequence& parent, kvx_stream stream) {
  refuseCapture(stream, "fork");
  plans_.requireNoStepsLeft(parent, "fork");
  plans_.noteSteps();
  // The child may get a released sequence's records, which later steps must then leave alone.
  if (!parent.member) forgetReleased(stream);
  Sequence& child = createSequence();
  child.length = parent.length;
  child.greatestLength = parent.greatest();
  child.furthestLength = parent.furthest();
  try {
    withRoom(stream, [&](bool deviceIsIdle) {
      child.pages = parent.pages->fork(plans_.taken(parent), deviceIsIdle, stream);
    });
  } catch (...) {
    release(child);
    throw;
  }
  if (parent.member) plans_.end();
  return child;
}

Sequence& Cache::importSequence(std::span<const std::byte> data, kvx_stream stream) {
  refuseCapture(stream, "import");
  Sequence& sequence = createSequence();
  try {
    CheckedExport checked = readExport(resources_, data, sequence);
    if (checked.streams.empty()) return sequence;
    forgetReleased(stream);
    withRoom(stream, [&](bool deviceIsIdle) {
      sequence.pages->restore(checked.streams, deviceIsIdle, stream);
    });
    uploadExport(resources_, checked, stream);
  } catch (...) {
    release(sequence);
    throw;
  }
  return sequence;
}

void Cache::release(Sequence& sequence) noexcept {
  plans_.release(sequence);
  sequences_.erase(&sequence);
}

// Captured graphs stay valid, since the only memory of the cache that they name is each class's
// first items and constants, which stay where they are.
void Cache::clear() noexcept {
  device_->drain();
  sequences_.clear();
  plans_.clear();
  for (LayerClass& layerClass : layers_.classes) layerClass.replaceLists({});
  status_.clearFault();
  heap_.trim(0);
}

void Cache::setBudget(Sequence& sequence, const kvx_budget& budget) const {
  requirePolicy("it takes no budget");
  require(budget.threshold == 0 || layers_.policy()->abi.has_threshold, "budget: library ",
          library_->abi().name, " has no threshold; compile it with one");
  sequence.pages->setBudget(checkBudget(budget));
}

kvx_budget Cache::budgetOf(const Sequence& sequence) const {
  requirePolicy("no budget");
  return describeBudget(sequence.pages->budget());
}

void Cache::setPromptLength(Sequence& sequence, std::uint32_t tokens) const {
  require(tokens >= 1 && tokens <= kMaxLength, "a prompt has 1 to ", kMaxLength, " tokens, not ",
          tokens);
  if (!layers_.policy()) return;
  plans_.requireNoStepsLeft(sequence, "declare a prompt for");
  require(tokens <= kMaxLength - sequence.length, "a prompt of ", tokens, " tokens after ",
          sequence.length, " would pass the limit of ", kMaxLength);
  sequence.pages->declarePrompt(sequence.length + tokens);
}

void Cache::collectPages() noexcept {
  for (auto& [key, sequence] : sequences_) sequence->pages->collect(plans_.taken(*sequence).end());
}

void Cache::withRoom(kvx_stream stream, const std::function<void(bool)>& attempt) {
  for (const bool deviceIsIdle : {false, true}) {
    const std::uint64_t mark = heap_.mark();
    try {
      attempt(deviceIsIdle);
      return;
    } catch (const Error& error) {
      // After a device error, edits that name the new slabs may have been launched.
      if (error.status() != KVX_DEVICE_ERROR) heap_.trim(mark);
      if (deviceIsIdle || error.status() != KVX_OUT_OF_MEMORY) throw;
    } catch (const std::bad_alloc&) {
      heap_.trim(mark);
      throw;
    }
    forgetReleased(stream);
    driver().wait(stream);
    collectPages();
  }
}

std::vector<LayerClass::Work> Cache::prepareLists(const Plan& plan, bool choosesSchedules,
                                                  Edits& edits) const {
  std::vector<LayerClass::Work> lists;
  std::vector<SequenceWork> attended(plan.members.size());
  std::vector<SequenceWork> stored(plan.members.size());
  for (std::size_t c = 0; c < layers_.classes.size(); ++c) {
    for (std::size_t i = 0; i < plan.members.size(); ++i) {
      if (!plan.members[i].sequence) continue;  // a released sequence gets no items
      attended[i] = plan.members[i].forecast.attended(c);
      stored[i] = plan.members[i].forecast.stored(c);
    }
    const auto bind = [&](std::uint32_t i, kvx_abi_item& item) {
      const auto& [sequence, firstRow, forecast] = plan.members[i];
      sequence->pages->bind(c, item);
      item.first_row = firstRow;
      item.tokens = forecast.steps().tokens;
      item.planned_length = forecast.steps().end();
    };
    const LayerClass& layerClass = layers_.classes[c];
    ScheduleChoices choice =
        choosesSchedules ? layerClass.choose(attended, plans_.isCaptured()) : layerClass.choice();
    lists.push_back(layerClass.prepare(std::move(choice), attended, stored, plan.steps,
                                       plan.appendOnly, bind, edits));
  }
  return lists;
}

// A released sequence's memory stays as it is until a plan replaces the work lists, so the steps
// that are left can run. Whatever else reuses or frees memory must first rewrite the lists.
void Cache::forgetReleased(kvx_stream stream) {
  if (!plans_.listsNameReleased()) return;
  Edits edits(staging_);
  auto lists = prepareLists(plans_.current(), /*choosesSchedules=*/false, edits);
  edits.submit(stream);
  for (std::size_t c = 0; c < lists.size(); ++c)
    layers_.classes[c].replaceLists(std::move(lists[c]));
  plans_.noteListsRewritten();
}

void Cache::startPlan(Plan& next, bool deviceIsIdle, kvx_stream stream) {
  Demand demand;
  for (const auto& [sequence, firstRow, forecast] : next.members) {
    sequence->pages->collect(forecast.steps().length);
    sequence->pages->countDemand(forecast, demand);
  }
  heap_.reserve(demand, deviceIsIdle);

  std::vector<LayerClass::Work> lists;
  try {
    Edits edits(staging_);
    status_.beginPlan(edits);
    for (const Plan::Member& member : next.members) {
      member.sequence->pages->prepare(member.forecast, edits);
    }
    lists = prepareLists(next, /*choosesSchedules=*/true, edits);
    edits.submit(stream);
  } catch (...) {
    for (const Plan::Member& member : next.members) member.sequence->pages->abandon();
    throw;
  }
  for (std::size_t c = 0; c < lists.size(); ++c) layers_.classes[c].apply(std::move(lists[c]));
  plans_.begin(std::move(next));
}

void Cache::plan(const kvx_plan& request, kvx_stream stream) {
  refuseCapture(stream, "plan");
  Plan next = plans_.check(request, this);
  status_.reportFault();
  plans_.noteSteps();
  withRoom(stream, [&](bool deviceIsIdle) { startPlan(next, deviceIsIdle, stream); });
}

// A graph holds each class's kernels. All else that a plan decides lies in device memory.
std::uint64_t Cache::planGraph() {
  plans_.useOwnGraph();
  std::uint64_t key = 0;
  for (const LayerClass& layerClass : layers_.classes) {
    const auto& [step, append, score] = layerClass.choice();
    for (const std::uint64_t index : {step.index, append.index, score.index}) {
      key = (key + index + 1) * 0x9e3779b97f4a7c15;
      key ^= key >> 29;
    }
  }
  return key;
}

StepTensors Cache::checkPlannedStep(Action action, const kvx_step& step, bool capturing) const {
  const Layer& layer = layers_.at(step.layer);
  plans_.requireStep(layer, action, capturing);
  const StepTensors tensors =
      checkStep(action, step, layers_.classOf(layer).layout(), library_->dtype(),
                capturing ? 0 : plans_.current().rows, driver());
  require(!capturing || tensors.arguments.rows > 0,
          "a captured step's tensors need at least one row");
  return tensors;
}

void Cache::attend(const kvx_step& step, kvx_stream stream) {
  const StepTensors tensors = checkPlannedStep(Action::Step, step, driver().mayBeReplayed(stream));
  launchAttention(layers_, layers_.at(step.layer), tensors, stream);
}

void Cache::run(Action action, const kvx_step& step, kvx_stream stream) {
  const Layer& layer = layers_.at(step.layer);
  const bool capturing = driver().mayBeReplayed(stream);
  const StepTensors tensors = checkPlannedStep(action, step, capturing);
  if (!capturing && layers_.keepOneSet()) plans_.requireOrderForOneSet(layer);
  const Plan& plan = plans_.current();
  // A graph also serves later plans, so it gets every launch.
  const bool scores =
      capturing || (action == Action::Step ? plan.stepsNeedScores : plan.appendsNeedScores);
  launchStep(layers_, layer, action, tensors, scores, stream);
  plans_.countStep(layer, capturing);
}

void Cache::read(const Sequence& sequence, const kvx_read& read, kvx_stream stream) {
  const Layer& layer = layers_.at(read.layer);
  refuseCapture(stream, "read");
  const std::uint32_t signal = signalOf(read, *library_);
  const kvx_abi_read_args arguments =
      checkRead(read, layers_.classOf(layer).layout(), rowsOf(sequence, read.layer), driver());
  status_.reportFault();
  if (arguments.rows == 0) return;
  if (!sequence.pages->holdsMemory()) forgetReleased(stream);  // the read will take memory
  launchReads(resources_, layer, *sequence.pages, signal, arguments, stream);
}

std::uint32_t Cache::rowsOf(const Sequence& sequence, std::uint32_t layerNumber) const {
  const Layer& layer = layers_.at(layerNumber);
  const Steps taken = plans_.taken(sequence, layer);
  // One set for all layers is cut only after the last layer's step.
  const Steps cut = layers_.keepOneSet() ? plans_.taken(sequence) : taken;
  return std::min(layers_.classOf(layer).layout().inWindow(taken.end()),
                  sequence.pages->mostLive(layer, cut) + (taken.end() - cut.end()));
}

kvx_stats Cache::stats(std::uint32_t layerNumber) {
  const Layer& layer = layers_.at(layerNumber);
  const LayerClass& layerClass = layers_.classOf(layer);
  status_.reportFault();
  collectPages();

  std::uint64_t reserved = 0;
  for (const Use use : {Use::Pages, Use::Records, Use::Bookkeeping, Use::Ledgers, Use::Scratch}) {
    reserved += heap_.usage(use).slabBytes;
  }
  std::uint64_t scratch = heap_.usage(Use::Scratch).bytes;
  for (const LayerClass& each : layers_.classes) scratch += each.listBytes();
  double bytesRead = 0;
  for (const Plan::Member& member : plans_.current().members) {
    bytesRead += member.forecast.bytesRead(layer, layerClass.layout());
  }
  const double stepBytes =
      bytesRead * layerClass.layout().kvHeads / std::max(plans_.current().steps, 1U);

  const Heap::Usage pages = heap_.usage(Use::Pages);
  return {.sequences = sequences_.size(),
          .pages = pages.allocations,
          .page_bytes = pages.bytes,
          .ring_bytes = heap_.usage(Use::Records).bytes,
          .ledger_bytes = heap_.usage(Use::Ledgers).bytes,
          .scratch_bytes = scratch,
          .reserved_bytes = reserved,
          .target = target_.target.c_str(),
          .target_reason = target_.reason.c_str(),
          .step_bytes = static_cast<std::uint64_t>(std::llround(stepBytes)),
          .tuning = layerClass.choice().step.tuning,
          .schedule = layerClass.schedule(),
          .schedule_reason = layerClass.reason(plans_.isCaptured()),
          .append_tuning = layerClass.choice().append.tuning,
          .score_tuning = layerClass.choice().score.tuning,
          .append_schedule = layerClass.appendSchedule(),
          .score_schedule = layerClass.scoreSchedule()};
}

}  // namespace kvx::runtime
