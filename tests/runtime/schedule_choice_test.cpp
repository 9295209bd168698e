// Which step kernel a batch gets where nothing is tuned for it.
#include "runtime/plan/schedule_choice.h"

#include <gtest/gtest.h>

namespace kvx::runtime {
namespace {

class Untuned : public testing::Test {
 protected:
  // For 16 query heads on each of 4 KV heads, on a device of 132 compute units.
  std::string chosen(std::uint32_t batch, SequenceWork each) {
    const std::array<const kvx_abi_kernel*, 3> kernels{&usual_, &large_, &wide_};
    DeviceProperties device;
    device.computeUnits = 132;
    const std::vector<SequenceWork> work(batch, each);
    return kernels.at(chooseSchedule(database_, device, layout_, kernels, work).index)->schedule;
  }

  TuningDatabase database_;

 private:
  static kvx_abi_kernel kernel(const char* name, std::uint32_t blocks, std::uint32_t queries,
                               std::uint32_t pageWork) {
    return {.target = "sm_90",
            .schedule = name,
            .content = "",
            .blocks_per_unit = blocks,
            .queries = queries,
            .page_work = pageWork};
  }

  ClassLayout layout_{
      .abi = {.shape = "", .q_heads = 64, .kv_heads = 4, .page_tokens = 64, .page_bytes = 6144},
      .layers = 1,
      .kvHeads = 4};
  kvx_abi_kernel usual_ = kernel("usual", 2, 8, 8600);
  kvx_abi_kernel large_ = kernel("large", 1, 8, 8600);
  kvx_abi_kernel wide_ = kernel("wide", 2, 16, 17400);
};

TEST_F(Untuned, FewTilesTakeOneLargeThreadBlock) { EXPECT_EQ(chosen(1, {32768, 1}), "large"); }

TEST_F(Untuned, ManyLongTilesTakeTheFirstKernel) { EXPECT_EQ(chosen(32, {8192, 1}), "usual"); }

TEST_F(Untuned, WiderTilesSaveTails) {
  EXPECT_EQ(chosen(64, {1024, 1}), "wide");
  EXPECT_EQ(chosen(1, {4096, 512}), "wide");
}

TEST_F(Untuned, AnEntryForOneLongSequenceDoesNotServeManyShortOnes) {
  database_.put({.target = "sm_90", .schedule = "large", .workload = {1, 32768, 4}});
  EXPECT_EQ(chosen(2, {8192, 1}), "large");
  EXPECT_EQ(chosen(64, {512, 1}), "wide");
}

TEST_F(Untuned, AnEntryThatBeatTheEstimateServesSimilarBatches) {
  database_.put({.target = "sm_90", .schedule = "large", .workload = {64, 1024, 4}});
  EXPECT_EQ(chosen(64, {512, 1}), "large");
}

}  // namespace
}  // namespace kvx::runtime
