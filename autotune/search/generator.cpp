#include "autotune/search/generator.h"

#include <fcntl.h>

#include <algorithm>
#include <format>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>
#include <thread>
#include <utility>

#include "autotune/database/database_file.h"

namespace kvx::autotune {
namespace {

namespace fs = std::filesystem;

constexpr const char* kGenerator = "kvx-gen";

std::string readText(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string generatorPath() {
  const fs::path beside = fs::read_symlink("/proc/self/exe").replace_filename(kGenerator);
  return fs::exists(beside) ? beside.string() : kGenerator;
}

}  // namespace

GeneratorRun::GeneratorRun(std::vector<std::string> arguments, fs::path logs)
    : logs_(std::move(logs)) {
  arguments.insert(arguments.begin(), generatorPath());
  constexpr int kReplace = O_WRONLY | O_CREAT | O_TRUNC;
  const Descriptor nothing("/dev/null", O_RDONLY);
  const Descriptor output(logs_.string() + ".out", kReplace);
  const Descriptor errors(logs_.string() + ".err", kReplace);
  child_.emplace(std::move(arguments),
                 Child::StandardFiles{nothing.number(), output.number(), errors.number()}, SIGTERM);
}

std::string GeneratorRun::wait(const Deadline& deadline) {
  while (!child_->ended()) {
    deadline.check();
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  checkInterruption();  // Ctrl-C reaches the child too
  if (const int status = *child_->ended(); status != 0) {
    std::string message = readText(logs_.string() + ".err");
    message.erase(message.find_last_not_of('\n') + 1);
    throw GeneratorError(message.empty() ? "kvx-gen died: " + describeEnd(status) : message);
  }
  return readText(logs_.string() + ".out");
}

Compilation::Compilation(std::vector<std::string> arguments, std::vector<std::string> schedules,
                         fs::path output, const std::string& stepSchedule)
    : schedules_(std::move(schedules)), output_(std::move(output)) {
  arguments.insert(arguments.end(), {"-o", output_});
  for (const std::string& schedule : schedules_) arguments.push_back("--schedule=" + schedule);
  if (!stepSchedule.empty()) arguments.push_back("--schedule=" + stepSchedule);
  run_.emplace(std::move(arguments), output_);
}

std::vector<Candidate> Compilation::wait(const Deadline& deadline) {
  run_->wait(deadline);
  std::vector<Candidate> candidates;
  const auto manifest = nlohmann::json::parse(readText(output_ / "manifest.json"));
  for (const nlohmann::json& kernel : manifest.at("kernels")) {
    if (kernel.at("role").get<std::string>() != kernelOfSchedule(schedules_.at(0))) continue;
    const auto bytes = [&](const char* key) {
      return kernel.at(key).is_null() ? 0 : kernel.at(key).get<uint64_t>();
    };
    candidates.push_back({.schedule = kernel.at("schedule"),
                          .content = kernel.at("content"),
                          .shape = kernel.at("shape"),
                          .library = output_,
                          .localBytes = std::max(bytes("spill_bytes"), bytes("local_bytes"))});
  }
  return candidates;
}

Generator::Generator(const fs::path& library)
    : folder_(fs::absolute(fs::is_directory(library) ? library : library.parent_path() / ".")),
      spec_(folder_ / "spec.mlir") {
  if (!fs::is_regular_file(spec_)) {
    throw std::runtime_error(std::format("{} is missing; tuning compiles from it", spec_.string()));
  }
}

std::vector<std::string> Generator::argumentsFor(const std::string& targets,
                                                 std::vector<std::string> more) const {
  more.insert(more.begin(), {spec_, "--target", targets});
  const auto manifest = nlohmann::json::parse(readText(folder_ / "manifest.json"), nullptr, false);
  if (manifest.is_object()) {
    if (manifest.value("paged", false)) more.emplace_back("--paged");
    for (const std::string& file : manifest.value("devices", std::vector<std::string>())) {
      more.insert(more.end(), {"--for-device", folder_ / file});
    }
  }
  if (!device_.empty()) more.insert(more.end(), {"--for-device", device_});
  return more;
}

std::vector<std::string> Generator::listSchedules(const std::string& target,
                                                  const std::string& kernel,
                                                  const Deadline& deadline) {
  GeneratorRun run(argumentsFor(target, {"--emit", "schedules", "--kernel", kernel}),
                   scratch_.path() / "list");
  std::istringstream lines(run.wait(deadline));
  return {std::istream_iterator<std::string>(lines), {}};
}

std::unique_ptr<Compilation> Generator::compile(const std::string& target,
                                                std::span<const std::string> schedules) {
  auto compilation = std::make_unique<Compilation>(
      argumentsFor(target), std::vector(schedules.begin(), schedules.end()),
      scratch_.path() / std::format("candidates-{}", compilations_++), stepSchedule_);
  if (lowPriority_) compilation->lowerPriority();
  return compilation;
}

void Generator::emit(const std::string& targets, const TuningDatabase& database) {
  const fs::path file = scratch_.path() / kTuningFileName;
  writeDatabase(file, database);
  GeneratorRun(argumentsFor(targets, {"--db", file, "-o", folder_}), scratch_.path() / "emit")
      .wait(Deadline());
}

}  // namespace kvx::autotune
