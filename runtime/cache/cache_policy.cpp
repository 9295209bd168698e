// What a cache does only under an eviction policy.
#include <algorithm>
#include <atomic>

#include "runtime/cache/cache.h"
#include "runtime/error.h"

namespace kvx::runtime {

void Cache::adoptPolicy(const kvx_abi_policy& abi) {
  policy_.emplace(abi, firstLayer_, library_->abi().layer_count);
  for (const LayerClass& layerClass : classes_) policy_->classes.push_back({&layerClass.layout()});
  for (std::uint32_t layer = 0; layer < layers_.size(); ++layer) {
    CachePolicy::Class& layerClass = policy_->classes[layers_[layer].layerClass];
    layerClass.layers.push_back(layer);
    policy_->windows.push_back(layerClass.layout->abi.window);
  }
  planReached_ = heap_.take(Use::HostVisible, sizeof(PlanNumber));
}

void Cache::setBudget(Sequence& sequence, const kvx_budget& budget) const {
  require(policy_.has_value(), "library ", library_->abi().name,
          " has no eviction policy, so it takes no budget");
  sequence.budget = checkBudget(budget);
}

void Cache::setPromptLength(Sequence& sequence, std::uint32_t tokens) const {
  require(tokens >= 1 && tokens <= kMaxLength, "a prompt has 1 to ", kMaxLength, " tokens, not ",
          tokens);
  if (!policy_) return;
  requireNoStepsLeft(sequence, "declare a prompt for");
  require(tokens <= kMaxLength - sequence.length, "a prompt of ", tokens, " tokens after ",
          sequence.length, " would pass the limit of ", kMaxLength);
  sequence.retention.declarePrompt(sequence.length + tokens);
}

Retention Cache::retentionAfter(const Sequence& sequence, std::uint32_t steps) const {
  Retention retention = sequence.retention;
  if (sequence.member) retention.advance(plan_.work[*sequence.member].tokens, steps);
  return retention;
}

Retention Cache::beginRetention(const Sequence& sequence, std::size_t index, std::uint32_t tokens,
                                std::uint32_t steps) const {
  Retention retention = retentionAfter(sequence, stepsDone());
  const std::uint32_t left = retention.prompts().declaredTokensLeft(retention.length());
  require(left >= tokens * steps || left % tokens == 0, "plan: sequence ", index, " has ", left,
          " tokens of its prompt left, and a step of ", tokens, " would pass the prompt's end");
  retention.begin(*policy_, sequence.budget, tokens, steps);
  return retention;
}

std::uint32_t Cache::rowsOf(const Sequence& sequence, std::uint32_t layer) {
  const Layer& found = layerAt(layer);
  const std::uint32_t steps = captured_ ? plan_.steps : found.stepsTaken;
  const std::uint32_t window = classes_[found.layerClass].layout().abi.window;
  const std::uint32_t visible =
      std::min(lengthAfter(sequence, steps), window ? window : kMaxLength);
  if (!policy_) return visible;
  // One set for all layers is cut only after the last layer's step.
  const std::uint32_t cut = keepsOneSet() ? stepsDone() : steps;
  const std::uint32_t since = lengthAfter(sequence, steps) - lengthAfter(sequence, cut);
  return std::min(visible, retentionAfter(sequence, cut).mostLive(layer - firstLayer_) + since);
}

void Cache::requireLayersInStep(const Layer& layer) const {
  const Layer& last = layers_.back();
  const auto behind = std::ranges::find_if(layers_, [&](const Layer& other) {
    return &layer == &last ? &other != &last && other.stepsTaken == last.stepsTaken
                           : &other == &last && other.stepsTaken < layer.stepsTaken;
  });
  if (behind == layers_.end()) return;
  fail(KVX_INVALID_STATE, "policy ", policy_->abi.name, " keeps one set for all layers, so layer ",
       firstLayer_ + (behind - layers_.begin()), " must take its step before layer ",
       firstLayer_ + (&layer - layers_.data()));
}

void Cache::noteSteps() noexcept {
  if (!policy_ || stepsDone() == 0) return;
  for (const Member& member : plan_.members) {
    if (member.sequence) member.sequence->ledgers->noteStep();
  }
}

void Cache::collectReturned(Sequence& sequence) const noexcept {
  if (!policy_) return;
  sequence.ledgers->collect(
      std::atomic_ref(*reinterpret_cast<PlanNumber*>(planReached_.host())).load());
}

void Cache::estimateWork(Plan& plan) const {
  plan.expected.assign(classes_.size(), plan.work);
  plan.stored = plan.expected;
  for (std::size_t i = 0; i < plan.members.size(); ++i) {
    const Retention& first = plan.members[i].retention;
    const std::uint32_t tokens = plan.work[i].tokens;
    const bool observed = policy_->abi.when == KVX_ABI_ALWAYS || first.inPrompt();
    plan.appendsObserve |= observed;
    plan.stepsObserve |= observed && (tokens > 1 || first.inPrompt());

    Retention middle = first;
    middle.advance(tokens, plan.steps / 2);
    for (std::size_t c = 0; c < classes_.size(); ++c) {
      const std::vector<std::uint32_t>& layers = policy_->classes[c].layers;
      std::uint64_t sum = 0;
      for (const std::uint32_t layer : layers) sum += middle.expectedTokens(layer);
      plan.expected[c][i].length = sum / layers.size();
      plan.stored[c][i].tokens = first.mostStored(c, tokens);
    }
  }
}

void Cache::launchWithPolicy(Action action, const Layer& layer, const kvx_abi_step_args& step,
                             Address hints, bool capturing, kvx_stream stream) const {
  const LayerClass& layerClass = classes_[layer.layerClass];
  const bool attends = action == Action::Step;
  kvx_abi_policy_args arguments{.faults = step.faults,
                                .q = step.q,
                                .k = step.k,
                                .v = step.v,
                                .sinks = step.sinks,
                                .hints = hints,
                                .q_strides = {step.q_strides[0], step.q_strides[1]},
                                .k_strides = {step.k_strides[0], step.k_strides[1]},
                                .v_strides = {step.v_strides[0], step.v_strides[1]},
                                .rows = step.rows,
                                .layer = step.layer,
                                .layers = 1,
                                .attended = attends ? 1U : 0U};
  const auto run = [&](std::uint32_t phases) {
    layerClass.launchPolicy(phases, arguments, stream);
  };

  if (attends) layerClass.launch(Action::Step, step, stream);
  // A graph also serves later plans, so it gets every launch.
  if (policy_->abi.reads_attention &&
      (capturing || (attends ? plan_.stepsObserve : plan_.appendsObserve))) {
    if (!attends) run(KVX_ABI_NORMALIZE);
    run(KVX_ABI_OBSERVE);
  }
  if (policy_->abi.scope == KVX_ABI_EACH_STREAM) {
    run(KVX_ABI_RECORD | KVX_ABI_SELECT | KVX_ABI_TIDY);
  } else if (layerClass.layout().hidesWindowFromTidy()) {
    for (const std::uint32_t phase : {KVX_ABI_RECORD, KVX_ABI_TIDY}) run(phase);
  } else if (keepsOneSet()) {
    run(KVX_ABI_RECORD | KVX_ABI_TIDY);
  } else {
    for (const std::uint32_t phase : {KVX_ABI_RECORD, KVX_ABI_SELECT, KVX_ABI_TIDY}) run(phase);
  }
  layerClass.launch(Action::Append, step, stream);

  if (!keepsOneSet() || &layer != &layers_.back()) return;
  run(KVX_ABI_SELECT);
  arguments.layer = 0;
  for (const LayerClass& each : classes_) {
    arguments.layers = each.layout().layers;
    each.launchPolicy(KVX_ABI_TIDY, arguments, stream);
  }
}

void Cache::dropWithPolicy(Sequence& sequence, std::uint32_t tokens, kvx_stream stream) {
  const Retention retention = retentionAfter(sequence, stepsDone());
  const bool mayBeDrafts =
      policy_->abi.when == KVX_ABI_AFTER_PROMPT && !retention.prompts().anyWasDeclared();
  require(sequence.length - tokens >= retention.untouchedFrom(), "cannot drop ", tokens,
          " tokens of ", sequence.length, ": policy ", policy_->abi.name,
          " has acted on the first ", retention.untouchedFrom(),
          mayBeDrafts ? "; a step of drafts counts as prompt unless the sequence's prompt was "
                        "declared with set_prompt_length"
                      : "");
  forgetReleased(stream);

  Edits edits(staging_);
  std::vector<Block> lists;
  for (std::size_t c = 0; c < classes_.size(); ++c) {
    std::vector<kvx_abi_item> items(classes_[c].layout().kvHeads);
    for (std::uint32_t head = 0; head < items.size(); ++head) {
      items[head] = {.work = KVX_ABI_ITEM_FLUSH, .kv_head = head, .pieces = 1};
      sequence.ledgers->bind(c, items[head], {});
    }
    lists.push_back(heap_.take(Use::Bookkeeping, std::span(items).size_bytes()));
    edits.write(lists.back().address(), std::span(items));
  }
  edits.submit(stream);
  for (std::size_t c = 0; c < classes_.size(); ++c) {
    classes_[c].launchDrop(
        {.items = lists[c].address(), .faults = faults_.address(), .drop = tokens}, stream);
  }
}

}  // namespace kvx::runtime
