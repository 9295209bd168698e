// Prompts after the first: later turns, chunks that nobody declared, and forks.
#include <gmock/gmock.h>

#include "tests/conformance/exercise.h"
#include "tests/reference/presets.h"

namespace kvx::conformance {
namespace {

// In all of the sequence's streams.
int countLive(CheckedCache& cache, Sequence& sequence) {
  int live = 0;
  for (const auto& layer : cache.read(sequence)) {
    for (const reference::Tokens& stream : layer) live += stream.count();
  }
  return live;
}

class Conversation : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Conversation, KeepsAsMuchOfADocumentHoweverItComes) {
  constexpr int kGreeting = 20;
  const int document = sized(300, 1000);
  const Spec& spec = GetParam().value;
  const bool headsInteract = spec.policy->scope != reference::Scope::EachHead;
  CheckedCache cache(spec, {.kv_heads = headsInteract ? 2U : 1U});
  Sequence &whole = cache.create(), &later = cache.create(), &chunked = cache.create();
  if (!spec.policy->budget.hasRatio()) {
    for (Sequence* sequence : {&whole, &later, &chunked}) cache.setBudget(*sequence, {});
  }
  cache.append({{whole, kGreeting + document}, {later, kGreeting}, {chunked, 1}});
  cache.step({{later, 1}, {chunked, kGreeting - 1}});
  Sequence& child = cache.fork(later);
  cache.append({{child, document}, {chunked, document - 110}});
  cache.append({{chunked, 100}});
  cache.step({{chunked, 10}});

  const int kept = countLive(cache, whole);
  const int streams = static_cast<int>(spec.layers.size()) * cache.model().kvHeads;
  EXPECT_LT(kept, 0.65 * streams * (kGreeting + document));
  EXPECT_EQ(countLive(cache, child), kept);
  EXPECT_EQ(countLive(cache, chunked), kept);
}

INSTANTIATE_TEST_SUITE_P(Policy, Conversation, testing::ValuesIn(underEachPolicy()), kByName);

TEST(Turns, AGreetingDoesNotSetTheBudgetForADocument) {
  for (const char* policy : {"h2o", "minikv"}) {
    CheckedCache cache(smallEvicting(policy), {.kv_heads = 1});
    Sequence& sequence = cache.create();
    cache.append({{sequence, 20}});
    cache.append({{sequence, 1000}});
    EXPECT_EQ(countLive(cache, sequence), 510) << policy;
  }
}

TEST(Turns, AnEarlierPromptsWindowHasNoSay) {
  const auto keptAfter = [](std::initializer_list<int> turns) {
    CheckedCache cache(evicting(preset("f16", kSmallModel), "snapkv"), {.kv_heads = 1});
    Sequence& sequence = cache.create();
    for (const int tokens : turns) cache.append({{sequence, tokens}});
    return cache.read(sequence)[0][0].positions;
  };
  std::vector<int> differing;
  std::ranges::set_symmetric_difference(keptAfter({120, 200}), keptAfter({320}),
                                        std::back_inserter(differing));
  EXPECT_LE(differing.size(), 2U) << "only a near tie may fall the other way";
}

TEST(Turns, RatiosSpareShortPromptsInEveryLayerAndWhatIsDecodedBetween) {
  for (const Spec& spec : {smallEvicting("minikv"), withEnoughLayers(smallEvicting("pyramidkv"))}) {
    CheckedCache cache(spec, {.kv_heads = 1});
    Sequence& sequence = cache.create();
    const int layers = static_cast<int>(spec.layers.size());
    for (const int tokens : {44, 1, 1, 84}) {
      cache.append({{sequence, tokens}});
      EXPECT_EQ(countLive(cache, sequence), layers * sequence.length);
    }
    cache.append({{sequence, 2}});
    EXPECT_LT(countLive(cache, sequence), layers * sequence.length);
  }
}

TEST(Turns, ALaterPromptCanBeDeclared) {
  CheckedCache cache(smallEvicting("snapkv"), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 20}});
  cache.step({{sequence, 1}});
  cache.setPromptLength(sequence, 280);
  cache.append({{sequence, 260}});
  cache.step({{sequence, 19}});
  EXPECT_EQ(countLive(cache, sequence), 300);
  cache.step({{sequence, 1}});
  EXPECT_EQ(countLive(cache, sequence), 150 + 32);
  cache.append({{sequence, 100}});
  EXPECT_EQ(countLive(cache, sequence), 200 + 32) << "an undeclared one still counts";
}

TEST(Turns, APlansStepsAreOnePromptAndTheNextStepEndsOneThatWasCancelled) {
  for (const int taken : {3, 2}) {
    CheckedCache cache(smallEvicting("minikv"), {.kv_heads = 1});
    Sequence& sequence = cache.create();
    cache.append({{sequence, 200}});
    const Batch batch = {{sequence, 40}};
    std::vector<StepTensors> tensors = cache.tensorsFor(batch);
    must(cache.plan(batch, 3));
    for (int step = 0; step < taken; ++step) {
      EXPECT_EQ(countLive(cache, sequence), 128 + 40 * step);
      cache.check(batch, tensors, [&] { cache.launch(tensors); });
    }
    cache.step({{sequence, 1}});
    EXPECT_EQ(countLive(cache, sequence), taken == 3 ? 160 + 1 : 140);
  }
}

TEST(Turns, ALaterPromptRepacksNoPageThatAForkStillReads) {
  CheckedCache cache(smallEvicting("snapkv"), {.kv_heads = 1});
  Sequence& parent = cache.create();
  cache.setBudget(parent, inTokens(400, 32));
  cache.append({{parent, 420}});
  const Contents before = cache.read(parent);
  Sequence &child = cache.fork(parent), &idle = cache.fork(parent);
  for (Sequence* sequence : {&child, &parent}) {
    cache.setBudget(*sequence, inTokens(100, 32));
    cache.step({{*sequence, 5}});
    cache.readAll();
  }
  EXPECT_TRUE(cache.read(idle) == before);
}

}  // namespace
}  // namespace kvx::conformance
