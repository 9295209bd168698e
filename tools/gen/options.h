// kvx-gen's command line.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dsl/resolve/load.h"

namespace CLI {  // NOLINT(readability-identifier-naming)
class App;
}

namespace kvx::gen {

struct Workload {
  uint64_t batch = 0, context = 0;
};

struct Options {
  std::optional<std::string> specFile, preset, configFile, laneIrFile, modelFile;
  std::optional<std::string> upgraded;
  Overrides overrides;  // without the model
  std::vector<std::string> targets, schedules, databases;
  std::vector<std::string> forDevices;
  std::optional<std::string> describedDevice;
  std::string output;
  std::string emit;
  std::string role;
  std::optional<Workload> plan;
  std::optional<uint64_t> memory;
  bool paged = false;
  bool json = false;
  bool list = false;
  bool listDevices = false;
  bool printTargets = false;
};

void declareOptions(CLI::App& app, Options& options);

}  // namespace kvx::gen
