#include "runtime/api/handles.h"

#include <algorithm>
#include <format>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "runtime/error.h"
#include "support/float16.h"

namespace kvx::client {

void check(kvx_status status) {
  if (status != KVX_OK) throw runtime::Error(status, kvx_last_error());
}

LibraryHandle loadLibrary(const std::string& path) {
  kvx_library* library = nullptr;
  check(kvx_library_load(path.c_str(), nullptr, &library));
  return LibraryHandle(library);
}

DeviceHandle openDevice(const std::string& id, const kvx_library* library) {
  kvx_device* device = nullptr;
  check(id.empty() ? kvx_device_open_for(library, &device) : kvx_device_open(id.c_str(), &device));
  return DeviceHandle(device);
}

CacheHandle createCache(kvx_library* library, kvx_device* device,
                        const kvx_cache_options& options) {
  kvx_cache* cache = nullptr;
  check(kvx_cache_create(library, device, &options, &cache));
  return CacheHandle(cache);
}

SequenceHandle createSequence(kvx_cache* cache) {
  kvx_sequence* sequence = nullptr;
  check(kvx_sequence_create(cache, &sequence));
  return SequenceHandle(sequence);
}

SequenceHandle forkSequence(kvx_sequence* parent) {
  kvx_sequence* child = nullptr;
  check(kvx_sequence_fork(parent, nullptr, &child));
  return SequenceHandle(child);
}

kvx_library_info infoOf(const kvx_library* library) {
  auto info = sized<kvx_library_info>();
  check(kvx_library_get_info(library, &info));
  return info;
}

kvx_layer_info infoOf(const kvx_library* library, uint32_t layer) {
  auto info = sized<kvx_layer_info>();
  check(kvx_library_get_layer_info(library, layer, &info));
  return info;
}

kvx_library_info modelAt(const kvx_library* library, uint32_t layer) {
  kvx_library_info model = infoOf(library);
  const kvx_layer_info own = infoOf(library, layer);
  model.q_heads = own.q_heads;
  model.kv_heads = own.kv_heads;
  model.key_dim = own.key_dim;
  model.value_dim = own.value_dim;
  model.query_dim = own.query_dim;
  return model;
}

std::vector<uint32_t> cachedLayersOf(const kvx_library* library) {
  std::vector<uint32_t> layers;
  for (uint32_t layer = 0; layer < infoOf(library).layers; ++layer) {
    if (infoOf(library, layer).kv_heads > 0) layers.push_back(layer);
  }
  return layers;
}

kvx_device_info infoOf(const kvx_device* device) {
  auto info = sized<kvx_device_info>();
  check(kvx_device_get_info(device, &info));
  return info;
}

kvx_stats statsOf(kvx_cache* cache, uint32_t layer) {
  auto stats = sized<kvx_stats>();
  check(kvx_cache_get_stats(cache, layer, &stats));
  return stats;
}

std::string describe(const kvx_device* device) {
  const kvx_device_info info = infoOf(device);
  return std::format("{} ({})", info.id, info.name);
}

const char* nameOf(kvx_tuning tuning) {
  switch (tuning) {
    case KVX_TUNING_NEAREST: return "nearest";
    case KVX_TUNING_EXACT: return "exact";
    case KVX_TUNING_FORCED: return "forced";
    case KVX_TUNING_DEFAULT: break;
  }
  return "default";
}

void plan(kvx_cache* cache, std::span<const SequenceHandle> sequences,
          std::span<const uint32_t> tokens, kvx_plan options) {
  std::vector<kvx_sequence*> handles(sequences.size());
  std::ranges::transform(sequences, handles.begin(), &SequenceHandle::get);
  options.struct_size = sizeof options;
  options.count = handles.size();
  options.sequences = handles.data();
  options.tokens = tokens.data();
  check(kvx_cache_plan(cache, &options, nullptr));
}

Tensor::Tensor(kvx_device* device, DLDataType type, std::initializer_list<int64_t> shape)
    : device_(device), shape_(shape) {
  tensor_.device = infoOf(device).tensors;
  tensor_.dtype = type;
  check(kvx_device_allocate(device, bytes(), &tensor_.data));
  memory_.reset(tensor_.data, [device](void* data) { kvx_device_free(device, data); });
}

Tensor Tensor::view(size_t offset, std::vector<int64_t> shape) const {
  Tensor part = *this;
  part.shape_ = std::move(shape);
  if (offset + part.elements() > elements()) throw std::logic_error("a view leaves its tensor");
  part.tensor_.data = static_cast<std::byte*>(tensor_.data) + offset * (tensor_.dtype.bits / 8);
  return part;
}

Tensor Tensor::rows(size_t first, size_t count) const {
  std::vector<int64_t> shape = shape_;
  shape[0] = static_cast<int64_t>(count);
  return view(first * (elements() / shape_[0]), std::move(shape));
}

const DLTensor* Tensor::get() const {
  tensor_.ndim = static_cast<int32_t>(shape_.size());
  tensor_.shape = shape_.data();
  return &tensor_;
}

size_t Tensor::elements() const {
  return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies());
}

void Tensor::upload(std::span<const std::byte> from) const {
  if (from.size() != bytes()) throw std::logic_error("an upload of the wrong size");
  check(kvx_device_upload(device_, tensor_.data, from.data(), bytes(), nullptr));
}

void Tensor::uploadFloats(const std::vector<float>& from) const {
  if (tensor_.dtype.bits == 32) {
    upload(std::as_bytes(std::span(from)));
  } else {
    const std::vector<uint16_t> narrowed = narrow(from, tensor_.dtype);
    upload(std::as_bytes(std::span(narrowed)));
  }
}

std::vector<float> Tensor::downloadFloats() const {
  return tensor_.dtype.bits == 32 ? download<float>() : widen(download<uint16_t>(), tensor_.dtype);
}

DecodedCache readSequence(kvx_device* device, const kvx_library_info& model, kvx_sequence* sequence,
                          uint32_t layer) {
  uint32_t rows = 0;
  check(kvx_sequence_get_rows(sequence, layer, &rows));
  rows = std::max(rows, 1U);
  DecodedCache cache{.keys = Tensor(device, kFloat32, {model.kv_heads, rows, model.key_dim}),
                     .values = Tensor(device, kFloat32, {model.kv_heads, rows, model.value_dim}),
                     .positions = Tensor(device, kInt32, {model.kv_heads, rows})};
  const kvx_read read{.struct_size = sizeof(kvx_read),
                      .layer = layer,
                      .keys = cache.keys.get(),
                      .values = cache.values.get(),
                      .positions = cache.positions.get()};
  check(kvx_sequence_read(sequence, &read, nullptr));
  return cache;
}

}  // namespace kvx::client
