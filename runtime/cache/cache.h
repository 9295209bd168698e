// A cache and its sequences. Every change is made in two phases: first whatever can fail (taking
// memory, staging edits), and then the launch and the host's bookkeeping.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "runtime/cache/layer_class.h"
#include "runtime/cache/ledgers.h"
#include "runtime/cache/streams.h"
#include "runtime/device/device.h"
#include "runtime/memory/edits.h"

namespace kvx::runtime {
class Cache;
}

struct kvx_sequence {
  kvx::runtime::Cache* cache = nullptr;
  std::uint32_t length = 0;                    // counting planned tokens
  std::uint32_t greatestLength = 0;            // reached under earlier plans
  std::optional<std::size_t> member;           // where the current plan lists it
  std::vector<kvx::runtime::Streams> streams;  // for each of the cache's classes
  // With a policy:
  std::optional<kvx::runtime::Ledgers> ledgers;
  kvx::runtime::Retention retention;  // before the current plan's steps
  kvx_abi_budget_request budget{};
};

namespace kvx::runtime {

using Sequence = kvx_sequence;

inline constexpr std::uint32_t kMaxLength = 1 << 30;

class Cache : public Resource {
 public:
  Cache(std::shared_ptr<const Library> library, std::shared_ptr<Device> device,
        const kvx_cache_options& options);
  ~Cache() override { device_->drain(); }

  // In cache.cpp.
  Sequence& createSequence();
  Sequence& fork(Sequence& parent, kvx_stream stream);
  void drop(Sequence& sequence, std::uint32_t tokens, kvx_stream stream);
  void release(Sequence& sequence) noexcept;
  void clear() noexcept;
  kvx_stats stats(std::uint32_t layer);

  // In cache_plan.cpp.
  void plan(const kvx_plan& request, kvx_stream stream);

  // In cache_launch.cpp.
  void run(Action action, const kvx_step& step, kvx_stream stream);
  void read(const Sequence& sequence, const kvx_read& read, kvx_stream stream);

  // In cache_policy.cpp.
  void setBudget(Sequence& sequence, const kvx_budget& budget) const;
  void setPromptLength(Sequence& sequence, std::uint32_t tokens) const;
  std::uint32_t rowsOf(const Sequence& sequence, std::uint32_t layer);

 private:
  struct Layer {
    std::uint32_t layerClass = 0;  // an index into classes_
    std::uint32_t index = 0;       // within the class
    std::uint32_t stepsTaken = 0;  // under the current plan, outside graphs
  };

  struct Member {
    Sequence* sequence;  // null once it has been released, or the plan has ended
    std::uint32_t firstRow;
    Retention retention;  // with a policy, before the first step
  };

  // Lists only the sequences that get tokens.
  struct Plan {
    std::vector<Member> members;
    std::vector<SequenceWork> work;  // for each member
    std::uint32_t steps = 0;         // 0: there has been no plan
    std::uint32_t rows = 0;
    bool appendOnly = false;
    bool ended = false;
    bool listsReleased = false;  // the device's work lists still name a released sequence
    // With a policy, for each class: `work` with the slots expected, and with the tokens stored.
    std::vector<std::vector<SequenceWork>> expected, stored;
    bool stepsObserve = false;  // whether the score kernel can have anything to do
    bool appendsObserve = false;
  };

  // What a plan changes in one member.
  struct Update {
    std::vector<Streams::Update> streams;  // for each class
    Ledgers::Update ledgers;
    Retention retention;
  };

  Driver& driver() const { return device_->driver(); }
  Layer& layerAt(std::uint32_t layer);
  Sequence& adopt(std::unique_ptr<Sequence> sequence);
  void forkMemory(Sequence& parent, Sequence& child, kvx_stream stream);
  double stepBytes(std::uint32_t layer);
  void refuseCapture(kvx_stream stream, const char* call) const;
  void reportFaults() const;

  // The steps that every layer has taken. Replays cannot be counted, so after a capture, all.
  std::uint32_t stepsDone() const;
  std::uint32_t lengthAfter(const Sequence& sequence, std::uint32_t steps) const;
  void requireNoStepsLeft(const Sequence& sequence, const char* call) const;
  void endPlan() noexcept;

  Plan checkPlan(const kvx_plan& request) const;
  Update prepareMember(const Plan& plan, std::size_t member, Edits& edits) const;
  void startPlan(Plan& next, bool deviceIsIdle, kvx_stream stream);
  LayerClass::Work prepareWork(const Plan& plan, std::size_t layerClass, ScheduleChoices choice,
                               std::span<const Update> updates, Edits& edits) const;
  void forgetReleased(kvx_stream stream);
  void collectAllRetired() noexcept;
  // Runs `attempt`, and if memory ran out, again once the device has retired all that it will.
  void withRoom(kvx_stream stream, const std::function<void(bool deviceIsIdle)>& attempt);

  // In cache_policy.cpp.
  void adoptPolicy(const kvx_abi_policy& abi);
  bool keepsOneSet() const { return policy_ && policy_->abi.scope == KVX_ABI_ONE_SET; }
  Retention retentionAfter(const Sequence& sequence, std::uint32_t steps) const;
  // `index` is the sequence's in the caller's plan.
  Retention beginRetention(const Sequence& sequence, std::size_t index, std::uint32_t tokens,
                           std::uint32_t steps) const;
  void requireLayersInStep(const Layer& layer) const;
  // Tells the members' ledgers if the plan's supply of pages is sure to be taken.
  void noteSteps() noexcept;
  void collectReturned(Sequence& sequence) const noexcept;
  void estimateWork(Plan& plan) const;
  void launchWithPolicy(Action action, const Layer& layer, const kvx_abi_step_args& step,
                        Address hints, bool capturing, kvx_stream stream) const;
  void dropWithPolicy(Sequence& sequence, std::uint32_t tokens, kvx_stream stream);

  std::shared_ptr<const Library> library_;
  std::shared_ptr<Device> device_;
  TargetChoice target_;
  Heap heap_;
  Staging staging_;
  Block faults_;
  std::uint32_t firstLayer_ = 0;
  std::uint32_t maxDrop_ = 0;
  std::vector<Layer> layers_;
  std::deque<LayerClass> classes_;
  std::optional<CachePolicy> policy_;
  Block planReached_;  // a PlanNumber that the device writes
  PlanNumber planNumber_ = 0;
  std::unordered_map<const Sequence*, std::unique_ptr<Sequence>> sequences_;
  Plan plan_;
  bool captured_ = false;
};

}  // namespace kvx::runtime
