#include "tools/gen/footprint.h"

#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "abi/budget.h"
#include "codegen/failure.h"
#include "codegen/kernels/kernels.h"
#include "codegen/library/policy.h"

namespace kvx::gen {
namespace {

constexpr uint32_t kDefaultMaxDrop = 16;

struct Footprint {
  uint64_t pages = 0, rings = 0, ledgers = 0, plain = 0;
  uint64_t keptTokens = 0;
};

uint32_t withinWindow(const kvx_abi_layer_class& layer, uint32_t length) {
  return layer.window != 0 ? std::min(length, layer.window) : length;
}

uint64_t pagesWithoutPolicy(const kvx_abi_layer_class& layer, uint32_t length) {
  // A page is freed once neither the window nor a drop can reach it again.
  const uint32_t shortest = length - std::min(length, kDefaultMaxDrop);
  uint32_t passed = shortest - withinWindow(layer, shortest);
  uint32_t flushed = 0;
  for (const kvx_abi_tensor& tensor : layer.tensors) {
    flushed = std::max(flushed, kvx_abi_flushed(&tensor, length));
    passed = std::min(passed, kvx_abi_flushed(&tensor, shortest));
  }
  return llvm::divideCeil(flushed, layer.page_tokens) - passed / layer.page_tokens;
}

// Where the holes fall is up to the data, so this counts as many as a stream has before a repack.
void addEvictingStream(Footprint& bytes, const kvx_abi_layer_class& layer,
                       const kvx_abi_policy& policy, const kvx_abi_budget& budget,
                       uint32_t length) {
  const bool always = policy.when == KVX_ABI_ALWAYS;
  const uint32_t tolerated = budget.total + (always ? budget.slack : 0);
  // A layer holds the whole of a set that all layers keep, whatever its window.
  const uint32_t live = policy.scope == KVX_ABI_ONE_SET ? length : withinWindow(layer, length);
  const uint32_t kept = live < budget.min_length ? live : std::min(live, tolerated);
  const bool keepsEvicting = always || policy.scope == KVX_ABI_ONE_SET || layer.window != 0;
  const uint32_t holes = keepsEvicting ? std::max(3 * layer.page_tokens, kept / 8) : 0;
  const uint64_t slots = policy.simulates ? length : std::min(length, kept + holes);
  bytes.keptTokens += withinWindow(layer, kept);
  bytes.pages += (llvm::divideCeil(slots, layer.page_tokens) + 1) * layer.page_bytes;
  // The runtime sizes a ledger in powers of two, with a quarter to spare.
  bytes.ledgers += std::bit_ceil(slots + slots / 4) * policy.ledger_words * sizeof(uint32_t);
}

// Of one KV head of one sequence, in all layers.
Footprint footprintOfHead(const CacheSpec& cache, uint32_t length) {
  const auto policy = describePolicy(cache);
  Footprint bytes;
  for (const auto [index, layerClass] : llvm::enumerate(cache.classOfLayer)) {
    const kvx_abi_layer_class layer = describeLayer(cache.classes.at(layerClass));
    bytes.rings += sizeof(kvx_abi_stream);
    for (const kvx_abi_tensor& tensor : layer.tensors) {
      const uint64_t rowBytes = tensor.dim * sizeof(uint16_t);
      bytes.rings += llvm::alignTo(kvx_abi_ring_tokens(&tensor, kDefaultMaxDrop) * rowBytes,
                                   KVX_ABI_RING_ALIGNMENT);
      bytes.plain += withinWindow(layer, length) * rowBytes;
    }
    if (policy) {
      const kvx_abi_budget budget = runtime::resolveBudget(policy->abi, policy->abi.budget, length,
                                                           index, cache.classOfLayer.size());
      addEvictingStream(bytes, layer, policy->abi, budget, length);
    } else {
      bytes.keptTokens += withinWindow(layer, length);
      bytes.pages += pagesWithoutPolicy(layer, length) * layer.page_bytes;
    }
  }
  return bytes;
}

std::string inBinaryUnits(uint64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? llvm::formatv("{0:f2} MiB", mebibytes).str()
                          : llvm::formatv("{0:f2} GiB", mebibytes / 1024).str();
}

}  // namespace

llvm::Expected<std::string> describePlan(const CacheSpec& cache, Workload workload,
                                         const Options& options) {
  const Footprint head = footprintOfHead(cache, workload.context);
  const uint64_t streams = workload.batch * cache.kvHeads;
  if (std::max(head.pages + head.rings + head.ledgers, head.plain) > UINT64_MAX / streams) {
    return failure("--plan: the cache would take more than 2^64 bytes");
  }
  const uint64_t bytes = (head.pages + head.rings) * streams;
  const uint64_t ledgerBytes = head.ledgers * streams;
  const uint64_t keptTokens = llvm::divideNearest(head.keptTokens, cache.classOfLayer.size());
  const uint64_t plainBytes = head.plain * streams;
  const LayerSpec& first = cache.classes.front();

  if (options.json) {
    nlohmann::ordered_json plan = {{"version", 1},
                                   {"batch", workload.batch},
                                   {"context", workload.context},
                                   {"layers", cache.classOfLayer.size()},
                                   {"q_heads", cache.qHeads},
                                   {"kv_heads", cache.kvHeads},
                                   {"head_dim", first.keys.dim},
                                   {"value_dim", first.values.dim},
                                   {"bytes", bytes},
                                   {"page_bytes", head.pages * streams},
                                   {"ring_bytes", head.rings * streams},
                                   {"ledger_bytes", ledgerBytes},
                                   {"kept", keptTokens},
                                   {"bytes_f16", plainBytes}};
    if (options.memory) {
      plan["fits"] = bytes + ledgerBytes <= *options.memory;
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
  out << llvm::formatv("model     layers {0}, query heads {1}, KV heads {2}, head dim {3}",
                       cache.classOfLayer.size(), cache.qHeads, cache.kvHeads, first.keys.dim);
  if (first.values.dim != first.keys.dim) out << ", value dim " << first.values.dim;
  out << llvm::formatv("\nworkload  batch {0}, context {1}\n", workload.batch, workload.context);
  if (first.eviction) {
    out << llvm::formatv("policy    {0} keeps {1} tokens of a stream; its ledgers add {2}\n",
                         first.eviction->policy, keptTokens, inBinaryUnits(ledgerBytes));
  }
  out << llvm::formatv("{0,-9} {1} (pages {2}, rings {3}), {4:p1} of 16-bit{5}\n", cache.name,
                       inBinaryUnits(bytes), inBinaryUnits(head.pages * streams),
                       inBinaryUnits(head.rings * streams),
                       static_cast<double>(bytes) / static_cast<double>(plainBytes),
                       verdict(bytes + ledgerBytes))
      << "16-bit    " << inBinaryUnits(plainBytes) << verdict(plainBytes) << '\n';
  return text;
}

}  // namespace kvx::gen
