#include "autotune/check/store_check.h"

#include <algorithm>
#include <format>
#include <numeric>
#include <set>
#include <utility>

#include "autotune/check/attention.h"
#include "autotune/check/output_check.h"
#include "autotune/check/prompt_check.h"
#include "runtime/api/internal.h"

namespace kvx::autotune {
namespace {

// One that flushes, and one after it.
constexpr uint32_t kFewestSteps = 2;
constexpr uint32_t kMostSteps = 64;

// One length whose next step flushes keys, one whose next step flushes values, and a new
// sequence's. With exact first tokens, also the two whose next steps flush those.
std::vector<uint32_t> lengthsToCheck(const kvx_library* library, uint32_t layer, uint32_t tokens) {
  const kvx_abi_layer_class& layout = runtime::classOf(library, layer);
  std::vector<uint32_t> lengths;
  for (const kvx_abi_tensor& tensor : layout.tensors) {
    uint32_t length = tensor.residual_tokens + layout.exact_first + layout.page_tokens;
    while (kvx_abi_flushed(&tensor, length + tokens) == kvx_abi_flushed(&tensor, length)) ++length;
    lengths.push_back(length);
  }
  lengths.push_back(1);
  for (const kvx_abi_tensor& tensor : layout.tensors) {
    uint32_t length = 1;
    while (kvx_abi_flushed(&tensor, length + tokens) == 0) ++length;
    if (layout.exact_first > 0) lengths.push_back(length);
  }
  return lengths;
}

// Enough that a policy which observes every nth step sees one.
uint32_t stepsToCheck(const kvx_library* library) {
  const kvx_abi_policy* policy = runtime::descriptionOf(library).policy;
  return std::clamp(policy != nullptr ? policy->every : 0, kFewestSteps, kMostSteps);
}

}  // namespace

StoreCheck::StoreCheck(Variant usual, kvx_device* device, uint32_t layer, uint32_t tokens,
                       RigHooks hooks)
    : usual_(std::move(usual)),
      signal_(checkedSignal(usual_.library)),
      lengths_(lengthsToCheck(usual_.library, layer, tokens)),
      steps_(stepsToCheck(usual_.library)),
      rig_(usual_.library, device, layer,
           {.batch = static_cast<uint32_t>(lengths_.size()), .tokens = tokens}, std::move(hooks)),
      prompts_(rig_.prompts(std::reduce(lengths_.begin(), lengths_.end()),
                            Rig::kMaxSteps * Rig::kShiftElements)) {}

// Pages cannot be poisoned from outside. Instead the candidate is the first to store these numbers,
// so nothing that it leaves unwritten can be right by chance.
std::optional<std::string> StoreCheck::problem(const Variant& candidate) {
  ++checks_;
  const Outcome actual = takeSteps(candidate);
  const Outcome expected = takeSteps(usual_);

  std::set<HeadStream> headStreams;
  for (uint32_t sequence = 0; sequence < lengths_.size(); ++sequence) {
    for (uint32_t head = 0; head < rig_.model().kv_heads; ++head)
      headStreams.emplace(sequence, head);
  }
  if (const auto why = storedProblem(rig_, headStreams, actual.filled, expected.filled)) {
    return "after its flush, " + *why;
  }
  RelativeError error;
  error.add<float>(actual.attention.data(), expected.attention);
  const double bound = errorBound(rig_.model().dtype);
  if (error.value() <= bound) return std::nullopt;
  return std::format(
      "the attention that it reports is off the default's by {:.1e}; the bound is {:.0e}",
      error.value(), bound);
}

StoreCheck::Outcome StoreCheck::takeSteps(const Variant& variant) const {
  Outcome outcome{.filled = {.cache = rig_.emptyCache(variant)}};
  auto& [cache, sequences] = outcome.filled;
  const uint32_t tokens = rig_.workload().tokens;
  for (const uint32_t length : lengths_) {
    kvx_sequence* sequence = sequences.emplace_back(client::createSequence(cache.get())).get();
    if (rig_.model().policy == nullptr) continue;
    // As in the workload, so that a step of a few tokens is of drafts.
    client::check(kvx_sequence_set_prompt_length(sequence, length));
    // Of two tokens that nearly tie, right kernels may evict different ones.
    const kvx_budget all{.struct_size = sizeof(kvx_budget),
                         .recent_tokens = length + int64_t{steps_} * tokens};
    client::check(kvx_sequence_set_budget(sequence, &all));
  }
  client::plan(cache.get(), sequences, lengths_, {.append_only = 1});
  rig_.append(cache.get(), prompts_, checks_ % Rig::kMaxSteps * Rig::kShiftElements,
              std::reduce(lengths_.begin(), lengths_.end()), nullptr);
  // A prompt's sums would drown a few steps' errors, so they are taken off again.
  const std::vector<double> before = signalsByPosition(outcome.filled);

  client::plan(cache.get(), sequences, std::vector(lengths_.size(), tokens), {.steps = steps_});
  for (uint32_t step = 0; step < steps_; ++step) {
    rig_.step(cache.get(), rig_.inputs((checks_ * steps_ + step) % Rig::kMaxSteps), nullptr);
    client::check(kvx_device_wait(rig_.device(), nullptr));
    rig_.pulse();
  }
  const std::vector<double> after = signalsByPosition(outcome.filled);
  for (size_t i = 0; i < after.size(); ++i) {
    outcome.attention.push_back(static_cast<float>(after[i] - before[i]));
  }
  return outcome;
}

std::vector<double> StoreCheck::signalsByPosition(const FilledCache& filled) const {
  if (signal_ == nullptr) return {};
  const size_t heads = rig_.model().kv_heads;
  const size_t longest = std::ranges::max(lengths_) + size_t{steps_} * rig_.workload().tokens;
  std::vector<double> signals(lengths_.size() * heads * longest);
  for (size_t index = 0; index < lengths_.size(); ++index) {
    kvx_sequence* sequence = filled.sequences[index].get();
    const auto values = readSignal(rig_, sequence, signal_).downloadFloats();
    const auto positions = client::readSequence(rig_.device(), rig_.model(), sequence, rig_.layer())
                               .positions.download<int32_t>();
    for (size_t i = 0; i < values.size(); ++i) {
      const size_t headStream = index * heads + i / (values.size() / heads);
      if (positions[i] >= 0 && std::cmp_less(positions[i], longest)) {
        signals[headStream * longest + positions[i]] = values[i];
      }
    }
  }
  return signals;
}

}  // namespace kvx::autotune
