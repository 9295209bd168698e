// The use of threads that kvx.h promises. tests/soundness runs it under ThreadSanitizer too, so the
// threads share nothing but what kvx does: any lock of the test's own would hide a race.
#include <gmock/gmock.h>

#include <future>
#include <latch>

#include "tests/conformance/cuda_stream.h"
#include "tests/conformance/soundness.h"

namespace kvx::conformance {
namespace {

constexpr int kThreads = 3;
constexpr int kPrompt = 70;

// A cache with one sequence, whose inputs are the same in every thread.
class Request {
 public:
  Request(kvx_library* library, kvx_device* device, kvx_stream stream)
      : device_(device), stream_(stream) {
    must(kvx_library_get_info(library, &model_));
    const kvx_cache_options options{.struct_size = sizeof options, .kv_heads = 1};
    kvx_cache* cache = nullptr;
    must(kvx_cache_create(library, device, &options, &cache));
    cache_ = {cache, kvx_cache_release};
    must(kvx_sequence_create(cache, &sequence_));
  }

  // Steps a fork of the sequence, which then takes its place.
  std::vector<float> step(std::uint32_t tokens) {
    kvx_sequence* parent = sequence_;
    must(kvx_sequence_fork(parent, stream_, &sequence_));
    kvx_sequence_release(parent);

    const std::int64_t heads = model_.q_heads / model_.kv_heads;
    std::vector<float> result(tokens * heads * model_.value_dim);
    std::vector<std::uint16_t> input(result.size());
    for (int i = 0; i < std::ssize(input); ++i) {
      input[i] = toBits(Type::F16, Cell{.position = i, .seed = tokens}.noise());
    }
    const DeviceMemory in = allocate(std::span(input).size_bytes());
    const DeviceMemory out = allocate(std::span(result).size_bytes());
    must(kvx_device_upload(device_, in.get(), input.data(), 2 * input.size(), stream_));

    std::int64_t qShape[] = {tokens, heads, model_.key_dim}, kShape[] = {tokens, 1, model_.key_dim};
    const DLTensor q{in.get(), environment.tensors, 3, model_.dtype, qShape};
    const DLTensor kv{in.get(), environment.tensors, 3, model_.dtype, kShape};
    const DLTensor o{out.get(), environment.tensors, 3, dataTypeOf(Type::F32), qShape};
    const kvx_plan plan{
        .struct_size = sizeof plan, .count = 1, .sequences = &sequence_, .tokens = &tokens};
    const kvx_step step{.struct_size = sizeof step, .q = &q, .k = &kv, .v = &kv, .out = &o};
    must(kvx_cache_plan(cache_.get(), &plan, stream_));
    must((tokens == kPrompt ? kvx_cache_append : kvx_cache_step)(cache_.get(), &step, stream_));
    must(kvx_device_download(device_, result.data(), out.get(), 4 * result.size(), stream_));

    kvx_stats stats{.struct_size = sizeof stats};
    EXPECT_EQ(kvx_cache_get_stats(cache_.get(), 1000 + tokens, &stats), KVX_INVALID_ARGUMENT);
    EXPECT_THAT(kvx_last_error(), testing::HasSubstr(std::to_string(1000 + tokens)));
    must(kvx_cache_get_stats(cache_.get(), 0, &stats));
    return result;
  }

 private:
  DeviceMemory allocate(std::size_t bytes) {
    void* data = nullptr;
    must(kvx_device_allocate(device_, bytes, &data));
    return {data, [this](void* address) { kvx_device_free(device_, address); }};
  }

  kvx_device* device_;
  kvx_stream stream_;
  kvx_library_info model_{.struct_size = sizeof model_};
  std::shared_ptr<kvx_cache> cache_;
  kvx_sequence* sequence_ = nullptr;
};

// Each request moves to another thread halfway.
std::vector<float> serve(kvx_library* library) {
  const auto stream = newStream();
  Request request(library, device(), stream.get());
  request.step(kPrompt);
  request.step(2);
  return std::async(std::launch::async, [&] { return request.step(1); }).get();
}

// They start together, so that they race to load the kernels.
void expectThreadsToAgree(const Spec& spec, bool shareALibrary) {
  const std::shared_ptr<kvx_library> shared = libraryFor(spec);
  std::latch start(kThreads);
  std::vector<std::future<std::vector<float>>> threads(kThreads);
  for (auto& thread : threads) {
    thread = std::async(std::launch::async, [&] {
      start.arrive_and_wait();
      return serve((shareALibrary ? shared : libraryFor(spec)).get());
    });
  }
  for (auto& thread : threads) thread.wait();
  const std::vector<float> alone = serve(shared.get());
  for (auto& thread : threads) EXPECT_TRUE(sameBits(thread.get(), alone));
}

TEST(Threads, ShareOneLibrary) { expectThreadsToAgree(shortKivi(), true); }
TEST(Threads, ShareOneLibraryThatEvicts) { expectThreadsToAgree(smallEvicting("h2o"), true); }
TEST(Threads, LoadAndReleaseTheirOwn) { expectThreadsToAgree(shortKivi(), false); }

}  // namespace
}  // namespace kvx::conformance
