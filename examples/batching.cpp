// Continuous batching: requests join and leave at any step, and one launch per layer serves their
// decode tokens together with chunks of new prompts. When the pool is full the newest request is
// preempted, and starts again later.
//
//   kvx-gen --preset q8_0 --layers 2 --q-heads 8 --kv-heads 2 --head-dim 64 -o out/8bit
//   kvx-example-batching out/8bit
#include <algorithm>
#include <deque>
#include <format>
#include <iostream>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "runtime/tools/api.h"
#include "runtime/tools/command.h"
#include "runtime/tools/terminal.h"

namespace {

using namespace kvx::tools;

constexpr uint32_t kMaxRunning = 4;
constexpr uint32_t kRowsPerStep = 64;

struct Request {
  uint32_t id;
  uint32_t promptTokens;
  uint32_t newTokens;
  SequenceHandle sequence;

  [[nodiscard]] uint32_t length() const { return kvx_sequence_length(sequence.get()); }
  [[nodiscard]] bool decoding() const { return length() >= promptTokens; }
  [[nodiscard]] bool finished() const { return length() == promptTokens + newTokens; }
};

// Stands in for the model's projections.
Tensor randomRows(kvx_device* device, DLDataType type, uint32_t heads, uint32_t dim,
                  std::mt19937& random) {
  Tensor tensor(device, type, {kRowsPerStep, heads, dim});
  std::vector<float> values(tensor.elements());
  std::normal_distribution<float> normal;
  std::ranges::generate(values, [&] { return normal(random); });
  tensor.uploadFloats(values);
  return tensor;
}

class Scheduler {
 public:
  explicit Scheduler(kvx_cache* cache) : cache_(cache) {}

  void submit(Request request) { waiting_.push_back(std::move(request)); }
  [[nodiscard]] bool idle() const { return waiting_.empty() && running_.empty(); }

  // Plans the next step. A plan that fails changes nothing, so it can be tried again with less.
  void planStep() {
    if (!poolIsFull_ && !waiting_.empty() && running_.size() < kMaxRunning) admit();
    kvx_status status = tryPlan();
    while (status == KVX_OUT_OF_MEMORY && running_.size() > 1) {
      preempt();
      status = tryPlan();
    }
    check(status);
  }

  // Releasing a sequence gives its pages back to the pool.
  void retireFinished() {
    for (const Request& request : running_) {
      if (!request.finished()) continue;
      std::cout << std::format("request {} finished with {} tokens\n", request.id,
                               request.length());
      poolIsFull_ = false;
    }
    std::erase_if(running_, [](const Request& request) { return request.finished(); });
  }

 private:
  void admit() {
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
    running_.back().sequence = createSequence(cache_);
  }

  void preempt() {
    std::cout << std::format("request {} was preempted\n", running_.back().id);
    running_.back().sequence.reset();
    waiting_.push_front(std::move(running_.back()));
    running_.pop_back();
    poolIsFull_ = true;
  }

  // Each decoding request gets a token, and prompts share the rows that are left; some may get
  // none.
  kvx_status tryPlan() {
    uint32_t spareRows = kRowsPerStep - std::ranges::count_if(running_, &Request::decoding);
    std::vector<kvx_sequence*> sequences;
    std::vector<uint32_t> tokens;
    for (const Request& request : running_) {
      uint32_t count = 1;
      if (!request.decoding()) {
        count = std::min(spareRows, request.promptTokens - request.length());
        spareRows -= count;
      }
      sequences.push_back(request.sequence.get());
      tokens.push_back(count);
    }
    const kvx_plan plan{.struct_size = sizeof(kvx_plan),
                        .count = sequences.size(),
                        .sequences = sequences.data(),
                        .tokens = tokens.data()};
    return kvx_cache_plan(cache_, &plan, nullptr);
  }

  kvx_cache* cache_;
  std::deque<Request> waiting_;
  std::vector<Request> running_;
  bool poolIsFull_ = false;
};

struct BatchingExample {
  std::string folder;
  std::string deviceId;
  uint32_t requests = 12;
  uint64_t poolKilobytes = 0;

  void declare(CLI::App& app) {
    app.add_option("DIR", folder, "A folder that kvx-gen wrote")->required();
    app.add_option("--device", deviceId, "cuda:N or vulkan:N");
    app.add_option("--requests", requests, "How many to serve")->check(CLI::Range(1, 100'000));
    app.add_option("--pool-kb", poolKilobytes, "Limit the pool, to see requests preempted");
  }

  void run() const {
    const LibraryHandle library = loadLibrary(folder);
    const DeviceHandle device = openDevice(deviceId, library.get());
    const kvx_library_info model = infoOf(library.get());
    const CacheHandle cache =
        createCache(library.get(), device.get(),
                    {.struct_size = sizeof(kvx_cache_options), .max_bytes = poolKilobytes * 1000});
    std::cout << "device " << describe(device.get()) << '\n';

    std::mt19937 random;
    const Tensor q = randomRows(device.get(), model.dtype, model.q_heads, model.key_dim, random);
    const Tensor k = randomRows(device.get(), model.dtype, model.kv_heads, model.key_dim, random);
    const Tensor v = randomRows(device.get(), model.dtype, model.kv_heads, model.value_dim, random);
    const Tensor out(device.get(), model.dtype, {kRowsPerStep, model.q_heads, model.value_dim});

    Scheduler scheduler(cache.get());
    for (uint32_t id = 0; id < requests; ++id) {
      scheduler.submit({.id = id,
                        .promptTokens = static_cast<uint32_t>(10 + random() % 200),
                        .newTokens = static_cast<uint32_t>(4 + random() % 28)});
    }

    uint64_t steps = 0;
    uint64_t peakBytes = 0;
    for (; !scheduler.idle(); ++steps) {
      scheduler.planStep();
      for (uint32_t layer = 0; layer < model.layers; ++layer) {
        const kvx_step step{.struct_size = sizeof(kvx_step),
                            .layer = layer,
                            .q = q.get(),
                            .k = k.get(),
                            .v = v.get(),
                            .out = out.get()};
        check(kvx_cache_step(cache.get(), &step, nullptr));
      }
      check(kvx_device_wait(device.get(), nullptr));  // where an engine samples the next tokens
      const kvx_stats stats = statsOf(cache.get(), 0);
      peakBytes = std::max(peakBytes, stats.page_bytes + stats.ring_bytes);
      scheduler.retireFinished();
    }
    std::cout << std::format("{} in {}; the cache peaked at {}, and now holds {}\n",
                             counted(requests, "request"), counted(steps, "step"),
                             formatBytes(peakBytes),
                             counted(statsOf(cache.get(), 0).pages, "page"));
  }
};

}  // namespace

int main(int argc, char** argv) {
  return runCommand<BatchingExample>("kvx-example-batching",
                                     "Serves random requests by continuous batching.", argc, argv);
}
