#include "tools/gen/footprint.h"

#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>
#include <utility>

#include "abi/budget.h"
#include "abi/class_layout.h"
#include "codegen/failure.h"
#include "codegen/kernels/kernels.h"
#include "codegen/layout/page_layout.h"
#include "codegen/library/policy.h"

namespace kvx::gen {
namespace {

struct Footprint {
  uint64_t pages = 0, rings = 0, ledgers = 0, plain = 0;
  uint64_t keptTokens = 0;

  [[nodiscard]] uint64_t all() const { return pages + rings + ledgers; }
};

// The class of each layer that has one.
std::vector<int> cachedLayersOf(const CacheSpec& cache) {
  std::vector<int> classes = cache.classOfLayer;
  std::erase(classes, kNoClass);
  return classes;
}

// Where the holes fall is up to the data, so this counts as many as a head has before a repack.
void addEvictingHead(Footprint& bytes, const ClassLayout& layout, const kvx_abi_policy& policy,
                     const kvx_abi_budget& budget, uint32_t length) {
  const kvx_abi_layer_class& layer = layout.abi;
  const bool always = policy.when == KVX_ABI_ALWAYS;
  const uint32_t tolerated = budget.total + (always ? budget.slack : 0);
  // A layer holds the whole of a set that all layers keep, whatever its sliding window.
  const uint32_t live = policy.scope == KVX_ABI_ONE_SET ? length : layout.inWindow(length);
  const uint32_t kept = live < budget.min_length ? live : std::min(live, tolerated);
  const bool keepsEvicting = always || policy.scope == KVX_ABI_ONE_SET || layer.window != 0;
  // Pages with exact first slots stay when a sliding window has left them.
  const uint32_t outlasting = layer.window != 0 && policy.scope != KVX_ABI_ONE_SET
                                  ? llvm::alignTo(layer.exact_first, layer.page_tokens)
                                  : 0;
  const uint32_t holes = keepsEvicting ? std::max(3 * layer.page_tokens, kept / 8) + outlasting : 0;
  const uint64_t slots = policy.simulates ? length : std::min(length, kept + holes);
  bytes.keptTokens += layout.inWindow(kept);
  bytes.pages += (llvm::divideCeil(slots, layer.page_tokens) + 1) * layer.page_bytes;
  // The runtime sizes a ledger in powers of two, with a quarter to spare.
  bytes.ledgers += std::bit_ceil(slots + slots / 4) * policy.ledger_words * sizeof(uint32_t);
}

// Of one sequence. `keptTokens` is summed over the layers, for one head of each.
Footprint footprintOfSequence(const CacheSpec& cache, uint32_t length) {
  const auto policy = describePolicy(cache);
  const std::vector<int> layers = cachedLayersOf(cache);
  Footprint total;
  for (const auto [index, layerClass] : llvm::enumerate(layers)) {
    const ClassLayout layout{.abi = describeLayer(cache.classes.at(layerClass)),
                             .maxDrop = kDefaultMaxDrop};
    const uint64_t plainTokens = layout.abi.window ? std::min(length, layout.abi.window) : length;
    Footprint head{.rings = layout.recordBytes(), .plain = plainTokens * layout.tokenBytes()};
    if (policy) {
      const kvx_abi_budget budget =
          resolveBudget(policy->abi, policy->abi.budget, length, index, layers.size());
      addEvictingHead(head, layout, policy->abi, budget, length);
    } else {
      head.keptTokens = layout.inWindow(length);
      head.pages =
          uint64_t{layout.usedPages(length) - layout.retiredPages(length)} * layout.abi.page_bytes;
    }
    for (const auto part :
         {&Footprint::pages, &Footprint::rings, &Footprint::ledgers, &Footprint::plain}) {
      total.*part += head.*part * layout.abi.kv_heads;
    }
    total.keptTokens += head.keptTokens;
  }
  return total;
}

// A layer frees a chunk soon after its end, so a shorter sequence may take more.
uint64_t peakOfSequence(const CacheSpec& cache, uint32_t length) {
  uint64_t peak = footprintOfSequence(cache, length).all();
  for (const LayerSpec& layer : cache.classes) {
    if (!layer.isChunked) continue;
    const uint32_t end = length - length % layer.window;
    for (const uint32_t earlier : {end, std::min(end + kDefaultMaxDrop, length)}) {
      peak = std::max(peak, footprintOfSequence(cache, earlier).all());
    }
  }
  return peak;
}

// The layers' geometries, each with the number of layers that have it.
nlohmann::ordered_json kindsOfLayer(const CacheSpec& cache) {
  std::vector<nlohmann::ordered_json> layers;
  for (const int index : cachedLayersOf(cache)) {
    const LayerSpec& layer = cache.classes.at(index);
    layers.push_back({{"q_heads", layer.qHeads},
                      {"kv_heads", layer.kvHeads},
                      {"head_dim", layer.keys.dim},
                      {"value_dim", layer.values.dim},
                      {"sliding_window", layer.isChunked ? 0 : layer.window},
                      {"chunk", layer.isChunked ? layer.window : 0}});
  }
  auto kinds = nlohmann::ordered_json::array();
  while (!layers.empty()) {
    nlohmann::ordered_json kind = layers.front();
    const std::size_t count = std::erase(layers, kind);
    kind["layers"] = count;
    kinds.push_back(kind);
  }
  return kinds;
}

void printModel(llvm::raw_ostream& out, const CacheSpec& cache) {
  const char* heading = "model";
  for (const auto& kind : kindsOfLayer(cache)) {
    const auto number = [&](const char* name) { return kind.at(name).get<std::size_t>(); };
    out << llvm::formatv("{0,-9} layers {1}", std::exchange(heading, ""), number("layers"));
    if (number("layers") != cache.classOfLayer.size()) out << " of " << cache.classOfLayer.size();
    out << llvm::formatv(", query heads {0}, KV heads {1}, head dim {2}", number("q_heads"),
                         number("kv_heads"), number("head_dim"));
    if (cache.classes.front().isLatent) {
      out << ", and a latent of " << number("value_dim");
    } else if (number("value_dim") != number("head_dim")) {
      out << ", value dim " << number("value_dim");
    }
    if (number("sliding_window") > 0) out << ", sliding window " << number("sliding_window");
    if (number("chunk") > 0) out << ", chunks of " << number("chunk");
    out << '\n';
  }
}

// What one token's key and its value each take of a head's page: codes, scales and offsets.
nlohmann::ordered_json tokenBitsByLayer(const CacheSpec& cache) {
  auto bits = nlohmann::ordered_json::array();
  for (const int layerClass : cache.classOfLayer) {
    if (layerClass == kNoClass) {
      bits.push_back(nullptr);
      continue;
    }
    const kvx_abi_layer_class layer = describeLayer(cache.classes.at(layerClass));
    const auto& [keys, values] = layer.tensors;
    bits.push_back(
        {8.0 * keys.page_bytes / layer.page_tokens, 8.0 * values.page_bytes / layer.page_tokens});
  }
  return bits;
}

std::string inBinaryUnits(uint64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? llvm::formatv("{0:f2} MiB", mebibytes).str()
                          : llvm::formatv("{0:f2} GiB", mebibytes / 1024).str();
}

}  // namespace

llvm::Expected<std::string> describeFootprint(const CacheSpec& cache, Workload workload,
                                              const Options& options) {
  const Footprint sequence = footprintOfSequence(cache, workload.context);
  const uint64_t peak = peakOfSequence(cache, workload.context);
  if (std::max(peak, sequence.plain) > UINT64_MAX / workload.batch) {
    return failure("--plan: the cache would take more than 2^64 bytes");
  }
  const uint64_t bytes = (sequence.pages + sequence.rings) * workload.batch;
  const uint64_t ledgerBytes = sequence.ledgers * workload.batch;
  const uint64_t peakBytes = peak * workload.batch;
  const std::size_t layers = cachedLayersOf(cache).size();
  const uint64_t keptTokens = llvm::divideNearest(sequence.keptTokens, layers);
  const uint64_t plainBytes = sequence.plain * workload.batch;
  const LayerSpec& first = cache.classes.front();

  if (options.json) {
    nlohmann::ordered_json plan = {{"version", 1},
                                   {"batch", workload.batch},
                                   {"context", workload.context},
                                   {"layers", layers},
                                   {"model_layers", cache.classOfLayer.size()},
                                   {"q_heads", first.qHeads},
                                   {"kv_heads", first.kvHeads},
                                   {"head_dim", first.keys.dim},
                                   {"value_dim", first.values.dim},
                                   {"latent", first.isLatent},
                                   {"kinds", kindsOfLayer(cache)},
                                   {"bytes", bytes},
                                   {"page_bytes", sequence.pages * workload.batch},
                                   {"ring_bytes", sequence.rings * workload.batch},
                                   {"ledger_bytes", ledgerBytes},
                                   {"peak_bytes", peakBytes},
                                   {"kept", keptTokens},
                                   {"bytes_f16", plainBytes},
                                   {"token_bits", tokenBitsByLayer(cache)}};
    if (options.memory) {
      plan["fits"] = peakBytes <= *options.memory;
      plan["fits_f16"] = plainBytes <= *options.memory;
    }
    return plan.dump(2) + "\n";
  }

  const auto verdict = [&](uint64_t needed) -> std::string {
    if (!options.memory) return "";
    return (needed <= *options.memory ? "; fits in " : "; does not fit in ") +
           inBinaryUnits(*options.memory);
  };
  std::string text;
  llvm::raw_string_ostream out(text);
  printModel(out, cache);
  out << llvm::formatv("workload  batch {0}, context {1}\n", workload.batch, workload.context);
  if (first.eviction) {
    out << llvm::formatv("policy    {0} keeps {1} tokens of a stream; its ledgers add {2}\n",
                         first.eviction->policy, keptTokens, inBinaryUnits(ledgerBytes));
  }
  out << llvm::formatv("{0,-9} {1} (pages {2}, rings {3}), {4:p1} of 16-bit{5}\n", cache.name,
                       inBinaryUnits(bytes), inBinaryUnits(sequence.pages * workload.batch),
                       inBinaryUnits(sequence.rings * workload.batch),
                       static_cast<double>(bytes) / static_cast<double>(plainBytes),
                       verdict(peakBytes));
  if (peak > sequence.all()) {
    out << "peak      " << inBinaryUnits(peakBytes) << ", before the last full chunk is freed\n";
  }
  out << "16-bit    " << inBinaryUnits(plainBytes) << verdict(plainBytes) << '\n';
  return text;
}

}  // namespace kvx::gen
