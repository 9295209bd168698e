// The shipped presets, from their own files, against the reference's definitions of them.
#include <format>
#include <set>
#include <sstream>

#include "tests/conformance/exercise.h"
#include "tests/reference/presets.h"
#include "tests/support/process.h"

namespace kvx::conformance {
namespace {

std::vector<Named<Spec>> everyPreset(const Model& model) {
  std::vector<Named<Spec>> specs;
  for (const auto& [name, layouts] : reference::presets()) {
    specs.push_back({name, preset(name, model)});
  }
  return specs;
}

class Preset : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Preset, MatchesTheReference) {
  exercise(GetParam().value, {.kv_heads = static_cast<std::uint32_t>(sized(1, 2))});
}

// Whole runs of 48 tokens are constant, zero, huge, tiny, or on the ties between codes.
float awkward(const Cell& cell) {
  const float noise = cell.noise();
  switch (cell.position / 48 % 5) {
    case 0: return cell.channel < 64 ? 3.25F : 0;
    case 1: return std::clamp(noise * 40000, -65504.0F, 65504.0F);
    case 2: return noise * 0x1p-22F;
    case 3: return std::round(noise * 4) / 2;
    default: return 1000 + noise;
  }
}

TEST_P(Preset, StoresAwkwardGroupsAsDefined) {
  CheckedCache cache(GetParam().value, {.kv_heads = 1});
  Sequence& sequence = cache.create(awkward);
  cache.append({{sequence, GetParam().value.layers[0].values.residual.tokens + 256}});
  const reference::Tokens& held = cache.read(sequence)[0][0];
  for (const auto* matrix : {&held.keys, &held.values}) {
    EXPECT_TRUE(std::ranges::all_of(matrix->cells, [](float x) { return std::isfinite(x); }));
  }
}

INSTANTIATE_TEST_SUITE_P(F16, Preset, testing::ValuesIn(everyPreset({})), kByName);
INSTANTIATE_TEST_SUITE_P(FullBf16, Preset, testing::ValuesIn(everyPreset({.type = Type::BF16})),
                         kByName);

Spec atBits(const std::string& name, int bits) {
  Spec spec = preset(name);
  spec.preset.clear();
  spec.layers[0].keys.bits = spec.layers[0].values.bits = bits;
  return spec;
}

std::vector<Named<Spec>> variants() {
  std::vector<Named<Spec>> specs;
  for (const auto& [name, bits] : {std::pair{"kvx", 2}, {"kvx", 3}, {"exl3", 2}, {"exl3", 7}}) {
    specs.push_back({std::format("{}_{}bit", name, bits), atBits(name, bits)});
  }
  // Rotations whose narrowest transform has 32 channels, 16, 4 and 1.
  for (const int dim : {96, 80, 100, 33}) {
    specs.push_back({std::format("kvx_dim{}", dim), preset("kvx", {.keyDim = dim})});
  }
  Spec threeBits = atBits("turboquant", 3);
  reference::Format lloydMax = *threeBits.layers[0].keys.format;
  lloydMax.table = {-2.1503496F, -1.3431801F, -0.7556455F, -0.2449836F,
                    0.2449836F,  0.7556455F,  1.3431801F,  2.1503496F};
  threeBits.layers[0].keys.format = std::make_shared<reference::Format>(lloydMax);
  specs.push_back({"turboquant_3bit", threeBits});
  return specs;
}

INSTANTIATE_TEST_SUITE_P(FullVariants, Preset, testing::ValuesIn(variants()), kByName);

TEST(Presets, TheReferenceKnowsEveryOne) {
  std::istringstream lines(support::run({"kvx-gen", "--list"}).output);
  std::set<std::string> listed, known;
  for (std::string name, rest; lines >> name && std::getline(lines, rest);) listed.insert(name);
  for (const auto& [name, layouts] : reference::presets()) known.insert(name);
  for (const auto& [name, policy] : reference::policies()) known.insert(name);
  EXPECT_EQ(listed, known);
}

}  // namespace
}  // namespace kvx::conformance
