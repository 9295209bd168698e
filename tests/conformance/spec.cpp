#include "tests/conformance/spec.h"

#include <unistd.h>

#include <format>
#include <set>
#include <sstream>

#include "tests/conformance/environment.h"
#include "tests/reference/presets.h"
#include "tests/support/process.h"

namespace kvx::conformance {
namespace {

namespace fs = std::filesystem;

std::string textOf(const Layout& layout) {
  if (!layout.format) return "none";
  std::string text = std::format("@{} bits {}", layout.format->name, layout.bits);
  if (layout.format->parameters) {
    const bool wholeRow = layout.groupChannels == reference::kWholeRow;
    text += std::format(" group {}x{}", layout.groupTokens,
                        wholeRow ? "D" : std::to_string(layout.groupChannels));
  }
  if (const auto [block, tokens] = layout.residual; tokens) {
    text += std::format(" residual {}<{}>", block ? "block" : "sliding", tokens);
  }
  if (const auto [size, stride] = layout.rotation; size) {
    text += std::format(" rotation hadamard<{}, stride {}>", size, stride);
  }
  return text;
}

std::string textOf(const Layer& layer, const char* indent) {
  return std::format("{0}kvx.keys {1}\n{0}kvx.values {2}\n", indent, textOf(layer.keys),
                     textOf(layer.values));
}

std::string attentionOf(const Layer& layer) {
  std::string text = std::format("window {} softcap {:.9e}", layer.window, layer.softcap);
  return layer.scale != 0 ? text + std::format(" scale {:.9e}", layer.scale) : text;
}

std::string textOf(const Spec& spec) {
  if (!spec.preset.empty()) return "";
  std::set<std::string> formats;
  for (const Layer& layer : spec.layers) {
    for (const Layout& layout : {layer.keys, layer.values}) {
      if (layout.format) formats.insert(layout.format->definition);
    }
  }
  std::string text;
  for (const std::string& format : formats) text += format;
  text += "kvx.cache @tested {\n" + textOf(spec.layers.front(), "  ");
  for (std::size_t i = 0; i < spec.layers.size(); ++i) {
    text += std::format("  kvx.layers {} {{\n{}    kvx.attention {}\n  }}\n", i,
                        i ? textOf(spec.layers[i], "    ") : "", attentionOf(spec.layers[i]));
  }
  return text + "}\n";
}

std::vector<std::string> flagsOf(const Spec& spec) {
  const Model& model = spec.model;
  std::vector<std::string> flags;
  const auto add = [&](const char* flag, const auto& value) {
    flags.push_back(std::format("--{}={}", flag, value));
  };
  if (!spec.preset.empty()) {
    add("preset", spec.preset);
    add("policy", "none");
  }
  add("layers", spec.layers.size());
  add("q-heads", model.qHeads);
  add("kv-heads", model.kvHeads);
  add("head-dim", model.keyDim);
  if (model.valueDim) add("value-dim", model.valueDim);
  add("dtype", nameOf(model.type));
  if (model.sinks) flags.emplace_back("--sinks");
  add("target", environment.target);
  for (const std::string& schedule : spec.schedules) add("schedule", schedule);
  return flags;
}

fs::path findGenerator() {
  const char* path = std::getenv("PATH");
  std::istringstream folders(path ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    fs::path candidate = fs::path(folder) / "kvx-gen";
    if (access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  stop("kvx-gen is not on PATH");
}

// Whatever decides a library besides its spec and flags.
const std::string& toolsKey() {
  static const std::string kKey = [] {
    const char* nvrtc = std::getenv("KVX_NVRTC");
    return std::format("{} {}\n", std::hash<std::string>{}(support::readFile(findGenerator())),
                       nvrtc ? nvrtc : "");
  }();
  return kKey;
}

}  // namespace

Spec preset(const std::string& name, const Model& model) {
  const auto& [keys, values] = reference::presets().at(name);
  return {{{keys, values}}, model, name};
}

Layer kivi(int bits, int residual) {
  Layer layer = preset("kivi").layers.front();
  layer.keys.bits = layer.values.bits = bits;
  layer.keys.residual.tokens = layer.values.residual.tokens = residual;
  return layer;
}

std::string describe(const Spec& spec) {
  std::string text = textOf(spec) + (spec.preset.empty() ? "// kvx-gen THIS.mlir" : "kvx-gen");
  for (const std::string& flag : flagsOf(spec)) text += " " + flag;
  return text + "\n";
}

std::string generate(const Spec& spec, const std::vector<std::string>& flags) {
  std::vector<std::string> command = flagsOf(spec);
  command.insert(command.begin(), "kvx-gen");
  command.insert(command.end(), flags.begin(), flags.end());
  if (const std::string text = textOf(spec); !text.empty()) {
    const auto write = [&](const fs::path& draft) { support::writeFile(draft / "in.mlir", text); };
    command.push_back(support::cached(environment.libraries, text, write) / "in.mlir");
  }
  const support::Finished finished = support::run(command);
  if (finished.status != 0) {
    stop(std::format("kvx-gen ended with status {}:\n{}{}", finished.status, finished.errors,
                     describe(spec)));
  }
  return finished.output;
}

std::shared_ptr<kvx_library> libraryFor(const Spec& spec) {
  const fs::path folder =
      support::cached(environment.libraries, toolsKey() + describe(spec),
                      [&](const fs::path& draft) { generate(spec, {"-o", draft / "library"}); });
  kvx_library* library = nullptr;
  must(kvx_library_load((folder / "library").c_str(), nullptr, &library));
  return {library, kvx_library_release};
}

}  // namespace kvx::conformance
