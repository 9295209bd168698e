// Runs kvx-gen on a library's spec, as a subprocess.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "autotune/deadline.h"
#include "runtime/tools/api.h"
#include "runtime/tuning_db.h"

namespace kvx::autotune {

struct CompiledCandidates {
  tools::LibraryHandle library;
  // Of local memory, spills included, for each kernel's content hash; 0 where the target won't say.
  std::map<std::string, uint64_t> localBytes;
};

// Uses the kvx-gen that lies beside this program, else the one on PATH.
class Generator {
 public:
  // `library` is a folder that kvx-gen wrote, or the library in it.
  explicit Generator(const std::filesystem::path& library);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  // The likeliest first.
  std::vector<std::string> listSchedules(const std::string& target, const Deadline& deadline);
  // In parallel, into a scratch library.
  CompiledCandidates compile(const std::string& target, std::span<const std::string> schedules,
                             const Deadline& deadline);
  // Replaces the library, and adds the entries that concern it to its tuning.json, atomically.
  void emit(const std::string& targets, const TuningDatabase& database);

 private:
  // Returns its standard output.
  std::string run(std::vector<std::string> flags, const Deadline& deadline);

  std::filesystem::path folder_;
  std::filesystem::path scratch_;
  unsigned compilations_ = 0;
};

}  // namespace kvx::autotune
