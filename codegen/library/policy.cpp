#include "codegen/library/policy.h"

#include "codegen/kernels/kernels.h"
#include "dsl/dialect/kvx_dialect.h"

namespace kvx {

std::optional<PolicyDescription> describePolicy(const CacheSpec& cache) {
  const LayerSpec& layer = cache.classes.front();
  if (!layer.eviction) return std::nullopt;
  const Eviction& eviction = *layer.eviction;
  const Budget& budget = cache.budget;
  const LedgerShape ledger = describeLedger(layer);
  const auto word = [](auto number) { return static_cast<uint32_t>(number); };
  PolicyDescription policy{.abi = {.when = word(eviction.when),
                                   .scope = word(eviction.scope),
                                   .simulates = word(eviction.simulates),
                                   .reads_attention = word(ledger.readsAttention),
                                   .reads_hints = word(eviction.signals.contains(Signal::Hint)),
                                   .observed_queries = word(eviction.observedQueries),
                                   .every = word(eviction.every),
                                   .pyramid = word(budget.pyramid),
                                   .sure_share = budget.sureShare,
                                   .budget = {.heavy_ratio = budget.heavyRatio,
                                              .recent_ratio = budget.recentRatio,
                                              .heavy_tokens = budget.heavyTokens,
                                              .recent_tokens = budget.recentTokens,
                                              .pin_first = word(budget.pinFirst),
                                              .slack = word(budget.slack),
                                              .min_length = word(budget.minLength),
                                              .threshold = budget.threshold},
                                   .ledger_words = word(ledger.words),
                                   .scratch_words = word(ledger.scratchWords),
                                   .signal_count = word(ledger.signals.size()),
                                   .working_words = word(ledger.workingWords),
                                   .has_threshold = word(eviction.hasThreshold)},
                           .name = eviction.policy};
  for (const Signal signal : ledger.signals) {
    policy.signals.push_back(stringifyEnum(static_cast<SignalKind>(signal)));
  }
  return policy;
}

}  // namespace kvx
