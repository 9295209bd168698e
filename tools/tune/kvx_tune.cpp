// kvx-tune: finds a library's fastest schedules on a device, and compiles them in.
#include <algorithm>
#include <filesystem>
#include <format>
#include <iostream>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "autotune/check/prompt_check.h"
#include "autotune/database/database_file.h"
#include "autotune/measure/step_kernels.h"
#include "autotune/search/schedule_order.h"
#include "autotune/search/tuner.h"
#include "support/interruption.h"
#include "support/pending_file.h"
#include "support/terminal.h"
#include "tools/layer_flags.h"
#include "tools/tune/database_commands.h"
#include "tools/tune/search_summary.h"
#include "tools/tune/tune_flags.h"

namespace kvx::autotune {
namespace {

namespace fs = std::filesystem;

// The copies of a cache add up to this many times L2.
constexpr uint64_t kCacheMultiple = 4;
// Of the free memory; the rest is for inputs, rings and tables.
constexpr double kUsableMemory = 0.8;

void addOnce(std::vector<std::string>& schedules, const std::string& schedule) {
  if (!schedule.empty() && std::ranges::count(schedules, schedule) == 0) {
    schedules.push_back(schedule);
  }
}

bool lostEarlier(const Search& search, const std::string& schedule) {
  const auto trial = std::ranges::find(search.journalled, schedule, &Trial::schedule);
  if (trial == search.journalled.end() || schedule == search.usual || schedule == search.first ||
      schedule == search.known) {
    return false;
  }
  return trial->rejection || std::ranges::any_of(search.journalled, [&](const Trial& other) {
           return !other.rejection && other.isFinal == trial->isFinal &&
                  other.stepUs < trial->stepUs;
         });
}

class TuneCommand {
 public:
  void declare(CLI::App& app) { flags_.declare(app); }

  void run() {
    const DeferredInterruptions deferred;
    try {
      tune(Deadline(flags_.budget.value_or(Deadline::kNever)));
    } catch (const OutOfTime&) {
      throw std::runtime_error(std::format("--budget: {} s is too short to measure one schedule",
                                           flags_.budget.value_or(0)));
    }
  }

 private:
  void tune(const Deadline& deadline) {
    library_ = flags_.load();
    checkKernel();
    Generator generator(flags_.folder);
    // A database that cannot be kept should fail now, not after the search.
    std::vector databases = {generator.folder() / kTuningFileName};
    if (flags_.database) databases.emplace_back(*flags_.database);
    TuningDatabase known;
    for (const fs::path& path : databases) {
      if (exists(path)) readDatabase(path, known);
      PendingFile::probe(path);
    }

    Worker worker(flags_.folder, flags_.device, flags_.lock, deadline);
    device_ = worker.device();
    if (device_.id.starts_with("vulkan:")) generator.fitTo(device_.id);
    if (!flags_.lock.empty()) generator.compileAtLowPriority();
    Effort effort = flags_.measure.effort(device_.id, device_.isCpu);
    if (!flags_.measure.namesRotation() && device_.cacheBytes != 0) {
      effort.rotateBytes = std::min(effort.rotateBytes, kCacheMultiple * device_.cacheBytes);
    }
    listSearches(effort);
    if (flags_.schedules.empty())
      orderSchedules(generator.listSchedules(device_.target, flags_.kernel, deadline), known);
    if (tunesPrompts())
      generator.setStepSchedule(
          kernelsOf(library_.get(), device_.target, layersToTune()[0]).at(0)->schedule);
    const fs::path journalFile = generator.folder() / kJournalFileName;
    SearchLogs logs;
    if (exists(journalFile)) readJournal(journalFile, logs);
    JournalWriter journal(journalFile);
    resumeFrom(logs, journal);
    if (flags_.budget) putLosersLast();

    const std::string targets = client::infoOf(library_.get()).targets;
    Tuner tuner(
        searches_, generator, worker, journal,
        {.effort = effort,
         .mayShorten = !flags_.measure.namesSteps(),
         .exhaustive = flags_.exhaustive,
         .patience = flags_.patienceOn(device_.isCpu),
         .targets = flags_.noEmit ? 0 : 1 + static_cast<size_t>(std::ranges::count(targets, ',')),
         .onFinished = [this](const Search& search) { share(winnersOf({&search, 1})); }},
        deadline);
    finished_ = tuner.run(flags_.schedules);
    worker.stop();

    const TuningDatabase winners = winnersOf(searches_);
    requireWinners(!winners.entries().empty());
    share(winners);
    if (!winners.entries().empty() && !flags_.noEmit) emit(winners, generator, journal);
    for (const Search& search : searches_) {
      if (finished_) journal.close(search.key);
    }
    report();
    if (flags_.json || winners.entries().empty()) return;
    std::cout << "wrote " << databases.back().lexically_normal().string()
              << (flags_.noEmit ? "\n" : " and the library\n");
  }

  [[nodiscard]] bool tunesPrompts() const { return flags_.kernel != "step"; }

  void checkKernel() const {
    for (const std::string& schedule : flags_.schedules) {
      if (kernelOfSchedule(schedule) == flags_.kernel) continue;
      throw CLI::ValidationError(
          "--schedule", std::format("'{}' is not for --kernel {}", schedule, flags_.kernel));
    }
    if (tunesPrompts() && flags_.measure.tokens() != 1)
      throw CLI::ValidationError("--tokens", "is only for --kernel step");
    if (tunesPrompts() && client::infoOf(library_.get()).paged != 0)
      throw CLI::ValidationError("--kernel", "only the step of a paged library can be tuned");
    if (flags_.kernel == "score" && checkedSignal(library_.get()) == nullptr) {
      throw CLI::ValidationError(
          "--kernel", "score needs a policy that keeps the signal attention or last_attention");
    }
  }

  // Layers of one shape share their entries, so the first stands for all.
  [[nodiscard]] std::vector<uint32_t> layersToTune() const {
    if (flags_.chosenLayer) return {*flags_.chosenLayer};
    std::vector<uint32_t> layers;
    std::set<std::string_view> shapes;
    for (const uint32_t layer : client::cachedLayersOf(library_.get())) {
      if (shapes.insert(shapeOf(library_.get(), layer)).second) layers.push_back(layer);
    }
    return layers;
  }

  void listSearches(const Effort& effort) {
    std::vector<Workload> grid = defaultStepWorkloads();
    if (tunesPrompts()) grid = {{1, 8192}, {1, 1024}, {16, 1024}, {1, 32768}};
    std::vector<Workload> workloads;
    for (Workload workload : flags_.measure.workloads(device_.isCpu, grid)) {
      workload.isPrompt = tunesPrompts();
      if (std::ranges::count(workloads, workload) == 0) workloads.push_back(workload);
    }
    size_t index = 0;
    for (const uint32_t layer : layersToTune()) {
      for (const Workload& workload : workloads) {
        if (index++ % flags_.shard.count == flags_.shard.index) addSearch(layer, workload, effort);
      }
    }
  }

  void addSearch(uint32_t layer, const Workload& workload, const Effort& effort) {
    const kvx_library_info model = client::modelAt(library_.get(), layer);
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
                  .exhaustive = flags_.exhaustive,
                  .kernel = flags_.kernel};
    search.layer = layer;
    search.workload = workload;
    const auto kernels = kernelsOf(library_.get(), device_.target, layer, flags_.kernel);
    if (kernels.empty()) {
      throw std::runtime_error(
          std::format("the library names no {} schedule; run kvx-gen again", flags_.kernel));
    }
    search.usual = tunesPrompts() ? kernels[0]->schedule
                                  : untunedStepOf(library_.get(), device_.target, layer, workload,
                                                  device_.computeUnits)
                                        .schedule;
    search.first = kernels[0]->schedule;
    search.baseline = kernels[0]->content;

    uint64_t copy = bytesOfCache(library_.get(), layer, workload);
    if (tunesPrompts()) {
      const uint64_t queries = model.append_needs_q != 0 ? model.q_heads * model.query_dim : 0;
      copy += workload.totalContext() * sizeof(uint16_t) *
              (uint64_t{model.kv_heads} * (model.key_dim + model.value_dim) + queries);
    }
    search.copyBytes = copy;
    const uint64_t needed = std::max<uint64_t>(copy * effort.copiesOf(copy), 1);
    const auto usable =
        static_cast<uint64_t>(kUsableMemory * static_cast<double>(device_.freeBytes));
    search.room = std::min<uint64_t>(usable / needed, UINT32_MAX);
    if (search.room != 0) return;
    search.skipped = std::format("it needs about {}, and {} has {} free", formatBytes(needed),
                                 device_.id, formatBytes(device_.freeBytes));
    if (flags_.needsEveryWorkload()) refuseSkipped(search);
  }

  [[noreturn]] static void refuseSkipped(const Search& search) {
    throw std::runtime_error(std::format("--workload {}: {}", labelOf(search), *search.skipped));
  }

  // First what won nearby, then the default, then as the cost model says.
  void orderSchedules(const std::vector<std::string>& listed, const TuningDatabase& known) {
    std::vector<std::string> available = listed;
    for (const Search& search : searches_) {
      for (const auto* kernel :
           kernelsOf(library_.get(), device_.target, search.layer, flags_.kernel)) {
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
      addOnce(flags_.schedules, search.known);
    }
    for (const Search& search : searches_) {
      addOnce(flags_.schedules, search.first);
      addOnce(flags_.schedules, search.usual);
    }

    for (const uint32_t layer : layersToTune()) {
      const kvx_layer_info heads = client::infoOf(library_.get(), layer);
      const uint32_t queries = heads.q_heads / heads.kv_heads * flags_.measure.tokens();
      for (const std::string& text : likelySchedules(listed, queries))
        addOnce(flags_.schedules, text);
    }
    if (!flags_.exhaustive) return;
    for (const std::string& text : listed) addOnce(flags_.schedules, text);
  }

  void resumeFrom(const SearchLogs& logs, JournalWriter& journal) {
    for (Search& search : searches_) {
      const auto log = logs.find(search.key);
      if (log == logs.end() || log->second.closed) continue;
      if (flags_.fresh) {
        journal.close(search.key);
      } else {
        search.journalled = log->second.trials;
      }
    }
  }

  // Resuming a trial takes a compile, and those alone could use up every later run's budget.
  void putLosersLast() {
    std::ranges::stable_partition(flags_.schedules, [&](const std::string& schedule) {
      return std::ranges::any_of(searches_, [&](const Search& search) {
        return !search.skipped && !lostEarlier(search, schedule);
      });
    });
  }

  // A search that never reached the schedule of its nearest entry must not displace that.
  [[nodiscard]] TuningDatabase winnersOf(std::span<const Search> searches) const {
    TuningDatabase winners;
    for (const Search& search : searches) {
      if (!finished_ && !search.known.empty() && !search.hasTried(search.known)) continue;
      const auto entry = search.entry(runtime::descriptionOf(library_.get()).compiler_version);
      if (entry) winners.put(*entry);
    }
    return winners;
  }

  // A search that was cut short may go without a winner, as long as another has one.
  void requireWinners(bool any) const {
    if (!finished_ && any) return;
    for (const Search& search : searches_) {
      if (search.best() != nullptr) continue;
      if (search.skipped) {
        if (flags_.needsEveryWorkload()) refuseSkipped(search);
      } else if (!search.trials().empty()) {
        const Trial& first = *std::ranges::find_if(
            search.trials(), [](const Trial& trial) { return trial.rejection.has_value(); });
        throw std::runtime_error(std::format("{}: every schedule tried was rejected; {}: {}",
                                             labelOf(search), first.schedule, *first.rejection));
      }
    }
    if (!finished_) throw OutOfTime();
  }

  void share(const TuningDatabase& winners) const {
    if (flags_.database && !winners.entries().empty()) addToDatabase(*flags_.database, winners);
  }

  void emit(const TuningDatabase& winners, Generator& generator,
            const JournalWriter& journal) const {
    const Progress progress("emitting the library");
    // kvx-gen reads tuning.json before it compiles and writes it after, so tuners take turns.
    const LockFile turn(journal.path());
    turn.own();
    TuningDatabase database = flags_.database ? databaseAt(*flags_.database) : TuningDatabase();
    database.merge(winners);
    generator.emit(client::infoOf(library_.get()).targets, database);
  }

  void report() const {
    if (flags_.json) {
      std::cout << jsonOf(searches_, device_.id);
    } else {
      std::cout << std::format("device {} ({}), on {}: {}\n", device_.id, device_.name,
                               device_.target, device_.targetReason);
      for (const Search& search : searches_) std::cout << summaryOf(search, flags_.verbose);
    }
    if (searches_.empty()) std::cerr << "note: this shard has no workload\n";
    if (finished_) return;
    const bool advanced = std::ranges::any_of(
        searches_, [](const Search& search) { return search.trials().size() > search.resumed(); });
    std::cerr << "note: the budget ran out"
              << (advanced ? "; the same command goes on from here\n"
                           : " before anything new was timed; give a larger one to go on\n");
  }

  TuneFlags flags_;
  client::LibraryHandle library_;
  DeviceFacts device_;
  std::vector<Search> searches_;
  bool finished_ = true;
};

}  // namespace
}  // namespace kvx::autotune

int main(int argc, char** argv) {
  using namespace kvx::autotune;
  if (argc == 5 && std::string_view(argv[1]) == kWorkerCommand)
    return runWorker(argv[2], argv[3], argv[4]);
  if (const auto status = runDatabaseCommand(argc, argv)) return *status;
  return kvx::runCommand<TuneCommand>(
      "kvx-tune", "Checks and times a library's schedules, and compiles in the fastest.", argc,
      argv);
}
