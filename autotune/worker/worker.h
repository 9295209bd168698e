// Candidates run in another process, so that one that crashes or hangs costs only itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "autotune/deadline.h"
#include "autotune/measure/timing.h"
#include "autotune/trial.h"

namespace kvx::autotune {

struct DeviceFacts {
  std::string id, name, target, targetReason, driver;
  bool isCpu = false;
  uint64_t cacheBytes = 0;  // 0 if unknown
  uint64_t freeBytes = 0;
  uint32_t computeUnits = 0;
};

// Checks the candidates' outputs, then times them in turn.
struct Request {
  uint32_t layer = 0;
  Workload workload;
  Effort effort;
  std::vector<Candidate> candidates;
  double giveUpAbove = 0;  // as for timeInTurn
  bool timeReadOnly = false;
};

struct Measurement {
  std::vector<Timing> steps;  // of each candidate
  double readOnlyUs = 0;
};

struct Rejection : std::runtime_error {
  Rejection(size_t index, const std::string& why) : runtime_error(why), candidate(index) {}
  size_t candidate;  // among the request's
};

struct DoesNotFit : std::runtime_error {
  using runtime_error::runtime_error;
};

class Worker {
 public:
  // An empty `device` means the first that the library was built for. Workers with one `lock` file
  // time only while the others leave the device alone; empty: none. Throws OutOfTime.
  Worker(std::string library, std::string device, std::string lock, const Deadline& deadline);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  [[nodiscard]] const DeviceFacts& device() const { return facts_; }
  // A candidate hangs if one fill, check or replay takes over `patience` seconds. Throws Rejection,
  // DoesNotFit or OutOfTime, after which the next call gets a new process: a wrong kernel may have
  // written anywhere.
  Measurement measure(const Request& request, double patience, const Deadline& deadline);
  // Frees the device.
  void stop();

 private:
  struct Process;

  std::unique_ptr<Process> start(const Deadline& deadline);

  std::string library_;
  std::string lock_;
  DeviceFacts facts_;
  std::unique_ptr<Process> process_;
};

// The other side: `kvx-tune worker LIBRARY DEVICE LOCK`, with the socket as its standard input.
inline constexpr const char* kWorkerCommand = "worker";
int runWorker(const std::string& library, const std::string& device, const std::string& lock);

}  // namespace kvx::autotune
