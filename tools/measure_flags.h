// The flags that kvx-bench and kvx-tune share: what to measure, and how thoroughly.
#pragma once

#include <CLI/CLI.hpp>
#include <format>
#include <iostream>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "autotune/measure/timing.h"
#include "autotune/measure/workload.h"
#include "support/flags.h"
#include "support/numbers.h"
#include "support/terminal.h"

namespace kvx::autotune {

class MeasureFlags {
 public:
  void declare(CLI::App& app, const std::string& usualWorkloads) {
    addParsedFlag(
        app, "--workload", [this](const std::string& list) { addWorkloads(list); },
        "BATCHxCONTEXT, separated by commas; default: " + usualWorkloads + ", or 1x1024 on a CPU")
        ->type_name("BATCHxCONTEXT,...")
        ->trigger_on_parse();
    app.add_option("--tokens", tokens_, "Tokens that each sequence gets in a step")
        ->check(CLI::Range(1U, Workload::kMaxTokens))
        ->capture_default_str();
    app.add_option("--steps", steps_,
                   std::format("Consecutive steps in a replay; default: up to {}, or {} on a CPU",
                               Effort().steps, kCpuEffort.steps))
        ->check(CLI::Range(1U, Rig::kMaxSteps));
    app.add_option("--replays", replays_,
                   std::format("Timed replays; default: {}, or {} on a CPU", Effort().replays,
                               kCpuEffort.replays))
        ->check(CLI::Range(1U, kMaxReplays));
    app.add_option("--rotate-mb", rotateMegabytes_,
                   std::format("Rotate among copies of the cache that add up to this many MB; "
                               "default: up to {}, or 0 (one copy) on a CPU",
                               Effort().rotateBytes / kMegabyte));
  }

  [[nodiscard]] bool namesWorkloads() const { return !workloads_.empty(); }
  [[nodiscard]] bool namesSteps() const { return steps_.has_value(); }
  [[nodiscard]] bool namesRotation() const { return rotateMegabytes_.has_value(); }
  [[nodiscard]] uint32_t tokens() const { return tokens_; }

  [[nodiscard]] std::vector<Workload> workloads(bool isCpu,
                                                const std::vector<Workload>& usual) const {
    std::vector<Workload> result = workloads_;
    if (result.empty() && isCpu) result = {{.batch = 1, .context = 1024}};
    if (result.empty()) result = usual;
    for (Workload& workload : result) workload.tokens = tokens_;
    return result;
  }

  // Says on standard error when the figures will be those of a CPU.
  [[nodiscard]] Effort effort(const std::string& device, bool isCpu) const {
    Effort result = isCpu ? kCpuEffort : Effort();
    result.steps = steps_.value_or(result.steps);
    result.replays = replays_.value_or(result.replays);
    if (rotateMegabytes_) result.rotateBytes = *rotateMegabytes_ * kMegabyte;
    if (isCpu) {
      std::cerr << std::format(
          "note: {} is a CPU; it is timed over {} a replay, and says nothing of a GPU\n", device,
          counted(result.steps, "step"));
    }
    return result;
  }

 private:
  static constexpr uint32_t kMaxReplays = 1000;
  static constexpr uint64_t kMegabyte = 1'000'000;

  void addWorkloads(const std::string& list) {
    std::istringstream items(list);
    for (std::string item; std::getline(items, item, ',');) {
      if (item.empty()) continue;
      // An item with no x is the rest of a number, as in 1x32,768.
      if (item.find_first_of("xX") == std::string::npos) refuseComma(list);
      workloads_.push_back(Workload::parse(item));
    }
    if (workloads_.empty()) throw std::invalid_argument("is empty");
  }

  std::vector<Workload> workloads_;
  uint32_t tokens_ = 1;
  std::optional<uint32_t> steps_;
  std::optional<uint32_t> replays_;
  std::optional<uint32_t> rotateMegabytes_;
};

}  // namespace kvx::autotune
