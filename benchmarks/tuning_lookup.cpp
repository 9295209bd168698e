// The host's time for one lookup in a tuning database of over half the largest size.
#include <algorithm>
#include <array>
#include <chrono>
#include <format>
#include <iostream>
#include <string>
#include <vector>

#include "abi/tuning_db.h"

namespace {

constexpr uint32_t kEntries = 1 << 15;
constexpr uint32_t kWorkloads = 16;  // as many as kvx-tune covers unasked
constexpr uint32_t kLookups = 2000;
constexpr const char* kContent = "0123456789abcdef";
constexpr std::array<kvx::CompiledSchedule, 2> kCompiled = {
    {{"warps=6,stages=2,queries=4,blocks=2", kContent},
     {"warps=8,stages=2,queries=4,blocks=2", kContent}}};

std::string shapeName(uint32_t index) { return std::format("{:016x}", index); }
std::string deviceName(uint32_t index) { return std::format("GPU model {:02}", index); }

// They are put in the database's order, so each goes at its end.
kvx::TuningDatabase fullDatabase(uint32_t devices) {
  kvx::TuningDatabase database;
  for (uint32_t index = 0; index < kEntries; ++index) {
    const uint32_t workload = index % kWorkloads;
    database.put({.device = deviceName(index / kWorkloads % devices),
                  .target = "sm_90",
                  .shape = shapeName(index / kWorkloads / devices),
                  .content = kContent,
                  .schedule = std::string(kCompiled.at(index % 2).schedule),
                  .workload = {1U << (workload / 4 * 2), 1024U << (workload % 4 * 2), 8},
                  .baseline = kContent});
  }
  return database;
}

}  // namespace

int main() {
  using Clock = std::chrono::steady_clock;
  for (const uint32_t devices : {1, 16}) {
    const kvx::TuningDatabase database = fullDatabase(devices);
    const std::string device = deviceName(0);
    const std::string shape = shapeName(kEntries / kWorkloads / devices / 2);
    std::vector<double> times;
    uint32_t found = 0;
    for (uint32_t index = 0; index < kLookups; ++index) {
      const auto start = Clock::now();
      const kvx::TuningChoice choice =
          database.lookup({device, "sm_90", shape, {1 + index % 64, 1024 + index, 8}, kCompiled});
      times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - start).count());
      found += choice.match != kvx::TuningMatch::Default ? 1 : 0;
    }
    std::ranges::sort(times);
    std::cout << std::format(
        "{} entries in {} MiB, {} of them for the kernel: median {:.1f} us; {} of {} found one\n",
        database.entries().size(), database.text().size() >> 20, devices * kWorkloads,
        times[kLookups / 2], found, kLookups);
  }
}
