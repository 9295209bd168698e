#include "tests/reference/presets.h"

#include <algorithm>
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
  };
}

Preset alike(const Layout& layout) { return {layout, layout}; }
Preset ggml(const char* format, int bits) { return alike({shippedFormat(format), bits, 1, 32}); }
Layout exl2(int bits) { return {shippedFormat("absmax"), bits, 1, 32, {}, {32, 2}}; }

}  // namespace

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
  };
  return kPresets;
}

}  // namespace kvx::reference
