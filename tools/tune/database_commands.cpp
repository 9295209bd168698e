#include "tools/tune/database_commands.h"

#include <algorithm>
#include <filesystem>
#include <format>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "autotune/database/database_file.h"
#include "autotune/database/report.h"
#include "autotune/search/journal.h"
#include "support/json_tree.h"
#include "support/pending_file.h"
#include "support/terminal.h"
#include "tools/layer_flags.h"

namespace kvx::autotune {
namespace {

namespace fs = std::filesystem;

fs::path databaseOf(const fs::path& input) {
  return is_directory(input) ? input / kTuningFileName : input;
}

TuningDatabase readAll(const std::vector<std::string>& inputs) {
  TuningDatabase database;
  for (const std::string& input : inputs) readDatabase(databaseOf(input), database);
  return database;
}

void declareOutput(CLI::App& app, std::string& output, const char* help) {
  app.add_option("-o,--output", output, help)->required()->check(tools::notEmpty);
}

// A database's text must not steer the terminal.
std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, '?');
  return text;
}

class MergeCommand {
 public:
  void declare(CLI::App& app) {
    app.add_option("INPUT", inputs_, "Databases or library folders; a later one wins")->required();
    declareOutput(app, output_, "The database to add them to; it need not exist");
  }

  void run() const {
    const TuningDatabase merged = readAll(inputs_);
    PendingFile::probe(output_);
    addToDatabase(output_, merged);
    std::cout << std::format("wrote {}; entries merged: {}\n", output_, merged.entries().size());
  }

 private:
  std::vector<std::string> inputs_;
  std::string output_;
};

class PruneCommand {
 public:
  void declare(CLI::App& app) {
    app.add_option("DATABASE", database_, "A database or a library folder")->required();
    app.add_option("LIBRARY", libraries_, "Folders of libraries whose code is current")->required();
  }

  void run() const {
    std::vector<std::string> current;
    for (const fs::path library : libraries_) {
      const fs::path file = library / "manifest.json";
      try {
        JsonTree manifest(readJsonText(file, kMaxManifestBytes));
        for (const auto& kernel : manifest.root().at("kernels")) {
          current.push_back(kernel.at("content"));
        }
      } catch (const nlohmann::json::exception&) {
        throw std::runtime_error(file.string() + " is not a library's manifest");
      } catch (const std::runtime_error& error) {
        throw std::runtime_error(file.string() + ": " + error.what());
      }
    }
    const size_t removed = pruneDatabase(databaseOf(database_), current);
    std::cout << std::format("wrote {}; entries removed: {}\n", databaseOf(database_).string(),
                             removed);
  }

 private:
  std::string database_;
  std::vector<std::string> libraries_;
};

class ShowCommand {
 public:
  void declare(CLI::App& app) {
    app.add_option("INPUT", inputs_, "Databases or library folders")->required();
    app.add_flag("--json", json_, "Print them as one database");
  }

  void run() const {
    const TuningDatabase database = readAll(inputs_);
    if (json_) {
      std::cout << database.text();
      return;
    }
    if (database.entries().empty()) std::cout << "no entries\n";
    std::string shown;
    for (const TuningEntry& entry : database.entries()) {
      if (const std::string heading = headingOf(entry); heading != shown) {
        std::cout << printable(shown = heading) << '\n';
      }
      std::cout << std::format("  {:<20} {:>9.1f} us  share {:>5.1f}%  {}\n",
                               labelOf(entry.workload), entry.stepUs, 100 * entry.share,
                               printable(entry.schedule));
    }
  }

 private:
  std::vector<std::string> inputs_;
  bool json_ = false;
};

class ReportCommand {
 public:
  void declare(CLI::App& app) {
    app.add_option("INPUT", inputs_, "Library folders, databases, or journals (*.jsonl)")
        ->required();
    declareOutput(app, output_, "The HTML page to write");
  }

  void run() {
    for (const fs::path input : inputs_) {
      if (!is_directory(input)) {
        read(input);
        continue;
      }
      const bool journalled = exists(input / kJournalFileName);
      if (journalled) read(input / kJournalFileName);
      if (!journalled || exists(databaseOf(input))) read(databaseOf(input));
    }
    requireRoomForPage();
    PendingFile file(output_);
    file.write(reportPage(database_, logs_));
    file.commit();
    std::cout << "wrote " << output_ << '\n';
  }

 private:
  void read(const fs::path& file) {
    if (file.extension() == fs::path(kJournalFileName).extension()) {
      readJournal(file, logs_);
    } else {
      readDatabase(file, database_);
    }
  }

  // A slip such as `-o team.json` must not cost a database.
  void requireRoomForPage() const {
    const fs::path extension = fs::path(output_).extension();
    char first = '<';
    if (fs::is_regular_file(output_)) std::ifstream(output_) >> first;
    if (first != '<') {
      throw CLI::ValidationError("--output", output_ + " exists, and is not an HTML page");
    }
    if (extension == ".json" || extension == ".jsonl") {
      throw CLI::ValidationError("--output", output_ + " is named like a database, not a page");
    }
  }

  std::vector<std::string> inputs_;
  std::string output_;
  TuningDatabase database_;
  SearchLogs logs_;
};

}  // namespace

std::optional<int> runDatabaseCommand(int argc, char** argv) {
  const std::string_view name = argc > 1 ? argv[1] : "";
  if (name == "merge") {
    return runCommand<MergeCommand>("kvx-tune merge", "Adds tuning databases to another.", argc - 1,
                                    argv + 1);
  }
  if (name == "prune") {
    return runCommand<PruneCommand>("kvx-tune prune",
                                    "Removes entries that were measured again with current code.",
                                    argc - 1, argv + 1);
  }
  if (name == "show") {
    return runCommand<ShowCommand>("kvx-tune show", "Lists the entries of tuning databases.",
                                   argc - 1, argv + 1);
  }
  if (name == "report") {
    return runCommand<ReportCommand>(
        "kvx-tune report", "Writes one HTML page of results and searches.", argc - 1, argv + 1);
  }
  return std::nullopt;
}

}  // namespace kvx::autotune
