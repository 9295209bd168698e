// kvx-tune: finds a library's fastest schedules on a device, and compiles them in.
#include <algorithm>
#include <deque>
#include <filesystem>
#include <format>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "autotune/generator.h"
#include "autotune/measure_flags.h"
#include "autotune/search.h"
#include "autotune/step_kernels.h"
#include "runtime/tools/command.h"
#include "runtime/tools/pending_file.h"
#include "runtime/tools/terminal.h"

namespace kvx::autotune {
namespace {

using Json = nlohmann::ordered_json;

constexpr double kMaxBudget = 1e6;

// Empty if there is no such file yet.
TuningDatabase readDatabase(const std::filesystem::path& path) {
  TuningDatabase database;
  if (!exists(path)) return database;
  if (const auto problem = database.read(path)) throw std::runtime_error(*problem);
  return database;
}

std::string labelOf(const Search& search) {
  const Rig& rig = search.rig();
  if (rig.model().layers == 1) return rig.workload().text();
  return std::format("layer {}, {}", rig.layer(), rig.workload().text());
}

Json toJson(const Search& search) {
  Json trials = Json::array();
  for (const Trial& trial : search.trials()) {
    Json& row = trials.emplace_back(Json{{"schedule", trial.schedule}});
    if (trial.rejection) {
      row["rejected"] = *trial.rejection;
    } else {
      row["step_us"] = trial.timing.microseconds;
    }
  }
  const Rig& rig = search.rig();
  return {{"device", tools::infoOf(rig.device()).id},
          {"layer", rig.layer()},
          {"batch", rig.workload().batch},
          {"context", rig.workload().context},
          {"tokens", rig.workload().tokens},
          {"schedule", search.best() != nullptr ? Json(search.best()->schedule) : Json()},
          {"trials", trials}};
}

void print(const Search& search, bool everyTrial) {
  if (const auto entry = search.entry()) {
    std::cout << std::format("{}: {} takes {:.1f} us, a share of {:.1f}%; the best of {}\n",
                             labelOf(search), entry->schedule, entry->stepUs, 100 * entry->share,
                             tools::counted(search.trials().size(), "schedule"));
  } else {
    std::cout << labelOf(search) << ": not tuned\n";
  }
  for (const Trial& trial : search.trials()) {
    if (trial.rejection) {
      std::cout << std::format("  rejected {}: {}\n", trial.schedule, *trial.rejection);
    } else if (everyTrial) {
      std::cout << std::format("  {:.1f} us  {}\n", trial.timing.microseconds, trial.schedule);
    }
  }
}

class TuneCommand {
 public:
  void declare(CLI::App& app) {
    flags_.declare(app, "Tune only this layer's layout; default: every layout");
    measure_.declare(app);
    app.add_option("--budget", budget_, "Seconds to take, compiling included; default: no limit")
        ->check(CLI::Range(0.001, kMaxBudget).description(""));
    app.add_option("--db", sharedDatabase_, "Also take entries from this database, and add to it")
        ->type_name("FILE")
        ->check(tools::notEmpty);
    app.add_option("--schedule", schedules_, "Try only these schedules; may be repeated")
        ->allow_extra_args(false);
    auto* json = app.add_flag("--json", json_, "Print every trial as JSON");
    app.add_flag("--verbose", verbose_, "Print every trial")->excludes(json);
  }

  void run() {
    Deadline deadline(budget_.value_or(Deadline::kNever));
    const tools::LibraryHandle library = flags_.load();
    const tools::DeviceHandle device = tools::openDevice(flags_.device, library.get());
    const std::string target = runtime::scanKernelOf(library.get(), device.get()).target;
    Generator generator(flags_.folder);
    // A database that cannot be kept should fail now, not after the search.
    std::vector databases = {generator.folder() / kTuningFileName};
    if (sharedDatabase_) databases.emplace_back(*sharedDatabase_);
    for (const std::filesystem::path& path : databases) {
      readDatabase(path);
      tools::PendingFile::probe(path);
    }

    const Effort effort = measure_.effort(device.get());
    std::deque<Search> searches;
    for (const uint32_t layer : layersToTune(library.get())) {
      for (const Workload& workload : measure_.workloads(device.get())) {
        searches.emplace_back(library.get(), device.get(), layer, workload, effort, deadline);
      }
    }
    bool finished = true;
    try {
      if (schedules_.empty()) schedules_ = generator.listSchedules(target, deadline);
      runSearches(searches, generator, target, schedules_, deadline);
    } catch (const OutOfTime&) {
      finished = false;
    }

    requireWinners(searches, finished);
    save(searches, generator, tools::infoOf(library.get()).targets);
    report(searches, device.get());
    if (!finished) {
      std::cerr << std::format("note: the budget ran out before all {} had been tried\n",
                               tools::counted(schedules_.size(), "schedule"));
    }
    if (json_) return;
    std::cout << "wrote " << databases.back().lexically_normal().string() << " and the library\n";
  }

 private:
  // Layers of one shape share their entries, so the first stands for all.
  [[nodiscard]] std::vector<uint32_t> layersToTune(const kvx_library* library) const {
    if (flags_.chosenLayer) return {flags_.layer()};
    std::vector<uint32_t> layers;
    std::set<std::string_view> shapes;
    for (uint32_t layer = 0; layer < tools::infoOf(library).layers; ++layer) {
      if (shapes.insert(shapeOf(library, layer)).second) layers.push_back(layer);
    }
    return layers;
  }

  // A search that was cut short may go without a winner, as long as another has one.
  void requireWinners(const std::deque<Search>& searches, bool finished) const {
    if (!finished && std::ranges::any_of(searches, &Search::best)) return;
    for (const Search& search : searches) {
      if (search.best() != nullptr) continue;
      if (search.trials().empty()) {
        throw std::runtime_error(
            std::format("--budget: {} s is too short to measure one schedule at {}",
                        budget_.value_or(0), labelOf(search)));
      }
      const Trial& first = search.trials().front();
      throw std::runtime_error(std::format("{}: every schedule tried was rejected; {}: {}",
                                           labelOf(search), first.schedule, *first.rejection));
    }
  }

  void save(const std::deque<Search>& searches, Generator& generator,
            const std::string& targets) const {
    // Reads the shared database anew each time, since others may have added to it.
    const auto withWinners = [&] {
      TuningDatabase database = sharedDatabase_ ? readDatabase(*sharedDatabase_) : TuningDatabase();
      for (const Search& search : searches) {
        if (const auto entry = search.entry()) database.put(*entry);
      }
      return database;
    };
    const tools::Progress progress("emitting the library");
    generator.emit(targets, withWinners());
    if (!sharedDatabase_) return;
    tools::PendingFile file(*sharedDatabase_);
    file.write(withWinners().text());
    file.commit();
  }

  void report(const std::deque<Search>& searches, const kvx_device* device) const {
    if (json_) {
      Json list = Json::array();
      for (const Search& search : searches) list.push_back(toJson(search));
      std::cout << list.dump(2) << '\n';
    } else {
      std::cout << "device " << tools::describe(device) << '\n';
      for (const Search& search : searches) print(search, verbose_);
    }
  }

  tools::LayerFlags flags_;
  MeasureFlags measure_;
  std::optional<double> budget_;
  std::optional<std::string> sharedDatabase_;
  std::vector<std::string> schedules_;
  bool json_ = false;
  bool verbose_ = false;
};

}  // namespace
}  // namespace kvx::autotune

int main(int argc, char** argv) {
  return kvx::tools::runCommand<kvx::autotune::TuneCommand>(
      "kvx-tune", "Checks and times a library's schedules, and compiles in the fastest.", argc,
      argv);
}
