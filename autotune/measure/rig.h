// One workload on one layer and device: random inputs, and caches filled with more of them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "autotune/measure/workload.h"
#include "runtime/api/handles.h"

namespace kvx::autotune {

using Sequences = std::vector<client::SequenceHandle>;

// The kernels to run.
struct Variant {
  kvx_library* library = nullptr;
  std::string schedule;  // empty: the tuning database decides
};

struct FilledCache {
  client::CacheHandle cache;
  Sequences sequences;
};

struct Prompts {
  client::Tensor k, v;              // of one dimension
  std::optional<client::Tensor> q;  // if the policy reads attention
};

struct StepInputs {
  client::Tensor q, k, v;
};

// One sequence, decoded.
struct HeldTokens {
  uint64_t length = 0;
  std::optional<client::DecodedCache> tokens;  // unless the length is 0
};

// About what the pages of one filled cache and its forks take.
uint64_t bytesOfCache(const kvx_library* library, uint32_t layer, const Workload& workload);

// Whose kernels the device runs, and why no better one's.
struct TargetTaken {
  std::string name, reason;
};
TargetTaken targetTaken(kvx_library* library, kvx_device* device);

struct RigHooks {
  // Long work calls this whenever it has got further.
  std::function<void()> pulse = [] {};
  // Runs long work that leaves the device alone.
  std::function<void(const std::function<void()>&)> onHost = [](const auto& work) { work(); };
};

// Every cache that a rig fills gets the same data, so one reference serves them all.
class Rig {
 public:
  static constexpr uint32_t kMaxSteps = 1 << 12;
  // Successive appends and steps read their inputs this much further on, which keeps them aligned.
  static constexpr uint64_t kShiftElements = 64;

  // `library` gives the geometry. It and the device must outlast the rig.
  Rig(const kvx_library* library, kvx_device* device, uint32_t layer, const Workload& workload,
      RigHooks hooks = {});

  [[nodiscard]] kvx_device* device() const { return device_; }
  [[nodiscard]] uint32_t layer() const { return layer_; }
  [[nodiscard]] const kvx_library_info& model() const { return model_; }
  [[nodiscard]] const kvx_layer_info& attention() const { return attention_; }
  [[nodiscard]] const Workload& workload() const { return workload_; }
  [[nodiscard]] const client::Tensor& out() const { return out_; }
  [[nodiscard]] const client::Tensor& sinks() const { return sinks_; }

  void pulse() const { hooks_.pulse(); }
  void onHost(const std::function<void()>& work) const { hooks_.onHost(work); }

  // Normal numbers in the model's type, the same ones for the same seed.
  [[nodiscard]] client::Tensor noise(uint64_t elements, uint32_t seed) const;
  void copy(const client::Tensor& to, const client::Tensor& from, kvx_stream stream) const;
  // Noise for `rows` tokens, and `slack` elements more.
  [[nodiscard]] Prompts prompts(uint64_t rows, uint64_t slack) const;

  [[nodiscard]] client::CacheHandle emptyCache(const Variant& variant) const;
  // With the workload's prompt lengths and budgets.
  [[nodiscard]] Sequences emptySequences(kvx_cache* cache) const;
  [[nodiscard]] FilledCache fill(const Variant& variant) const;
  // The live tokens of a sequence's KV head, on average.
  [[nodiscard]] double keptTokens(const FilledCache& filled) const;
  // Plans `steps` steps on forks, which leaves the filled sequences as they are for the next time.
  [[nodiscard]] Sequences planOnForks(const FilledCache& filled, uint32_t steps) const;

  [[nodiscard]] StepInputs inputs(uint32_t step) const;
  [[nodiscard]] HeldTokens read(const FilledCache& filled, uint32_t sequence) const;
  // Valid as long as `in` is.
  [[nodiscard]] kvx_step describe(const StepInputs& in) const;
  void step(kvx_cache* cache, const StepInputs& in, kvx_stream stream) const;
  // Stores the `rows` tokens that lie in `source` from element `offset` on.
  void append(kvx_cache* cache, const Prompts& source, uint64_t offset, int64_t rows,
              kvx_stream stream) const;

 private:
  [[nodiscard]] int64_t stepRows() const { return int64_t{workload_.batch} * workload_.tokens; }
  void stagger(const FilledCache& filled) const;

  kvx_device* device_;
  uint32_t layer_;
  kvx_library_info model_;
  kvx_layer_info attention_;
  std::optional<kvx_budget> budget_;  // the spec's
  Workload workload_;
  RigHooks hooks_;
  int64_t fillRows_;  // of one append
  client::Tensor pattern_;
  Prompts prompts_;
  client::Tensor q_, k_, v_, out_, sinks_;
};

}  // namespace kvx::autotune
