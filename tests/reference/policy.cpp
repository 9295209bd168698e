#include "tests/reference/policy.h"

namespace kvx::reference {
namespace {

using enum Signal;

// Ratios give at least this many tokens.
constexpr int kLeastFromRatios = 128;

Policy by(Signal signal, Policy policy) {
  policy.reads = {signal};
  policy.priority = [=](const Signals& signals) { return signals.at(signal); };
  return policy;
}

Column meanAttention(const Signals& s) {
  return each([](Interval sum, Interval queries) { return sum / larger(queries, 1); },
              s.at(Attention), s.at(Queries));
}

auto lowest(Signal signal) {
  return [=](const Signals& s) { return each([](Interval x) { return 0.0 - x; }, s.at(signal)); };
}

Column hintOrHighest(const Signals& s) {
  return each([](Interval hint) { return smaller(hint, 3e38F); }, s.at(Hint));
}

Column kvcachex(const Signals& s) {
  const Column blended =
      normalized(each([](Interval sum, Interval last) { return 0.7F * sum + 0.3F * last; },
                      s.at(Attention), s.at(LastAttention)));
  const auto priority = [](Interval a, Interval sum, Interval share, Interval votes,
                           Interval recency, Interval hint, Interval prompt) {
    const Interval common = 0.2F * recency + 0.35F * (hint.isNan() ? a : hint);
    const Interval own = prompt.low != 0 ? 0.65F * sum + 0.35F * share + ifAtLeast(votes, 1, 2, 0)
                                         : 0.45F * a + ifAtLeast(a, 0.002F, 2, 0);
    return (own + common).rounded();
  };
  return each(priority, blended, normalized(s.at(Attention)), normalized(s.at(Votes)), s.at(Votes),
              s.at(Recency), s.at(Hint), s.at(Prompt));
}

Policy observing(int window, Pooling pooling, int poolSize) {
  return by(Attention, {.budget = {.heavyRatio = 0.5, .recentTokens = window},
                        .observedQueries = window,
                        .pooling = pooling,
                        .poolSize = poolSize});
}

std::map<std::string, Policy> allPolicies() {
  std::map<std::string, Policy> all = {
      {"h2o", by(Attention, {.always = true})},
      {"h2o_mean", {.reads = {Attention, Queries}, .priority = meanAttention, .always = true}},
      {"minikv", by(Attention, {})},
      {"snapkv", observing(32, Pooling::Average, 5)},
      {"pyramidkv", observing(8, Pooling::Maximum, 7)},
      {"adakv", observing(32, Pooling::Average, 5)},
      {"streaming",
       {.reads = {Age},
        .priority = lowest(Age),
        .always = true,
        .budget = {.heavyTokens = 0, .recentTokens = 2000, .pinFirst = 4}}},
      {"tova", by(LastAttention,
                  {.always = true, .budget = {.recentTokens = 1}, .scope = Scope::OneSetPerLayer})},
      {"knorm",
       {.reads = {KeyNorm},
        .priority = lowest(KeyNorm),
        .budget = {.heavyRatio = 0.5, .recentTokens = 0}}},
      {"scored",
       {.reads = {Hint},
        .priority = hintOrHighest,
        .budget = {.heavyRatio = 0.5, .recentTokens = 0}}},
      {"marked",
       {.reads = {Hint},
        .priority = hintOrHighest,
        .budget = {.heavyTokens = 1 << 30, .recentTokens = 0},
        .hasThreshold = true}},
      {"kvcachex",
       {.reads = {Attention, LastAttention, Hint, Votes, Recency, Prompt},
        .priority = kvcachex,
        .always = true,
        .budget = {.heavyTokens = 240, .recentTokens = 128, .pinFirst = 16, .slack = 64},
        .scope = Scope::OneSet,
        .observedQueries = 64,
        .every = 12,
        .decay = 0.92F}},
  };
  all["pyramidkv"].pyramid = 20;
  all["adakv"].scope = Scope::SharedBudget;
  all["adakv"].sureShare = 0.2;
  for (auto& [name, policy] : all) policy.name = name;
  return all;
}

Quota raised(Quota quota, const Budget& budget) {
  const int shortfall = kLeastFromRatios - quota.total();
  if (!budget.hasRatio() || shortfall <= 0) return quota;
  const double toRecent = budget.recentTokens < 0 ? budget.recentRatio : 0;
  const double ratios = toRecent + (budget.heavyTokens < 0 ? budget.heavyRatio : 0);
  const int share = ratios > 0 ? static_cast<int>(shortfall * (toRecent / ratios)) : 0;
  quota.recent += share;
  quota.heavy += shortfall - share;
  return quota;
}

}  // namespace

bool Policy::readsAttention() const {
  return reads.contains(Attention) || reads.contains(LastAttention) ||
         reads.contains(MaxAttention) || reads.contains(Votes);
}

const std::map<std::string, Policy>& policies() {
  static const std::map<std::string, Policy> kPolicies = allPolicies();
  return kPolicies;
}

Quota quotaOf(const Policy& policy, const Budget& budget, int prompt, int layer, int layers) {
  double heavy = budget.heavyTokens < 0 ? budget.heavyRatio * prompt : budget.heavyTokens;
  const int recent = budget.recentTokens < 0
                         ? std::max(1, static_cast<int>(budget.recentRatio * prompt))
                         : budget.recentTokens;
  const Quota asked{budget.pinFirst, recent, static_cast<int>(heavy)};
  Quota quota = raised(asked, budget);
  if (!policy.pyramid || layers == 1) return quota;
  if (quota != asked) heavy = quota.heavy;
  const double least = heavy / policy.pyramid;
  quota.heavy =
      static_cast<int>((2 * heavy - least) - (2 * heavy - 2 * least) * layer / (layers - 1));
  if (policy.always) return raised(quota, budget);
  if (budget.hasRatio() && quota.total() == 0) quota.recent = 1;
  return quota;
}

bool isSpared(const Policy& policy, const Budget& budget, int prompt) {
  return !policy.always && budget.hasRatio() && prompt <= kLeastFromRatios;
}

}  // namespace kvx::reference
