#include "autotune/check/prompt_check.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <numeric>
#include <span>
#include <string_view>

#include "abi/tuning_db.h"
#include "autotune/check/attention.h"
#include "runtime/api/internal.h"
#include "support/float16.h"

namespace kvx::autotune {
namespace {

constexpr std::string_view kSum = "attention";
constexpr std::string_view kLast = "last_attention";
// Each costs a pass over the prompt on the host.
constexpr uint32_t kMostQueries = 32;
// Each check reads its prompts further on.
constexpr uint64_t kShifts = 4096;
// The first shifts are those that a rig fills caches from.
constexpr uint64_t kSlackElements = (Rig::kMaxSteps + kShifts) * Rig::kShiftElements;

uint64_t rowsOf(const Rig& rig) { return rig.workload().totalContext(); }

std::optional<std::string> beyondBound(const Rig& rig, const RelativeError& error,
                                       const char* reference) {
  const double bound = errorBound(rig.model().dtype);
  if (error.value() <= bound) return std::nullopt;
  return std::format("its scores are off {} by {:.1e}; the bound is {:.0e}", reference,
                     error.value(), bound);
}

// Converting every head's keys would take longer than the attention.
std::vector<float> floatsOfHead(const client::Tensor& keys, uint32_t head,
                                const kvx_library_info& model) {
  const auto all = keys.download<uint16_t>();
  const size_t dim = model.key_dim;
  std::vector<uint16_t> own;
  for (size_t first = head * dim; first < all.size(); first += model.kv_heads * dim) {
    own.insert(own.end(), all.data() + first, all.data() + first + dim);
  }
  return widen(own, model.dtype);
}

// Replaces logits by their probabilities.
void softmax(std::vector<double>& logits, std::optional<double> sink) {
  const double largest = std::ranges::max(logits);
  for (double& logit : logits) logit = std::exp(logit - largest);
  const double total =
      std::accumulate(logits.begin(), logits.end(), sink ? std::exp(*sink - largest) : 0);
  for (double& weight : logits) weight /= total;
}

}  // namespace

const char* checkedSignal(const kvx_library* library) {
  const kvx_abi_policy* policy = runtime::descriptionOf(library).policy;
  if (policy == nullptr) return nullptr;
  for (const char* signal : std::span(policy->signals, policy->signal_count)) {
    if (signal == kSum || signal == kLast) return signal;
  }
  return nullptr;
}

PromptCheck::PromptCheck(const Rig& rig, Variant usual)
    : rig_(rig),
      usual_(std::move(usual)),
      signal_(kernelOfSchedule(usual_.schedule) == "score" ? checkedSignal(usual_.library)
                                                           : nullptr) {
  if (signal_ == nullptr) {
    const FilledCache filled = rig.fill(usual_);
    outputs_.emplace(rig, [&](uint32_t sequence) { return rig.read(filled, sequence); });
    return;
  }
  const Prompts source = rig.prompts(rowsOf(rig), kSlackElements);
  for (const HeadStream& headStream : sampledHeadStreams(rig))
    expected_[headStream] = expectedSignals(source, headStream);
}

// Pages cannot be poisoned from outside. Instead the candidate is the first to store these numbers,
// so nothing that it leaves unwritten can be right by chance.
std::optional<std::string> PromptCheck::problem(const Variant& candidate) {
  const Prompts source = rig_.prompts(rowsOf(rig_), kSlackElements);
  const uint64_t offset = (Rig::kMaxSteps + checks_++ % kShifts) * Rig::kShiftElements;
  {
    const FilledCache actual = store(candidate, source, offset);
    const FilledCache expected = store(usual_, source, offset);
    if (auto why = outputs_ ? storedProblem(rig_, sampledHeadStreams(rig_), actual, expected)
                            : scoreProblem(actual, expected))
      return why;
  }
  if (outputs_) return outputs_->problem(rig_.fill(candidate));
  return float64Problem(store(candidate, source, 0));
}

FilledCache PromptCheck::store(const Variant& variant, const Prompts& source,
                               uint64_t offset) const {
  FilledCache filled{.cache = rig_.emptyCache(variant)};
  filled.sequences = rig_.emptySequences(filled.cache.get());
  if (signal_ != nullptr) {
    // An evicted token's signal cannot be read.
    const kvx_budget all{.struct_size = sizeof(kvx_budget),
                         .recent_tokens = rig_.workload().context};
    for (const auto& sequence : filled.sequences)
      client::check(kvx_sequence_set_budget(sequence.get(), &all));
  }
  client::plan(filled.cache.get(), filled.sequences, rig_.workload().lengths(), {.append_only = 1});
  rig_.append(filled.cache.get(), source, offset, static_cast<int64_t>(rowsOf(rig_)), nullptr);
  client::check(kvx_device_wait(rig_.device(), nullptr));
  rig_.pulse();
  return filled;
}

std::optional<std::string> PromptCheck::scoreProblem(const FilledCache& actual,
                                                     const FilledCache& expected) const {
  for (const HeadStream& headStream : sampledHeadStreams(rig_)) {
    RelativeError error;
    error.add<float>(signals(actual, headStream).data(), signals(expected, headStream));
    if (auto why = beyondBound(rig_, error, "the default's")) return why;
  }
  return std::nullopt;
}

std::optional<std::string> PromptCheck::float64Problem(const FilledCache& actual) const {
  for (const auto& [headStream, expected] : expected_) {
    const std::vector<float> live = signals(actual, headStream);
    const size_t count = std::min(live.size(), expected.size());
    RelativeError error;
    error.add<double>(std::span(live).last(count).data(), std::span(expected).last(count));
    if (auto why = beyondBound(rig_, error, "float64's")) return why;
  }
  return std::nullopt;
}

std::vector<float> PromptCheck::signals(const FilledCache& filled, HeadStream headStream) const {
  return readSignal(rig_, filled.sequences[headStream.first].get(), signal_)
      .rows(headStream.second, 1)
      .downloadFloats();
}

std::vector<double> PromptCheck::expectedSignals(const Prompts& source,
                                                 HeadStream headStream) const {
  const kvx_library_info& model = rig_.model();
  const kvx_layer_info& layer = rig_.attention();
  const uint32_t length = rig_.workload().context;
  const uint32_t ofPolicy = runtime::descriptionOf(usual_.library).policy->observed_queries;
  const uint32_t observed =
      signal_ == kLast ? 1 : std::min(ofPolicy != 0 ? ofPolicy : length, length);
  const uint32_t queries = std::min(observed, kMostQueries);
  const size_t dim = model.key_dim;
  const size_t ratio = model.q_heads / model.kv_heads;
  const size_t firstRow = size_t{headStream.first} * length;
  const auto k = floatsOfHead(
      source.k.view(firstRow * model.kv_heads * dim, {length, model.kv_heads, model.key_dim}),
      headStream.second, model);
  const auto q = source.q.value()
                     .view((firstRow + length - queries) * model.q_heads * dim,
                           {queries, model.q_heads, model.key_dim})
                     .downloadFloats();
  const auto sinks = rig_.sinks().downloadFloats();

  std::vector<double> sums(length);
  const auto addQuery = [&](size_t query) {
    const size_t end = length - queries + query + 1;
    const size_t begin = oldestSeen(layer, static_cast<int64_t>(end) - 1);
    for (size_t head = headStream.second * ratio; head < (headStream.second + 1) * ratio; ++head) {
      const float* row = &q[(query * model.q_heads + head) * dim];
      std::vector<double> weights;
      for (size_t token = begin; token < end; ++token) {
        const float* key = &k[token * dim];
        const double logit =
            layer.scale * std::transform_reduce(row, row + dim, key, 0.0, std::plus<>(),
                                                std::multiplies<double>());
        weights.push_back(layer.softcap != 0 ? layer.softcap * std::tanh(logit / layer.softcap)
                                             : logit);
      }
      softmax(weights, layer.has_sinks != 0 ? std::optional<double>(sinks[head]) : std::nullopt);
      for (size_t token = begin; token < end; ++token) sums[token] += weights[token - begin];
    }
  };
  rig_.onHost([&] {
    for (size_t query = 0; query < queries; ++query) addQuery(query);
  });
  if (queries < observed) sums.erase(sums.begin(), sums.end() - queries);
  return sums;
}

}  // namespace kvx::autotune
