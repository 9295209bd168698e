#include "tools/run/trace.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <string>
#include <string_view>

#include "support/float16.h"
#include "support/safetensors.h"
#include "support/terminal.h"

namespace kvx::tools {
namespace {

void checkShape(const SafetensorsReader& file, const std::string& name, uint32_t heads,
                uint32_t dim) {
  const auto& shape = file.shape(name);
  if (shape.size() != 3) {
    file.fail(std::format("{} has {}, and needs 3: tokens, heads, head dim", name,
                          counted(shape.size(), "dimension")));
  }
  if (shape[1] != heads) {
    file.fail(
        std::format("{} has {}, the library expects {}", name, counted(shape[1], "head"), heads));
  }
  if (shape[2] != dim) {
    file.fail(std::format("{} has head dim {}, the library expects {}", name, shape[2], dim));
  }
  if (const uint64_t tokens = file.shape("q")[0]; shape[0] != tokens) {
    file.fail(std::format("{} has {}, but q has {}", name, counted(shape[0], "token"), tokens));
  }
}

std::vector<float> readRounded(SafetensorsReader& file, const std::string& name, DLDataType type) {
  std::vector<float> values = widen(narrow(file.floats(name), type), type);
  const auto bad = std::ranges::find_if(values, [](float x) { return !std::isfinite(x); });
  if (bad != values.end()) {
    const uint64_t token = (bad - values.begin()) / (values.size() / file.shape(name)[0]);
    file.fail(std::format("{} has a value at token {} that is not finite in {}", name, token,
                          nameOfType(type)));
  }
  return values;
}

std::vector<float> readSinks(SafetensorsReader& file, uint32_t heads, bool wanted) {
  if (!wanted) {
    if (file.has("sinks")) file.fail("there is a tensor sinks, but the layer has no sink logits");
    return {};
  }
  if (file.shape("sinks") != std::vector<uint64_t>{heads}) {
    file.fail(std::format("sinks needs the shape [{}]: a logit for each query head", heads));
  }
  std::vector<float> sinks = file.floats("sinks");
  if (!std::ranges::all_of(sinks, [](float x) { return std::isfinite(x); })) {
    file.fail("sinks has a value that is not finite");
  }
  return sinks;
}

// Only a policy that keeps them has a use for them.
std::vector<float> readHints(SafetensorsReader& file, uint64_t tokens, const char* signals) {
  if (!file.has("hints") || signals == nullptr ||
      std::string_view(signals).find("hint") == std::string_view::npos) {
    return {};
  }
  if (file.shape("hints") != std::vector{tokens}) {
    file.fail(std::format("hints needs the shape [{}]: a number for each token", tokens));
  }
  return file.floats("hints");
}

}  // namespace

Trace readTrace(const std::filesystem::path& path, const kvx_library_info& model,
                const kvx_layer_info& layer) {
  SafetensorsReader file(path);
  checkShape(file, "q", model.q_heads, model.query_dim);
  checkShape(file, "k", model.kv_heads, model.key_dim);
  checkShape(file, "v", model.kv_heads, model.value_dim);
  const uint64_t tokens = file.shape("q")[0];
  if (tokens == 0 || tokens > Trace::kMaxTokens) {
    file.fail(std::format("q has {} tokens; a trace has 1 to {}", tokens, Trace::kMaxTokens));
  }
  return {.tokens = static_cast<uint32_t>(tokens),
          .q = readRounded(file, "q", model.dtype),
          .k = readRounded(file, "k", model.dtype),
          .v = readRounded(file, "v", model.dtype),
          .sinks = readSinks(file, model.q_heads, layer.has_sinks != 0),
          .hints = readHints(file, tokens, model.signals)};
}

}  // namespace kvx::tools
