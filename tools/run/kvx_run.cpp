// kvx-run: replays a trace through the public C API.
#include <algorithm>
#include <array>
#include <filesystem>
#include <format>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>

#include "runtime/api/handles.h"
#include "support/pending_file.h"
#include "support/safetensors.h"
#include "support/terminal.h"
#include "tools/layer_flags.h"
#include "tools/run/replay.h"
#include "tools/run/trace.h"

namespace kvx::tools {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array kPhaseNames = {"prefill", "decode"};

void writeOutput(const std::string& path, const kvx_library_info& model, uint64_t tokens,
                 const Replay& result) {
  const auto bytes = [](const auto& values) { return std::as_bytes(std::span(values)); };
  writeSafetensors(
      path,
      {{"out", "F32", {tokens, model.q_heads, model.value_dim}, bytes(result.out)},
       {"keys", "F32", {model.kv_heads, tokens, model.key_dim}, bytes(result.keys)},
       {"values", "F32", {model.kv_heads, tokens, model.value_dim}, bytes(result.values)},
       {"kept", "U8", {model.kv_heads, tokens}, bytes(result.kept)}},
      {{"kvx_run_version", "1"}});
}

void printReport(const Json& report) {
  const auto text = [&](const char* key) { return report[key].get<std::string>(); };
  const auto number = [](const Json& value) { return value.get<double>(); };
  std::cout << std::format("device    {} ({})\n", text("device"), text("device_name"))
            << std::format("target    {} ({})\n", text("target"), text("target_reason"))
            << std::format("schedule  {} ({})\n", text("schedule"), text("tuning"));
  if (!report["policy"].is_null()) {
    std::cout << std::format("policy    {} keeps {:.0f} of {} a head\n", text("policy"),
                             number(report["kept"]), counted(report["tokens"], "token"));
  }
  const uint64_t held = report["bytes"].get<uint64_t>() + report["ledger_bytes"].get<uint64_t>();
  const double saving = number(report["bytes_f16"]) / static_cast<double>(held);
  std::cout << std::format("memory    {} ({} in pages), against {} in 16 bits: {:.2f}x {}\n",
                           formatBytes(held), formatBytes(report["page_bytes"]),
                           formatBytes(report["bytes_f16"]), std::max(saving, 1 / saving),
                           saving < 1 ? "more" : "less")
            << std::format("cache     error {:.2e} in keys, {:.2e} in values\n",
                           number(report["key_error"]), number(report["value_error"]));
  for (const char* name : kPhaseNames) {
    const Json& phase = report[name];
    if (phase.is_null()) continue;
    std::cout << std::format("{:<9} {} in {}, {:.1f} us a step, output error {:.2e}", name,
                             counted(phase["tokens"], "token"), counted(phase["steps"], "step"),
                             number(phase["step_us"]), number(phase["error"]));
    if (phase["compared_tokens"] != phase["tokens"]) {
      std::cout << " over " << counted(phase["compared_tokens"], "sampled token");
    }
    std::cout << '\n';
  }
}

class RunCommand {
 public:
  void declare(CLI::App& app) {
    flags_.declare(app);
    app.add_option("--input", input_,
                   "A safetensors file with q, k and v, and perhaps sinks and hints")
        ->required();
    app.add_option("--output", output_, "Write out, keys, values and kept to this file")
        ->check(notEmpty);
    app.add_option("--prefill", prefill_, "Tokens in the first step; default: all")
        ->check(CLI::Range(0U, Trace::kMaxTokens));
    app.add_option("--chunk", chunk_, "Tokens in each later step")
        ->check(CLI::Range(1U, Trace::kMaxTokens))
        ->capture_default_str();
    app.add_flag("--json", json_, "Print the report as JSON");
  }

  void run() const {
    const client::LibraryHandle library = flags_.load();
    const uint32_t number = flags_.layerIn(library.get());
    const kvx_library_info model = client::modelAt(library.get(), number);
    const kvx_layer_info layer = client::infoOf(library.get(), number);
    const Trace trace = readTrace(input_, model, layer);
    const std::vector<Phase> phases = phasesOf(trace);
    if (output_ && std::filesystem::exists(*output_) &&
        std::filesystem::equivalent(input_, *output_)) {
      throw CLI::ValidationError("--output", *output_ + " is the input");
    }
    if (output_) PendingFile::probe(*output_);

    const client::DeviceHandle device = client::openDevice(flags_.device, library.get());
    const Replay result = replay(library.get(), device.get(), number, trace, phases);
    if (output_) writeOutput(*output_, model, trace.tokens, result);

    const kvx_device_info where = client::infoOf(device.get());
    Json report = {
        {"version", 1},
        {"device", where.id},
        {"device_name", where.name},
        {"target", result.target},
        {"target_reason", result.targetReason},
        {"schedule", result.schedule},
        {"tuning", client::nameOf(result.tuning)},
        {"tokens", trace.tokens},
        {"policy", model.policy != nullptr ? Json(model.policy) : Json()},
        {"kept", static_cast<double>(std::ranges::count(result.kept, 1)) / model.kv_heads},
        {"bytes", result.pageBytes + result.ringBytes},
        {"page_bytes", result.pageBytes},
        {"ring_bytes", result.ringBytes},
        {"ledger_bytes", result.ledgerBytes},
        {"bytes_f16", (trace.k.size() + trace.v.size()) * sizeof(uint16_t)},
        {"key_error", cacheError(result.keys, trace.k, result.kept, model.kv_heads)},
        {"value_error", cacheError(result.values, trace.v, result.kept, model.kv_heads)}};
    for (size_t i = 0; i < phases.size(); ++i) {
      Json& entry = report[kPhaseNames.at(i)];
      if (phases[i].tokens() == 0) continue;
      const OutputError error = outputError(model, layer, trace, result, phases[i]);
      entry = {{"tokens", phases[i].tokens()},
               {"steps", phases[i].steps()},
               {"step_us", result.microseconds[i] / phases[i].steps()},
               {"error", error.relative},
               {"compared_tokens", error.comparedTokens}};
    }
    if (json_) {
      std::cout << report.dump(2) << '\n';
    } else {
      printReport(report);
    }
  }

 private:
  [[nodiscard]] std::vector<Phase> phasesOf(const Trace& trace) const {
    const uint32_t prefill = prefill_.value_or(trace.tokens);
    if (prefill > trace.tokens) {
      throw CLI::ValidationError("--prefill", std::format("{} is more than the trace's {}", prefill,
                                                          counted(trace.tokens, "token")));
    }
    return {{.begin = 0, .end = prefill, .chunk = prefill},
            {.begin = prefill, .end = trace.tokens, .chunk = chunk_}};
  }

  LayerFlags flags_;
  std::string input_;
  std::optional<std::string> output_;
  std::optional<uint32_t> prefill_;
  uint32_t chunk_ = 1;
  bool json_ = false;
};

}  // namespace
}  // namespace kvx::tools

int main(int argc, char** argv) {
  return kvx::runCommand<kvx::tools::RunCommand>(
      "kvx-run", "Replays one layer of one sequence, and prints its error, memory and time.", argc,
      argv);
}
