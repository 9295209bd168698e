#include "autotune/measure/host_cost.h"

#include <chrono>
#include <vector>

#include "autotune/measure/timing.h"

namespace kvx::autotune {

HostCost measureHostCost(const Rig& rig, const Variant& variant, uint32_t steps) {
  using Clock = std::chrono::steady_clock;
  const FilledCache filled = rig.fill(variant);
  kvx_cache* cache = filled.cache.get();
  const std::vector<uint32_t> tokens(filled.sequences.size(), rig.workload().tokens);
  uint32_t taken = 0;
  const std::vector<Timing> timings = timeInTurn(2, steps, 0, [&](size_t call) {
    const StepInputs inputs = rig.inputs(taken);
    client::check(kvx_device_wait(rig.device(), nullptr));
    const Clock::time_point start = Clock::now();
    if (call == 0) {
      client::plan(cache, filled.sequences, tokens, {});
    } else {
      rig.step(cache, inputs, nullptr);
      ++taken;
    }
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  });
  client::check(kvx_device_wait(rig.device(), nullptr));
  const kvx_stats stats = client::statsOf(cache, rig.layer());
  return {.planMicroseconds = timings[0].microseconds,
          .stepMicroseconds = timings[1].microseconds,
          .usedBytes = stats.page_bytes + stats.ring_bytes + stats.ledger_bytes,
          .reservedBytes = stats.reserved_bytes};
}

}  // namespace kvx::autotune
