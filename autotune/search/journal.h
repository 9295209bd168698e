// The journal beside a library: a line of JSON for each trial, written as soon as it is known.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "autotune/trial.h"
#include "support/process.h"

namespace kvx::autotune {

inline constexpr const char* kJournalFileName = "tuning.jsonl";

struct SearchLog {
  std::vector<Trial> trials;
  bool closed = false;  // its run came to the end, so the next starts anew
};

// The latest search of each key.
using SearchLogs = std::map<SearchKey, SearchLog>;

// Passes over lines that a killed writer left unfinished.
void readJournal(const std::filesystem::path& path, SearchLogs& logs);

// Several processes may add to one journal.
class JournalWriter {
 public:
  explicit JournalWriter(std::filesystem::path path);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  void add(const SearchKey& key, const Trial& trial);
  void close(const SearchKey& key);

 private:
  void append(const std::string& line);

  std::filesystem::path path_;
  Descriptor file_;
};

}  // namespace kvx::autotune
