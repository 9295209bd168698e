#include "runtime/cache/forecast.h"

namespace kvx::runtime {

Forecast::Forecast(const Steps& steps, const CachePolicy& policy, Retention retention)
    : steps_(steps), policy_(&policy), retention_(std::move(retention)) {
  Retention middle = *retention_;
  middle.advance(steps.tokens, steps.count / 2);
  for (const CachePolicy::Class& layerClass : policy.classes) {
    std::uint64_t sum = 0;
    for (const std::uint32_t layer : layerClass.layers) sum += middle.expectedTokens(layer);
    middleSlots_.push_back(sum / layerClass.layers.size());
  }
}

SequenceWork Forecast::attended(std::size_t layerClass) const {
  return {policy_ ? middleSlots_[layerClass] : steps_.length, steps_.tokens};
}

SequenceWork Forecast::stored(std::size_t layerClass) const {
  return {attended(layerClass).length,
          policy_ ? retention_->mostStored(layerClass, steps_.tokens) : steps_.tokens};
}

bool Forecast::needsScores(Action action) const {
  if (!policy_) return false;
  if (retention_->inPrompt()) return true;
  // The step kernel leaves a single token's logits behind, which serve in place of scores.
  return policy_->abi.when == KVX_ABI_ALWAYS && (action == Action::Append || steps_.tokens > 1);
}

double Forecast::bytesRead(const Layer& layer, const ClassLayout& layout) const {
  std::optional<Retention> retention = retention_;
  double bytes = 0;
  for (std::uint32_t step = 0; step < steps_.count; ++step) {
    bytes += layout.visibleBytes(retention ? retention->expectedTokens(layer.inCache)
                                           : steps_.length + step * steps_.tokens);
    if (retention) retention->advance(steps_.tokens, 1);
  }
  return bytes;
}

}  // namespace kvx::runtime
