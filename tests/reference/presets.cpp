#include "tests/reference/presets.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

namespace kvx::reference {
namespace {

// KIVI rounds each operation to fp16, unless the model is bf16 or the range overflows.
float asKivi(const Group& group, float x) {
  const bool fits = std::isfinite(roundTo(Type::F16, group.max - group.min));
  return group.model == Type::F16 && fits ? roundTo(Type::F16, x) : x;
}

float inverse(float d) { return d == 0 ? 0 : 1 / d; }

Parameters overTheRange(const Group& g) { return {(g.max - g.min) / g.top(), g.min}; }

float rootMeanSquare(const Group& g) {
  const float absmax = std::abs(g.peak), unit = 1 / std::max(absmax, 1e-30F);
  const float squares = g.sum([&](float x) { return (x * unit) * (x * unit); });
  return std::sqrt(squares / static_cast<float>(g.values.cells.size())) * absmax;
}

Parameters normalStep(const Group& g) {
  constexpr std::array kSteps = {1.596F, 0.996F, 0.586F, 0.335F, 0.188F, 0.104F, 0.057F, 0.031F};
  return {rootMeanSquare(g) * kSteps.at(g.bits - 1)};
}

float inSteps(float x, const Parameters& p, const Group& = {}) {
  return x * (1 / std::max(p.scale, 1e-30F));
}

float squaresOver(const Parameters& p, const Group& g, const std::function<float(float)>& term) {
  return g.sum([&](float x) { return inSteps(x, p) * inSteps(x, p); }) /
         std::max(g.sum(term), 1e-30F);
}

Parameters keepingNorm(const Parameters& p, const Group& g, const Format::LevelOf& level) {
  return {p.scale * std::sqrt(squaresOver(p, g, [&](float x) { return level(x) * level(x); }))};
}

Parameters unbiased(const Parameters& p, const Group& g, const Format::LevelOf& level) {
  return {p.scale * squaresOver(p, g, [&](float x) { return inSteps(x, p) * level(x); })};
}

Parameters weightedLeastSquares(const Parameters& p, const Group& g, const Format::LevelOf& level) {
  if (p.scale == 0 || std::abs(p.scale) > 1e6F) return p;
  return {g.sum([&](float x) { return x * x * level(x) * x; }) /
          g.sum([&](float x) { return x * x * level(x) * level(x); })};
}

std::vector<Format> allFormats() {
  using P = const Parameters&;
  using G = const Group&;
  return {
      {.name = "min_max",
       .parameters =
           [](G g) { return Parameters{asKivi(g, asKivi(g, g.max - g.min) / g.top()), g.min}; },
       .encode = [](float x, P p,
                    G g) { return std::rint(asKivi(g, asKivi(g, x - g.min) / p.scale)); }},
      {.name = "min_max_f32",
       .scaleType = Type::F32,
       .offsetType = Type::F32,
       .parameters = overTheRange,
       .encode = [](float x, P p, G g) { return std::rint((x - g.min) / p.scale); }},
      {.name = "symmetric_f32",
       .levels = Levels::Centered,
       .scaleType = Type::F32,
       .parameters =
           [](G g) { return Parameters{std::max(std::abs(g.peak), 1e-8F) / (g.center() - 1)}; },
       .encode = [](float x, P p, G g) { return std::rint(x / p.scale) + g.center(); }},
      {.name = "ggml_absmax",
       .levels = Levels::Centered,
       .scaleType = Type::F16,
       .parameters = [](G g) { return Parameters{std::abs(g.peak) / (g.center() - 1)}; },
       .encode = [](float x, P p, G g) { return std::round(x * inverse(p.scale)) + g.center(); }},
      {.name = "ggml_peak",
       .levels = Levels::Centered,
       .scaleType = Type::F16,
       .parameters = [](G g) { return Parameters{g.peak / -g.center()}; },
       .encode = [](float x, P p, G g) { return x * inverse(p.scale) + (g.center() + 0.5F); }},
      {.name = "ggml_min_max",
       .scaleType = Type::F16,
       .offsetType = Type::F16,
       .parameters = overTheRange,
       .encode = [](float x, P p, G g) { return (x - g.min) * inverse(p.scale) + 0.5F; }},
      {.name = "e5m2_truncated",
       .levels = Levels::E5M2,
       .encode =
           [](float x, P, G) {
             return fromBits(Type::F16, toBits(Type::F16, saturateTo(Type::F16, x)) & 0xff00);
           }},
      {.name = "absmax",
       .levels = Levels::Centered,
       .parameters = [](G g) { return Parameters{std::abs(g.peak) / g.center()}; },
       .encode = [](float x, P,
                    G g) { return std::rint(g.center() * x / std::abs(g.peak) + g.center()); }},
      {.name = "e4m3_absmax",
       .levels = Levels::E4M3,
       .parameters = [](G g) { return Parameters{std::abs(g.peak) / 448}; },
       .encode = [](float x, P p, G) { return x / p.scale; }},
      {.name = "nf4",
       .levels = Levels::Table,
       .table = {-1.0F, -0.6961928009986877F, -0.5250730514526367F, -0.39491748809814453F,
                 -0.28444138169288635F, -0.18477343022823334F, -0.09105003625154495F, 0.0F,
                 0.07958029955625534F, 0.16093020141124725F, 0.24611230194568634F,
                 0.33791524171829224F, 0.44070982933044434F, 0.5626170039176941F,
                 0.7229568362236023F, 1.0F},
       .parameters = [](G g) { return Parameters{std::abs(g.peak)}; },
       .encode = [](float x, P p, G) { return x / p.scale; }},
      {.name = "nvfp4",
       .levels = Levels::E2M1,
       .scaleType = Type::E4M3,
       .parameters =
           [](G g) { return Parameters{roundTo(Type::E4M3, std::abs(g.peak) * (1 / 6.0F))}; },
       .encode = [](float x, P p, G) { return x * inverse(p.scale); }},
      {.name = "mxfp4",
       .levels = Levels::E2M1,
       .scaleType = Type::E8M0,
       .parameters = [](G g) { return Parameters{roundTo(Type::E8M0, std::abs(g.peak) / 6)}; },
       .encode = [](float x, P p, G) { return x / p.scale; }},
      {.name = "iq4_nl",
       .levels = Levels::Table,
       .table = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
       .tiesUp = true,
       .scaleType = Type::F16,
       .parameters = [](G g) { return Parameters{std::abs(g.peak) < 1e-15F ? 0 : g.peak / -127}; },
       .encode = [](float x, P p, G) { return x * inverse(p.scale); },
       .refit = weightedLeastSquares},
      {.name = "midrise_absmax",
       .levels = Levels::Symmetric,
       .scaleType = Type::F16,
       .parameters = [](G g) { return Parameters{std::abs(g.peak) / g.center()}; },
       .encode = [](float x, P p, G) { return p.scale == 0 ? x : x / p.scale; }},
      {.name = "lloyd_max",  // at 4 bits
       .levels = Levels::Table,
       .table = {-2.7309222F, -2.0684471F, -1.6178818F, -1.2562575F, -0.9424483F, -0.6568799F,
                 -0.3881378F, -0.1284277F, 0.1284277F, 0.3881378F, 0.6568799F, 0.9424483F,
                 1.2562575F, 1.6178818F, 2.0684471F, 2.7309222F},
       .tiesUp = true,
       .scaleType = Type::F16,
       .parameters = [](G g) { return Parameters{rootMeanSquare(g)}; },
       .encode = inSteps,
       .refit = keepingNorm},
      {.name = "min_max_half_up",
       .scaleType = Type::F16,
       .offsetType = Type::F16,
       .parameters = [](G g) { return Parameters{std::max(overTheRange(g).scale, 1e-8F), g.min}; },
       .encode = [](float x, P p, G g) { return (x - g.min) / p.scale + 0.5F; }},
      {.name = "rms_norm_kept",
       .levels = Levels::Symmetric,
       .parameters = normalStep,
       .encode = inSteps,
       .refit = keepingNorm},
      {.name = "rms_unbiased",
       .levels = Levels::Symmetric,
       .parameters = normalStep,
       .encode = inSteps,
       .refit = unbiased},
  };
}

Preset alike(const Layout& layout) { return {layout, layout}; }
Preset ggml(const char* format, int bits) { return alike({shippedFormat(format), bits, 1, 32}); }
Layout house(const char* format, int meanTokens) {
  return {shippedFormat(format), 4,          1, kWholeRow, {.tokens = 128},
          {kForHead, 1, true},   meanTokens, 4};
}
Layout exl2(int bits) { return {shippedFormat("absmax"), bits, 1, 32, {}, {32, 2}}; }

}  // namespace

Layout forHead(Layout layout, int dim) {
  if (layout.rotation.size == kForHead) layout.rotation.size = dim;
  if (layout.meanTokens == kForHead) layout.meanTokens = dim <= 64 ? 128 : dim <= 128 ? 64 : 32;
  return layout;
}

std::shared_ptr<const Format> shippedFormat(const std::string& name) {
  for (const Format& format : allFormats()) {
    if (format.name == name) return std::make_shared<Format>(format);
  }
  throw std::invalid_argument("the reference has no format " + name);
}

const std::map<std::string, Preset>& presets() {
  static const auto kMinMax = shippedFormat("min_max");
  constexpr Residual kBlock = {.block = true, .tokens = 128}, kSliding = {.tokens = 128};
  static const std::map<std::string, Preset> kPresets = {
      {"f16", {}},
      {"kivi", {{kMinMax, 2, 32, 1, kBlock}, {kMinMax, 2, 1, 32, kSliding}}},
      {"minikv", {{kMinMax, 2, 16, 1, kBlock}, {kMinMax, 2, 1, 16, kBlock}}},
      {"kvcachex", alike({shippedFormat("symmetric_f32"), 8, 48, kWholeRow, {.tokens = 96}})},
      {"q8_0", ggml("ggml_absmax", 8)},
      {"q4_0", ggml("ggml_peak", 4)},
      {"q5_0", ggml("ggml_peak", 5)},
      {"q4_1", ggml("ggml_min_max", 4)},
      {"q5_1", ggml("ggml_min_max", 5)},
      {"exl2-8bit", alike({shippedFormat("e5m2_truncated"), 8})},
      {"exl2-q4", alike(exl2(4))},
      {"exl2-q6", {exl2(8), exl2(4)}},
      {"exl2-q8", alike(exl2(8))},
      {"fp8", alike({shippedFormat("e4m3_absmax"), 8})},
      {"nf4", alike({shippedFormat("nf4"), 4, 1, 64})},
      {"nvfp4", alike({shippedFormat("nvfp4"), 4, 1, 16})},
      {"mxfp4", ggml("mxfp4", 4)},
      {"iq4_nl", ggml("iq4_nl", 4)},
      {"exl3", alike({shippedFormat("midrise_absmax"), 4, 1, 32, {}, {32}})},
      {"turboquant",
       {{shippedFormat("lloyd_max"), 4, 1, kWholeRow, {}, {kForHead}},
        {shippedFormat("min_max_half_up"), 4}}},
      {"kvx", {house("rms_norm_kept", kForHead), house("rms_unbiased", 0)}},
  };
  return kPresets;
}

}  // namespace kvx::reference
