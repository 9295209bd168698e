// kvx-tune's flags.
#pragma once

#include <CLI/CLI.hpp>
#include <format>
#include <optional>
#include <string>
#include <vector>

#include "support/flags.h"
#include "support/numbers.h"
#include "tools/layer_flags.h"
#include "tools/measure_flags.h"

namespace kvx::autotune {

struct Shard {
  uint32_t index = 0;
  uint32_t count = 1;

  static Shard parse(const std::string& text) {
    refuseComma(text);
    if (const size_t slash = text.find('/'); slash != std::string::npos) {
      const Shard shard{parseNumber<uint32_t>(text.substr(0, slash)),
                        parseNumber<uint32_t>(text.substr(slash + 1))};
      if (shard.index < shard.count) return shard;
    }
    refuseText(text, "is not I/N, with I from 0 to N - 1");
  }
};

// The likeliest first, in case time runs out.
inline std::vector<Workload> defaultStepWorkloads() {
  std::vector<Workload> grid;
  for (const uint32_t context : {8192, 32768, 1024, 131072}) {
    for (const uint32_t batch : {1, 4, 16, 64}) grid.push_back({batch, context});
  }
  return grid;
}

struct TuneFlags : tools::LayerFlags {
  static constexpr double kMaxSeconds = 1e6;
  static constexpr double kPatience = 20;
  static constexpr double kCpuPatience = 120;

  MeasureFlags measure;
  std::optional<double> budget;
  std::optional<double> patience;
  std::optional<std::string> database;
  std::string lock;
  std::vector<std::string> schedules;
  std::string kernel = "step";
  Shard shard;
  bool noEmit = false;
  bool skipOversized = false;
  bool exhaustive = false;
  bool fresh = false;
  bool json = false;
  bool verbose = false;

  void declare(CLI::App& app) {
    LayerFlags::declare(app, "Tune only this layer's layout; default: every layout");
    measure.declare(app, "batches of 1 to 64 and contexts of 1024 to 131072");
    app.add_option("--kernel", kernel,
                   "What to tune; for append and score the workloads are prompts")
        ->check(CLI::IsMember({"step", "append", "score"}))
        ->capture_default_str();
    const CLI::Validator seconds = CLI::Range(0.001, kMaxSeconds).description("");
    app.add_option("--budget", budget, "Seconds to take, compiling included; default: no limit")
        ->check(seconds);
    auto* db =
        app.add_option("--db", database, "Also take entries from this database, and add to it")
            ->type_name("FILE")
            ->check(tools::notEmpty);
    app.add_flag("--no-emit", noEmit, "Only add to --db, and leave the library as it is")
        ->needs(db);
    app.add_flag("--skip-oversized", skipOversized,
                 "Skip a --workload that does not fit the device, as the default ones are");
    app.add_option("--lock", lock,
                   "Tuners that name the same file can share a device: they time in turn")
        ->type_name("FILE")
        ->check(tools::notEmpty);
    app.add_flag("--exhaustive", exhaustive, "Time every schedule in full, and drop none early");
    app.add_option("--schedule", schedules, "Try only these schedules; may be repeated")
        ->allow_extra_args(false);
    addParsedFlag(
        app, "--shard", [this](const std::string& text) { shard = Shard::parse(text); },
        "Take every Nth workload, from the Ith; I counts from 0")
        ->type_name("I/N");
    app.add_option("--timeout", patience,
                   std::format("Seconds without progress after which a candidate counts as hung; "
                               "default: {}, or {} on a CPU",
                               kPatience, kCpuPatience))
        ->check(seconds);
    app.add_flag("--fresh", fresh, "Do not resume a run that was cut short");
    auto* jsonFlag = app.add_flag("--json", json, "Print every trial as JSON");
    app.add_flag("--verbose", verbose, "Print every trial")->excludes(jsonFlag);
    const auto printWorkloads = [] {
      for (const Workload& workload : defaultStepWorkloads()) std::cout << workload.text() << '\n';
      throw CLI::Success();
    };
    app.add_flag_callback("--default-workloads", printWorkloads,
                          "Print the step's default workloads for a GPU, and tune nothing")
        ->trigger_on_parse();
    app.footer("Also: kvx-tune merge|prune|show|report, each with its own --help.");
  }

  [[nodiscard]] bool needsEveryWorkload() const {
    return measure.namesWorkloads() && !skipOversized;
  }
  [[nodiscard]] double patienceOn(bool isCpu) const {
    return patience.value_or(isCpu ? kCpuPatience : kPatience);
  }
};

}  // namespace kvx::autotune
