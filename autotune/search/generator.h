// Runs kvx-gen on a library's spec, as a subprocess.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "abi/tuning_db.h"
#include "autotune/deadline.h"
#include "autotune/trial.h"
#include "support/process.h"
#include "support/temporary_folder.h"

namespace kvx::autotune {

// kvx-gen ran, and refused or died.
struct GeneratorError : std::runtime_error {
  using runtime_error::runtime_error;
};

// One run of the kvx-gen that lies beside this program, else of the one on PATH.
class GeneratorRun {
 public:
  // Its messages go to files whose names start with `logs`.
  GeneratorRun(std::vector<std::string> arguments, std::filesystem::path logs);

  void lowerPriority() const { child_->lowerPriority(); }
  // Returns its standard output.
  std::string wait(const Deadline& deadline);

 private:
  std::filesystem::path logs_;
  std::optional<Child> child_;
};

// Compiles schedules in parallel, and in the background, into a scratch library.
class Compilation {
 public:
  // `arguments` name the spec and the target.
  Compilation(std::vector<std::string> arguments, std::vector<std::string> schedules,
              std::filesystem::path output, const std::string& stepSchedule);

  [[nodiscard]] const std::vector<std::string>& schedules() const { return schedules_; }
  void lowerPriority() const { run_->lowerPriority(); }
  // A layer has those of the schedules that fit it, or if none does its usual ones.
  std::vector<Candidate> wait(const Deadline& deadline);

 private:
  std::vector<std::string> schedules_;
  std::filesystem::path output_;
  std::optional<GeneratorRun> run_;
};

class Generator {
 public:
  // `library` is a folder that kvx-gen wrote, or the library in it.
  explicit Generator(const std::filesystem::path& library);

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  // Keeps everything that it compiles from now on within a Vulkan device's limits, beside
  // those of the devices that the library was compiled for.
  void fitTo(const std::string& device) { device_ = device; }
  // Where tuners share a device, all wait for the one that has it, so that one needs a core most.
  void compileAtLowPriority() { lowPriority_ = true; }
  // Those that fit the target's shared memory and registers, the likeliest first.
  std::vector<std::string> listSchedules(const std::string& target, const std::string& kernel,
                                         const Deadline& deadline);
  // The one step kernel to compile beside candidates of another kernel.
  void setStepSchedule(const std::string& schedule) { stepSchedule_ = schedule; }
  std::unique_ptr<Compilation> compile(const std::string& target,
                                       std::span<const std::string> schedules);
  // Replaces the library, and adds the entries that concern it to its tuning.json, atomically.
  void emit(const std::string& targets, const TuningDatabase& database);

 private:
  [[nodiscard]] std::vector<std::string> argumentsFor(const std::string& targets,
                                                      std::vector<std::string> more = {}) const;

  std::filesystem::path folder_;
  std::filesystem::path spec_;
  TemporaryFolder scratch_{"kvx-tune"};
  std::string device_;
  std::string stepSchedule_;
  bool lowPriority_ = false;
  unsigned compilations_ = 0;
};

}  // namespace kvx::autotune
