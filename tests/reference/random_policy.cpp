#include "tests/reference/random_policy.h"

#include <format>

namespace kvx::reference {
namespace {

// A value of the program: its name in the text, and its meaning.
struct Operand {
  std::string name;
  std::function<Column(const Signals&)> of;
};

class PriorityMaker {
 public:
  PriorityMaker(Random& random, Policy& policy) : random_(random), policy_(policy) {}

  void make() {
    Operand priority = term();
    for (int terms = random_.between(0, 2); terms > 0; --terms) priority = join(priority, term());
    if (random_.oneIn(4)) priority = normalize(priority);
    policy_.definition = std::format("kvx.policy @{} {{\n{}  kvx.yield {}\n}}\n", policy_.name,
                                     body_, priority.name);
    policy_.priority = priority.of;
  }

 private:
  std::string define(const std::string& text) {
    std::string name = std::format("%v{}", names_++);
    body_ += std::format("  {} = {}\n", name, text);
    return name;
  }

  std::string constant(float x) { return define(std::format("arith.constant {:.9e} : f32", x)); }

  Operand signal() {
    using enum Signal;
    const Signal chosen =
        random_.among({Attention, Attention, Attention, LastAttention, MaxAttention, Queries,
                       KeyNorm, ValueNorm, Hint, Hint, Votes, Age, Recency});
    return read(chosen);
  }

  Operand read(Signal signal) {
    policy_.reads.insert(signal);
    return {define(std::string("kvx.signal ") + nameOf(signal)),
            [=](const Signals& signals) { return signals.at(signal); }};
  }

  Operand normalize(const Operand& x) {
    return {define("kvx.normalize " + x.name),
            [=](const Signals& signals) { return normalized(x.of(signals)); }};
  }

  Operand weighted(const Operand& x, float weight) {
    return {define(std::format("arith.mulf {}, {} : f32", x.name, constant(weight))),
            [=](const Signals& signals) {
              return each([=](Interval a) { return a * weight; }, x.of(signals));
            }};
  }

  Operand term() {
    Operand x = signal();
    if (!random_.oneIn(3)) x = normalize(x);
    return random_.oneIn(2) ? weighted(x, random_.among({0.3F, 2.0F, -0.5F, -1.0F})) : x;
  }

  template <class Meaning>
  Operand binary(const char* op, Meaning meaning, const Operand& a, const Operand& b) {
    return {define(std::format("arith.{} {}, {} : f32", op, a.name, b.name)),
            [=](const Signals& signals) { return each(meaning, a.of(signals), b.of(signals)); }};
  }

  // a where `test` is at least a half, and otherwise b.
  Operand choose(const Operand& test, const Operand& a, const Operand& b) {
    const std::string passes =
        define(std::format("arith.cmpf oge, {}, {} : f32", test.name, constant(0.5F)));
    return {define(std::format("arith.select {}, {}, {} : f32", passes, a.name, b.name)),
            [=](const Signals& signals) {
              const auto pick = [](Interval t, Interval yes, Interval no) {
                return ifAtLeast(t, 0.5, yes, no);
              };
              return each(pick, test.of(signals), a.of(signals), b.of(signals));
            }};
  }

  Operand join(const Operand& a, const Operand& b) {
    switch (random_.between(0, 7)) {
      case 0: return binary("subf", std::minus(), a, b);
      case 1: return binary("mulf", std::multiplies(), a, b);
      case 2: return binary("maxnumf", larger, a, b);
      case 3: return binary("minnumf", smaller, a, b);
      case 4: return choose(read(random_.among({Signal::Prompt, Signal::Hint})), a, b);
      default: return binary("addf", std::plus(), a, b);
    }
  }

  Random& random_;
  Policy& policy_;
  std::string body_;
  int names_ = 0;
};

}  // namespace

Budget randomBudget(Random& random) {
  Budget budget{.heavyRatio = random.among({0.0, 0.1, 0.2655, 0.5}),
                .recentRatio = random.among({0.05, 0.25})};
  if (!random.oneIn(4)) budget.heavyTokens = random.among({0, 5, 40, 100, 200});
  if (!random.oneIn(4)) budget.recentTokens = random.among({0, 1, 10, 70});
  if (random.oneIn(3) || (budget.heavyTokens <= 0 && budget.recentTokens == 0)) {
    budget.pinFirst = random.between(1, 20);
  }
  if (random.oneIn(3)) budget.slack = random.between(1, 40);
  if (random.oneIn(6)) budget.minLength = random.between(50, 250);
  return budget;
}

Policy randomPolicy(Random& random) {
  using enum Scope;
  Policy policy{.name = "made_up", .always = !random.oneIn(3), .budget = randomBudget(random)};
  PriorityMaker(random, policy).make();
  policy.scope = random.among({EachHead, EachHead, SharedBudget, OneSetPerLayer, OneSet});
  policy.simulates = random.oneIn(6);
  if (random.oneIn(3)) policy.observedQueries = random.between(1, 40);
  if (policy.always && random.oneIn(3)) policy.every = random.between(2, 4);
  if (policy.always && random.oneIn(3)) policy.decay = random.among({0.5F, 0.92F});
  if (random.oneIn(3)) {
    policy.pooling = random.among({Pooling::Average, Pooling::Maximum});
    policy.poolSize = random.among({3, 5, 13});
  }
  if (policy.scope != OneSet && random.oneIn(4)) policy.pyramid = random.among({2, 7, 20});
  if (policy.scope == SharedBudget) policy.sureShare = random.among({0.0, 0.2, 0.9});
  policy.hasThreshold = random.oneIn(4);
  if (policy.hasThreshold) policy.budget.threshold = random.among({-0.25F, 0.0F, 0.1F, 0.5F});
  return policy;
}

}  // namespace kvx::reference
