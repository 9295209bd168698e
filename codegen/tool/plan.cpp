#include "codegen/tool/plan.h"

#include <llvm/Support/MathExtras.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "codegen/failure.h"
#include "codegen/kernels/kernels.h"

namespace kvx::gen {
namespace {

constexpr uint32_t kDefaultMaxDrop = 16;

struct Footprint {
  uint64_t pages = 0, rings = 0, plain = 0;
};

void addStream(Footprint& bytes, const kvx_abi_layer_class& layer, uint32_t length) {
  const uint32_t live = layer.window != 0 ? std::min(length, layer.window) : length;
  // A page is freed once neither the window nor a drop can reach it again.
  const uint32_t shortest = length - std::min(length, kDefaultMaxDrop);
  uint32_t passed = shortest - std::min(shortest, live);
  uint32_t flushed = 0;
  bytes.rings += sizeof(kvx_abi_stream);
  for (const kvx_abi_tensor& tensor : layer.tensors) {
    const uint64_t rowBytes = tensor.dim * sizeof(uint16_t);
    flushed = std::max(flushed, kvx_abi_flushed(&tensor, length));
    passed = std::min(passed, kvx_abi_flushed(&tensor, shortest));
    bytes.rings += llvm::alignTo(kvx_abi_ring_tokens(&tensor, kDefaultMaxDrop) * rowBytes,
                                 KVX_ABI_RING_ALIGNMENT);
    bytes.plain += live * rowBytes;
  }
  const uint64_t held = llvm::divideCeil(flushed, layer.page_tokens) - passed / layer.page_tokens;
  bytes.pages += held * layer.page_bytes;
}

std::string inBinaryUnits(uint64_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  return mebibytes < 1024 ? llvm::formatv("{0:f2} MiB", mebibytes).str()
                          : llvm::formatv("{0:f2} GiB", mebibytes / 1024).str();
}

}  // namespace

llvm::Expected<std::string> describePlan(const CacheSpec& cache, Workload workload,
                                         const Options& options) {
  Footprint head;
  for (const int layerClass : cache.classOfLayer) {
    addStream(head, describeLayer(cache.classes.at(layerClass)), workload.context);
  }
  const uint64_t streams = workload.batch * cache.kvHeads;
  if (std::max(head.pages + head.rings, head.plain) > UINT64_MAX / streams) {
    return failure("--plan: the cache would take more than 2^64 bytes");
  }
  const uint64_t bytes = (head.pages + head.rings) * streams;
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
                                   {"bytes_f16", plainBytes}};
    if (options.memory) {
      plan["fits"] = bytes <= *options.memory;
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
  out << llvm::formatv("\nworkload  batch {0}, context {1}\n", workload.batch, workload.context)
      << llvm::formatv("{0,-9} {1} (pages {2}, rings {3}), {4:p1} of 16-bit{5}\n", cache.name,
                       inBinaryUnits(bytes), inBinaryUnits(head.pages * streams),
                       inBinaryUnits(head.rings * streams),
                       static_cast<double>(bytes) / static_cast<double>(plainBytes), verdict(bytes))
      << "16-bit    " << inBinaryUnits(plainBytes) << verdict(plainBytes) << '\n';
  return text;
}

}  // namespace kvx::gen
