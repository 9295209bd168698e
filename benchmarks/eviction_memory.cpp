// kvx-eviction-memory: the rows of eviction.py that count bytes and errors, not time.
#include <algorithm>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <random>
#include <span>
#include <stdexcept>
#include <vector>

#include "autotune/check/attention.h"
#include "autotune/measure/rig.h"
#include "runtime/api/internal.h"
#include "support/float16.h"
#include "support/terminal.h"
#include "tools/layer_flags.h"

namespace kvx::benchmarks {
namespace {

using autotune::FilledCache;
using autotune::Rig;
using client::check;
using client::Tensor;
using Json = nlohmann::ordered_json;

constexpr uint32_t kMaxTokens = 1 << 17;
// Prime, so that the samples do not keep step with flushes or repacks.
constexpr uint32_t kStepsBetweenSamples = 7;

// The logarithm of a key's norm is `tail` times a normal number, and rises by `growth` over the
// run.
struct KeyNorms {
  double tail = 0, growth = 0;
};

// One sequence that decodes for long under a fixed budget.
class SteadyRun {
 public:
  SteadyRun(kvx_library* library, kvx_device* device, uint32_t layer, uint32_t kept, uint32_t steps,
            const KeyNorms& norms)
      : library_(library),
        rig_(library, device, layer, {.context = kept}),
        model_(rig_.model()),
        kept_(kept),
        tokens_(kept + steps),
        keys_(makeKeys(norms)),
        q_(noise(model_.q_heads, model_.query_dim, 0)),
        k_(upload(keys_)),
        v_(noise(model_.kv_heads, model_.value_dim, 1)) {}

  [[nodiscard]] Json measure() const {
    const FilledCache filled = afterPrompt(k_);
    const uint32_t halfway = (kept_ + tokens_) / 2;
    std::vector<int32_t> keptHalfway;
    std::vector<double> pages;
    Progress progress("step");
    for (uint32_t token = kept_; token < tokens_; ++token) {
      if (token == halfway) keptHalfway = read(filled).positions;
      step(filled, token);
      if (token < halfway || (token - halfway) % kStepsBetweenSamples != 0) continue;
      check(kvx_device_wait(rig_.device(), nullptr));
      pages.push_back(static_cast<double>(client::statsOf(filled.cache.get(), rig_.layer()).pages));
      progress.show(token - kept_, tokens_ - kept_);
    }

    const Survivors last = read(filled);
    const std::vector<float> originals = originalsOf(last.positions);
    const Survivors once = read(afterPrompt(upload(originals)));
    const auto errorRatio = [&](uint32_t rows) {
      return keyError(last, originals, rows) / keyError(once, originals, rows);
    };
    const uint32_t ring = kvx_abi_ring_tokens(&layout().tensors[KVX_ABI_KEYS], 0);
    return {
        {"kept", kept_},
        {"steps", tokens_ - kept_},
        {"pages_needed", pagesNeeded()},
        {"mean_pages", std::reduce(pages.begin(), pages.end()) / static_cast<double>(pages.size())},
        {"peak_pages", std::ranges::max(pages)},
        {"key_error_ratio", errorRatio(kept_ - ring)},
        {"old_key_error_ratio", errorRatio(kept_ / 2)},
        {"old_evictions", oldEvictions(keptHalfway, last.positions) / (tokens_ - halfway)}};
  }

 private:
  struct Survivors {
    std::vector<int32_t> positions;  // [kv_heads, kept]
    std::vector<float> keys;         // [kv_heads, kept, key_dim]
  };

  [[nodiscard]] const kvx_abi_layer_class& layout() const {
    const kvx_abi_library& description = runtime::descriptionOf(library_);
    return description.classes[description.class_of_layer[rig_.layer()]];
  }

  [[nodiscard]] std::vector<float> makeKeys(const KeyNorms& norms) const {
    std::mt19937 random;
    std::normal_distribution<float> normal;
    std::vector<float> keys(size_t{tokens_} * model_.kv_heads * model_.key_dim);
    const size_t rows = keys.size() / model_.key_dim;
    for (size_t row = 0; row < rows; ++row) {
      const double rise = norms.growth * static_cast<double>(row) / static_cast<double>(rows);
      const auto norm = static_cast<float>(std::exp(norms.tail * normal(random) + rise));
      std::generate_n(&keys[row * model_.key_dim], model_.key_dim,
                      [&] { return norm * normal(random); });
    }
    return widen(narrow(keys, model_.dtype), model_.dtype);
  }

  [[nodiscard]] Tensor noise(uint32_t heads, uint32_t dim, uint32_t seed) const {
    return rig_.noise(uint64_t{tokens_} * heads * dim, seed).view(0, {tokens_, heads, dim});
  }

  [[nodiscard]] Tensor upload(const std::vector<float>& keys) const {
    const auto tokens = static_cast<int64_t>(keys.size() / model_.kv_heads / model_.key_dim);
    Tensor tensor(rig_.device(), model_.dtype, {tokens, model_.kv_heads, model_.key_dim});
    tensor.uploadFloats(keys);
    return tensor;
  }

  // The prompt just fills the budget.
  [[nodiscard]] FilledCache afterPrompt(const Tensor& keys) const {
    FilledCache filled{.cache = rig_.emptyCache({.library = library_})};
    filled.sequences = rig_.emptySequences(filled.cache.get());
    client::plan(filled.cache.get(), filled.sequences, {&kept_, 1}, {.append_only = 1});
    rig_.append(filled.cache.get(), {.k = keys, .v = v_, .q = q_}, 0, kept_, nullptr);
    check(kvx_device_wait(rig_.device(), nullptr));
    return filled;
  }

  void step(const FilledCache& filled, uint32_t token) const {
    const uint32_t one = 1;
    client::plan(filled.cache.get(), filled.sequences, {&one, 1});
    rig_.step(filled.cache.get(), {q_.rows(token, 1), k_.rows(token, 1), v_.rows(token, 1)},
              nullptr);
  }

  [[nodiscard]] Survivors read(const FilledCache& filled) const {
    const client::DecodedCache cache =
        client::readSequence(rig_.device(), model_, filled.sequences[0].get(), rig_.layer());
    const std::vector<int32_t> positions = cache.positions.download<int32_t>();
    const std::vector<float> keys = cache.keys.downloadFloats();
    Survivors survivors;
    for (size_t row = 0; row < positions.size(); ++row) {
      if (positions[row] < 0) continue;
      survivors.positions.push_back(positions[row]);
      const auto key = std::span(keys).subspan(row * model_.key_dim, model_.key_dim);
      survivors.keys.insert(survivors.keys.end(), key.begin(), key.end());
    }
    if (survivors.positions.size() != size_t{kept_} * model_.kv_heads) {
      throw std::runtime_error(
          "--steady needs a policy that holds each head to its budget at every step, with no "
          "slack");
    }
    return survivors;
  }

  // [kept, kv_heads, key_dim], as a prompt.
  [[nodiscard]] std::vector<float> originalsOf(const std::vector<int32_t>& positions) const {
    std::vector<float> originals;
    for (size_t row = 0; row < kept_; ++row) {
      for (size_t head = 0; head < model_.kv_heads; ++head) {
        const size_t source = size_t{model_.kv_heads} * positions[head * kept_ + row] + head;
        const auto key = std::span(keys_).subspan(source * model_.key_dim, model_.key_dim);
        originals.insert(originals.end(), key.begin(), key.end());
      }
    }
    return originals;
  }

  // Of each head's oldest `rows`.
  [[nodiscard]] double keyError(const Survivors& survivors, std::span<const float> originals,
                                uint32_t rows) const {
    const size_t dim = model_.key_dim;
    autotune::RelativeError error;
    for (size_t head = 0; head < model_.kv_heads; ++head) {
      for (size_t row = 0; row < rows; ++row) {
        error.add(&survivors.keys[(head * kept_ + row) * dim],
                  originals.subspan((row * model_.kv_heads + head) * dim, dim));
      }
    }
    return error.value();
  }

  // If the survivors lay side by side, with the residual in the rings.
  [[nodiscard]] uint32_t pagesNeeded() const {
    const uint32_t flushed = std::max(kvx_abi_flushed(&layout().tensors[KVX_ABI_KEYS], kept_),
                                      kvx_abi_flushed(&layout().tensors[KVX_ABI_VALUES], kept_));
    return model_.kv_heads * ((flushed + layout().page_tokens - 1) / layout().page_tokens);
  }

  // How many of a head's older half have gone since, on average.
  [[nodiscard]] double oldEvictions(std::span<const int32_t> before,
                                    std::span<const int32_t> after) const {
    double gone = 0;
    for (size_t head = 0; head < model_.kv_heads; ++head) {
      for (const int32_t position : before.subspan(head * kept_, kept_ / 2)) {
        gone += std::ranges::binary_search(after.subspan(head * kept_, kept_), position) ? 0 : 1;
      }
    }
    return gone / model_.kv_heads;
  }

  kvx_library* library_;
  Rig rig_;
  kvx_library_info model_;
  uint32_t kept_, tokens_;
  std::vector<float> keys_;
  Tensor q_, k_, v_;
};

// What a cache of all the library's layers holds once it has planned to append a prompt.
Json promptMemory(kvx_library* library, kvx_device* device, uint32_t tokens) {
  const std::vector<uint32_t> layers = client::cachedLayersOf(library);
  const client::CacheHandle cache =
      client::createCache(library, device, client::sized<kvx_cache_options>());
  const client::SequenceHandle sequence = client::createSequence(cache.get());
  client::plan(cache.get(), {&sequence, 1}, {&tokens, 1}, {.append_only = 1});
  const kvx_stats stats = client::statsOf(cache.get(), layers.front());
  uint64_t numbers = 0;
  for (const uint32_t layer : layers) {
    const kvx_layer_info heads = client::infoOf(library, layer);
    numbers += uint64_t{tokens} * heads.kv_heads * (heads.key_dim + heads.value_dim);
  }
  return {{"layers", layers.size()},
          {"scratch_bytes", stats.scratch_bytes},
          {"ledger_bytes", stats.ledger_bytes},
          {"bytes_f16", numbers * sizeof(uint16_t)}};
}

class MemoryCommand {
 public:
  void declare(CLI::App& app) {
    flags_.declare(app);
    auto* mode = app.add_option_group("mode")->require_option(1);
    mode->add_option("--prompt", prompt_, "Count the scratch and ledgers of a prompt this long")
        ->check(CLI::Range(1U, autotune::Workload::kMaxContext));
    mode->add_option("--steady", kept_, "Count pages and key errors with this many tokens kept")
        ->check(CLI::Range(256U, kMaxTokens));
    app.add_option("--steps", steps_, "Of --steady; the second half is measured")
        ->check(CLI::Range(2U, kMaxTokens))
        ->capture_default_str();
    app.add_option("--tail", norms_.tail,
                   "Of --steady: the deviation of the keys' log-normal norms")
        ->check(CLI::Range(0.0, 1.0));
    app.add_option("--growth", norms_.growth, "Of --steady: how far the logarithm of those rises")
        ->check(CLI::Range(0.0, 3.0));
  }

  void run() const {
    const client::LibraryHandle library = flags_.load();
    const client::DeviceHandle device = client::openDevice(flags_.device, library.get());
    const Json result = prompt_ != 0
                            ? promptMemory(library.get(), device.get(), prompt_)
                            : SteadyRun(library.get(), device.get(), flags_.layerIn(library.get()),
                                        kept_, steps_, norms_)
                                  .measure();
    std::cout << result.dump(2) << '\n';
  }

 private:
  tools::LayerFlags flags_;
  uint32_t prompt_ = 0, kept_ = 0, steps_ = 16384;
  KeyNorms norms_;
};

}  // namespace
}  // namespace kvx::benchmarks

int main(int argc, char** argv) {
  return kvx::runCommand<kvx::benchmarks::MemoryCommand>(
      "kvx-eviction-memory", "Prints, as JSON, what eviction costs in memory and in accuracy.",
      argc, argv);
}
