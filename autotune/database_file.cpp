#include "autotune/database_file.h"

#include <optional>
#include <stdexcept>
#include <system_error>

#include "autotune/process.h"
#include "runtime/tools/pending_file.h"

namespace kvx::autotune {
namespace {

namespace fs = std::filesystem;

// The database itself cannot be locked, since each writer replaces it.
class Turn {
 public:
  explicit Turn(const fs::path& database)
      : path_(fs::weakly_canonical(database).string() + ".lock") {
    do {
      lock_.emplace(path_);
    } while (!lock_->isOn(path_));
  }
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() {
    std::error_code ignored;
    fs::remove(path_, ignored);
  }

 private:
  fs::path path_;
  std::optional<FileLock> lock_;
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

size_t pruneDatabase(const fs::path& path, std::span<const std::string> current) {
  const Turn turn(path);
  TuningDatabase database;
  readDatabase(path, database);
  const size_t before = database.entries().size();
  database.prune(current);
  tools::PendingFile file(path);
  file.write(database.text());
  file.commit();
  return before - database.entries().size();
}

void addToDatabase(const fs::path& path, std::span<const TuningEntry> entries) {
  const Turn turn(path);
  TuningDatabase database = databaseAt(path);
  for (const TuningEntry& entry : entries) database.put(entry);
  tools::PendingFile file(path);
  file.write(database.text());
  file.commit();
}

}  // namespace kvx::autotune
