// kvx-tune: finds a library's fastest schedules on a device, and compiles them in.
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <format>
#include <iostream>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "autotune/database_commands.h"
#include "autotune/database_file.h"
#include "autotune/measure_flags.h"
#include "autotune/prompt_check.h"
#include "autotune/schedule_order.h"
#include "autotune/search_summary.h"
#include "autotune/step_kernels.h"
#include "autotune/tuner.h"
#include "runtime/tools/command.h"
#include "runtime/tools/pending_file.h"
#include "runtime/tools/terminal.h"

namespace kvx::autotune {
namespace {

namespace fs = std::filesystem;

constexpr double kMaxSeconds = 1e6;
constexpr double kPatience = 20;
constexpr double kCpuPatience = 120;
// Of the free memory; the rest is for inputs, rings and tables.
constexpr double kUsableMemory = 0.8;

struct Shard {
  uint32_t index = 0;
  uint32_t count = 1;

  static Shard parse(const std::string& text) {
    Shard shard;
    const char* end = text.data() + text.size();
    const auto [slash, bad] = std::from_chars(text.data(), end, shard.index);
    if (bad == std::errc() && *slash == '/') {
      const auto [last, worse] = std::from_chars(slash + 1, end, shard.count);
      if (worse == std::errc() && last == end && shard.index < shard.count) return shard;
    }
    throw CLI::ValidationError("--shard", "'" + text + "' is not I/N, with I from 0 to N - 1");
  }
};

void addOnce(std::vector<std::string>& schedules, const std::string& schedule) {
  if (!schedule.empty() && std::ranges::count(schedules, schedule) == 0) {
    schedules.push_back(schedule);
  }
}

bool lostEarlier(const Search& search, const std::string& schedule) {
  const auto trial = std::ranges::find(search.journalled, schedule, &Trial::schedule);
  if (trial == search.journalled.end() || schedule == search.usual || schedule == search.known) {
    return false;
  }
  return trial->rejection || std::ranges::any_of(search.journalled, [&](const Trial& other) {
           return !other.rejection && other.isFinal == trial->isFinal &&
                  other.stepUs < trial->stepUs;
         });
}

class TuneCommand {
 public:
  void declare(CLI::App& app) {
    flags_.declare(app, "Tune only this layer's layout; default: every layout");
    measure_.declare(app, "batches of 1 to 64 and contexts of 1024 to 131072");
    // NaN is outside no range.
    const CLI::Validator number(
        [](const std::string& text) {
          return std::isnan(std::strtod(text.c_str(), nullptr)) ? text + " is not a number" : "";
        },
        "");
    app.add_option("--kernel", kernel_,
                   "What to tune; for append and score the workloads are prompts")
        ->check(CLI::IsMember({"step", "append", "score"}))
        ->capture_default_str();
    const auto seconds = (number & CLI::Range(0.001, kMaxSeconds)).description("");
    app.add_option("--budget", budget_, "Seconds to take, compiling included; default: no limit")
        ->check(seconds);
    app.add_option("--db", sharedDatabase_, "Also take entries from this database, and add to it")
        ->type_name("FILE")
        ->check(tools::notEmpty);
    app.add_flag("--exhaustive", exhaustive_, "Time every schedule in full, and drop none early");
    app.add_option("--schedule", schedules_, "Try only these schedules; may be repeated")
        ->allow_extra_args(false);
    app.add_option_function<std::string>(
           "--shard", [this](const std::string& text) { shard_ = Shard::parse(text); },
           "Take every Nth workload, from the Ith; I counts from 0")
        ->type_name("I/N");
    app.add_option("--timeout", patience_,
                   std::format("Seconds without progress after which a candidate counts as hung; "
                               "default: {}, or {} on a CPU",
                               kPatience, kCpuPatience))
        ->check(seconds);
    app.add_flag("--fresh", fresh_, "Do not resume a run that was cut short");
    auto* json = app.add_flag("--json", json_, "Print every trial as JSON");
    app.add_flag("--verbose", verbose_, "Print every trial")->excludes(json);
    app.footer("Also: kvx-tune merge|prune|show|report, each with its own --help.");
  }

  void run() {
    try {
      tune(Deadline(budget_.value_or(Deadline::kNever)));
    } catch (const OutOfTime&) {
      throw std::runtime_error(
          std::format("--budget: {} s is too short to measure one schedule", budget_.value_or(0)));
    }
  }

 private:
  void tune(const Deadline& deadline) {
    library_ = flags_.load();
    checkKernel();
    Generator generator(flags_.folder);
    // A database that cannot be kept should fail now, not after the search.
    std::vector databases = {generator.folder() / kTuningFileName};
    if (sharedDatabase_) databases.emplace_back(*sharedDatabase_);
    TuningDatabase known;
    for (const fs::path& path : databases) {
      if (exists(path)) readDatabase(path, known);
      tools::PendingFile::probe(path);
    }

    std::optional<Worker> worker(std::in_place, flags_.folder, flags_.device, deadline);
    device_ = worker->device();
    const Effort effort = measure_.effort(device_.id, device_.isCpu);
    listSearches(effort);
    if (schedules_.empty())
      orderSchedules(generator.listSchedules(device_.target, kernel_, deadline), known);
    if (tunesPrompts())
      generator.setStepSchedule(
          kernelsOf(library_.get(), device_.target, layersToTune()[0]).at(0)->schedule);
    const fs::path journalFile = generator.folder() / kJournalFileName;
    SearchLogs logs;
    if (exists(journalFile)) readJournal(journalFile, logs);
    JournalWriter journal(journalFile);
    resumeFrom(logs, journal);
    if (budget_) putLosersLast();

    const std::string targets = tools::infoOf(library_.get()).targets;
    Tuner tuner(searches_, generator, *worker, journal,
                {.effort = effort,
                 .exhaustive = exhaustive_,
                 .patience = patience_.value_or(device_.isCpu ? kCpuPatience : kPatience),
                 .targets = 1 + static_cast<size_t>(std::ranges::count(targets, ',')),
                 .onFinished = [this](const Search& search) { share(winnersOf({&search, 1})); }},
                deadline);
    finished_ = tuner.run(schedules_);
    worker.reset();

    const std::vector<TuningEntry> winners = winnersOf(searches_);
    requireWinners(!winners.empty());
    share(winners);
    if (!winners.empty()) emit(winners, generator, journal);
    for (const Search& search : searches_) {
      if (finished_) journal.close(search.key);
    }
    report();
    if (json_ || winners.empty()) return;
    std::cout << "wrote " << databases.back().lexically_normal().string() << " and the library\n";
  }

  [[nodiscard]] bool tunesPrompts() const { return kernel_ != "step"; }

  void checkKernel() const {
    for (const std::string& schedule : schedules_) {
      if (kernelOfSchedule(schedule) == kernel_) continue;
      throw CLI::ValidationError("--schedule",
                                 std::format("'{}' is not for --kernel {}", schedule, kernel_));
    }
    if (tunesPrompts() && measure_.tokens() != 1)
      throw CLI::ValidationError("--tokens", "is only for --kernel step");
    if (kernel_ == "score" && checkedSignal(library_.get()) == nullptr) {
      throw CLI::ValidationError(
          "--kernel", "score needs a policy that keeps the signal attention or last_attention");
    }
  }

  // Layers of one shape share their entries, so the first stands for all.
  [[nodiscard]] std::vector<uint32_t> layersToTune() const {
    if (flags_.chosenLayer) return {flags_.layer()};
    std::vector<uint32_t> layers;
    std::set<std::string_view> shapes;
    for (uint32_t layer = 0; layer < tools::infoOf(library_.get()).layers; ++layer) {
      if (shapes.insert(shapeOf(library_.get(), layer)).second) layers.push_back(layer);
    }
    return layers;
  }

  void listSearches(const Effort& effort) {
    std::vector<Workload> grid;
    for (const uint32_t context : {8192, 32768, 1024, 131072}) {
      for (const uint32_t batch : {1, 4, 16, 64}) grid.push_back({batch, context});
    }
    if (tunesPrompts()) grid = {{1, 8192}, {1, 1024}, {16, 1024}, {1, 32768}};
    size_t index = 0;
    for (const uint32_t layer : layersToTune()) {
      for (Workload workload : measure_.workloads(device_.isCpu, grid)) {
        workload.isPrompt = tunesPrompts();
        if (index++ % shard_.count == shard_.index) addSearch(layer, workload, effort);
      }
    }
  }

  void addSearch(uint32_t layer, const Workload& workload, const Effort& effort) {
    const kvx_library_info model = tools::infoOf(library_.get());
    Search& search = searches_.emplace_back();
    search.key = {.name = model.name,
                  .device = device_.name,
                  .driver = device_.driver,
                  .target = device_.target,
                  .shape = std::string(shapeOf(library_.get(), layer)),
                  .kvHeads = model.kv_heads,
                  .tokens = workload.tokens,
                  .batch = workload.batch,
                  .context = workload.context,
                  .steps = effort.steps,
                  .replays = effort.replays,
                  .rotateBytes = effort.rotateBytes,
                  .exhaustive = exhaustive_,
                  .kernel = kernel_};
    search.layer = layer;
    search.workload = workload;
    const auto kernels = kernelsOf(library_.get(), device_.target, layer, kernel_);
    if (kernels.empty()) {
      throw std::runtime_error(
          std::format("the library names no {} schedule; run kvx-gen again", kernel_));
    }
    search.usual = kernels[0]->schedule;
    search.baseline = kernels[0]->content;

    uint64_t copy = bytesOfCache(library_.get(), layer, workload);
    if (tunesPrompts()) {
      const uint64_t queries = model.append_needs_q != 0 ? model.q_heads * model.key_dim : 0;
      copy += workload.totalContext() * sizeof(uint16_t) *
              (uint64_t{model.kv_heads} * (model.key_dim + model.value_dim) + queries);
    }
    const uint64_t needed = std::max<uint64_t>(copy * effort.copiesOf(copy), 1);
    const auto usable =
        static_cast<uint64_t>(kUsableMemory * static_cast<double>(device_.freeBytes));
    search.room = std::min<uint64_t>(usable / needed, UINT32_MAX);
    if (search.room != 0) return;
    search.skipped =
        std::format("it needs about {}, and {} has {} free", tools::formatBytes(needed), device_.id,
                    tools::formatBytes(device_.freeBytes));
    if (measure_.namesWorkloads()) refuseSkipped(search);
  }

  [[noreturn]] static void refuseSkipped(const Search& search) {
    throw std::runtime_error(std::format("--workload {}: {}", labelOf(search), *search.skipped));
  }

  // First what won nearby, then the default, then as the cost model says.
  void orderSchedules(const std::vector<std::string>& listed, const TuningDatabase& known) {
    std::vector<std::string> available = listed;
    for (const Search& search : searches_) {
      for (const auto* kernel : kernelsOf(library_.get(), device_.target, search.layer, kernel_)) {
        addOnce(available, kernel->schedule);
      }
    }
    std::vector<CompiledSchedule> choices(available.size());
    std::ranges::transform(available, choices.begin(),
                           [](const std::string& text) { return CompiledSchedule{text}; });
    for (Search& search : searches_) {
      const SearchKey& key = search.key;
      const TuningChoice nearest = known.lookup({key.device,
                                                 key.target,
                                                 key.shape,
                                                 {key.batch, key.context, key.kvHeads, key.tokens},
                                                 choices});
      if (nearest.match != TuningMatch::Default) search.known = available[nearest.schedule];
      addOnce(schedules_, search.known);
    }
    for (const Search& search : searches_) addOnce(schedules_, search.usual);

    const kvx_library_info model = tools::infoOf(library_.get());
    const uint32_t queries = model.q_heads / model.kv_heads * measure_.tokens();
    for (const std::string& text : likelySchedules(listed, queries)) addOnce(schedules_, text);
    if (!exhaustive_) return;
    for (const std::string& text : listed) addOnce(schedules_, text);
  }

  void resumeFrom(const SearchLogs& logs, JournalWriter& journal) {
    for (Search& search : searches_) {
      const auto log = logs.find(search.key);
      if (log == logs.end() || log->second.closed) continue;
      if (fresh_) {
        journal.close(search.key);
      } else {
        search.journalled = log->second.trials;
      }
    }
  }

  // Resuming a trial takes a compile, and those alone could use up every later run's budget.
  void putLosersLast() {
    std::ranges::stable_partition(schedules_, [&](const std::string& schedule) {
      return std::ranges::any_of(searches_, [&](const Search& search) {
        return !search.skipped && !lostEarlier(search, schedule);
      });
    });
  }

  // A search that never reached the schedule of its nearest entry must not displace that.
  [[nodiscard]] std::vector<TuningEntry> winnersOf(std::span<const Search> searches) const {
    std::vector<TuningEntry> winners;
    for (const Search& search : searches) {
      if (!finished_ && !search.known.empty() && !search.hasTried(search.known)) continue;
      const auto entry = search.entry(runtime::descriptionOf(library_.get()).compiler_version);
      if (entry) winners.push_back(*entry);
    }
    return winners;
  }

  // A search that was cut short may go without a winner, as long as another has one.
  void requireWinners(bool any) const {
    if (!finished_ && any) return;
    for (const Search& search : searches_) {
      if (search.best() != nullptr) continue;
      if (search.skipped) {
        if (measure_.namesWorkloads()) refuseSkipped(search);
      } else if (!search.trials().empty()) {
        const Trial& first = *std::ranges::find_if(
            search.trials(), [](const Trial& trial) { return trial.rejection.has_value(); });
        throw std::runtime_error(std::format("{}: every schedule tried was rejected; {}: {}",
                                             labelOf(search), first.schedule, *first.rejection));
      }
    }
    if (!finished_) throw OutOfTime();
  }

  void share(const std::vector<TuningEntry>& winners) const {
    if (sharedDatabase_ && !winners.empty()) addToDatabase(*sharedDatabase_, winners);
  }

  void emit(const std::vector<TuningEntry>& winners, Generator& generator,
            const JournalWriter& journal) const {
    const tools::Progress progress("emitting the library");
    // kvx-gen reads tuning.json before it compiles and writes it after, so tuners take turns.
    const FileLock turn(journal.path());
    TuningDatabase database = sharedDatabase_ ? databaseAt(*sharedDatabase_) : TuningDatabase();
    for (const TuningEntry& entry : winners) database.put(entry);
    generator.emit(tools::infoOf(library_.get()).targets, database);
  }

  void report() const {
    if (json_) {
      std::cout << jsonOf(searches_, device_.id);
    } else {
      std::cout << std::format("device {} ({})\n", device_.id, device_.name);
      for (const Search& search : searches_) std::cout << summaryOf(search, verbose_);
    }
    if (searches_.empty()) std::cerr << "note: this shard has no workload\n";
    if (finished_) return;
    const bool advanced = std::ranges::any_of(
        searches_, [](const Search& search) { return search.trials().size() > search.resumed(); });
    std::cerr << "note: the budget ran out"
              << (advanced ? "; the same command goes on from here\n"
                           : " before anything new was timed; give a larger one to go on\n");
  }

  tools::LayerFlags flags_;
  MeasureFlags measure_;
  std::optional<double> budget_;
  std::optional<double> patience_;
  std::optional<std::string> sharedDatabase_;
  std::vector<std::string> schedules_;
  std::string kernel_ = "step";
  Shard shard_;
  bool exhaustive_ = false;
  bool fresh_ = false;
  bool json_ = false;
  bool verbose_ = false;

  tools::LibraryHandle library_;
  DeviceFacts device_;
  std::vector<Search> searches_;
  bool finished_ = true;
};

}  // namespace
}  // namespace kvx::autotune

int main(int argc, char** argv) {
  using namespace kvx::autotune;
  if (argc == 4 && std::string_view(argv[1]) == kWorkerCommand) return runWorker(argv[2], argv[3]);
  if (const auto status = runDatabaseCommand(argc, argv)) return *status;
  return kvx::tools::runCommand<TuneCommand>(
      "kvx-tune", "Checks and times a library's schedules, and compiles in the fastest.", argc,
      argv);
}
