// kvx-bench: times a whole step beside a kernel that only reads as many bytes.
#include <format>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "autotune/measure/host_cost.h"
#include "autotune/measure/rig.h"
#include "autotune/measure/step_kernels.h"
#include "autotune/measure/timing.h"
#include "support/terminal.h"
#include "tools/layer_flags.h"
#include "tools/measure_flags.h"

namespace kvx::autotune {
namespace {

using Json = nlohmann::ordered_json;

Json rowFor(const Rig& rig, const TargetTaken& target) {
  const kvx_device_info device = client::infoOf(rig.device());
  const Workload& workload = rig.workload();
  return {{"version", 1},
          {"device", device.id},
          {"device_name", device.name},
          {"target", target.name},
          {"target_reason", target.reason},
          {"batch", workload.batch},
          {"context", workload.context},
          {"ragged", workload.ragged},
          {"staggered", workload.isStaggered}};
}

class BenchCommand {
 public:
  void declare(CLI::App& app) {
    flags_.declare(app);
    measure_.declare(app, "1x32768,32x8192");
    app.add_flag("--ragged", ragged_, "Lengths that differ a hundredfold, with the same total");
    auto* schedule = app.add_option("--schedule", schedule_,
                                    "Force one of the library's schedules, or time `all` of them");
    app.add_flag("--append", append_,
                 "In place of a step, time storing the prompts beside a 16-bit copy of them")
        ->excludes(schedule, "--tokens", "--steps");
    app.add_flag("--host", host_,
                 "In place of the device's time, give the host's for a plan and a step with no "
                 "graph, and the memory held")
        ->excludes(schedule, "--append", "--replays", "--rotate-mb");
    app.add_flag("--prompt", prompt_,
                 "Under a policy, the context is a prompt that the spec's budget cuts; without "
                 "this it is the tokens kept");
    app.add_flag("--staggered", staggered_,
                 "Under a policy, the sequences began to decode at different steps")
        ->excludes("--append");
    app.add_flag("--json", json_, "Print a list with one object per measurement");
  }

  void run() {
    const client::LibraryHandle library = flags_.load();
    const client::DeviceHandle device = client::openDevice(flags_.device, library.get());
    const bool hasPolicy = client::infoOf(library.get()).policy != nullptr;
    if ((prompt_ || staggered_) && !hasPolicy) {
      throw CLI::ValidationError(prompt_ ? "--prompt" : "--staggered", "the library has no policy");
    }
    if ((append_ || host_) && client::infoOf(library.get()).paged != 0) {
      throw CLI::ValidationError(append_ ? "--append" : "--host", "is not for a paged library");
    }
    const kvx_device_info where = client::infoOf(device.get());
    std::vector<Workload> workloads =
        measure_.workloads(where.is_cpu != 0, {{1, 32768}, {32, 8192}});
    for (Workload& workload : workloads) {
      if (ragged_ && workload.batch == 1) {
        throw CLI::ValidationError("--ragged", workload.text() + " has only one sequence");
      }
      workload.ragged = ragged_;
      workload.isStaggered = staggered_;
      workload.isPrompt = hasPolicy && (prompt_ || append_);
    }

    const Effort effort = measure_.effort(where.id, where.is_cpu != 0);
    target_ = targetTaken(library.get(), device.get());
    if (!json_) {
      std::cout << std::format("device {}, on {}: {}\n", client::describe(device.get()),
                               target_.name, target_.reason);
    }
    for (const Workload& workload : workloads) {
      const Rig rig(library.get(), device.get(), flags_.layerIn(library.get()), workload);
      if (append_) {
        benchAppend(rig, library.get(), effort);
      } else if (host_) {
        benchHost(rig, library.get(), effort);
      } else {
        benchSteps(rig, library.get(), effort);
      }
    }
    if (json_) std::cout << rows_.dump(2) << '\n';
  }

 private:
  [[nodiscard]] std::vector<std::string> schedules(const Rig& rig,
                                                   const kvx_library* library) const {
    if (schedule_ != "all") return {schedule_};
    std::vector<std::string> all;
    const char* target = runtime::scanKernelOf(library, rig.device()).target;
    for (const kvx_abi_kernel* kernel : kernelsOf(library, target, rig.layer())) {
      all.emplace_back(kernel->schedule);
    }
    return all;
  }

  void benchSteps(const Rig& rig, kvx_library* library, const Effort& effort) {
    double readOnly = 0;
    std::optional<double> kept;
    for (const std::string& schedule : schedules(rig, library)) {
      const auto [facts, step] = [&] {
        const Progress progress("timing " + rig.workload().text());
        const Variant variant{.library = library, .schedule = schedule};
        const auto time = [&](auto&& steps) {
          const auto replay = [&](size_t) { return steps.replay(); };
          return std::pair(steps.facts(), timeInTurn(1, effort.replays, 0, replay)[0]);
        };
        if (rig.model().paged != 0) return time(PagedReplays(rig, variant, effort));
        FilledCache filled = rig.fill(variant);
        if (rig.model().policy != nullptr) kept = rig.keptTokens(filled);
        return time(StepReplays(rig, variant, std::move(filled), effort));
      }();
      if (readOnly == 0) readOnly = timeReadOnly(rig, library, facts.bytes, effort).microseconds;
      const double share = readOnly / step.microseconds;
      report(rig,
             {{"tokens", rig.workload().tokens},
              {"kept", kept ? Json(*kept) : Json()},
              {"step_us", step.microseconds},
              {"read_only_us", readOnly},
              {"share", share},
              {"spread", step.spread},
              {"bytes", facts.bytes},
              {"tuning", client::nameOf(facts.tuning)},
              {"schedule", facts.schedule},
              {"steps", effort.steps},
              {"copies", facts.copies}},
             std::format("step {:.1f} us, read only {:.1f} us, share {:.1f}% of {}; {} ({}){}",
                         step.microseconds, readOnly, 100 * share, formatBytes(facts.bytes),
                         facts.schedule, client::nameOf(facts.tuning),
                         kept ? std::format("; {:.0f} tokens kept", *kept) : ""));
    }
  }

  void benchAppend(const Rig& rig, kvx_library* library, const Effort& effort) {
    const AppendTiming timing = [&] {
      const Progress progress("timing " + rig.workload().text());
      return timeAppend(rig, {.library = library}, effort);
    }();
    const double append = timing.append.microseconds;
    const double copy = timing.copy.microseconds;
    report(rig,
           {{"append_us", append},
            {"copy_us", copy},
            {"spread", timing.append.spread},
            {"schedule", timing.schedule},
            {"tuning", client::nameOf(timing.tuning)},
            {"score_schedule", timing.scoreSchedule},
            {"score_tuning", client::nameOf(timing.scoreTuning)},
            {"bytes", timing.bytes}},
           std::format("append {:.1f} us, copy {:.1f} us, ratio {:.2f} on {}", append, copy,
                       append / copy, formatBytes(timing.bytes)));
  }

  void benchHost(const Rig& rig, kvx_library* library, const Effort& effort) {
    const HostCost cost = [&] {
      const Progress progress("timing " + rig.workload().text());
      return measureHostCost(rig, {.library = library}, effort.steps);
    }();
    report(rig,
           {{"tokens", rig.workload().tokens},
            {"plan_host_us", cost.planMicroseconds},
            {"step_host_us", cost.stepMicroseconds},
            {"used_bytes", cost.usedBytes},
            {"reserved_bytes", cost.reservedBytes},
            {"steps", effort.steps}},
           std::format("on the host: plan {:.1f} us, step {:.1f} us; {} in use of {} reserved",
                       cost.planMicroseconds, cost.stepMicroseconds, formatBytes(cost.usedBytes),
                       formatBytes(cost.reservedBytes)));
  }

  void report(const Rig& rig, const Json& figures, const std::string& line) {
    rows_.emplace_back(rowFor(rig, target_)).update(figures);
    if (!json_) std::cout << std::format("{:<10} {}\n", rig.workload().text(), line) << std::flush;
  }

  tools::LayerFlags flags_;
  MeasureFlags measure_;
  TargetTaken target_;
  std::string schedule_;
  bool ragged_ = false;
  bool staggered_ = false;
  bool append_ = false;
  bool host_ = false;
  bool prompt_ = false;
  bool json_ = false;
  Json rows_ = Json::array();
};

}  // namespace
}  // namespace kvx::autotune

int main(int argc, char** argv) {
  return kvx::runCommand<kvx::autotune::BenchCommand>(
      "kvx-bench", "Times a whole step of one layer beside a kernel that only reads its bytes.",
      argc, argv);
}
