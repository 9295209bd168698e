// The tuning database: which schedule was fastest for a kernel, a device and a workload.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "abi/schedule.h"

namespace kvx {

inline constexpr unsigned kTuningVersion = 1;
inline constexpr std::size_t kMaxTuningBytes = std::size_t{64} << 20;
inline constexpr const char* kTuningFileName = "tuning.json";

// For an append or a score, `context` is the tokens that the call stores, and `tokens` is 1.
struct TuningWorkload {
  std::uint32_t batch = 1;
  std::uint32_t context = 0;  // the mean over the batch
  std::uint32_t kvHeads = 1;
  std::uint32_t tokens = 1;  // per sequence and step
  bool operator==(const TuningWorkload&) const = default;
};

struct TuningEntry {
  std::string device;   // kvx_device_info::name
  std::string target;   // kvx_abi_kernel::target
  std::string shape;    // kvx_abi_layer_class::shape
  std::string content;  // kvx_abi_kernel::content
  std::string schedule;
  TuningWorkload workload;
  double stepUs = 0;
  double spread = 0;  // of the timings, relative to their median
  double share = 0;
  std::string driver;
  std::string compiler;
  std::string name;      // of the library that was tuned, for people
  double defaultUs = 0;  // of the untuned schedule, in the same run; 0 if that was not timed
  // The content of the first schedule's kernel. Unlike the winner's, it is the same for every
  // search of the same code.
  std::string baseline;
  std::string unknownKeys;  // a JSON object that is written back as it was read; empty if none
  bool operator==(const TuningEntry&) const = default;
};

struct CompiledSchedule {
  std::string_view schedule;
  std::string_view content;
};

struct TuningQuery {
  std::string_view device;
  std::string_view target;
  std::string_view shape;
  TuningWorkload workload;
  std::span<const CompiledSchedule> schedules;  // of one kernel, the default first
  bool isBorrowed = false;  // the shape is not the kernel's own, but a similar one
};

enum class TuningMatch : std::uint8_t { Default, Nearest, Exact };

struct TuningChoice {
  TuningMatch match = TuningMatch::Default;
  std::size_t schedule = 0;  // an index into the query's schedules
  TuningWorkload workload;   // of the entry chosen, if any
  std::string reason;
};

class TuningDatabase {
 public:
  // Adds a file's entries. Returns what is wrong with it, if anything, and then adds none.
  [[nodiscard]] std::optional<std::string> read(const std::filesystem::path& path);
  // The same for a file's text, which messages call `name`.
  [[nodiscard]] std::optional<std::string> add(const std::string& text, const std::string& name);
  // Adds another's entries and unknown keys, which win over those here.
  void merge(TuningDatabase later);
  [[nodiscard]] std::string text() const;

  // Replaces the entry of the same shape, target, kernel, device, workload and baseline, if any.
  void put(TuningEntry entry);
  // Removes the entries that differ only in their baseline from one whose baseline is `current`.
  void prune(std::span<const std::string> current);
  // Ordered by shape, target, kernel, device, workload and baseline.
  [[nodiscard]] const std::vector<TuningEntry>& entries() const { return entries_; }

  // Exact: the same device, code and workload, a context within a quarter counting as the same.
  // Else the nearest entry of the same shape and target, else the first schedule.
  [[nodiscard]] TuningChoice lookup(const TuningQuery& query) const;

 private:
  std::vector<TuningEntry> entries_;
  std::string unknownKeys_;  // as an entry's, for those beside "version" and "entries"
};

}  // namespace kvx
