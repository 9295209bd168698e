// Continuous batching: requests join and leave at any step, and one launch per layer serves their
// decode tokens together with chunks of new prompts. When the pool is full the newest request is
// preempted, and starts again later.
//
//   kvx-gen --preset q8_0 --layers 2 --q-heads 8 --kv-heads 2 --head-dim 64 -o out/8bit
//   kvx-example-batching out/8bit 12 300
#include <kvx/kvx.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <deque>
#include <iostream>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace {

constexpr uint32_t kMaxRunning = 4;
constexpr uint32_t kRowsPerStep = 64;

void check(kvx_status status) {
  if (status != KVX_OK) throw std::runtime_error(kvx_last_error());
}

struct Release {
  void operator()(kvx_library* library) const { kvx_library_release(library); }
  void operator()(kvx_device* device) const { kvx_device_release(device); }
  void operator()(kvx_cache* cache) const { kvx_cache_release(cache); }
  void operator()(kvx_sequence* sequence) const { kvx_sequence_release(sequence); }
};

template <typename Object>
using Handle = std::unique_ptr<Object, Release>;

// Calls a function of kvx's whose last argument receives a new object.
template <typename Object, typename Function, typename... Arguments>
Handle<Object> create(Function function, Arguments... arguments) {
  Object* object = nullptr;
  check(function(arguments..., &object));
  return Handle<Object>(object);
}

// Stands in for one of the model's projections: random numbers with magnitudes from 1/2 to 1.
class Rows {
 public:
  Rows(kvx_device* device, DLDataType type, uint32_t heads, uint32_t dim, std::mt19937& random)
      : device_(device), shape_{kRowsPerStep, heads, dim} {
    const bool isBfloat = type.code == kDLBfloat;
    std::vector<uint16_t> bits(size_t{kRowsPerStep} * heads * dim);
    std::ranges::generate(bits, [&] {
      return isBfloat ? 0x3f00 | (random() & 0x807f) : 0x3800 | (random() & 0x83ff);
    });
    kvx_device_info info{.struct_size = sizeof info};
    check(kvx_device_get_info(device, &info));
    tensor_ = {.device = info.tensors, .ndim = 3, .dtype = type, .shape = shape_.data()};
    const size_t bytes = bits.size() * sizeof(uint16_t);
    check(kvx_device_allocate(device, bytes, &tensor_.data));
    check(kvx_device_upload(device, tensor_.data, bits.data(), bytes, nullptr));
  }
  Rows(const Rows&) = delete;
  Rows& operator=(const Rows&) = delete;
  ~Rows() { kvx_device_free(device_, tensor_.data); }

  [[nodiscard]] const DLTensor* get() const { return &tensor_; }

 private:
  kvx_device* device_;
  std::array<int64_t, 3> shape_;
  DLTensor tensor_{};
};

struct Request {
  uint32_t id;
  uint32_t promptTokens;
  uint32_t newTokens;
  Handle<kvx_sequence> sequence;

  [[nodiscard]] uint32_t length() const { return kvx_sequence_length(sequence.get()); }
  [[nodiscard]] bool decoding() const { return length() >= promptTokens; }
  [[nodiscard]] bool finished() const { return length() == promptTokens + newTokens; }
};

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
      std::cout << "request " << request.id << " finished with " << request.length() << " tokens\n";
      poolIsFull_ = false;
    }
    std::erase_if(running_, [](const Request& request) { return request.finished(); });
  }

 private:
  void admit() {
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
    running_.back().sequence = create<kvx_sequence>(kvx_sequence_create, cache_);
  }

  void preempt() {
    std::cout << "request " << running_.back().id << " was preempted\n";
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

kvx_stats statsOf(kvx_cache* cache) {
  kvx_stats stats{.struct_size = sizeof stats};
  check(kvx_cache_get_stats(cache, 0, &stats));
  return stats;
}

// With `poolBytes` of 0, the pool may take the whole device.
void serve(const char* folder, uint32_t requests, uint64_t poolBytes) {
  const auto library = create<kvx_library>(kvx_library_load, folder, nullptr);
  const auto device = create<kvx_device>(kvx_device_open_for, library.get());
  const kvx_cache_options options{.struct_size = sizeof options, .max_bytes = poolBytes};
  const auto cache = create<kvx_cache>(kvx_cache_create, library.get(), device.get(), &options);
  kvx_library_info model{.struct_size = sizeof model};
  check(kvx_library_get_info(library.get(), &model));

  std::mt19937 random;
  const Rows q(device.get(), model.dtype, model.q_heads, model.query_dim, random);
  const Rows k(device.get(), model.dtype, model.kv_heads, model.key_dim, random);
  const Rows v(device.get(), model.dtype, model.kv_heads, model.value_dim, random);
  const Rows out(device.get(), model.dtype, model.q_heads, model.value_dim, random);

  Scheduler scheduler(cache.get());
  random.seed();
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
      const kvx_step step{.struct_size = sizeof step,
                          .layer = layer,
                          .q = q.get(),
                          .k = k.get(),
                          .v = v.get(),
                          .out = out.get()};
      check(kvx_cache_step(cache.get(), &step, nullptr));
    }
    check(kvx_device_wait(device.get(), nullptr));  // where an engine samples the next tokens
    const kvx_stats stats = statsOf(cache.get());
    peakBytes = std::max(peakBytes, stats.page_bytes + stats.ring_bytes);
    scheduler.retireFinished();
  }
  std::cout << "after " << steps << " steps the cache has peaked at " << peakBytes
            << " bytes, and now holds " << statsOf(cache.get()).pages << " pages\n";
}

uint32_t numberOf(std::string_view text, const std::string& name) {
  uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number > 1'000'000) {
    throw std::invalid_argument(name + " must be a number up to a million");
  }
  return number;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2 || argc > 4) {
    std::cerr << "usage: " << argv[0] << " DIR [REQUESTS [POOL_KB]]; DIR is from kvx-gen\n";
    return 2;
  }
  try {
    serve(argv[1], argc > 2 ? numberOf(argv[2], "REQUESTS") : 12,
          argc > 3 ? uint64_t{1000} * numberOf(argv[3], "POOL_KB") : 0);
  } catch (const std::exception& error) {
    std::cerr << "kvx-example-batching: error: " << error.what() << '\n';
    return 1;
  }
  return 0;
}
