// The inputs on which feeding codes straight to tensor cores loses accuracy, unless remedied. Each
// runs in a single block, where errors add up the longest.
#include <format>
#include <iostream>

#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

// Within -1 and 1, with no mean. Every 16 neighbours, of tokens or of channels, reach both ends.
float spanning(const Cell& cell) {
  const int phase = (cell.position + cell.channel) % 16;
  return phase == 0 ? -1 : phase == 1 ? 1 : std::clamp(cell.noise() * 0.6F, -1.0F, 1.0F);
}

float zeroMean(const Cell& cell) { return cell.noise(); }

float flatWithOneScale(const Cell& cell) {
  return cell.role == Role::Query ? 0.01F * cell.noise() : 2 * spanning(cell);
}

// With this range, no level is a round number.
float flatWithAnOddScale(const Cell& cell) {
  return cell.role == Role::Query ? 0.01F * cell.noise() : 1.7F * spanning(cell);
}

// The first tokens' logits are 12 nats above the others', and their values are zero.
float behindASink(const Cell& cell) {
  const float noise = cell.noise();
  if (cell.role == Role::Query) return 1 + 0.1F * noise;
  if (cell.position < 32) return cell.pick(0, 1.06F + 0.02F * noise, 0);
  return cell.pick(0, noise, 0.02F + 0.01F * noise);
}

float outlierChannels(const Cell& cell) {
  const float noise = cell.noise();
  if (cell.channel != 3 && cell.channel != 40) return noise;
  return cell.pick(12 + noise, 150 + 8 * noise, noise);
}

float overflowingProduct(const Cell& cell) { return cell.noise() * cell.pick(300, 1500, 1); }

struct Input {
  const char* name;
  Data data;
  int tokens;
};

void attendInOneBlock(const Spec& spec, const Data& data, int tokens) {
  CheckedCache cache(spec, {.kv_heads = 1, .blocks = 1, .splits = 1});
  Sequence& sequence = cache.create(data);
  cache.append({{sequence, tokens}});
  cache.step({{sequence, 1}});
  cache.step({{sequence, 1}}, {.outIsF32 = true});  // behind a sink, an f16 output is subnormal
  std::cout << std::format("relative error {:.1e}\n", cache.worstError());
}

struct Row {
  Spec spec;
  Input input;
};

std::vector<Named<Row>> table(const std::vector<Named<Spec>>& specs,
                              const std::vector<Input>& inputs) {
  std::vector<Named<Row>> rows;
  for (const auto& [name, spec] : specs) {
    for (const Input& input : inputs) rows.push_back({input.name + ("_" + name), {spec, input}});
  }
  return rows;
}

Named<Spec> kiviWith(int bits, int group) {
  Layer layer = kivi(bits, std::max(group, 32));
  layer.keys.groupTokens = layer.values.groupChannels = group;
  return {std::format("{}bit_group{}", bits, group), {{layer}}};
}

std::vector<Input> inputs(int longest) {
  return {{"ZeroMeanValues", zeroMean, longest},
          {"FlatWithOneScale", flatWithOneScale, std::min(longest, 32768)},
          {"FlatWithAnOddScale", flatWithAnOddScale, std::min(longest, 32768)},
          {"SmallValuesBehindASink", behindASink, std::min(longest, 32768)},
          {"OutlierChannels", outlierChannels, std::min(longest, 8192)},
          {"QueryTimesScaleOverflows", overflowingProduct, 1024}};
}

class Accuracy : public testing::TestWithParam<Named<Row>> {};

TEST_P(Accuracy, StaysWithinTheBound) {
  const auto& [spec, input] = GetParam().value;
  const bool roundsValues = environment.method == "shared" || environment.method == "wgmma" ||
                            environment.method == "channels";
  if (roundsValues && spec.model.type == Type::F16 &&
      std::string_view(input.name) == "FlatWithAnOddScale") {
    GTEST_SKIP() << "this method misses the bound here, as docs/limits.md says";
  }
  attendInOneBlock(spec, input.data, input.tokens);
}

INSTANTIATE_TEST_SUITE_P(Kivi, Accuracy,
                         testing::ValuesIn(table({kiviWith(2, 32), kiviWith(4, 32)},
                                                 inputs(sized(4096, 131072)))),
                         kByName);

// With more than four query heads, the rounding error takes a product of its own.
INSTANTIATE_TEST_SUITE_P(
    FullOtherShapes, Accuracy,
    testing::ValuesIn(table({kiviWith(2, 16),
                             kiviWith(4, 128),
                             {"8heads", shortKivi({.qHeads = 16})},
                             {"q4_1", preset("q4_1")},
                             {"kvx", preset("kvx")},
                             {"kvx_8heads_bf16", preset("kvx", {.qHeads = 16, .type = Type::BF16})},
                             {"bf16", {{kivi(4, 32)}, {.type = Type::BF16}}}},
                            inputs(sized(4096, 32768)))),
    kByName);

// Each kind of device takes here the lengths that it did not take above.
INSTANTIATE_TEST_SUITE_P(FullLength, Accuracy,
                         testing::ValuesIn(table({kiviWith(2, 32), kiviWith(4, 32)},
                                                 inputs(sized(131072, 1000)))),
                         kByName);

// Probabilities times q8_0's small scales are subnormal in fp16 unless they are given a gain.
TEST(SmallScales, NeedNoSinkToUnderflow) {
  const auto small = [](const Cell& cell) { return cell.noise() * cell.pick(2, 1, 0.002F); };
  attendInOneBlock(preset("q8_0"), small, sized(2048, 32768));
}

TEST(SmallScales, BehindASink) {
  attendInOneBlock(preset("q8_0"), behindASink, sized(2048, 32768));
}

// Without tensor cores, the codes of each tile's two halves are summed with opposite signs, so that
// their centres cancel. Here one half has all the weight.
TEST(SmallScales, OfValuesWhoseCentresDoNotCancel) {
  const auto lopsided = [](const Cell& cell) {
    const float key = cell.position / 8 % 2 == 0 ? 1 : -1;
    return cell.pick(1, key, 0.01F * cell.noise());
  };
  attendInOneBlock(preset("kvx"), lopsided, sized(8192, 32768));
}

TEST(Bf16Range, OfAScaleForEachToken) {
  for (const float size : {1e15F, 1e-15F}) {
    SCOPED_TRACE(size);
    const auto data = [=](const Cell& cell) {
      return cell.noise() * cell.pick(1 / size, size, size);
    };
    attendInOneBlock(preset("kvx", {.type = Type::BF16}), data, sized(300, 8192));
  }
}

TEST(Bf16Range, ValuesAndKeysFarBeyondF16) {
  for (const float size : {1e6F, 1e-7F}) {
    SCOPED_TRACE(size);
    const Spec spec = shortKivi({.type = Type::BF16});
    for (const float keySize : {1.0F, size}) {
      const auto data = [=](const Cell& cell) {
        return cell.pick(cell.noise() / keySize, cell.noise() * keySize, (1 + cell.noise()) * size);
      };
      attendInOneBlock(spec, data, sized(300, 8192));
    }
  }
}

}  // namespace
}  // namespace kvx::conformance
