// Owners for the handles of kvx.h, for programs that would rather throw than check each status.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kvx/kvx.h"

namespace kvx::client {

// Throws a runtime::Error with the call's message unless it succeeded.
void check(kvx_status status);

// A zeroed struct of the API with its size filled in.
template <typename T>
T sized() {
  return T{.struct_size = sizeof(T)};
}

template <auto Release>
struct Releaser {
  template <typename T>
  void operator()(T* handle) const {
    Release(handle);
  }
};

using LibraryHandle = std::unique_ptr<kvx_library, Releaser<kvx_library_release>>;
using DeviceHandle = std::unique_ptr<kvx_device, Releaser<kvx_device_release>>;
using CacheHandle = std::unique_ptr<kvx_cache, Releaser<kvx_cache_release>>;
// Must go before its cache does.
using SequenceHandle = std::unique_ptr<kvx_sequence, Releaser<kvx_sequence_release>>;

LibraryHandle loadLibrary(const std::string& path);
// An empty `id` means the first device present that the library has code for.
DeviceHandle openDevice(const std::string& id, const kvx_library* library);
CacheHandle createCache(kvx_library* library, kvx_device* device, const kvx_cache_options& options);
SequenceHandle createSequence(kvx_cache* cache);
SequenceHandle forkSequence(kvx_sequence* parent);

kvx_library_info infoOf(const kvx_library* library);
kvx_layer_info infoOf(const kvx_library* library, uint32_t layer);
// The library's own, but with this layer's heads.
kvx_library_info modelAt(const kvx_library* library, uint32_t layer);
std::vector<uint32_t> cachedLayersOf(const kvx_library* library);
kvx_device_info infoOf(const kvx_device* device);
kvx_stats statsOf(kvx_cache* cache, uint32_t layer);
// "cuda:0 (NVIDIA H200)"
std::string describe(const kvx_device* device);
const char* nameOf(kvx_tuning tuning);

// `options` may set `steps` and `append_only`.
void plan(kvx_cache* cache, std::span<const SequenceHandle> sequences,
          std::span<const uint32_t> tokens, kvx_plan options = {});

inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kBytes{kDLUInt, 8, 1};

// A contiguous tensor in device memory. Copies and views share the memory, and keep it alive; the
// device must outlast them all.
class Tensor {
 public:
  Tensor(kvx_device* device, DLDataType type, std::initializer_list<int64_t> shape);

  // The same memory from element `offset` on, in another shape.
  [[nodiscard]] Tensor view(size_t offset, std::vector<int64_t> shape) const;
  // `count` entries of the first dimension.
  [[nodiscard]] Tensor rows(size_t first, size_t count) const;

  // Valid as long as this object is.
  [[nodiscard]] const DLTensor* get() const;
  [[nodiscard]] uint64_t address() const { return reinterpret_cast<uint64_t>(tensor_.data); }
  [[nodiscard]] size_t elements() const;
  [[nodiscard]] size_t bytes() const { return elements() * (tensor_.dtype.bits / 8); }

  void upload(std::span<const std::byte> from) const;

  template <typename T>
  [[nodiscard]] std::vector<T> download() const {
    std::vector<T> to(bytes() / sizeof(T));
    check(kvx_device_download(device_, to.data(), tensor_.data, bytes(), nullptr));
    return to;
  }

  // These convert between floats and the tensor's own floating-point type.
  void uploadFloats(const std::vector<float>& from) const;
  [[nodiscard]] std::vector<float> downloadFloats() const;

 private:
  kvx_device* device_;
  std::shared_ptr<void> memory_;
  // `tensor_` points into `shape_` only once get() has run, so that objects can be copied.
  mutable std::vector<int64_t> shape_;
  mutable DLTensor tensor_{};
};

// What kvx_sequence_read gives, still on the device.
struct DecodedCache {
  Tensor keys;       // [kv_heads, rows, key_dim]
  Tensor values;     // [kv_heads, rows, value_dim]
  Tensor positions;  // [kv_heads, rows]; -1 past the live tokens
};

// The sequence must have at least one token.
DecodedCache readSequence(kvx_device* device, const kvx_library_info& model, kvx_sequence* sequence,
                          uint32_t layer);

}  // namespace kvx::client
