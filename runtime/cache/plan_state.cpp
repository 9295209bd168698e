#include "runtime/cache/plan_state.h"

#include <algorithm>

#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::uint64_t kMaxRows = INT32_MAX;

void checkSequences(const kvx_plan& request, const Cache* cache) {
  require(request.count == 0 || (request.sequences && request.tokens),
          "plan: sequences and tokens must not be NULL");
  std::vector<std::pair<const Sequence*, std::size_t>> sorted;
  for (std::size_t i = 0; i < request.count; ++i) {
    const Sequence* sequence = request.sequences[i];
    require(sequence != nullptr, "plan: sequence ", i, " is NULL");
    require(sequence->cache == cache, "plan: sequence ", i, " belongs to another cache");
    sorted.emplace_back(sequence, i);
  }
  std::ranges::sort(sorted);
  for (std::size_t i = 1; i < sorted.size(); ++i) {
    require(sorted[i - 1].first != sorted[i].first, "plan: a sequence is listed twice, at ",
            sorted[i - 1].second, " and ", sorted[i].second);
  }
}

}  // namespace

std::uint32_t PlanState::stepsDone() const {
  return mayBeReplayed() ? plan_.steps : std::ranges::min(stepsTaken_);
}

Steps PlanState::firstSteps(const Sequence& sequence, std::uint32_t count) const {
  if (!sequence.member) return {sequence.length};
  const Steps& planned = plan_.members[*sequence.member].forecast.steps();
  return {planned.length, planned.tokens, count};
}

Steps PlanState::taken(const Sequence& sequence) const { return firstSteps(sequence, stepsDone()); }

Steps PlanState::taken(const Sequence& sequence, const Layer& layer) const {
  return firstSteps(sequence, mayBeReplayed() ? plan_.steps : stepsTaken_[layer.inCache]);
}

void PlanState::requireLayersLevel() const {
  const auto [fewest, most] = std::ranges::minmax_element(stepsTaken_);
  if (mayBeReplayed() || *fewest == *most ||
      std::ranges::none_of(plan_.members, &Plan::Member::sequence)) {
    return;
  }
  fail(KVX_INVALID_STATE, "plan: layer ", layers_.all()[fewest - stepsTaken_.begin()].number,
       " has taken ", *fewest, " steps of the previous plan, but layer ",
       layers_.all()[most - stepsTaken_.begin()].number, " has taken ", *most,
       "; step the layers that are behind, or release that plan's sequences");
}

Plan PlanState::check(const kvx_plan& request, const Cache* cache) const {
  checkSequences(request, cache);
  requireLayersLevel();
  Plan next{.steps = std::max(request.steps, 1U), .appendOnly = request.append_only != 0};
  next.members.reserve(request.count);
  const std::uint32_t done = stepsDone();
  for (std::size_t i = 0; i < request.count; ++i) {
    Sequence& sequence = *request.sequences[i];
    const Steps before = firstSteps(sequence, done);
    const Steps steps{before.end(), request.tokens[i], next.steps};
    if (steps.tokens == 0) continue;
    const std::uint64_t length = steps.length + std::uint64_t{steps.tokens} * steps.count;
    require(length <= kMaxLength, "plan: sequence ", i, " would have ", length,
            " tokens; the limit is ", kMaxLength);
    require(next.rows + steps.tokens <= kMaxRows, "plan: more than ", kMaxRows,
            " tokens in a step");
    next.members.push_back({&sequence, next.rows, sequence.pages->forecast(before, steps, i)});
    next.rows += steps.tokens;
    next.stepsNeedScores |= next.members.back().forecast.needsScores(Action::Step);
    next.appendsNeedScores |= next.members.back().forecast.needsScores(Action::Append);
  }
  return next;
}

void PlanState::useOwnGraph() {
  if (plan_.steps == 0 || ended_) {
    fail(KVX_INVALID_STATE, "nothing is planned; call kvx_cache_plan first");
  }
  hasOwnGraph_ = true;
}

void PlanState::begin(Plan&& next) noexcept {
  const std::uint32_t done = stepsDone();
  for (const Plan::Member& member : plan_.members) {
    if (member.sequence) leavePlan(*member.sequence, done);
  }
  for (std::size_t i = 0; i < next.members.size(); ++i) {
    Sequence& sequence = *next.members[i].sequence;
    sequence.pages->apply();
    sequence.member = i;
    sequence.length = next.members[i].forecast.steps().end();
  }
  // Cancelled steps give their pages back, unless the next plan has counted on them.
  for (const Plan::Member& member : plan_.members) {
    if (member.sequence) member.sequence->pages->truncate(member.sequence->length);
  }
  clear();
  plan_ = std::move(next);
}

void PlanState::leavePlan(Sequence& sequence, std::uint32_t stepsDone) const noexcept {
  const Steps steps = firstSteps(sequence, stepsDone);
  sequence.pages->finishPlan(steps);
  sequence.length = steps.end();
  sequence.greatestLength = std::max(sequence.greatestLength, sequence.length);
  sequence.member.reset();
}

void PlanState::end() noexcept {
  const std::uint32_t done = stepsDone();
  for (Plan::Member& member : plan_.members) {
    if (member.sequence) leavePlan(*std::exchange(member.sequence, nullptr), done);
  }
  ended_ = true;
}

void PlanState::clear() noexcept {
  plan_ = {};
  std::ranges::fill(stepsTaken_, 0);
  ended_ = listsNameReleased_ = hasOwnGraph_ = false;
}

void PlanState::release(const Sequence& sequence) noexcept {
  if (!sequence.member) return;
  plan_.members[*sequence.member].sequence = nullptr;
  listsNameReleased_ = true;
}

bool PlanState::listsNameReleased() const {
  return listsNameReleased_ && !ended_ && (mayBeReplayed() || stepsDone() < plan_.steps);
}

// The last layer's step chooses the tokens that all layers keep. It must therefore come after every
// other layer's step, and before the next step of any of them.
void PlanState::requireOrderForOneSet(const Layer& layer) const {
  const Layer& last = layers_.all().back();
  const auto isBehind = [&](const Layer& other) {
    const std::uint32_t steps = stepsTaken_[other.inCache];
    return &layer == &last ? &other != &last && steps == stepsTaken_.back()
                           : &other == &last && steps < stepsTaken_[layer.inCache];
  };
  for (const Layer& other : layers_.all()) {
    if (!isBehind(other)) continue;
    fail(KVX_INVALID_STATE, "policy ", layers_.policy()->abi.name,
         " keeps one set for all layers, so layer ", other.number,
         " must take its step before layer ", layer.number);
  }
}

// A captured step runs later, under plans yet to come, so the device checks it against those.
void PlanState::requireStep(const Layer& layer, Action action, bool capturing) const {
  if (plan_.steps == 0) fail(KVX_INVALID_STATE, "nothing is planned; call kvx_cache_plan first");
  if (!capturing && (ended_ || stepsTaken_[layer.inCache] == plan_.steps)) {
    fail(KVX_INVALID_STATE, "layer ", layer.number,
         " has taken all of its planned steps; call kvx_cache_plan first");
  }
  if (action == Action::Step && plan_.appendOnly) {
    fail(KVX_INVALID_STATE, "the plan is append_only, so layer ", layer.number, " cannot attend");
  }
}

void PlanState::countStep(const Layer& layer, bool capturing) noexcept {
  if (capturing) {
    captured_ |= !hasOwnGraph_;
  } else {
    ++stepsTaken_[layer.inCache];
  }
}

void PlanState::requireNoStepsLeft(const Sequence& sequence, const char* call) const {
  if (sequence.member && stepsDone() < plan_.steps) {
    fail(KVX_INVALID_STATE, "cannot ", call, " a sequence that has taken ", stepsDone(), " of its ",
         plan_.steps, " planned steps; finish them in every layer, or cancel them with a new plan");
  }
}

void PlanState::noteSteps() const noexcept {
  if (stepsDone() == 0) return;
  for (const Plan::Member& member : plan_.members) {
    if (member.sequence) member.sequence->pages->noteStep();
  }
}

}  // namespace kvx::runtime
