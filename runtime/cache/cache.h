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
  void release(Sequence& sequence) noexcept;
  void clear() noexcept;
  void setBudget(Sequence& sequence, const kvx_budget& budget) const;
  [[nodiscard]] kvx_budget budgetOf(const Sequence& sequence) const;
  void setPromptLength(Sequence& sequence, std::uint32_t tokens) const;

  // These act on one sequence after its last planned step, and are in between_steps.cpp.
  Sequence& fork(Sequence& parent, kvx_stream stream);
  void drop(Sequence& sequence, std::uint32_t tokens, kvx_stream stream);
  void rewind(Sequence& sequence, std::uint32_t tokens, kvx_stream stream);
  std::size_t exportSequence(Sequence& sequence, std::span<std::byte> to, kvx_stream stream);
  Sequence& importSequence(std::span<const std::byte> data, kvx_stream stream);
  void setHints(Sequence& sequence, std::uint32_t layerNumber, const DLTensor* hints,
                kvx_stream stream);
  void evict(Sequence& sequence, kvx_stream stream);
  void setFirstKeys(Sequence& sequence, std::uint32_t layerNumber, const DLTensor* keys,
                    kvx_stream stream);

  void plan(const kvx_plan& request, kvx_stream stream);
  std::uint64_t planGraph();
  void run(Action action, const kvx_step& step, kvx_stream stream);
  void attend(const kvx_step& step, kvx_stream stream);
  void read(const Sequence& sequence, const kvx_read& read, kvx_stream stream);

  [[nodiscard]] std::uint32_t rowsOf(const Sequence& sequence, std::uint32_t layerNumber) const;
  kvx_stats stats(std::uint32_t layerNumber);

 private:
  [[nodiscard]] Driver& driver() const { return device_->driver(); }
  void refuseCapture(kvx_stream stream, const char* call) const;
  void requirePolicy(const char* consequence) const;
  // Ends the sequence's plan, and makes it safe to take memory. `call` is as in "cannot drop".
  void pause(Sequence& sequence, const char* call, kvx_stream stream);
  [[nodiscard]] StepTensors checkPlannedStep(Action action, const kvx_step& step,
                                             bool capturing) const;
  void collectPages() noexcept;
  // Runs `attempt`. If memory runs out, waits for the device to let pages go, and runs it again.
  void withRoom(kvx_stream stream, const std::function<void(bool deviceIsIdle)>& attempt);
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
