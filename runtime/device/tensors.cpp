#include "runtime/device/tensors.h"

#include <algorithm>
#include <string>

#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::int64_t kMaxExtent = INT32_MAX;

std::string nameOf(DLDataType type) {
  std::string name;
  switch (type.code) {
    case kDLInt: name = "i"; break;
    case kDLUInt: name = "u"; break;
    case kDLFloat: name = "f"; break;
    case kDLBfloat: name = "bf"; break;
    default: return concat("DLPack type ", int{type.code});
  }
  name += std::to_string(type.bits);
  return type.lanes == 1 ? name : concat(name, "x", type.lanes);
}

std::string nameOf(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: return "the host";
    case kDLCUDA: return concat("cuda:", device.device_id);
    case kDLVulkan: return concat("vulkan:", device.device_id);
    default: return concat("a DLPack device of type ", static_cast<int>(device.device_type));
  }
}

void checkDevice(const DLTensor& tensor, const TensorRule& rule, const DeviceProperties& device) {
  const auto [type, id] = tensor.device;
  if (type == device.tensors.device_type && id == device.tensors.device_id) return;
  if (type == kDLCUDAManaged && device.tensors.device_type == kDLCUDA) return;
  fail(KVX_INVALID_ARGUMENT, rule.name, " is on ", nameOf(tensor.device), ", but the cache is on ",
       device.id);
}

void checkType(const DLTensor& tensor, const TensorRule& rule) {
  const DLDataType given = tensor.dtype;
  if (std::ranges::any_of(rule.types, [&](DLDataType type) {
        return type.code == given.code && type.bits == given.bits && type.lanes == given.lanes;
      })) {
    return;
  }
  std::string expected;
  for (const DLDataType type : rule.types)
    expected += (expected.empty() ? "" : " or ") + nameOf(type);
  fail(KVX_INVALID_ARGUMENT, rule.name, " is ", nameOf(given), ", the library expects ", expected);
}

// Returns the rows.
std::uint32_t checkShape(const DLTensor& tensor, const TensorRule& rule) {
  if (tensor.ndim != std::ssize(rule.axes) || !tensor.shape) {
    std::string expected;
    for (const Axis& axis : rule.axes)
      expected += concat(expected.empty() ? "" : ", ", axis.unit, "s");
    fail(KVX_INVALID_ARGUMENT, rule.name, " has ", tensor.shape ? tensor.ndim : 0,
         " dimensions, the library expects ", rule.axes.size(), ": [", expected, "]");
  }
  std::int64_t rows = 0;
  const std::int64_t* extent = tensor.shape;
  for (const Axis& axis : rule.axes) {
    if (axis.extent == 0) {
      rows = *extent;
      require(rows >= 0 && rows <= kMaxExtent, rule.name, " has ", rows, " rows, not 0 to ",
              kMaxExtent);
    } else {
      require(*extent == axis.extent, rule.name, " has ", *extent, " ", axis.unit,
              *extent == 1 ? "" : "s", ", the library expects ", axis.extent);
    }
    ++extent;
  }
  return static_cast<std::uint32_t>(rows);
}

}  // namespace

TensorView checkTensor(const DLTensor* tensor, const TensorRule& rule, Driver& driver) {
  require(tensor != nullptr, rule.name, " is NULL");
  checkDevice(*tensor, rule, driver.properties());
  checkType(*tensor, rule);
  TensorView view{reinterpret_cast<Address>(tensor->data) + tensor->byte_offset,
                  checkShape(*tensor, rule)};
  if (std::ranges::count(std::span(tensor->shape, rule.axes.size()), 0) != 0) return view;

  std::int64_t packed = 1;
  std::uint64_t lastElement = 0;
  for (int index = tensor->ndim - 1; index >= 0; packed *= tensor->shape[index--]) {
    // Frameworks give any stride to an axis of one element.
    if (tensor->shape[index] == 1) continue;
    const char* unit = std::data(rule.axes)[index].unit;
    const std::int64_t stride = tensor->strides ? tensor->strides[index] : packed;
    const bool innermost = index == tensor->ndim - 1;
    if (innermost || rule.contiguous) {
      require(stride == packed, rule.name, " must be contiguous in its ", unit,
              "s, but their stride is ", stride);
    } else {
      require(stride >= (rule.written ? 1 : 0) && stride <= kMaxExtent, rule.name, " has a ", unit,
              " stride of ", stride, ", not ", rule.written ? 1 : 0, " to ", kMaxExtent);
      require(stride % rule.alignment == 0, rule.name, " has a ", unit, " stride of ", stride,
              ", which is not aligned to ", rule.alignment, " elements");
    }
    view.strides.at(index) = static_cast<std::uint32_t>(stride);
    lastElement += static_cast<std::uint64_t>((tensor->shape[index] - 1) * stride);
  }

  const std::uint32_t elementBytes = tensor->dtype.bits / 8;
  const std::uint32_t alignment = rule.alignment * elementBytes;
  require(tensor->data != nullptr, rule.name, " has NULL data");
  require(view.address % alignment == 0, rule.name, " is not aligned to ", alignment, " bytes");
  const std::string problem = driver.pointerProblem(view.address, (lastElement + 1) * elementBytes);
  require(problem.empty(), rule.name, " ", problem);
  return view;
}

}  // namespace kvx::runtime
