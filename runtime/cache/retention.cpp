#include "runtime/cache/retention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <string_view>
#include <tuple>

#include "abi/budget.h"
#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

auto fieldsOf(auto& request) {
  return std::tie(request.heavy_ratio, request.recent_ratio, request.heavy_tokens,
                  request.recent_tokens, request.pin_first, request.slack, request.min_length,
                  request.threshold);
}

}  // namespace

kvx_abi_budget_request checkBudget(const kvx_budget& budget) {
  const auto isZero = [](const char* name, double ratio, std::int64_t tokens) {
    require(ratio >= 0 && ratio <= 1, "budget: ", name, " is ", ratio, ", not 0 to 1");
    return tokens < 0 ? ratio == 0 : tokens == 0;
  };
  const bool noHeavy = isZero("heavy_ratio", budget.heavy_ratio, budget.heavy_tokens);
  const bool noRecent = isZero("recent_ratio", budget.recent_ratio, budget.recent_tokens);
  // A zeroed struct would otherwise lose its ratios unnoticed.
  require(
      budget.heavy_tokens != 0 || budget.recent_tokens != 0 ||
          budget.heavy_ratio + budget.recent_ratio == 0,
      "budget: heavy_ratio and recent_ratio count only where heavy_tokens and recent_tokens are "
      "negative, and both are 0");
  require(!noHeavy || !noRecent || budget.pin_first > 0,
          "budget: heavy, recent and pin_first are all zero");
  require(std::abs(budget.threshold) <= std::numeric_limits<float>::max(), "budget: threshold is ",
          budget.threshold, ", which is not finite in f32");
  const auto narrow = [](std::int64_t tokens) {
    return static_cast<std::int32_t>(std::clamp<std::int64_t>(tokens, -1, kLargestBudget));
  };
  return {.heavy_ratio = budget.heavy_ratio,
          .recent_ratio = budget.recent_ratio,
          .heavy_tokens = narrow(budget.heavy_tokens),
          .recent_tokens = narrow(budget.recent_tokens),
          .pin_first = budget.pin_first,
          .slack = budget.slack,
          .min_length = budget.min_length,
          .threshold = static_cast<float>(budget.threshold)};
}

kvx_budget describeBudget(const kvx_abi_budget_request& request) {
  return {.heavy_ratio = request.heavy_ratio,
          .recent_ratio = request.recent_ratio,
          .heavy_tokens = request.heavy_tokens,
          .recent_tokens = request.recent_tokens,
          .pin_first = request.pin_first,
          .slack = request.slack,
          .min_length = request.min_length,
          .threshold = request.threshold};
}

void saveBudget(const kvx_abi_budget_request& request, ExportWriter& writer) {
  std::apply([&](auto... fields) { (writer.put(fields), ...); }, fieldsOf(request));
}

kvx_abi_budget_request loadBudget(ExportReader& reader) {
  kvx_abi_budget_request request{};
  std::apply([&]<typename... Types>(Types&... fields) { ((fields = reader.take<Types>()), ...); },
             fieldsOf(request));
  try {
    return checkBudget(describeBudget(request));
  } catch (const Error& error) {
    requireSound(false, error.what());
    throw;
  }
}

void Retention::begin(const CachePolicy& policy, const kvx_abi_budget_request& request,
                      std::uint32_t tokens, std::uint32_t steps) {
  policy_ = &policy;
  prompts_.plan(length_, tokens, steps, policy.classes.front().layout->maxDrop);
  if (length_ == 0) {
    live_.assign(policy.layouts.size(), 0);
  } else if (ratioBase_ == prompts_.tokens() && fieldsOf(request) == fieldsOf(request_)) {
    return;
  }
  ratioBase_ = prompts_.tokens();
  request_ = request;
  resolveBudgets();
}

void Retention::resolveBudgets() {
  const auto queryHeadsOf = [](const ClassLayout* layout) {
    return std::uint64_t{layout->headRatio()} * layout->kvHeads;
  };
  std::uint64_t allQueryHeads = 0;
  for (const ClassLayout* layout : policy_->layouts) allQueryHeads += queryHeadsOf(layout);

  std::vector<kvx_abi_budget> budgets(live_.size());
  for (std::uint32_t layer = 0; layer < budgets.size(); ++layer) {
    const ClassLayout* layout = policy_->layouts[layer];
    std::uint64_t voters = layout->headRatio();
    if (policy_->abi.scope == KVX_ABI_ONE_SET_PER_LAYER) voters = queryHeadsOf(layout);
    if (policy_->abi.scope == KVX_ABI_ONE_SET) voters = allQueryHeads;
    // Kernels multiply a shared budget by the heads, in 32 bits.
    const std::uint32_t limit = kLargestBudget / headsSharingABudget(layer);
    kvx_abi_budget& budget = budgets[layer];
    budget = resolveBudget(policy_->abi, request_, ratioBase_, policy_->firstLayer + layer,
                           policy_->libraryLayers);
    budget.total = std::min(budget.total, limit);
    budget.slack = std::min(budget.slack, limit - budget.total);
    budget.min_length = std::min(budget.min_length, limit);
    budget.votes = std::max<std::uint32_t>(budget.total / voters, 1);
  }
  budgets_ = std::make_shared<const std::vector<kvx_abi_budget>>(std::move(budgets));
}

std::uint32_t Retention::headsSharingABudget(std::uint32_t layer) const {
  return policy_->abi.scope == KVX_ABI_SHARED_BUDGET ? policy_->layouts[layer]->kvHeads : 1;
}

bool Retention::isSurelyDue(std::uint32_t lengthAfter) const {
  const std::uint32_t end = prompts_.latest().end;
  return evictsAlways() ? lengthAfter >= end : lengthAfter == end;
}

std::uint32_t Retention::tolerated(std::uint32_t layer) const {
  const kvx_abi_budget& budget = (*budgets_)[layer];
  return std::max(budget.total + (evictsAlways() ? budget.slack : 0), excess(budget.min_length, 1));
}

void Retention::step(std::uint32_t tokens) noexcept {
  const kvx_abi_policy& abi = policy_->abi;
  // A drop can take back neither attention nor a count of the queries that saw a token.
  const std::span signals(abi.signals, abi.signal_count);
  const bool observes =
      abi.reads_attention || std::ranges::count(signals, std::string_view("queries")) > 0;
  if (observes && (evictsAlways() || inPrompt())) untouchedFrom_ = length_ + tokens;
  length_ += tokens;
  const bool due = isSurelyDue(length_);
  // Whether a cut is due between a prompt's chunks depends on policy signals that the library does
  // not describe.
  const bool mayBeDue = due || (evictsAlways() && abi.observed_queries == 0);
  for (std::uint32_t layer = 0; layer < live_.size(); ++layer) {
    const std::uint32_t window = abi.scope == KVX_ABI_ONE_SET ? 0 : policy_->windowOf(layer);
    std::uint32_t& live = live_[layer];
    live = std::min(live + tokens, window ? window : length_);
    if (!mayBeDue || (live <= tolerated(layer) && !abi.has_threshold)) continue;
    untouchedFrom_ = length_;
    ++cuts_;
    liveIsBound_ |= abi.has_threshold != 0;
    if (live <= tolerated(layer)) continue;
    if (!due) {
      liveIsBound_ = true;
    } else if (window || liveIsBound_) {
      // Heads that share a budget can then be a fraction of a token above what one tolerates.
      live = tolerated(layer) + (headsSharingABudget(layer) > 1 ? 1 : 0);
    } else {
      live = (*budgets_)[layer].total;
    }
  }
}

void Retention::advance(std::uint32_t tokens, std::uint32_t steps) noexcept {
  for (std::uint32_t i = 0; i < steps; ++i) step(tokens);
}

void Retention::drop(std::uint32_t tokens) noexcept {
  prompts_.drop(length_, tokens);
  length_ -= tokens;
  for (std::uint32_t layer = 0; layer < live_.size(); ++layer) {
    // A drop brings older tokens back into a sliding window.
    const bool windowed = policy_->abi.scope != KVX_ABI_ONE_SET && policy_->windowOf(layer) > 0;
    live_[layer] = windowed ? std::min(live_[layer], length_) : live_[layer] - tokens;
  }
}

void Retention::rewind(std::uint32_t length) noexcept {
  prompts_.rewind(length);
  length_ = untouchedFrom_ = length;
  for (std::uint32_t& live : live_) live = std::min(live, length);
  liveIsBound_ = true;
}

void Retention::evict(const kvx_abi_budget_request& request) {
  ratioBase_ = prompts_.tokens();
  request_ = request;
  resolveBudgets();
  untouchedFrom_ = length_;
  liveIsBound_ = true;
  for (std::uint32_t layer = 0; layer < live_.size(); ++layer) {
    const kvx_abi_budget& budget = (*budgets_)[layer];
    // Heads that share a budget can be left a fraction of a token below `min_length`.
    live_[layer] = std::min(live_[layer], std::max(budget.total, budget.min_length));
  }
}

void Retention::save(ExportWriter& writer) const {
  prompts_.save(writer);
  if (length_ == 0) return;
  saveBudget(request_, writer);
  for (const std::uint32_t count : {ratioBase_, untouchedFrom_, liveIsBound_ ? 1U : 0U}) {
    writer.put(count);
  }
  for (const std::uint32_t live : live_) writer.put(live);
}

void Retention::load(ExportReader& reader, const CachePolicy& policy, std::uint32_t length) {
  prompts_.load(reader, length);
  if (length == 0) return;
  policy_ = &policy;
  length_ = length;
  request_ = loadBudget(reader);
  ratioBase_ = reader.takeCount("the base of the budget's ratios", kMaxLength);
  untouchedFrom_ = reader.takeCount("the first token that can be dropped", length);
  liveIsBound_ = reader.takeCount("a flag", 1) != 0;
  live_.resize(policy.layouts.size());
  for (std::uint32_t& live : live_) live = reader.takeCount("a layer's live tokens", length);
  resolveBudgets();
}

bool Retention::mayRewritePages(std::uint32_t tokens, std::uint32_t steps) const {
  if (policy_->abi.simulates || (!evictsAlways() && !inPrompt())) return false;
  Retention after = *this;
  after.advance(tokens, steps);
  return after.cuts_ != cuts_;
}

std::uint32_t Retention::mostLive(std::uint32_t layer) const {
  if (length_ == 0) return 0;
  return std::min<std::uint64_t>(std::uint64_t{live_[layer]} * headsSharingABudget(layer),
                                 policy_->layouts[layer]->inWindow(length_));
}

std::uint32_t Retention::expectedTokens(std::uint32_t layer) const {
  return policy_->layouts[layer]->inWindow(policy_->abi.simulates ? length_ : live_[layer]);
}

std::uint32_t Retention::mostStored(std::size_t layerClass, std::uint32_t tokens) const {
  const auto& [layout, layers] = policy_->classes[layerClass];
  if (tokens == 1 || policy_->abi.scope == KVX_ABI_ONE_SET || policy_->abi.simulates ||
      layout->abi.window || !isSurelyDue(length_ + tokens)) {
    return tokens;
  }
  std::uint32_t most = 1;
  for (const std::uint32_t layer : layers) {
    const std::uint32_t minLength = (*budgets_)[layer].min_length;
    most = std::max(most, std::max(tolerated(layer), minLength) * headsSharingABudget(layer));
  }
  return std::min(most, tokens);
}

}  // namespace kvx::runtime
