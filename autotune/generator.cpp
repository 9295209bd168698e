#include "autotune/generator.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <format>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>
#include <system_error>
#include <thread>

namespace kvx::autotune {
namespace {

namespace fs = std::filesystem;

constexpr const char* kGenerator = "kvx-gen";
constexpr const char* kSpecName = "spec.mlir";

std::string readText(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string generatorPath() {
  const fs::path beside = fs::read_symlink("/proc/self/exe").replace_filename(kGenerator);
  return fs::exists(beside) ? beside.string() : kGenerator;
}

pid_t spawn(std::vector<std::string> command, const fs::path& output, const fs::path& errors) {
  std::vector<char*> argv(command.size() + 1);
  std::ranges::transform(command, argv.begin(), [](std::string& word) { return word.data(); });
  constexpr int kReplace = O_WRONLY | O_CREAT | O_TRUNC;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output.c_str(), kReplace, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, errors.c_str(), kReplace, 0600);
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(),
                            "cannot run kvx-gen from beside this program or from PATH");
  }
  return child;
}

// Returns the status that waitpid gives.
int waitFor(pid_t child, const Deadline& deadline) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (deadline.left() == 0) {
      kill(child, SIGKILL);
      waitpid(child, &status, 0);
      throw OutOfTime();
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return status;
}

}  // namespace

Generator::Generator(const fs::path& library)
    : folder_(fs::absolute(fs::is_directory(library) ? library : library.parent_path() / ".")) {
  if (!fs::is_regular_file(folder_ / kSpecName)) {
    throw std::runtime_error(
        std::format("{} is missing; tuning compiles from it", (folder_ / kSpecName).string()));
  }
  std::string scratch = fs::temp_directory_path() / "kvx-tune-XXXXXX";
  if (mkdtemp(scratch.data()) == nullptr) {
    throw std::system_error(errno, std::generic_category(), "cannot create a temporary folder");
  }
  scratch_ = scratch;
}

Generator::~Generator() {
  std::error_code ignored;
  fs::remove_all(scratch_, ignored);
}

std::vector<std::string> Generator::listSchedules(const std::string& target,
                                                  const Deadline& deadline) {
  std::istringstream lines(run({"--target", target, "--emit", "schedules"}, deadline));
  return {std::istream_iterator<std::string>(lines), {}};
}

CompiledCandidates Generator::compile(const std::string& target,
                                      std::span<const std::string> schedules,
                                      const Deadline& deadline) {
  const fs::path output = scratch_ / std::format("candidates-{}", compilations_++);
  std::vector<std::string> flags = {"--target", target, "-o", output};
  for (const std::string& schedule : schedules) flags.push_back("--schedule=" + schedule);
  run(std::move(flags), deadline);

  CompiledCandidates compiled{.library = tools::loadLibrary(output)};
  const auto manifest = nlohmann::json::parse(readText(output / "manifest.json"));
  for (const nlohmann::json& kernel : manifest.at("kernels")) {
    uint64_t& bytes = compiled.localBytes[kernel.at("content")];
    for (const char* key : {"spill_bytes", "local_bytes"}) {
      if (!kernel.at(key).is_null()) bytes = std::max(bytes, kernel.at(key).get<uint64_t>());
    }
  }
  return compiled;
}

void Generator::emit(const std::string& targets, const TuningDatabase& database) {
  const fs::path file = scratch_ / kTuningFileName;
  if (const auto problem = database.write(file)) throw std::runtime_error(*problem);
  run({"--target", targets, "--db", file, "-o", folder_}, Deadline());
}

std::string Generator::run(std::vector<std::string> flags, const Deadline& deadline) {
  flags.insert(flags.begin(), {generatorPath(), folder_ / kSpecName});
  const fs::path output = scratch_ / "stdout";
  const fs::path errors = scratch_ / "stderr";
  const int status = waitFor(spawn(std::move(flags), output, errors), deadline);
  if (WIFSIGNALED(status)) {
    throw std::runtime_error(std::format("kvx-gen died: {}", strsignal(WTERMSIG(status))));
  }
  if (status != 0) {
    const std::string message = readText(errors);
    throw std::runtime_error(message.substr(0, message.find_last_not_of('\n') + 1));
  }
  return readText(output);
}

}  // namespace kvx::autotune
