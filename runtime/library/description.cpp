#include "runtime/library/description.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "abi/kernel_roles.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::size_t kLargestStruct = 4096;

// Copies an array of structs that may be shorter or longer than this runtime's.
template <typename Struct>
std::vector<Struct> copyStructs(const Struct* first, std::size_t count, const std::string& file) {
  if (!first || count == 0) return {};
  const std::size_t size = first->struct_size;
  if (size <= sizeof(std::size_t) || size > kLargestStruct) {
    fail(KVX_INCOMPATIBLE, file, " has an invalid description of its structs' sizes");
  }
  const std::size_t known = std::min(size, sizeof(Struct));
  std::vector<Struct> copies(count);
  for (std::size_t index = 0; index < count; ++index) {
    const std::span bytes(reinterpret_cast<const char*>(first) + index * size, size);
    if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
      fail(KVX_INCOMPATIBLE, file, " needs a later runtime than kvx " KVX_VERSION);
    }
    std::memcpy(&copies[index], bytes.data(), known);
    copies[index].struct_size = sizeof(Struct);
  }
  return copies;
}

bool isValid(const kvx_abi_tensor& tensor) {
  return tensor.dim > 0 && tensor.group_tokens > 0 &&
         (tensor.residual_kind == KVX_ABI_RESIDUAL_SLIDING ||
          (tensor.residual_kind == KVX_ABI_RESIDUAL_BLOCK && tensor.residual_tokens > 0));
}

bool isValid(const kvx_abi_layer_class& layer) {
  return layer.shape && layer.kv_heads > 0 && layer.q_heads > 0 &&
         layer.q_heads % layer.kv_heads == 0 && isValid(layer.tensors[0]) &&
         isValid(layer.tensors[1]) && layer.page_tokens > 0 && layer.page_bytes > 0 &&
         layer.page_bytes % 16 == 0;
}

bool isValid(const kvx_abi_kernel& kernel, const kvx_abi_library& library) {
  const bool hasGrid = belongsToClass(kernel.role) && kernel.role != KVX_ABI_READ;
  const bool hasTiles = kernel.role == KVX_ABI_STEP || kernel.role == KVX_ABI_SCORE;
  return kernel.target && kernel.entry && kernel.schedule && kernel.content &&
         kernel.role < kRoleNames.size() && kernel.argument_bytes > 0 &&
         kernel.argument_bytes <=
             argumentBytesOf(static_cast<Role>(kernel.role), library.paged != 0) &&
         kernel.threads > 0 && (kernel.binary.data || kernel.ptx.data) &&
         (!belongsToClass(kernel.role) || kernel.layer_class < library.class_count) &&
         (!hasGrid || kernel.blocks_per_unit > 0) && (!hasTiles || kernel.queries > 0);
}

bool isValid(const kvx_abi_policy& policy) {
  return policy.name && policy.when <= KVX_ABI_ALWAYS && policy.scope <= KVX_ABI_ONE_SET &&
         policy.ledger_words > std::uint64_t{policy.signal_count} + policy.working_words &&
         (policy.signals || !policy.signal_count) &&
         std::ranges::count(std::span(policy.signals, policy.signal_count), nullptr) == 0;
}

// The part of the description that makes no sense, or null.
const char* invalidPart(const kvx_abi_library& abi) {
  if (!abi.name || !abi.compiler_version) return "name";
  if (abi.dtype != KVX_ABI_F16 && abi.dtype != KVX_ABI_BF16) return "dtype";
  if (!abi.classes || !std::ranges::all_of(std::span(abi.classes, abi.class_count),
                                           [](const auto& layer) { return isValid(layer); })) {
    return "layer classes";
  }
  const std::span layers(abi.class_of_layer, abi.class_of_layer ? abi.layer_count : 0);
  const auto hasCache = [&](std::uint32_t index) { return index < abi.class_count; };
  const auto isKnown = [&](std::uint32_t index) {
    return hasCache(index) || index == KVX_ABI_NO_CLASS;
  };
  if (std::ranges::none_of(layers, hasCache) || !std::ranges::all_of(layers, isKnown)) {
    return "layers";
  }
  if (!abi.kernels ||
      !std::ranges::all_of(std::span(abi.kernels, abi.kernel_count),
                           [&](const auto& kernel) { return isValid(kernel, abi); })) {
    return "kernels";
  }
  return abi.policy && !isValid(*abi.policy) ? "policy" : nullptr;
}

}  // namespace

Description::Description(const kvx_abi_library& given, const std::string& file,
                         const std::string& folder) {
  if (given.abi_version != KVX_ABI_VERSION) {
    fail(KVX_INCOMPATIBLE, file, " has ABI version ", given.abi_version,
         ", but this runtime reads version ", KVX_ABI_VERSION,
         given.abi_version < KVX_ABI_VERSION
             ? "; build it again with kvx-gen --upgrade " + shellWord(folder)
             : "; it needs a later kvx");
  }
  abi_ = copyStructs(&given, 1, file).front();
  classes_ = copyStructs(abi_.classes, abi_.class_count, file);
  kernels_ = copyStructs(abi_.kernels, abi_.kernel_count, file);
  policy_ = copyStructs(abi_.policy, 1, file);
  abi_.classes = classes_.empty() ? nullptr : classes_.data();
  abi_.kernels = kernels_.empty() ? nullptr : kernels_.data();
  abi_.policy = policy_.empty() ? nullptr : policy_.data();
  if (const char* part = invalidPart(abi_)) {
    fail(KVX_INCOMPATIBLE, file, " has an invalid description of its ", part);
  }
}

}  // namespace kvx::runtime
