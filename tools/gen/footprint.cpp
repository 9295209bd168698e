#include "tools/gen/footprint.h"

#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "abi/budget.h"
#include "abi/class_layout.h"
#include "codegen/failure.h"
#include "codegen/kernels/kernels.h"
#include "codegen/library/policy.h"

namespace kvx::gen {
namespace {

struct Footprint {
  uint64_t pages = 0, rings = 0, ledgers = 0, plain = 0;
  uint64_t keptTokens = 0;
};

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
  const uint32_t holes = keepsEvicting ? std::max(3 * layer.page_tokens, kept / 8) : 0;
  const uint64_t slots = policy.simulates ? length : std::min(length, kept + holes);
  bytes.keptTokens += layout.inWindow(kept);
  bytes.pages += (llvm::divideCeil(slots, layer.page_tokens) + 1) * layer.page_bytes;
  // The runtime sizes a ledger in powers of two, with a quarter to spare.
  bytes.ledgers += std::bit_ceil(slots + slots / 4) * policy.ledger_words * sizeof(uint32_t);
}

// Of one sequence. `keptTokens` is summed over the layers, for one head of each.
Footprint footprintOfSequence(const CacheSpec& cache, uint32_t length) {
  const auto policy = describePolicy(cache);
  Footprint total;
  for (const auto [index, layerClass] : llvm::enumerate(cache.classOfLayer)) {
    const ClassLayout layout{.abi = describeLayer(cache.classes.at(layerClass)),
                             .maxDrop = kDefaultMaxDrop};
    Footprint head{.rings = layout.recordBytes(),
                   .plain = uint64_t{layout.inWindow(length)} * layout.tokenBytes()};
    if (policy) {
      const kvx_abi_budget budget =
          resolveBudget(policy->abi, policy->abi.budget, length, index, cache.classOfLayer.size());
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

// What one token's key and its value each take of a head's page: codes, scales and offsets.
std::vector<std::array<double, 2>> tokenBitsByLayer(const CacheSpec& cache) {
  std::vector<std::array<double, 2>> bits;
  for (const int layerClass : cache.classOfLayer) {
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
  if (std::max(sequence.pages + sequence.rings + sequence.ledgers, sequence.plain) >
      UINT64_MAX / workload.batch) {
    return failure("--plan: the cache would take more than 2^64 bytes");
  }
  const uint64_t bytes = (sequence.pages + sequence.rings) * workload.batch;
  const uint64_t ledgerBytes = sequence.ledgers * workload.batch;
  const uint64_t keptTokens = llvm::divideNearest(sequence.keptTokens, cache.classOfLayer.size());
  const uint64_t plainBytes = sequence.plain * workload.batch;
  const LayerSpec& first = cache.classes.front();

  if (options.json) {
    nlohmann::ordered_json plan = {{"version", 1},
                                   {"batch", workload.batch},
                                   {"context", workload.context},
                                   {"layers", cache.classOfLayer.size()},
                                   {"q_heads", first.qHeads},
                                   {"kv_heads", first.kvHeads},
                                   {"head_dim", first.keys.dim},
                                   {"value_dim", first.values.dim},
                                   {"bytes", bytes},
                                   {"page_bytes", sequence.pages * workload.batch},
                                   {"ring_bytes", sequence.rings * workload.batch},
                                   {"ledger_bytes", ledgerBytes},
                                   {"kept", keptTokens},
                                   {"bytes_f16", plainBytes},
                                   {"token_bits", tokenBitsByLayer(cache)}};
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
                       cache.classOfLayer.size(), first.qHeads, first.kvHeads, first.keys.dim);
  if (first.values.dim != first.keys.dim) out << ", value dim " << first.values.dim;
  out << llvm::formatv("\nworkload  batch {0}, context {1}\n", workload.batch, workload.context);
  if (first.eviction) {
    out << llvm::formatv("policy    {0} keeps {1} tokens of a stream; its ledgers add {2}\n",
                         first.eviction->policy, keptTokens, inBinaryUnits(ledgerBytes));
  }
  out << llvm::formatv("{0,-9} {1} (pages {2}, rings {3}), {4:p1} of 16-bit{5}\n", cache.name,
                       inBinaryUnits(bytes), inBinaryUnits(sequence.pages * workload.batch),
                       inBinaryUnits(sequence.rings * workload.batch),
                       static_cast<double>(bytes) / static_cast<double>(plainBytes),
                       verdict(bytes + ledgerBytes))
      << "16-bit    " << inBinaryUnits(plainBytes) << verdict(plainBytes) << '\n';
  return text;
}

}  // namespace kvx::gen
