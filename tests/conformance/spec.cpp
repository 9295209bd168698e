#include "tests/conformance/spec.h"

#include <unistd.h>

#include <bit>
#include <format>
#include <numeric>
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
  if (const auto [size, stride, isSigned] = layout.rotation; size) {
    const std::string shape =
        std::has_single_bit<unsigned>(size) ? std::format("{}, stride {}", size, stride) : "D";
    text += std::format(" rotation hadamard<{}{}>", shape, isSigned ? ", signed" : "");
  }
  if (layout.meanTokens) text += std::format(" mean {}", layout.meanTokens);
  return text;
}

std::string textOf(const Layer& layer, const char* indent) {
  return std::format("{0}kvx.keys {1}\n{0}kvx.values {2}\n", indent, textOf(layer.keys),
                     textOf(layer.values));
}

std::string attentionOf(const Layer& layer) {
  std::string text =
      std::format("{} {} softcap {:.9e}", layer.isChunked ? "chunk" : "sliding_window",
                  layer.window, layer.softcap);
  return layer.scale != 0 ? text + std::format(" scale {:.9e}", layer.scale) : text;
}

std::string headsOf(const Model& model) {
  return std::format(" q_heads {} kv_heads {} head_dim {} value_dim {}{}", model.qHeads,
                     model.kvHeads, model.keyDim, model.outDim(), model.sinks ? " sinks" : "");
}

std::set<std::string> clausesOf(const Policy& policy) {
  constexpr std::array kScopes = {"each_head", "shared_budget", "each_layer", "all_layers"};
  constexpr std::array kPoolings = {"none", "average", "maximum"};
  const auto amount = [](int tokens, double ratio) {
    return tokens < 0 ? std::format("{}", ratio) : std::format("{} tokens", tokens);
  };
  const Budget& budget = policy.budget;
  std::string pool = std::string("pool ") + kPoolings.at(static_cast<int>(policy.pooling));
  if (policy.pooling != reference::Pooling::None) pool += std::format("<{}>", policy.poolSize);
  return {"heavy " + amount(budget.heavyTokens, budget.heavyRatio),
          "recent " + amount(budget.recentTokens, budget.recentRatio),
          std::format("pin_first {}", budget.pinFirst),
          std::format("slack {}", budget.slack),
          std::format("min_length {}", budget.minLength),
          std::format("pyramid {}", policy.pyramid),
          policy.always ? "at every_step" : "at prefill",
          std::format("scope {}", kScopes.at(static_cast<int>(policy.scope))),
          std::format("sure {}", policy.sureShare),
          std::format("window {}", policy.observedQueries),
          std::format("every {}", policy.every),
          std::format("decay {}", policy.decay),
          pool,
          policy.hasThreshold ? std::format("threshold {}", budget.threshold) : "",
          policy.simulates ? "simulate" : ""};
}

// Leaves the defaults unsaid, so that they are tested too.
std::string evictLineOf(const Policy& policy) {
  const std::set<std::string> defaults = clausesOf(
      policy.definition.empty() ? reference::policies().at(policy.name) : Policy{.always = true});
  std::string line = "  kvx.evict @" + policy.name;
  for (const std::string& clause : clausesOf(policy)) {
    if (!defaults.contains(clause)) line += " " + clause;
  }
  return line + "\n";
}

std::string textOf(const Spec& spec) {
  if (!spec.preset.empty()) return "";
  std::set<std::string> formats;
  for (const Layer& layer : spec.layers) {
    for (const Layout& layout : {layer.keys, layer.values}) {
      if (layout.format) formats.insert(layout.format->definition);
    }
  }
  std::string text = spec.policy ? spec.policy->definition : "";
  for (const std::string& format : formats) text += format;
  text += "kvx.cache @tested {\n" + textOf(spec.layers.front(), "  ");
  if (const int exact = spec.layers.front().keys.exactFirst)
    text += std::format("  kvx.exact first {}\n", exact);
  if (spec.policy) text += evictLineOf(*spec.policy);
  for (int first = 0; first < spec.period - 1; ++first) {
    text +=
        std::format("  kvx.layers {} to -1 step {} {{ kvx.attention none }}\n", first, spec.period);
  }
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    text += std::format("  kvx.layers {} {{\n{}    kvx.attention {}{}\n  }}\n", spec.numberOf(i),
                        i ? textOf(spec.layers[i], "    ") : "", attentionOf(spec.layers[i]),
                        spec.unlike.empty() ? "" : headsOf(spec.modelOf(i)));
  }
  return text + "}\n";
}

// What the device would take for this model, if the library had every path.
std::string targetFor(const Model& model) {
  const bool lacksBf16 =
      environment.target == "vulkan-matrix" && model.type == Type::BF16 && !matricesTakeBf16();
  return lacksBf16 ? "vulkan-packed" : environment.target;
}

std::vector<std::string> flagsOf(const Spec& spec) {
  const Model& model = spec.model;
  std::vector<std::string> flags;
  const auto add = [&](const char* flag, const auto& value) {
    flags.push_back(std::format("--{}={}", flag, value));
  };
  if (!spec.preset.empty()) {
    add("preset", spec.preset);
    const std::string policy = spec.policy ? spec.policy->name : "none";
    if (policy != spec.preset) add("policy", policy);
  }
  add("layers", spec.layers.size() * spec.period);
  if (spec.unlike.empty()) {
    add("q-heads", model.qHeads);
    add("kv-heads", model.kvHeads);
    add("head-dim", model.keyDim);
    if (model.valueDim) add("value-dim", model.valueDim);
    if (model.sinks) flags.emplace_back("--sinks");
  }
  if (model.latent) flags.emplace_back("--latent");
  add("dtype", nameOf(model.type));
  if (spec.paged) flags.emplace_back("--paged");
  add("target", targetFor(model));
  kvx_device_info info{.struct_size = sizeof info};
  must(kvx_device_get_info(device(), &info));
  // This lavapipe has a fault, which kvx-gen works around if it is told of the device.
  if (std::string_view(info.name).ends_with("512 bits)")) add("for-device", environment.deviceId);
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

bool matricesTakeBf16() {
  static const bool kTakes = [] {
    const support::Finished listed =
        support::run({"kvx-gen", "--devices", "--for-device", environment.deviceId});
    if (listed.status != 0) stop(listed.errors);
    return listed.output.find("not for bf16") == std::string::npos;
  }();
  return kTakes;
}

Spec preset(const std::string& name, const Model& model) {
  const auto& [keys, values] = reference::presets().at(name);
  Layer layer{forHead(keys, model.keyDim), forHead(values, model.outDim())};
  if (model.latent && layer.keys.meanTokens != keys.meanTokens) layer.keys.meanTokens = 32;
  return {{layer}, model, name};
}

Layer kivi(int bits, int residual) {
  Layer layer = preset("kivi").layers.front();
  layer.keys.bits = layer.values.bits = bits;
  layer.keys.residual.tokens = layer.values.residual.tokens = residual;
  return layer;
}

Spec evicting(Spec spec, const std::string& policy) {
  spec.policy = reference::policies().at(policy);
  return spec;
}

std::string describe(const Spec& spec) {
  std::string text = textOf(spec) + (spec.preset.empty() ? "// kvx-gen THIS.mlir" : "kvx-gen");
  for (const std::string& flag : flagsOf(spec)) text += " " + flag;
  return text + "\n";
}

support::Finished runGenerator(const Spec& spec, const std::vector<std::string>& flags) {
  std::vector<std::string> command = flagsOf(spec);
  command.insert(command.begin(), "kvx-gen");
  command.insert(command.end(), flags.begin(), flags.end());
  if (const std::string text = textOf(spec); !text.empty()) {
    const auto write = [&](const fs::path& draft) { support::writeFile(draft / "in.mlir", text); };
    command.push_back(support::cached(environment.libraries, text, write) / "in.mlir");
  }
  return support::run(command);
}

std::string generate(const Spec& spec, const std::vector<std::string>& flags) {
  const support::Finished finished = runGenerator(spec, flags);
  if (finished.status != 0) {
    stop(std::format("kvx-gen ended with status {}:\n{}{}", finished.status, finished.errors,
                     describe(spec)));
  }
  return finished.output;
}

std::vector<std::string> schedulesOf(const Spec& spec) {
  std::istringstream lines(generate(spec, {"--emit=schedules"}));
  std::vector<std::string> schedules;
  for (std::string line; std::getline(lines, line);) schedules.push_back(line);
  if (schedules.empty()) stop("kvx-gen lists no schedule");
  return schedules;
}

std::vector<std::string> schedulesOf(const Spec& spec, const std::string& method) {
  std::vector<std::string> schedules = schedulesOf(spec);
  // No target offers it. Through it the emulator runs the kernels of Vulkan's subgroup path.
  if (method == "plain") {
    // On tensor cores it cannot record the attention that such a policy sums.
    if (spec.policy && spec.policy->always &&
        spec.policy->reads.contains(reference::Signal::Attention))
      return {};
    return {"warps=4,stages=1,queries=4,blocks=2,method=plain"};
  }
  // It is offered only for wide heads, but works on any whose tiles its warps divide.
  if (method == "channels" && environment.isCuda()) {
    int warps = 12;
    for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
      warps = std::gcd(warps, (spec.modelOf(layer).outDim() + 15) / 16);
    }
    const auto withStages = [&](int stages) {
      return std::format("warps={},stages={},queries=16,blocks=1,method=channels",
                         warps % 4 == 0 ? 4 : std::min(warps, 3), stages);
    };
    const support::Finished tried =
        runGenerator(spec, {"--schedule=" + withStages(2), "--emit=ir", "--kernel=step"});
    const bool pagesAreTooLarge = tried.errors.find("bytes of shared memory") != std::string::npos;
    return {withStages(pagesAreTooLarge ? 1 : 2)};
  }
  std::erase_if(schedules, [&](const std::string& s) {
    const std::size_t named = s.find("method=");
    return (named == std::string::npos ? "method=codes" : s.substr(named)) != "method=" + method;
  });
  return schedules;
}

std::shared_ptr<kvx_library> libraryFor(const Spec& spec) {
  // Compiling is most of a run. The tests of kivi, and of schedules, are about the other schedules.
  const bool oneWillDo = spec.layers.size() == 1 && spec.preset != "kivi" && !environment.onCpu;
  const auto make = [&](const fs::path& draft) {
    Spec compiled = spec;
    if (spec.schedules.empty() && !environment.method.empty()) {
      // Specs that differ take different sizes of query tile.
      const std::vector<std::string> all = schedulesOf(spec, environment.method);
      if (!all.empty()) compiled.schedules = {all[describe(spec).size() % all.size()]};
    } else if (spec.schedules.empty() && oneWillDo) {
      compiled.schedules = {schedulesOf(spec).front()};
    }
    generate(compiled, {"-o", draft / "library"});
  };
  const std::string key =
      toolsKey() + describe(spec) + environment.method + (oneWillDo ? "one schedule" : "");
  const fs::path folder = support::cached(environment.libraries, key, make);
  kvx_library* library = nullptr;
  must(kvx_library_load((folder / "library").c_str(), nullptr, &library));
  return {library, kvx_library_release};
}

}  // namespace kvx::conformance
