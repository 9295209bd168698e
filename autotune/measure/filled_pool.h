// An engine's pool that holds a rig's workload, with each request's next step planned.
#pragma once

#include "autotune/measure/rig.h"
#include "kvx/kvx_paged.h"

namespace kvx::autotune {

class FilledPool {
 public:
  // Each request has `more` tokens beyond the workload's.
  FilledPool(const Rig& rig, const Variant& variant, uint32_t more);

  // Writes and attends. The lengths stay as they are, so every call takes the same step.
  void step(const StepInputs& in, kvx_stream stream) const;
  [[nodiscard]] HeldTokens read(uint32_t request) const;

  [[nodiscard]] const kvx_paged_work& work() const { return work_; }
  // That a step must read.
  [[nodiscard]] uint64_t bytes() const;

 private:
  using Handle = std::unique_ptr<kvx_paged, client::Releaser<kvx_paged_release>>;
  struct Blocks {
    client::Tensor memory, table;
  };
  // A handle, and what its latest plan lies in.
  struct Planner {
    Handle handle;
    client::Tensor workspace;
  };

  [[nodiscard]] Planner plannerFor(uint32_t rows, const char* schedule) const;
  [[nodiscard]] Blocks blocksFor(const std::vector<uint32_t>& counts, uint32_t bytes) const;
  [[nodiscard]] kvx_paged_work plan(const Planner& planner, const std::vector<uint32_t>& tokens,
                                    const std::vector<uint32_t>& lengths) const;
  [[nodiscard]] kvx_paged_pool pool() const;
  void fill() const;

  const Rig& rig_;
  kvx_library* library_;
  std::vector<uint32_t> lengths_;
  std::optional<Blocks> pages_, tail_;
  Planner planner_;
  kvx_paged_work work_{};
};

}  // namespace kvx::autotune
