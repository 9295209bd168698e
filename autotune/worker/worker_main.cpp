// The process in which kvx-tune's candidates run.
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <map>
#include <set>
#include <tuple>

#include "autotune/check/output_check.h"
#include "autotune/check/prompt_check.h"
#include "autotune/check/store_check.h"
#include "autotune/measure/recycling_driver.h"
#include "autotune/measure/step_kernels.h"
#include "autotune/worker/channel.h"
#include "autotune/worker/worker.h"
#include "runtime/api/internal.h"
#include "support/process.h"

namespace kvx::autotune {
namespace {

using Json = nlohmann::json;

class Server {
 public:
  // The caller shares `lock`, if there is one, whenever it asks for an answer.
  Server(const Channel& channel, const std::string& library, const std::string& device,
         const std::optional<LockFile>& lock)
      : channel_(channel),
        lock_(lock),
        library_(client::loadLibrary(library)),
        device_(recyclingMemory(client::openDevice(device, library_.get()))) {}

  [[nodiscard]] DeviceFacts facts() const {
    runtime::Driver& driver = runtime::driverOf(device_.get());
    const runtime::DeviceProperties& device = driver.properties();
    const TargetTaken target = targetTaken(library_.get(), device_.get());
    return {.id = device.id,
            .name = device.name,
            .target = target.name,
            .targetReason = target.reason,
            .driver = device.driverVersion,
            .isCpu = device.isCpu,
            .cacheBytes = device.cacheBytes,
            .freeBytes = driver.freeBytes(),
            .computeUnits = device.computeUnits};
  }

  Json answer(const Request& request) {
    try {
      return measure(request);
    } catch (const runtime::Error& error) {
      const kvx_status status = error.status();
      if (status == KVX_OUT_OF_MEMORY) return {{"full", error.what()}};
      // The latter: the kernel is past this device's limits.
      if (status != KVX_DEVICE_ERROR && status != KVX_INCOMPATIBLE) throw;
      return {{"rejected", error.what()}};
    }
  }

 private:
  struct Setting {
    std::optional<Rig> rig;
    std::optional<OutputCheck> check;
    std::optional<PromptCheck> promptCheck;
    std::set<std::string> passed;  // schedules, by the check of a prompt or of a pool
  };

  void announce(const Json& candidate) {
    running_ = candidate;
    pulse();
  }
  void pulse() const { channel_.send({{"running", running_}}); }

  [[nodiscard]] RigHooks hooks() const {
    // No candidate is running then, so the wait for the lock cannot count as its hanging.
    const auto onHost = [this](const std::function<void()>& work) {
      if (lock_) lock_->release();
      work();
      if (lock_) lock_->share();
    };
    return {.pulse = [this] { pulse(); }, .onHost = onHost};
  }

  Setting& settingFor(const Request& request) {
    const Workload& load = request.workload;
    Setting& setting = settings_[{request.layer, load.batch, load.context, load.tokens}];
    if (!setting.rig) {
      setting.rig.emplace(library_.get(), device_.get(), request.layer, load, hooks());
    }
    return setting;
  }

  Variant variantOf(const Candidate& candidate) {
    client::LibraryHandle& library = candidates_[candidate.library];
    if (!library) library = client::loadLibrary(candidate.library);
    return {.library = library.get(), .schedule = candidate.schedule};
  }

  Variant usualVariant(const Request& request) const {
    const auto kernels =
        kernelsOf(library_.get(), runtime::scanKernelOf(library_.get(), device_.get()).target,
                  request.layer, kernelOfSchedule(request.candidates.at(0).schedule));
    return {library_.get(), kernels.at(0)->schedule};
  }

  // It is the same for every workload, so a candidate takes it once.
  std::optional<std::string> storeProblem(const Request& request, const Variant& variant) {
    if (!storeChecked_.emplace(request.layer, variant.schedule).second) return std::nullopt;
    return storeChecks_
        .try_emplace(request.layer, usualVariant(request), device_.get(), request.layer,
                     request.workload.tokens, hooks())
        .first->second.problem(variant);
  }

  Json measure(const Request& request) {
    announce(nullptr);
    Setting& setting = settingFor(request);
    if (setting.rig->model().paged != 0) return measurePagedSteps(request, setting);
    return request.workload.isPrompt ? measurePrompts(request, setting)
                                     : measureSteps(request, setting);
  }

  Json measurePrompts(const Request& request, Setting& setting) {
    const Rig& rig = *setting.rig;
    if (!setting.promptCheck) setting.promptCheck.emplace(rig, usualVariant(request));
    std::deque<AppendReplays> replays;
    for (const Candidate& candidate : request.candidates) {
      announce(replays.size());
      const Variant variant = variantOf(candidate);
      if (setting.passed.insert(candidate.schedule).second) {
        if (const auto problem = setting.promptCheck->problem(variant))
          return {{"rejected", *problem}};
      }
      replays.emplace_back(rig, variant, request.effort);
    }
    return time(request, rig, replays, replays.front().bytes());
  }

  Json measureSteps(const Request& request, Setting& setting) {
    auto& [rig, check, promptCheck, passed] = setting;
    std::deque<StepReplays> replays;
    for (const Candidate& candidate : request.candidates) {
      announce(replays.size());
      const Variant variant = variantOf(candidate);
      FilledCache filled = rig->fill(variant);
      if (!check) {
        announce(nullptr);
        check.emplace(*rig, [&](uint32_t sequence) { return rig->read(filled, sequence); });
        announce(replays.size());
      }
      if (const auto problem = check->problem(filled)) return {{"rejected", *problem}};
      if (const auto problem = storeProblem(request, variant)) return {{"rejected", *problem}};
      replays.emplace_back(*rig, variant, std::move(filled), request.effort);
    }
    return time(request, *rig, replays, replays.front().facts().bytes);
  }

  // All candidates share the kernel that writes, so only their outputs can differ.
  Json measurePagedSteps(const Request& request, Setting& setting) {
    const Rig& rig = *setting.rig;
    std::deque<PagedReplays> replays;
    for (const Candidate& candidate : request.candidates) {
      announce(replays.size());
      const Variant variant = variantOf(candidate);
      if (setting.passed.insert(candidate.schedule).second) {
        constexpr uint32_t kOffTheEdge = 37;  // so that the tail is not empty
        const FilledPool filled(rig, variant, kOffTheEdge);
        if (!setting.check) {
          announce(nullptr);
          setting.check.emplace(rig, [&](uint32_t sequence) { return filled.read(sequence); });
          announce(replays.size());
        }
        if (const auto problem = setting.check->problem(filled)) return {{"rejected", *problem}};
      }
      replays.emplace_back(rig, variant, request.effort);
    }
    return time(request, rig, replays, replays.front().facts().bytes);
  }

  template <typename Replays>
  Measurement time(const Request& request, const Rig& rig, std::deque<Replays>& replays,
                   uint64_t bytes) {
    announce(nullptr);  // waiting for another tuner is not hanging
    if (lock_) lock_->own();
    Measurement result;
    result.steps =
        timeInTurn(replays.size(), request.effort.replays, request.giveUpAbove, [&](size_t index) {
          announce(index);
          return replays[index].replay();
        });
    replays.clear();
    announce(nullptr);
    if (request.timeReadOnly) {
      result.readOnlyUs = timeReadOnly(rig, library_.get(), bytes, request.effort).microseconds;
    }
    return result;
  }

  const Channel& channel_;
  const std::optional<LockFile>& lock_;
  Json running_;
  client::LibraryHandle library_;
  client::DeviceHandle device_;
  std::map<std::filesystem::path, client::LibraryHandle> candidates_;
  std::map<std::tuple<uint32_t, uint32_t, uint32_t, uint32_t>, Setting> settings_;
  std::map<uint32_t, StoreCheck> storeChecks_;
  // A rejection ends the process, so these have passed.
  std::set<std::pair<uint32_t, std::string>> storeChecked_;
};

}  // namespace

int runWorker(const std::string& library, const std::string& device, const std::string& lock) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // a kernel that hangs must not outlive a killed tuner
  Channel channel(STDIN_FILENO);
  try {
    // Workers may fill and check side by side; one that times owns the lock. Opening the device
    // is nearly all the host's work, and takes as long as a dozen trials, so it needs no lock.
    std::optional<LockFile> turns;
    if (!lock.empty()) turns.emplace(lock);
    Server server(channel, library, device, turns);
    Json answer = server.facts();
    while (true) {
      if (turns) turns->release();
      channel.send(answer);
      const auto request = channel.receive(Deadline());
      if (!request) return 0;
      if (turns) turns->share();
      answer = server.answer(*request);
    }
  } catch (const std::exception& error) {
    channel.send({{"error", error.what()}});
    return 1;
  }
}

}  // namespace kvx::autotune
