// How callers lay out their tensors, rightly and wrongly.
#include <gmock/gmock.h>

#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

std::pair<Output, Contents> run(const Spec& spec, const Form& form) {
  CheckedCache cache(spec, {.splits = 2});
  Sequence &a = cache.create(), &b = cache.create();
  cache.append({{a, 200}}, form);
  Output output = cache.step({{b, 2}, {a, 3}}, form);
  return {output, cache.read(a)};
}

TEST(Tensors, StridesChangeNoBit) {
  for (const Spec& spec :
       {shortKivi(), shortKivi({.keyDim = 100}), preset("f16", {.keyDim = 17})}) {
    SCOPED_TRACE(describe(spec));
    const auto packed = run(spec, {});
    EXPECT_TRUE(packed == run(spec, {.placement = {.rowsBefore = 1, .gap = 1}}));
    EXPECT_TRUE(packed == run(spec, {.spareRows = 2, .placement = {.headsOutermost = true}}));
  }
}

TEST(Tensors, LeftPaddingIsNeverRead) {
  const Form padded = {.spareRows = 27, .placement = {.rowsBefore = 27, .filler = 1e4}};
  for (const Spec& spec : {preset("kivi"), preset("q4_0")}) {
    EXPECT_TRUE(run(spec, {}) == run(spec, padded)) << spec.preset;
  }
}

TEST(Tensors, A16BitOutputIsTheF32OneRounded) {
  for (const Type type : {Type::F16, Type::BF16}) {
    const Spec spec = shortKivi({.type = type});
    std::vector<float> rounded = run(spec, {.outIsF32 = true, .placement = {.gap = 1}}).first.out;
    for (float& x : rounded) x = roundTo(type, x);
    EXPECT_TRUE(rounded == run(spec, {.withLse = false}).first.out) << nameOf(type);
  }
}

TEST(Tensors, EachOfReadsIsOptional) {
  CheckedCache cache(shortKivi(), {.kv_heads = 1});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 70}});
  const reference::Tokens& held = cache.read(sequence)[0][0];
  const auto readOnly = [&](const DLTensor* kvx_read::* field, Tensor tensor) {
    kvx_read request{.struct_size = sizeof request};
    tensor.upload({});
    request.*field = tensor.get();
    must(kvx_sequence_read(sequence.handle, &request, nullptr));
    return tensor.download();
  };
  const DLDataType f32 = dataTypeOf(Type::F32);
  EXPECT_TRUE(readOnly(&kvx_read::keys, {f32, {1, 70, 128}, nullptr}) == held.keys.cells);
  EXPECT_TRUE(readOnly(&kvx_read::values, {f32, {1, 70, 128}, nullptr}) == held.values.cells);
  EXPECT_THAT(readOnly(&kvx_read::positions, {kInt32, {1, 70}, nullptr}),
              testing::ElementsAreArray(held.positions));
}

TEST(WrongPointer, IsRefusedByNameAndChangesNothing) {
  CheckedCache cache(shortKivi({.sinks = true}));
  Sequence& sequence = cache.create();
  const Batch batch = {{sequence, 2}};
  std::vector<StepTensors> tensors = cache.tensorsFor(batch);
  std::vector<float> host(4096);
  const auto refuse = [&](const std::string& name, const DLTensor* kvx_step::* field) {
    // A tensor that says that it is on the host, and one that claims the device.
    for (const DLDevice claimed : {DLDevice{kDLCPU, 0}, environment.tensors}) {
      kvx_step step = tensors[0].describe(0);
      DLTensor wrong = *(step.*field);
      wrong.data = host.data();
      wrong.device = claimed;
      step.*field = &wrong;
      EXPECT_EQ(kvx_cache_step(cache.handle(), &step, nullptr), KVX_INVALID_ARGUMENT) << name;
      EXPECT_THAT(kvx_last_error(), testing::StartsWith(name + " "));
    }
  };
  cache.check(batch, tensors, [&] {
    must(cache.plan(batch));
    refuse("q", &kvx_step::q);
    refuse("k", &kvx_step::k);
    refuse("v", &kvx_step::v);
    refuse("out", &kvx_step::out);
    refuse("lse", &kvx_step::lse);
    refuse("sinks", &kvx_step::sinks);
    cache.launch(tensors);
  });
  cache.read(sequence);
}

}  // namespace
}  // namespace kvx::conformance
