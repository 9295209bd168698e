// The same steps from the same state, many times over. A race shows as a bit that differs.
#include "tests/conformance/soundness.h"

namespace kvx::conformance {
namespace {

// The first step flushes, merges pieces and evicts; the second sees what it left.
std::array<Batch, 2> stepsOf(Sequence& a, Sequence& b) {
  return {Batch{{a, 1}, {b, 3}}, Batch{{a, 1}, {b, 1}}};
}

class Repeated : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Repeated, StepsGiveTheSameBits) {
  const Spec& spec = GetParam().value;
  CheckedCache cache(spec, {.kv_heads = static_cast<std::uint32_t>(sized(1, 2))});
  Sequence &a = cache.create(), &b = cache.create();
  const int prompt = beforeFlush(spec.layers[0], sized(200, spec.policy ? 700 : 9000));
  if (spec.policy) cache.setBudget(a, inTokens(prompt, 20));
  cache.append({{a, prompt}, {b, sized(40, 300)}});
  if (spec.policy) cache.setBudget(a, inTokens(prompt / 3, 20));

  std::vector<std::vector<StepTensors>> tensors;
  std::vector<Output> first;
  for (const Batch& batch : stepsOf(cache.fork(a), cache.fork(b))) {
    auto& step = tensors.emplace_back(cache.tensorsFor(batch, {.outIsF32 = true}));
    first.push_back(cache.check(batch, step, [&] {
      must(cache.plan(batch));
      cache.launch(step);
    }));
  }

  const int repeats = environment.isLong ? 1000 : sized(3, 50);
  for (int repeat = 1; repeat <= repeats; ++repeat) {
    Sequence childOfA, childOfB;  // the reference need not follow these
    must(kvx_sequence_fork(a.handle, nullptr, &childOfA.handle));
    must(kvx_sequence_fork(b.handle, nullptr, &childOfB.handle));
    const std::array steps = stepsOf(childOfA, childOfB);
    for (auto& step : tensors) {
      step[0].out.upload({});
      step[0].lse->upload({});
    }
    for (std::size_t i = 0; i < steps.size(); ++i) {
      must(cache.plan(steps[i]));
      cache.launch(tensors[i]);
    }
    for (std::size_t i = 0; i < steps.size(); ++i) {
      ASSERT_TRUE(sameBits(cache.download(steps[i], tensors[i]), first[i]))
          << "step " << i << " of repeat " << repeat;
    }
    kvx_sequence_release(childOfA.handle);
    kvx_sequence_release(childOfB.handle);
  }
}

INSTANTIATE_TEST_SUITE_P(Soundness, Repeated, testing::ValuesIn(oneOfEachKind()), kByName);

}  // namespace
}  // namespace kvx::conformance
