#include "autotune/measure/rig.h"

#include <algorithm>
#include <format>
#include <random>
#include <span>
#include <stdexcept>
#include <utility>

#include "runtime/api/internal.h"
#include "support/terminal.h"

namespace kvx::autotune {
namespace {

using client::check;
using client::Tensor;

// Noise is copied within the device in chunks, each from another place in one pattern.
constexpr size_t kChunkElements = 1 << 19;
constexpr size_t kVectorElements = 8;
// The most that one append of a fill reads. A CPU takes less, so that it is seen to progress.
constexpr uint64_t kFillElements = 32 << 20;
constexpr uint64_t kCpuFillElements = 1 << 20;
constexpr uint64_t kSlackElements = Rig::kShiftElements * Rig::kMaxSteps;

// Filling the device would find this out too, but only at the end, and on a CPU by exhausting the
// host.
Workload requireRoom(const Workload& workload, const kvx_library* library, kvx_device* device,
                     uint32_t layer) {
  const uint64_t bytes = bytesOfCache(library, layer, workload);
  if (const uint64_t free = runtime::driverOf(device).freeBytes(); bytes > free) {
    throw std::runtime_error(std::format("--workload: {} needs about {}, and {} has {} free",
                                         workload.text(), formatBytes(bytes),
                                         client::infoOf(device).id, formatBytes(free)));
  }
  return workload;
}

Tensor makePattern(kvx_device* device, DLDataType type) {
  static const std::vector<float> kValues = [] {
    std::mt19937 random;
    std::normal_distribution<float> normal;
    std::vector<float> values(2 * kChunkElements);
    std::ranges::generate(values, [&] { return normal(random); });
    return values;
  }();
  Tensor pattern(device, type, {2 * kChunkElements});
  pattern.uploadFloats(kValues);
  return pattern;
}

int64_t rowsOfFill(kvx_device* device, const kvx_library_info& model, const Workload& workload) {
  const uint64_t rowElements = uint64_t{model.kv_heads} * (model.key_dim + model.value_dim);
  const uint64_t most = client::infoOf(device).is_cpu != 0 ? kCpuFillElements : kFillElements;
  const uint64_t fewest = workload.isPrompt ? std::ranges::max(workload.lengths()) : 1;
  return static_cast<int64_t>(std::clamp(most / rowElements, fewest, workload.totalContext()));
}

std::optional<kvx_budget> budgetOf(const kvx_library* library) {
  if (client::infoOf(library).policy == nullptr) return std::nullopt;
  auto budget = client::sized<kvx_budget>();
  check(kvx_library_get_budget(library, &budget));
  return budget;
}

// Keeps exactly `tokens`. A policy that goes on choosing gets the spec's proportions.
kvx_budget budgetKeeping(uint32_t tokens, kvx_budget spec, bool evictsAlways) {
  const auto part = [&](int64_t count, double ratio) {
    return count >= 0 ? static_cast<double>(count) : ratio * tokens;
  };
  const double heavy = evictsAlways ? part(spec.heavy_tokens, spec.heavy_ratio) : 0;
  const double recent = part(spec.recent_tokens, spec.recent_ratio);
  spec.pin_first = std::min(spec.pin_first, tokens / 2);
  const uint32_t rest = tokens - spec.pin_first;
  spec.heavy_tokens = heavy > 0 ? static_cast<int64_t>(rest * heavy / (heavy + recent)) : 0;
  spec.recent_tokens = rest - spec.heavy_tokens;
  spec.min_length = 0;
  return spec;
}

}  // namespace

uint64_t bytesOfCache(const kvx_library* library, uint32_t layer, const Workload& workload) {
  const kvx_abi_library& model = runtime::descriptionOf(library);
  const kvx_abi_layer_class& layout = runtime::classOf(library, layer);
  uint64_t pages = 0;
  for (const uint32_t length : workload.lengths()) {
    pages += (layout.window != 0 ? std::min(length, layout.window) : length) / layout.page_tokens;
  }
  const bool forksCopy = model.policy != nullptr && model.policy->when == KVX_ABI_ALWAYS;
  return pages * layout.kv_heads * layout.page_bytes * (forksCopy ? 2 : 1);
}

TargetTaken targetTaken(kvx_library* library, kvx_device* device) {
  if (client::infoOf(library).paged != 0) {
    return {runtime::scanKernelOf(library, device).target,
            runtime::targetReasonOf(library, device)};
  }
  const uint32_t layer = client::cachedLayersOf(library).front();
  const client::CacheHandle cache = client::createCache(
      library, device,
      {.struct_size = sizeof(kvx_cache_options), .first_layer = layer, .layer_count = 1});
  const kvx_stats stats = client::statsOf(cache.get(), layer);
  return {stats.target, stats.target_reason};
}

Rig::Rig(const kvx_library* library, kvx_device* device, uint32_t layer, const Workload& workload,
         RigHooks hooks)
    : device_(device),
      layer_(layer),
      model_(client::modelAt(library, layer)),
      attention_(client::infoOf(library, layer)),
      budget_(budgetOf(library)),
      workload_(requireRoom(workload, library, device, layer)),
      hooks_(std::move(hooks)),
      fillRows_(rowsOfFill(device, model_, workload)),
      pattern_(makePattern(device, model_.dtype)),
      prompts_(prompts(fillRows_, kSlackElements)),
      q_(noise(stepRows() * model_.q_heads * model_.query_dim + kSlackElements, 2)),
      k_(noise(stepRows() * model_.kv_heads * model_.key_dim + kSlackElements, 3)),
      v_(noise(stepRows() * model_.kv_heads * model_.value_dim + kSlackElements, 4)),
      out_(device, model_.dtype, {stepRows(), model_.q_heads, model_.value_dim}),
      sinks_(device, client::kFloat32, {model_.q_heads}) {
  sinks_.uploadFloats(noise(model_.q_heads, 5).downloadFloats());
}

Tensor Rig::noise(uint64_t elements, uint32_t seed) const {
  std::mt19937 random(seed);
  Tensor tensor(device_, model_.dtype, {static_cast<int64_t>(elements)});
  for (size_t first = 0; first < elements; first += kChunkElements) {
    const size_t count = std::min(kChunkElements, elements - first);
    const size_t source = random() % (kChunkElements / kVectorElements) * kVectorElements;
    copy(tensor.rows(first, count), pattern_.rows(source, count), nullptr);
  }
  return tensor;
}

void Rig::copy(const Tensor& to, const Tensor& from, kvx_stream stream) const {
  runtime::driverOf(device_).copy(to.address(), from.address(), from.bytes(), stream);
}

Prompts Rig::prompts(uint64_t rows, uint64_t slack) const {
  Prompts source{.k = noise(rows * model_.kv_heads * model_.key_dim + slack, 0),
                 .v = noise(rows * model_.kv_heads * model_.value_dim + slack, 1)};
  if (model_.append_needs_q != 0)
    source.q = noise(rows * model_.q_heads * model_.query_dim + slack, 6);
  return source;
}

client::CacheHandle Rig::emptyCache(const Variant& variant) const {
  return client::createCache(
      variant.library, device_,
      {.struct_size = sizeof(kvx_cache_options),
       .first_layer = layer_,
       .layer_count = 1,
       .schedule = variant.schedule.empty() ? nullptr : variant.schedule.c_str()});
}

Sequences Rig::emptySequences(kvx_cache* cache) const {
  Sequences sequences;
  for (const uint32_t length : workload_.lengths()) {
    kvx_sequence* sequence = sequences.emplace_back(client::createSequence(cache)).get();
    if (!budget_ || length == 0) continue;
    check(kvx_sequence_set_prompt_length(sequence, length));
    if (workload_.isPrompt) continue;
    const kvx_budget budget = budgetKeeping(length, *budget_, model_.evicts_always != 0);
    check(kvx_sequence_set_budget(sequence, &budget));
  }
  return sequences;
}

FilledCache Rig::fill(const Variant& variant) const {
  FilledCache filled{.cache = emptyCache(variant)};
  filled.sequences = emptySequences(filled.cache.get());

  std::vector<uint32_t> missing = workload_.lengths();
  size_t first = 0;
  for (uint64_t call = 0; first < missing.size(); ++call) {
    std::vector<uint32_t> tokens;
    int64_t rows = 0;
    for (size_t i = first; i < missing.size() && rows < fillRows_; ++i) {
      // A prompt in chunks would be quantized before it is cut, and leave another cache.
      if (workload_.isPrompt && missing[i] > fillRows_ - rows) break;
      tokens.push_back(std::min<int64_t>(missing[i], fillRows_ - rows));
      missing[i] -= tokens.back();
      rows += tokens.back();
    }
    client::plan(filled.cache.get(), std::span(filled.sequences).subspan(first, tokens.size()),
                 tokens, {.append_only = 1});
    append(filled.cache.get(), prompts_, call % kMaxSteps * kShiftElements, rows, nullptr);
    check(kvx_device_wait(device_, nullptr));
    pulse();
    while (first < missing.size() && missing[first] == 0) ++first;
  }
  if (workload_.isStaggered) stagger(filled);
  return filled;
}

// The sequences join one by one, over as many steps as lie between two of a sequence's repacks.
void Rig::stagger(const FilledCache& filled) const {
  constexpr uint32_t kTokensPerStep = 32;
  const uint32_t steps =
      std::min(std::max(workload_.context / kTokensPerStep, workload_.batch), kMaxSteps);
  for (uint32_t index = 0; index < steps; ++index) {
    const size_t joined = 1 + size_t{index} * workload_.batch / steps;
    client::plan(filled.cache.get(), std::span(filled.sequences).first(joined),
                 std::vector(joined, 1U));
    const StepInputs all = inputs(index);
    const StepInputs in{all.q.rows(0, joined), all.k.rows(0, joined), all.v.rows(0, joined)};
    const Tensor out = out_.rows(0, joined);
    kvx_step arguments = describe(in);
    arguments.out = out.get();
    check(kvx_cache_step(filled.cache.get(), &arguments, nullptr));
    pulse();
  }
  check(kvx_device_wait(device_, nullptr));
}

double Rig::keptTokens(const FilledCache& filled) const {
  double kept = 0;
  for (const auto& sequence : filled.sequences) {
    uint32_t rows = 0;
    check(kvx_sequence_get_rows(sequence.get(), layer_, &rows));
    if (rows == 0) continue;
    const Tensor positions(device_, client::kInt32, {model_.kv_heads, rows});
    const kvx_read read{
        .struct_size = sizeof(kvx_read), .layer = layer_, .positions = positions.get()};
    check(kvx_sequence_read(sequence.get(), &read, nullptr));
    kept += static_cast<double>(
        std::ranges::count_if(positions.download<int32_t>(), [](int32_t at) { return at >= 0; }));
  }
  return kept / model_.kv_heads / workload_.batch;
}

Sequences Rig::planOnForks(const FilledCache& filled, uint32_t steps) const {
  Sequences forks;
  for (const auto& sequence : filled.sequences) {
    forks.push_back(client::forkSequence(sequence.get()));
  }
  client::plan(filled.cache.get(), forks, std::vector(forks.size(), workload_.tokens),
               {.steps = steps});
  return forks;
}

StepInputs Rig::inputs(uint32_t step) const {
  const uint64_t offset = step * kShiftElements;
  return {.q = q_.view(offset, {stepRows(), model_.q_heads, model_.query_dim}),
          .k = k_.view(offset, {stepRows(), model_.kv_heads, model_.key_dim}),
          .v = v_.view(offset, {stepRows(), model_.kv_heads, model_.value_dim})};
}

HeldTokens Rig::read(const FilledCache& filled, uint32_t sequence) const {
  kvx_sequence* handle = filled.sequences[sequence].get();
  const uint64_t length = kvx_sequence_length(handle);
  if (length == 0) return {};
  return {length, client::readSequence(device_, model_, handle, layer_)};
}

kvx_step Rig::describe(const StepInputs& in) const {
  return {.struct_size = sizeof(kvx_step),
          .layer = layer_,
          .q = in.q.get(),
          .k = in.k.get(),
          .v = in.v.get(),
          .out = out_.get(),
          .sinks = attention_.has_sinks != 0 ? sinks_.get() : nullptr};
}

void Rig::step(kvx_cache* cache, const StepInputs& in, kvx_stream stream) const {
  const kvx_step arguments = describe(in);
  check(kvx_cache_step(cache, &arguments, stream));
}

void Rig::append(kvx_cache* cache, const Prompts& source, uint64_t offset, int64_t rows,
                 kvx_stream stream) const {
  const Tensor k = source.k.view(offset, {rows, model_.kv_heads, model_.key_dim});
  const Tensor v = source.v.view(offset, {rows, model_.kv_heads, model_.value_dim});
  kvx_step arguments{.struct_size = sizeof(kvx_step), .layer = layer_, .k = k.get(), .v = v.get()};
  std::optional<Tensor> q;
  if (source.q) {
    arguments.q = q.emplace(source.q->view(offset, {rows, model_.q_heads, model_.query_dim})).get();
    if (attention_.has_sinks != 0) arguments.sinks = sinks_.get();
  }
  check(kvx_cache_append(cache, &arguments, stream));
}

}  // namespace kvx::autotune
