#include "codegen/kernels/observation.h"

#include <limits>

#include "codegen/kernels/queries.h"

namespace kvx::ir {

Observation::Observation(const Step& step) {
  const Eviction& eviction = *step.layer.eviction;
  const I32 left = step.policy.promptTokens - step.header.position;
  const Bool later = eviction.when == Eviction::When::Always
                         ? (step.header.laterSteps + 1) % eviction.every == 0
                         : Bool(false);
  inPrompt = left > 0;
  firstToken = eviction.window > 0 ? max(left - eviction.window, 0) : I32(0);
  any = (inPrompt & (firstToken < step.item.tokens)) | (!inPrompt & later);
  byLogits = !inPrompt & later & (step.item.tokens == 1) & step.arguments.attended;
}

Observer::Observer(const Step& step) : step_(step) {}

I32 Observer::load(I32 slot) const {
  if (!step_.ledger) return 0;
  const Bool masks = step_.layer.window > 0 ? Bool(true) : step_.header.holes > 0;
  Var<I32> position = std::numeric_limits<int>::max();
  when(masks & (slot < step_.header.length),
       [&] { position = loadWord(step_.ledger->position(slot)); });
  return position;
}

Bool Observer::sees(I32 indexInTile, I32 loaded) const {
  if (!step_.ledger) return true;
  if (step_.layer.window == 0) return loaded >= 0;
  const I32 end = step_.header.position + QueryPlace(step_, step_.item, indexInTile).token + 1;
  return loaded >= max(end - step_.arguments.window, 0);
}

void Observer::recordLogits(llvm::function_ref<void(Recorder)> body) const {
  if (!step_.ledger || !step_.ledger->plan.readsAttention) return;
  if (step_.layer.eviction->when != Eviction::When::Always) return;
  const Ledger& ledger = *step_.ledger;
  when(Observation(step_).byLogits, [&] {
    body([&](I32 indexInTile, I32 slot, F32 logit) {
      const I32 head = step_.item.firstQuery + indexInTile;
      when(head < step_.layer.headRatio,
           [&] { store(ledger.scratch(ledger.plan.observed + head, slot), logit); });
    });
  });
}

void recordNormalizer(const Step& step, I32 query, F32 logSumExp) {
  if (!step.ledger || !step.ledger->plan.readsAttention) return;
  store(step.ledger->scratch(step.ledger->plan.normalizers, query), logSumExp);
}

}  // namespace kvx::ir
