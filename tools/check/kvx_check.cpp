// kvx-check: a report on each device present, for pasting into a bug.
#include <fcntl.h>
#include <sys/utsname.h>

#include <format>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <regex>
#include <sstream>
#include <thread>

#include "autotune/search/generator.h"
#include "support/temporary_folder.h"
#include "support/terminal.h"
#include "tools/check/checks.h"
#include "tools/layer_flags.h"

namespace kvx::tools {
namespace {

namespace fs = std::filesystem;
using autotune::Deadline;

struct Path {
  std::string device, target;
  bool isCpu = false, isTaken = false, takesBfloat16 = true;
};

// Those that `kvx-gen --devices` does not rule out.
std::vector<Path> pathsIn(const std::string& listing) {
  const std::regex deviceLine(R"((\w+:\d+)  .*)"), pathLine(R"(  (\S+) +(taken|possible)(.*))");
  std::vector<Path> paths;
  std::istringstream lines(listing);
  std::string device;
  bool isCpu = false;
  std::smatch match;
  for (std::string line; std::getline(lines, line);) {
    if (std::regex_match(line, match, deviceLine)) {
      device = match[1];
      isCpu = line.ends_with(", a CPU");
    } else if (std::regex_match(line, match, pathLine)) {
      paths.push_back({device, match[1], isCpu, match[2] == "taken", match[3].length() == 0});
    }
  }
  return paths;
}

void printIndented(std::istream&& text) {
  for (std::string line; std::getline(text, line);) std::cout << "  " << line << '\n';
}

class CheckCommand {
 public:
  void declare(CLI::App& app) {
    app.add_option("--device", device_, "cuda:N or vulkan:N; default: each one present")
        ->check(notEmpty);
    app.add_option("--target", target_,
                   "One path of --devices in kvx-gen; default: all of a GPU's, and a CPU's best")
        ->check(notEmpty);
    app.add_option("--timeout", seconds_, "Seconds after which a path counts as hung")
        ->check(CLI::Range(1U, 86'400U))
        ->capture_default_str();
    app.add_option("--worker", workerLibrary_)->group("");
  }

  void run() {
    if (!workerLibrary_.empty()) return work();
    const DeferredInterruptions deferred;
    const TemporaryFolder scratch("kvx-check");
    scratch_ = scratch.path();
    utsname system{};
    uname(&system);
    std::cout << std::format("kvx {} on {} {} {}\n\n", KVX_VERSION, system.sysname, system.release,
                             system.machine)
              << std::flush;
    const std::string listing = generate({"--devices"}, Deadline(seconds_));
    std::cout << listing;

    std::vector<Path> paths = pathsIn(listing);
    std::erase_if(paths, [&](const Path& path) {
      return (!device_.empty() && path.device != device_) ||
             (!target_.empty() && path.target != target_);
    });
    if (paths.empty()) throw std::runtime_error("no device that is listed can take the check");
    unsigned tried = 0, failed = 0;
    std::string described;
    for (const Path& path : paths) {
      if (path.isCpu && !path.isTaken && target_.empty()) continue;
      if (std::exchange(described, path.device) != path.device) describe(path.device);
      ++tried;
      failed += check(path) ? 0 : 1;
    }
    if (failed > 0)
      throw std::runtime_error(std::format("{} of {} failed", failed, counted(tried, "path")));
    std::cout << std::format("\n{} passed\n", counted(tried, "path"));
  }

 private:
  [[nodiscard]] std::string generate(std::vector<std::string> arguments,
                                     const Deadline& deadline) const {
    return autotune::GeneratorRun(std::move(arguments), scratch_ / "kvx-gen").wait(deadline);
  }

  void describe(const std::string& device) const {
    if (!device.starts_with("vulkan")) return;
    const std::string description = generate({"--describe-device", device}, Deadline(seconds_));
    std::cout << std::format("\n{} is {}\n", device,
                             nlohmann::ordered_json::parse(description).dump());
  }

  // A CPU's driver compiles for minutes what a GPU's does in seconds, so it gets a small layer.
  [[nodiscard]] bool check(const Path& path) const {
    const bool isCpu = path.isCpu;
    const int kvHeads = isCpu ? 1 : 8, qHeads = isCpu ? 2 : 32, dim = isCpu ? 32 : 128;
    const char* type = path.takesBfloat16 ? "bf16" : "f16";
    std::cout << std::format("\n{}, {}: kvx at 4 bits, {}/{} heads of {}, {}\n", path.device,
                             path.target, qHeads, kvHeads, dim, type)
              << std::flush;
    const fs::path library = scratch_ / "library", log = scratch_ / "log";
    fs::remove(log);
    std::vector<std::string> arguments{"--preset=kvx",
                                       "--bits=4",
                                       std::format("--q-heads={}", qHeads),
                                       std::format("--kv-heads={}", kvHeads),
                                       std::format("--head-dim={}", dim),
                                       std::format("--dtype={}", type),
                                       "--target=" + path.target,
                                       "-o",
                                       library};
    if (path.device.starts_with("vulkan")) arguments.push_back("--for-device=" + path.device);

    std::string failure;
    try {
      const Progress progress("checking " + path.target);
      const Deadline deadline(seconds_);
      std::ignore = generate(arguments, deadline);
      const int status = runWorker(library, path.device, log, deadline);
      if (status != 0) failure = "the check ended with " + describeEnd(status);
    } catch (const autotune::GeneratorError& error) {
      failure = error.what();
    } catch (const autotune::OutOfTime&) {
      failure = "no result within " + counted(seconds_, "second");
    }
    printIndented(std::ifstream(log));
    if (!failure.empty()) printIndented(std::istringstream("FAILED: " + failure));
    return failure.empty();
  }

  // In a process of its own, so that a driver's crash or hang becomes a line of the report.
  static int runWorker(const fs::path& library, const std::string& device, const fs::path& log,
                       const Deadline& deadline) {
    const Descriptor nothing("/dev/null", O_RDONLY), messages(log, O_WRONLY | O_CREAT);
    Child worker({fs::read_symlink("/proc/self/exe"), "--worker", library, "--device", device},
                 {nothing.number(), messages.number(), messages.number()});
    while (!worker.ended()) {
      deadline.check();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    checkInterruption();
    return worker.stop();
  }

  void work() const {
    const client::LibraryHandle library = client::loadLibrary(workerLibrary_);
    const client::DeviceHandle device = client::openDevice(device_, library.get());
    if (!runChecks(library.get(), device.get(), std::cout))
      throw std::runtime_error("a result is wrong");
  }

  std::string device_, target_, workerLibrary_;
  unsigned seconds_ = 600;
  fs::path scratch_;
};

}  // namespace
}  // namespace kvx::tools

int main(int argc, char** argv) {
  return kvx::runCommand<kvx::tools::CheckCommand>(
      "kvx-check", "Checks and times kvx on each device present, and prints a report for a bug.",
      argc, argv);
}
