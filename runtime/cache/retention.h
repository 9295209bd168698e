// What the host can know of a policy's work on one sequence without asking the device: not which
// tokens are kept, but how many, and when some may have gone.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "abi/class_layout.h"
#include "kvx/kvx.h"
#include "runtime/cache/prompts.h"

namespace kvx::runtime {

// A library's policy as one cache applies it. Layers count from the cache's first.
struct CachePolicy {
  struct Class {
    const ClassLayout* layout;
    std::vector<std::uint32_t> layers;
  };

  const kvx_abi_policy& abi;
  std::uint32_t firstLayer = 0;  // among the library's layers that have a KV cache
  std::uint32_t libraryLayers = 0;
  std::vector<Class> classes;
  std::vector<const ClassLayout*> layouts;  // for each layer

  [[nodiscard]] std::uint32_t windowOf(std::uint32_t layer) const {
    return layouts[layer]->abi.window;
  }
};

// Fails, naming the field, unless the budget makes sense.
kvx_abi_budget_request checkBudget(const kvx_budget& budget);
kvx_budget describeBudget(const kvx_abi_budget_request& request);
void saveBudget(const kvx_abi_budget_request& request, ExportWriter& writer);
kvx_abi_budget_request loadBudget(ExportReader& reader);

class Retention {
 public:
  using Budgets = std::shared_ptr<const std::vector<kvx_abi_budget>>;  // for each layer

  void declarePrompt(std::uint32_t end) { prompts_.declare(end); }
  // Settles the prompt and the budgets for a plan.
  void begin(const CachePolicy& policy, const kvx_abi_budget_request& request, std::uint32_t tokens,
             std::uint32_t steps);
  void advance(std::uint32_t tokens, std::uint32_t steps) noexcept;
  void drop(std::uint32_t tokens) noexcept;
  // Goes back past tokens that the policy has acted on.
  void rewind(std::uint32_t length) noexcept;
  // Has the policy cut to this budget between two steps.
  void evict(const kvx_abi_budget_request& request);

  void save(ExportWriter& writer) const;
  void load(ExportReader& reader, const CachePolicy& policy, std::uint32_t length);

  [[nodiscard]] std::uint32_t length() const { return length_; }
  [[nodiscard]] const Prompts& prompts() const { return prompts_; }
  [[nodiscard]] bool inPrompt() const { return length_ < prompts_.latest().end; }
  // The pointer changes whenever the budgets may have.
  [[nodiscard]] const Budgets& budgets() const { return budgets_; }
  // The shortest length that a drop can restore.
  [[nodiscard]] std::uint32_t untouchedFrom() const { return untouchedFrom_; }
  // Whether these steps may evict tokens and rewrite the pages that held them.
  [[nodiscard]] bool mayRewritePages(std::uint32_t tokens, std::uint32_t steps) const;

  // No head has more live tokens than this.
  [[nodiscard]] std::uint32_t mostLive(std::uint32_t layer) const;
  // About how many tokens a step reads from the average head.
  [[nodiscard]] std::uint32_t expectedTokens(std::uint32_t layer) const;
  // No head stream of the class stores more of the next step's `tokens` than this.
  [[nodiscard]] std::uint32_t mostStored(std::size_t layerClass, std::uint32_t tokens) const;

 private:
  void resolveBudgets();
  void step(std::uint32_t tokens) noexcept;
  [[nodiscard]] bool evictsAlways() const { return policy_->abi.when == KVX_ABI_ALWAYS; }
  [[nodiscard]] bool isSurelyDue(std::uint32_t lengthAfter) const;
  // The most live tokens that a head stream has without being cut.
  [[nodiscard]] std::uint32_t tolerated(std::uint32_t layer) const;
  [[nodiscard]] std::uint32_t headsSharingABudget(std::uint32_t layer) const;

  const CachePolicy* policy_ = nullptr;
  kvx_abi_budget_request request_{};
  Budgets budgets_;
  std::vector<std::uint32_t> live_;  // for each layer, the mean over its heads, or a bound on it
  std::uint32_t length_ = 0;
  Prompts prompts_;
  std::uint32_t ratioBase_ = 0;  // the prompt tokens that `budgets_` were worked out for
  std::uint32_t cuts_ = 0;       // how often a layer may have evicted
  std::uint32_t untouchedFrom_ = 0;
  bool liveIsBound_ = false;  // in every layer, and not only under a sliding window
};

}  // namespace kvx::runtime
