// A cache and its sequences. It joins three parts: who owns each sequence's pages (page_owner.h),
// the state of the plan (plan_state.h), and launching (launch.h).
//
// Every change is made in two phases: first whatever can fail, such as taking memory and staging
// edits, and then the launch and the host's bookkeeping.
#pragma once

#include <functional>
#include <memory>
#include <unordered_map>

#include "runtime/cache/plan_state.h"

namespace kvx::runtime {

class Cache : public Resource {
 public:
  Cache(std::shared_ptr<const Library> library, std::shared_ptr<Device> device,
        const kvx_cache_options& options);
  ~Cache() override { device_->drain(); }

  Sequence& createSequence();
  Sequence& fork(Sequence& parent, kvx_stream stream);
  Sequence& importSequence(std::span<const std::byte> data, kvx_stream stream);
  void release(Sequence& sequence) noexcept;
  void clear() noexcept;
  void setBudget(Sequence& sequence, const kvx_budget& budget) const;
  [[nodiscard]] kvx_budget budgetOf(const Sequence& sequence) const;
  void setPromptLength(Sequence& sequence, std::uint32_t tokens) const;

  void plan(const kvx_plan& request, kvx_stream stream);
  std::uint64_t planGraph();
  void run(Action action, const kvx_step& step, kvx_stream stream);
  void attend(const kvx_step& step, kvx_stream stream);
  void read(const Sequence& sequence, const kvx_read& read, kvx_stream stream);

  [[nodiscard]] std::uint32_t rowsOf(const Sequence& sequence, std::uint32_t layerNumber) const;
  kvx_stats stats(std::uint32_t layerNumber);

  // For the calls of between_steps.h.
  [[nodiscard]] const CacheResources& resources() const { return resources_; }
  void requirePolicy(const char* consequence) const;
  // Ends the sequence's plan, and makes it safe to take memory. `call` is as in "cannot drop".
  void pause(Sequence& sequence, const char* call, kvx_stream stream);
  // Runs `attempt`. If memory runs out, waits for the device to let pages go, and runs it again.
  void withRoom(kvx_stream stream, const std::function<void(bool deviceIsIdle)>& attempt);

 private:
  [[nodiscard]] Driver& driver() const { return device_->driver(); }
  void refuseCapture(kvx_stream stream, const char* call) const;
  [[nodiscard]] StepTensors checkPlannedStep(Action action, const kvx_step& step,
                                             bool capturing) const;
  void collectPages() noexcept;
  void startPlan(Plan& next, bool deviceIsIdle, kvx_stream stream);
  // Prepares each class's work lists. Unless `choosesSchedules`, a class keeps its schedules.
  [[nodiscard]] std::vector<LayerClass::Work> prepareLists(const Plan& plan, bool choosesSchedules,
                                                           Edits& edits) const;
  void forgetReleased(kvx_stream stream);

  std::shared_ptr<const Library> library_;
  std::shared_ptr<Device> device_;
  TargetChoice target_;
  Heap heap_;
  Staging staging_;
  DeviceStatus status_;
  Layers layers_;
  CacheResources resources_;
  std::unordered_map<const Sequence*, std::unique_ptr<Sequence>> sequences_;
  PlanState plans_;
};

}  // namespace kvx::runtime
