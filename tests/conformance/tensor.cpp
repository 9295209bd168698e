#include "tests/conformance/tensor.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <format>
#include <map>
#include <mutex>
#include <numeric>

#include "tests/conformance/environment.h"

namespace kvx::conformance {
namespace {

using reference::Type;

Type floatTypeOf(DLDataType type) { return type.code == kDLBfloat ? Type::BF16 : Type::F16; }

// Integers take a float's bits, which serves as their filler.
void store(DLDataType type, float value, std::byte* to) {
  if (type.bits == 32) {
    std::memcpy(to, &value, sizeof value);
  } else {
    const std::uint16_t bits = toBits(floatTypeOf(type), value);
    std::memcpy(to, &bits, sizeof bits);
  }
}

float load(DLDataType type, const std::byte* from) {
  std::int32_t word = 0;
  std::memcpy(&word, from, type.bits / 8);
  if (type.bits == 16) return fromBits(floatTypeOf(type), word);
  return type.code == kDLInt ? static_cast<float>(word) : std::bit_cast<float>(word);
}

std::mutex spareMutex;
std::multimap<std::size_t, DeviceMemory> spare;  // by size

// At the very end of an allocation, so that the emulator and memcheck see an overrun.
DeviceMemory borrow(std::size_t bytes, kvx_stream stream) {
  constexpr std::size_t kAlignment = 16;
  const std::size_t size = std::bit_ceil(std::max(bytes, kAlignment));
  DeviceMemory block;
  if (const std::scoped_lock lock(spareMutex); auto found = spare.extract(size)) {
    block = found.mapped();
  }
  if (!block) block = allocate(size);
  const std::size_t offset = (size - std::max(bytes, kAlignment)) / kAlignment * kAlignment;
  return {static_cast<std::byte*>(block.get()) + offset, [=](void*) {
            if (kvx_device_wait(device(), stream) != KVX_OK) return;
            const std::scoped_lock lock(spareMutex);
            spare.emplace(size, block);
          }};
}

}  // namespace

void freeSpareMemory() { spare.clear(); }

DeviceMemory allocate(std::size_t bytes) {
  void* data = nullptr;
  must(kvx_device_allocate(device(), bytes, &data));
  return {data, [](void* address) { kvx_device_free(device(), address); }};
}

DLDataType dataTypeOf(Type type) {
  if (type == Type::BF16) return {kDLBfloat, 16, 1};
  return type == Type::F16 ? DLDataType{kDLFloat, 16, 1} : DLDataType{kDLFloat, 32, 1};
}

Tensor::Tensor(DLDataType type, std::vector<std::int64_t> shape, kvx_stream stream,
               const Placement& placement)
    : shape_(std::move(shape)),
      strides_(shape_.size(), 1),
      stream_(stream),
      filler_(placement.filler) {
  const std::int64_t rows = placement.rowsBefore + shape_[0];
  const std::int64_t run = shape_.back() + placement.gap;
  std::int64_t elements = rows;
  if (shape_.size() == 2) {
    strides_[0] = run;
    elements *= run;
  } else if (shape_.size() == 3) {
    strides_[0] = placement.headsOutermost ? run : shape_[1] * run;
    strides_[1] = placement.headsOutermost ? rows * run : run;
    elements *= shape_[1] * run;
  }
  view_ = {.device = environment.tensors, .ndim = static_cast<int>(shape_.size()), .dtype = type};
  bytes_ = elements * elementBytes();
  memory_ = borrow(bytes_, stream);
  view_.data = memory_.get();
  view_.byte_offset = start_ = placement.rowsBefore * strides_[0] * elementBytes();
}

template <class Visit>
void Tensor::forEachElement(std::size_t count, Visit visit) const {
  const std::size_t run = shape_.back(), heads = shape_.size() == 3 ? shape_[1] : 1;
  for (std::size_t first = 0; first < count; first += run) {
    const std::size_t row = first / run / heads, head = first / run % heads;
    const std::size_t start = row * strides_[0] + (head ? head * strides_[1] : 0);
    for (std::size_t i = 0; i < run; ++i) {
      visit(first + i, view_.byte_offset + (start + i) * elementBytes());
    }
  }
}

std::vector<std::byte> Tensor::filled() const {
  std::vector<std::byte> bytes(bytes_);
  for (std::size_t at = 0; at < bytes_; at += elementBytes()) {
    store(view_.dtype, filler_, &bytes[at]);
  }
  return bytes;
}

void Tensor::upload(std::span<const float> values) {
  std::vector<std::byte> bytes = filled();
  forEachElement(values.size(), [&](std::size_t index, std::size_t at) {
    store(view_.dtype, values[index], &bytes[at]);
  });
  must(kvx_device_upload(device(), memory_.get(), bytes.data(), bytes_, stream_));
}

std::vector<float> Tensor::download(std::size_t count) const {
  std::vector<std::byte> bytes(bytes_);
  must(kvx_device_download(device(), bytes.data(), memory_.get(), bytes_, stream_));
  std::vector<float> values(count);
  forEachElement(count, [&](std::size_t index, std::size_t at) {
    values[index] = load(view_.dtype, &bytes[at]);
    store(view_.dtype, filler_, &bytes[at]);
  });
  const std::vector<std::byte> untouched = filled();
  if (const auto changed = std::ranges::mismatch(bytes, untouched).in1; changed != bytes.end()) {
    stop(std::format("byte {} of a tensor's {} was written, and is not one of its first {} values",
                     changed - bytes.begin(), bytes_, count));
  }
  return values;
}

std::vector<float> Tensor::download() const {
  return download(std::reduce(shape_.begin(), shape_.end(), std::int64_t{1}, std::multiplies()));
}

void Tensor::showRows(std::int64_t first, std::int64_t count) {
  view_.byte_offset = start_ + first * strides_[0] * elementBytes();
  shape_[0] = count;
}

DLTensor* Tensor::get() {
  view_.shape = shape_.data();
  view_.strides = strides_.data();
  return &view_;
}

}  // namespace kvx::conformance
