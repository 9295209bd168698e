// kvx-conformance: one suite for every device, through the public C API. See docs/testing.md.
#include <gtest/gtest.h>

#include <CLI/CLI.hpp>
#include <format>
#include <iostream>

#include "tests/conformance/environment.h"
#include "tests/conformance/tensor.h"

namespace kvx::conformance {
namespace {

constexpr int kSkipped = 77;
constexpr int kMostSeeds = 100000;

void declareOptions(CLI::App& app, bool& onlyGpu) {
  // Beside bin/, so that it goes with the build.
  environment.libraries =
      std::filesystem::canonical("/proc/self/exe").parent_path().parent_path() / "test-libraries";
  app.option_defaults()->always_capture_default();
  app.add_option("--device", environment.deviceId, "cuda:N or vulkan:N")->required();
  app.add_option("--target", environment.target, "For kvx-gen; default: the device's");
  app.add_option("--method", environment.method, "Take every step with this method of a schedule")
      ->check(CLI::IsMember({"registers", "shared", "wgmma", "channels", "cooperative", "plain"}));
  app.add_option("--seeds", environment.seeds, "How many random specs to try")
      ->check(CLI::Range(1, kMostSeeds));
  app.add_option("--first-seed", environment.firstSeed, "The first of them")
      ->check(CLI::Range(0, INT32_MAX - kMostSeeds));
  app.add_flag("--long", environment.isLong, "Repeat steps 1,000 times, and soak for longer");
  app.add_flag("--poison", environment.poisonsPools, "Fill the caches' new memory with NaN");
  app.add_option("--libraries", environment.libraries, "Where generated libraries are kept");
  app.add_flag("--only-gpu", onlyGpu, "Exit with status 77 unless the device is a GPU");
  app.set_version_flag("--version", std::string("kvx-conformance ") + kvx_version());
  app.footer("GoogleTest's flags apply too, such as --gtest_filter and --gtest_list_tests.");
}

// Returns the exit status if no test is to run.
std::optional<int> openDevice(bool onlyGpu) {
  kvx_device* opened = nullptr;
  kvx_device_info info{.struct_size = sizeof info};
  kvx_status status = kvx_device_open(environment.deviceId.c_str(), &opened);
  environment.device = {opened, kvx_device_release};
  if (status == KVX_OK) status = kvx_device_get_info(opened, &info);
  if (status != KVX_OK) {
    const bool skipped = onlyGpu && status == KVX_NOT_FOUND;
    std::cerr << "kvx-conformance: " << (skipped ? "skipped: " : "error: ") << kvx_last_error()
              << '\n';
    return skipped ? kSkipped : 1;
  }
  environment.tensors = info.tensors;
  environment.onCpu = info.is_cpu || std::string_view(info.name) == "kvx emulator";
  if (environment.target.empty()) environment.target = info.target;
  if (onlyGpu && environment.onCpu) {
    std::cerr << std::format("kvx-conformance: skipped: {} is {}, not a GPU\n", info.id, info.name);
    return kSkipped;
  }
  std::cout << std::format("{} is {}; compiling for {}\n", info.id, info.name, environment.target);
  return std::nullopt;
}

int run(int argc, char** argv) {
  CLI::App app("Holds generated kernels against a float64 reference.", "kvx-conformance");
  bool onlyGpu = false;
  declareOptions(app, onlyGpu);
  // GoogleTest counts the seeds as it starts, so it gets its flags last.
  std::vector<char*> ours, theirs = {argv[0]};
  for (char* word : std::span(argv, argc)) {
    (std::string_view(word).starts_with("--gtest_") ? theirs : ours).push_back(word);
  }
  CLI11_PARSE(app, static_cast<int>(ours.size()), ours.data());
  if (const std::optional<int> status = openDevice(onlyGpu)) return *status;

  int count = static_cast<int>(theirs.size());
  theirs.push_back(nullptr);
  testing::InitGoogleTest(&count, theirs.data());
  return RUN_ALL_TESTS();
}

}  // namespace

void stop(const std::string& message, std::source_location where) {
  ADD_FAILURE_AT(where.file_name(), static_cast<int>(where.line())) << message;
  // GoogleTest takes this exception to mean that the failure is reported already.
  throw testing::AssertionException({testing::TestPartResult::kFatalFailure, where.file_name(),
                                     static_cast<int>(where.line()), message});
}

void must(kvx_status status, std::source_location where) {
  if (status != KVX_OK)
    stop(std::format("status {}: {}", static_cast<int>(status), kvx_last_error()), where);
}

}  // namespace kvx::conformance

int main(int argc, char** argv) {
  const int status = kvx::conformance::run(argc, argv);
  // While the drivers are still loaded.
  kvx::conformance::freeSpareMemory();
  kvx::conformance::environment.device.reset();
  return status;
}
