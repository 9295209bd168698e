// An item of --workload.
#include <numeric>
#include <stdexcept>

#include "autotune/measure/workload.h"
#include "tests/fuzz/fuzz.h"

void kvx::fuzz::tryInput(std::string_view bytes) try {
  using autotune::Workload;
  Workload workload = Workload::parse(bytes);
  expect(workload.batch >= 1 && workload.batch <= Workload::kMaxBatch && workload.context >= 1 &&
             workload.context <= Workload::kMaxContext,
         "a workload is within the limits");
  expect(Workload::parse(workload.text()).text() == workload.text(), "its text is read back");
  workload.ragged = true;
  const std::vector<uint32_t> lengths = workload.lengths();
  expect(std::accumulate(lengths.begin(), lengths.end(), uint64_t{0}) == workload.totalContext(),
         "ragged lengths add up");
} catch (const std::invalid_argument& error) {
  expect(*error.what() != '\0', "a refusal says why");
}
