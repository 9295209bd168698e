// Runs searches: compiles schedules in rounds, screens each quickly, and times the finalists.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "autotune/deadline.h"
#include "autotune/search/generator.h"
#include "autotune/search/journal.h"
#include "autotune/search/search.h"
#include "autotune/worker/worker.h"

namespace kvx::autotune {

struct TunerOptions {
  Effort effort;           // of the finals
  bool mayShorten = true;  // its replays, where fewer steps do as well
  bool exhaustive = false;
  double patience = 0;  // seconds without progress, after which a candidate hangs
  size_t targets = 1;   // that the library is emitted for afterwards
  std::function<void(const Search&)> onFinished;
};

class Tuner {
 public:
  Tuner(std::span<Search> searches, Generator& generator, Worker& worker, JournalWriter& journal,
        TunerOptions options, const Deadline& deadline);

  // Gives each search each schedule in turn, so that all have an answer early. Stops in time for
  // the library to be emitted by the deadline. False if that cut anything short.
  bool run(std::vector<std::string> schedules);

 private:
  void screenAll(std::vector<std::string> schedules);
  std::unique_ptr<Compilation> compileNext(std::vector<std::string>& schedules, size_t count);
  std::vector<Candidate> collect(Compilation& compilation);
  void reserveTime(double compileSeconds);
  [[nodiscard]] Effort fullEffort(const Search& search) const;
  void screen(Search& search, const Candidate& candidate);
  void holdFinal(Search& search);
  // False if a candidate was rejected, or they did not fit.
  bool measure(Search& search, Request request, bool isFinal);
  void record(Search& search, const Candidate& candidate, Trial trial);

  std::span<Search> searches_;
  Generator& generator_;
  Worker& worker_;
  JournalWriter& journal_;
  TunerOptions options_;
  Deadline screening_, finals_;
  double earlierSeconds_ = 0;  // of the run that this one resumes
};

}  // namespace kvx::autotune
