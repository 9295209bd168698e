// A cache's set-up, its sequences' lives, and its statistics.
#include "runtime/cache/cache.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <map>
#include <string_view>

#include "runtime/error.h"
#include "runtime/memory/heap_source.h"
#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kDefaultMaxDrop = 16;
constexpr std::uint32_t kLargestMaxDrop = 1 << 16;
constexpr std::uint32_t kMaxKvHeads = 1 << 10;
constexpr std::uint32_t kMaxBlocks = (1 << 16) - 1;

void checkOptions(const kvx_cache_options& options, const kvx_abi_library& abi) {
  require(options.first_layer < abi.layer_count &&
              options.layer_count <= abi.layer_count - options.first_layer,
          "first_layer ", options.first_layer, " and layer_count ", options.layer_count,
          " do not fit the library's ", abi.layer_count, " layers");
  const auto atMost = [](const char* name, std::uint32_t value, std::uint32_t limit) {
    require(value <= limit, name, " is ", value, ", but can be at most ", limit);
  };
  atMost("kv_heads", options.kv_heads, kMaxKvHeads);
  atMost("blocks", options.blocks, kMaxBlocks);
  atMost("splits", options.splits, kMaxPieces);
  if (options.max_drop != KVX_NO_DROP) atMost("max_drop", options.max_drop, kLargestMaxDrop);
}

// A head's records, tables and ledgers are each one block for all the layers of a class. Where
// that could pass the device's largest allocation, the layers are held as several classes.
std::uint64_t layersInOneBlock(const ClassLayout& layout, const DeviceProperties& device) {
  constexpr std::uint64_t kLongContext = 1 << 21;
  const std::uint64_t table =
      std::bit_ceil(kLongContext / layout.abi.page_tokens) * sizeof(Address);
  const std::uint64_t ledger =
      layout.policy ? kLongContext * layout.policy->ledger_words * sizeof(std::uint32_t) : 0;
  const std::uint64_t bytes = std::max({std::uint64_t{layout.recordBytes()}, table, ledger});
  return std::max<std::uint64_t>(std::bit_floor(device.maxAllocationBytes) / bytes, 1);
}

std::atomic_ref<std::uint32_t> faultWord(const Block& faults) {
  return std::atomic_ref(*reinterpret_cast<std::uint32_t*>(faults.host()));
}

}  // namespace

Cache::Cache(std::shared_ptr<const Library> library, std::shared_ptr<Device> device,
             const kvx_cache_options& options)
    : library_(std::move(library)),
      device_(std::move(device)),
      target_(library_->chooseTarget(driver())),
      heap_(heapSourceFor(driver(), options)),
      staging_(driver(),
               device_->kernel(*library_, *library_->kernelsFor(driver(), KVX_ABI_COPY).front())),
      faults_(heap_.take(Use::HostVisible, sizeof(std::uint32_t))),
      firstLayer_(options.first_layer) {
  const kvx_abi_library& abi = library_->abi();
  checkOptions(options, abi);
  if (options.max_drop != KVX_NO_DROP) {
    maxDrop_ = options.max_drop ? options.max_drop : kDefaultMaxDrop;
  }
  layers_.resize(options.layer_count ? options.layer_count : abi.layer_count - firstLayer_);
  std::map<std::string_view, LayerClass::Kernels> kernelsOfShape;
  for (std::uint32_t index = 0; index < abi.class_count; ++index) {
    ClassLayout layout{.abi = abi.classes[index],
                       .kvHeads = options.kv_heads ? options.kv_heads : abi.kv_heads,
                       .headRatio = abi.q_heads / abi.kv_heads,
                       .maxDrop = maxDrop_,
                       .policy = abi.policy};
    const auto finishClass = [&] {
      if (layout.layers == 0) return;
      const auto kernels =
          kernelsOfShape.try_emplace(layout.abi.shape, *library_, *device_, index, options).first;
      classes_.emplace_back(*library_, driver(), heap_, kernels->second, layout, options.splits);
      layout.layers = 0;
    };
    const std::uint64_t mostLayers = layersInOneBlock(layout, driver().properties());
    for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
      if (abi.class_of_layer[firstLayer_ + layer] != index) continue;
      if (layout.layers == mostLayers) finishClass();
      layers_[layer] = {static_cast<std::uint32_t>(classes_.size()), layout.layers++};
    }
    finishClass();
  }
  if (abi.policy) adoptPolicy(*abi.policy);
}

Cache::Layer& Cache::layerAt(std::uint32_t layer) {
  require(layer >= firstLayer_ && layer - firstLayer_ < layers_.size(), "layer ", layer,
          " is not in the cache, which has layers ", firstLayer_, " to ",
          firstLayer_ + layers_.size() - 1);
  return layers_[layer - firstLayer_];
}

void Cache::refuseCapture(kvx_stream stream, const char* call) const {
  if (driver().isCapturing(stream)) {
    fail(KVX_INVALID_STATE, call, " cannot be captured in a graph; only step and append can");
  }
}

void Cache::reportFaults() const {
  const std::atomic_ref word = faultWord(faults_);
  const std::uint32_t fault = word.load();
  if (fault == 0) return;
  word.store(0);
  if (fault == KVX_ABI_FAULT_UNPLANNED_STEP) {
    fail(KVX_INVALID_STATE, "a graph replayed more steps than were planned; they did nothing");
  }
  fail(KVX_INVALID_STATE,
       "a graph's tensors had too few rows for the plan; release the sequences that lay beyond "
       "them");
}

Sequence& Cache::adopt(std::unique_ptr<Sequence> sequence) {
  Sequence& adopted = *sequence;
  sequences_.emplace(&adopted, std::move(sequence));
  return adopted;
}

Sequence& Cache::createSequence() {
  auto sequence = std::make_unique<Sequence>(Sequence{this});
  for (const LayerClass& layerClass : classes_) {
    sequence->streams.emplace_back(layerClass.layout(), heap_);
  }
  if (policy_) {
    sequence->ledgers.emplace(*policy_, heap_);
    sequence->budget = policy_->abi.budget;
  }
  return adopt(std::move(sequence));
}

void Cache::forkMemory(Sequence& parent, Sequence& child, kvx_stream stream) {
  const bool hasLedgers = policy_ && parent.ledgers->started();
  std::shared_ptr<const Ledgers::Snapshot> tables;
  if (hasLedgers) {
    tables = std::make_shared<const Ledgers::Snapshot>(
        parent.ledgers->snapshot(driver(), staging_, stream));
  }
  withRoom(stream, [&](bool deviceIsIdle) {
    Demand demand;
    for (const Streams& streams : parent.streams) streams.countForkDemand(demand);
    if (hasLedgers) parent.ledgers->countForkDemand(*tables, demand);
    heap_.reserve(demand, deviceIsIdle);

    Edits edits(staging_);
    std::vector<Streams> forked;
    Ledgers::Records records;
    for (Streams& streams : parent.streams) {
      records.push_back(forked.emplace_back(streams.fork(parent.length, edits)).records({}));
    }
    Ledgers::Update ledgers;
    if (hasLedgers) ledgers = parent.ledgers->fork(*tables, records, planNumber_, edits);
    edits.submit(stream);
    child.streams = std::move(forked);
    if (!hasLedgers) return;
    child.ledgers->apply(std::move(ledgers));
    for (Sequence* each : {&parent, &child}) each->ledgers->noteFork(tables);
  });
}

Sequence& Cache::fork(Sequence& parent, kvx_stream stream) {
  refuseCapture(stream, "fork");
  requireNoStepsLeft(parent, "fork");
  noteSteps();
  // The child may get a released sequence's records, which later steps must then leave alone.
  if (!parent.member) forgetReleased(stream);

  Sequence& child = createSequence();
  try {
    child.length = parent.length;
    child.greatestLength = std::max(parent.greatestLength, parent.length);
    child.budget = parent.budget;
    if (policy_) child.retention = retentionAfter(parent, stepsDone());
    forkMemory(parent, child, stream);
  } catch (...) {
    release(child);
    throw;
  }
  if (parent.member) endPlan();
  return child;
}

void Cache::drop(Sequence& sequence, std::uint32_t tokens, kvx_stream stream) {
  if (tokens == 0) return;
  refuseCapture(stream, "drop");
  requireNoStepsLeft(sequence, "drop");
  const std::uint32_t greatest = std::max(sequence.greatestLength, sequence.length);
  require(tokens <= sequence.length, "cannot drop ", tokens, " tokens of ", sequence.length);
  const std::uint32_t length = sequence.length - tokens;
  require(length >= excess(greatest, maxDrop_), "cannot drop ", tokens, " tokens of ",
          sequence.length, ": max_drop is ", maxDrop_, ", and the sequence has reached ", greatest);

  if (policy_) {
    noteSteps();
    dropWithPolicy(sequence, tokens, stream);
  } else {
    Edits edits(staging_);
    for (const Streams& streams : sequence.streams) streams.writeLength(length, edits);
    edits.submit(stream);
  }
  if (sequence.member) endPlan();
  sequence.length = length;
  if (policy_) sequence.retention.drop(tokens);
  for (Streams& streams : sequence.streams) streams.releaseBeyond(length);
}

void Cache::release(Sequence& sequence) noexcept {
  if (sequence.member) {
    plan_.members[*sequence.member].sequence = nullptr;
    plan_.listsReleased = true;
  }
  sequences_.erase(&sequence);
}

// A graph holds only the classes' heads and the fault word, which stay where they are.
void Cache::clear() noexcept {
  device_->drain();
  sequences_.clear();
  plan_ = {};
  for (Layer& layer : layers_) layer.stepsTaken = 0;
  for (LayerClass& layerClass : classes_) layerClass.replaceLists({});
  faultWord(faults_).store(0);
  heap_.trim(0);
}

double Cache::stepBytes(std::uint32_t layer) {
  const ClassLayout& layout = classes_[layerAt(layer).layerClass].layout();
  double streamBytes = 0;
  for (std::size_t i = 0; i < plan_.work.size(); ++i) {
    const auto [length, tokens] = plan_.work[i];
    Retention retention = plan_.members[i].retention;
    for (std::uint32_t step = 0; step < plan_.steps; ++step) {
      streamBytes += layout.visibleBytes(policy_ ? retention.expectedTokens(layer - firstLayer_)
                                                 : length + step * tokens);
      if (policy_) retention.advance(tokens, 1);
    }
  }
  return streamBytes * layout.kvHeads / std::max(plan_.steps, 1U);
}

kvx_stats Cache::stats(std::uint32_t layer) {
  const LayerClass& layerClass = classes_[layerAt(layer).layerClass];
  reportFaults();
  collectAllRetired();

  std::uint64_t reserved = 0;
  for (const Use use : {Use::Pages, Use::Records, Use::Bookkeeping, Use::Ledgers, Use::Scratch}) {
    reserved += heap_.usage(use).slabBytes;
  }
  std::uint64_t scratch = heap_.usage(Use::Scratch).bytes;
  for (const LayerClass& each : classes_) scratch += each.listBytes();
  const Heap::Usage pages = heap_.usage(Use::Pages);
  return {.sequences = sequences_.size(),
          .pages = pages.blocks,
          .page_bytes = pages.bytes,
          .ring_bytes = heap_.usage(Use::Records).bytes,
          .ledger_bytes = heap_.usage(Use::Ledgers).bytes,
          .scratch_bytes = scratch,
          .reserved_bytes = reserved,
          .target = target_.target.c_str(),
          .target_reason = target_.reason.c_str(),
          .step_bytes = static_cast<std::uint64_t>(std::llround(stepBytes(layer))),
          .tuning = layerClass.choice().step.tuning,
          .schedule = layerClass.schedule(),
          .schedule_reason = layerClass.reason(captured_),
          .append_tuning = layerClass.choice().append.tuning,
          .score_tuning = layerClass.choice().score.tuning,
          .append_schedule = layerClass.appendSchedule(),
          .score_schedule = layerClass.scoreSchedule()};
}

}  // namespace kvx::runtime
