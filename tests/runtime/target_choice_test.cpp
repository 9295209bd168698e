// Which of a library's targets a device takes, where it has several paths.
#include "runtime/library/library.h"
#include "tests/runtime/expectations.h"
#include "tests/runtime/host_driver.h"

namespace kvx::runtime {
namespace {

class TwoPaths : public HostDriver {
 public:
  TwoPaths() { properties_.offers = {{"fast", ""}, {"host", ""}}; }

  DeviceProperties& changed() { return properties_; }
  [[nodiscard]] int suitability(const kvx_abi_kernel& kernel) const override {
    if (kernel.target != properties_.offers[0].target) return 1;
    return properties_.offers[0].obstacle.empty() ? 2 : 0;
  }
  [[nodiscard]] std::string obstacle(const kvx_abi_kernel& kernel) const override {
    return kernel.target == std::string_view("fast") && kernel.role == KVX_ABI_STEP ? stepObstacle
                                                                                    : "";
  }

  std::string stepObstacle;
};

std::string choiceOf(const char* variant, const Driver& driver) {
  const auto [target, reason] =
      Library(std::string(KVX_TEST_LIBRARIES "/") + variant, nullptr).chooseTarget(driver);
  return target + ": " + reason;
}

TEST(TargetChoice, IsTheBestWhoseKernelsAllRunAndSaysWhyNoBetter) {
  TwoPaths driver;
  driver.changed().target = "fast";
  driver.changed().maxSharedBytes = 100;
  EXPECT_EQ(choiceOf("two_targets", driver), "fast: the device's best");
  EXPECT_EQ(choiceOf("good", driver), "host: not fast: the library was not built for it");

  driver.changed().maxSharedBytes = 99;
  EXPECT_TRUE(
      says(choiceOf("two_targets", driver), "host: not fast: its step kernel does not fit"));
  driver.changed().maxSharedBytes = 100;
  driver.stepObstacle = "no bf16";
  EXPECT_EQ(choiceOf("two_targets", driver), "host: not fast: no bf16");
  driver.changed().offers[0].obstacle = "no matrices";
  EXPECT_EQ(choiceOf("two_targets", driver), "host: not fast: no matrices");
}

}  // namespace
}  // namespace kvx::runtime
