// One class of layers on an engine's pool: its kernels, and which of them a batch takes.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "kvx/kvx_paged.h"
#include "runtime/device/device.h"
#include "runtime/device/step_tensors.h"
#include "runtime/paged/workspace.h"
#include "runtime/plan/schedule_choice.h"

namespace kvx::runtime {

kvx_paged_layout describePool(const Library& library, std::uint32_t layer);

class PagedLayer {
 public:
  PagedLayer(std::shared_ptr<const Library> library, std::shared_ptr<Device> device,
             const kvx_paged_options& options);

  [[nodiscard]] std::uint64_t workspaceBytes() const { return workspace_.bytes; }
  [[nodiscard]] kvx_paged_work plan(const kvx_paged_batch& batch, kvx_stream stream) const;
  // Action::Append is the write.
  void run(Action action, const kvx_paged_work& work, const kvx_paged_pool& pool,
           const kvx_step& step, kvx_stream stream, bool onlyAttends) const;
  void read(const kvx_paged_pool& pool, const kvx_paged_range& range, kvx_stream stream) const;

 private:
  struct Launch {
    const kvx_abi_kernel* abi;
    const Kernel* kernel;
    std::uint32_t grid;
  };
  // What kvx_paged_work::internal holds.
  struct Planned {
    const PagedLayer* owner;
    Address workspace;
    std::uint32_t requests, rows;
    std::uint32_t step, longStep;  // indices of step kernels, or kNoKernel
  };
  static constexpr std::uint32_t kNoKernel = UINT32_MAX;

  [[nodiscard]] Driver& driver() const { return device_->driver(); }
  [[nodiscard]] std::vector<Launch> load(std::uint32_t role,
                                         const kvx_paged_options& options) const;
  [[nodiscard]] std::uint64_t jobsOf(const kvx_abi_kernel& kernel, std::uint32_t requests,
                                     std::uint64_t rows) const;
  [[nodiscard]] Workspace::Limits workspaceLimits() const;
  [[nodiscard]] std::uint32_t widest() const;
  [[nodiscard]] ScheduleChoice choose(std::uint32_t requests, SequenceWork each,
                                      std::uint64_t rows) const;
  void launchPlan(List list, const Launch& launch, kvx_abi_plan_args arguments, Address workspace,
                  kvx_stream stream) const;

  std::shared_ptr<const Library> library_;
  std::shared_ptr<Device> device_;
  std::uint32_t class_;
  ClassLayout layout_;
  std::uint32_t maxRequests_, maxRows_;
  std::int32_t nullBlock_;
  bool isForced_;
  std::vector<Launch> steps_;
  Launch write_, plan_, read_;
  Workspace workspace_;
};

}  // namespace kvx::runtime
