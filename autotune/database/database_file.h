// A tuning database on disk, which several processes may add to.
#pragma once

#include <filesystem>
#include <span>

#include "abi/tuning_db.h"

namespace kvx::autotune {

// Adds the file's entries, which win over those already there. Throws if it cannot be read.
void readDatabase(const std::filesystem::path& path, TuningDatabase& database);
// Empty if there is no such file yet.
TuningDatabase databaseAt(const std::filesystem::path& path);
// Readers see the old file or the new one.
void writeDatabase(const std::filesystem::path& path, const TuningDatabase& database);
// Writers take turns.
void addToDatabase(const std::filesystem::path& path, TuningDatabase added);
// As TuningDatabase::prune, in turn with other writers. Returns how many entries went.
size_t pruneDatabase(const std::filesystem::path& path, std::span<const std::string> current);

}  // namespace kvx::autotune
