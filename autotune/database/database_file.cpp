#include "autotune/database/database_file.h"

#include <format>
#include <optional>
#include <stdexcept>
#include <system_error>
#include <utility>

#include "support/interruption.h"
#include "support/pending_file.h"
#include "support/process.h"

namespace kvx::autotune {
namespace {

namespace fs = std::filesystem;

// The database itself cannot be locked, since each writer replaces it.
class Turn {
 public:
  explicit Turn(const fs::path& database)
      : path_(fs::weakly_canonical(database).string() + ".lock") {
    do {
      lock_.emplace(path_).own();
    } while (!lock_->isCurrent());
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    std::error_code ignored;
    fs::remove(path_, ignored);
  }

 private:
  DeferredInterruptions deferred_;
  fs::path path_;
  std::optional<LockFile> lock_;
};

}  // namespace

void readDatabase(const fs::path& path, TuningDatabase& database) {
  if (const auto problem = database.read(path)) throw std::runtime_error(*problem);
}

TuningDatabase databaseAt(const fs::path& path) {
  TuningDatabase database;
  if (exists(path)) readDatabase(path, database);
  return database;
}

void writeDatabase(const fs::path& path, const TuningDatabase& database) {
  const std::string text = database.text();
  if (text.size() > kMaxTuningBytes) {
    throw std::runtime_error(
        std::format("{} would be larger than {} MiB", path.string(), kMaxTuningBytes >> 20));
  }
  PendingFile file(path);
  file.write(text);
  file.commit();
}

size_t pruneDatabase(const fs::path& path, std::span<const std::string> current) {
  const Turn turn(path);
  TuningDatabase database;
  readDatabase(path, database);
  const size_t before = database.entries().size();
  database.prune(current);
  writeDatabase(path, database);
  return before - database.entries().size();
}

void addToDatabase(const fs::path& path, TuningDatabase added) {
  const Turn turn(path);
  TuningDatabase database = databaseAt(path);
  database.merge(std::move(added));
  writeDatabase(path, database);
}

}  // namespace kvx::autotune
