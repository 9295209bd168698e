// The stand-in driver: memory and copies.
#include <vector>

#include "tests/emulator/driver.h"
#include "tests/emulator/gpu.h"
#include "tests/emulator/memory.h"

using namespace kvx::emulator;

namespace {

CUresult allocate(const Allocation* (*from)(std::size_t), std::size_t bytes, Address& address) {
  KVX_TRY(checkUnsafeCall());
  if (!bytes) return CUDA_ERROR_INVALID_VALUE;
  const Allocation* allocation = from(bytes);
  if (!allocation) return CUDA_ERROR_OUT_OF_MEMORY;
  address = allocation->address;
  return CUDA_SUCCESS;
}

CUresult deallocate(Address address, bool onDevice) {
  KVX_TRY(checkUnsafeCall());
  if (!address) return CUDA_SUCCESS;
  const Allocation* allocation = findAllocation(address);
  if (!allocation || allocation->address != address || allocation->onDevice != onDevice) {
    fault("memory was freed that is not allocated");
  }
  Stream::finishAll();
  release(*allocation);
  return CUDA_SUCCESS;
}

bool isPinned(const void* host) { return findAllocation(reinterpret_cast<Address>(host)); }

CUresult checkCopy(Address device, std::size_t bytes) {
  return findAllocation(device, bytes) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

template <class T>
void give(void* to, T value) {
  *static_cast<T*>(to) = value;
}

}  // namespace

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  KVX_ENTER();
  *free = kMemoryBytes - deviceBytesInUse();
  *total = kMemoryBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* dptr, size_t bytesize) {
  KVX_ENTER();
  Address address = 0;
  KVX_TRY(allocate(allocateDevice, bytesize, address));
  *dptr = address;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
  KVX_ENTER();
  return deallocate(dptr, true);
}

CUresult cuMemHostAlloc(void** pp, size_t bytesize, unsigned) {
  KVX_ENTER();
  Address address = 0;
  KVX_TRY(allocate(allocatePinned, bytesize, address));
  *pp = findAllocation(address)->storage;
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pdptr, void* p, unsigned) {
  KVX_ENTER();
  *pdptr = reinterpret_cast<CUdeviceptr>(p);
  return isPinned(p) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemFreeHost(void* p) {
  KVX_ENTER();
  return deallocate(reinterpret_cast<Address>(p), false);
}

// Pageable memory is read before the call returns, and pinned memory when the copy runs.
CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void* srcHost, size_t byteCount,
                           CUstream hStream) {
  KVX_ENTER();
  if (!byteCount) return CUDA_SUCCESS;
  KVX_TRY(checkCopy(dstDevice, byteCount));
  if (isPinned(srcHost))
    return submit(hStream, [=] { writeMemory(dstDevice, srcHost, byteCount); });
  const auto* bytes = static_cast<const char*>(srcHost);
  return submit(hStream, [dstDevice, staged = std::vector(bytes, bytes + byteCount)] {
    writeMemory(dstDevice, staged.data(), staged.size());
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t byteCount,
                           CUstream hStream) {
  KVX_ENTER();
  if (!byteCount) return CUDA_SUCCESS;
  KVX_TRY(checkCopy(dstDevice, byteCount));
  KVX_TRY(checkCopy(srcDevice, byteCount));
  return submit(hStream, [=] {
    std::vector<char> bytes(byteCount);
    readMemory(bytes.data(), srcDevice, byteCount);
    writeMemory(dstDevice, bytes.data(), byteCount);
  });
}

// A copy to pageable memory is done when the call returns.
CUresult cuMemcpyDtoHAsync(void* dstHost, CUdeviceptr srcDevice, size_t byteCount,
                           CUstream hStream) {
  KVX_ENTER();
  if (!byteCount) return CUDA_SUCCESS;
  KVX_TRY(checkCopy(srcDevice, byteCount));
  KVX_TRY(submit(hStream, [=] { readMemory(dstHost, srcDevice, byteCount); }));
  if (!isPinned(dstHost)) streamOf(hStream).end().reach();
  return CUDA_SUCCESS;
}

// NOLINTNEXTLINE(readability-non-const-parameter): as cuda.h declares it
CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute* attributes,
                                void** data, CUdeviceptr ptr) {
  const std::scoped_lock lock(driverMutex);
  const Allocation* found = findAllocation(ptr);
  const Allocation allocation = found ? *found : Allocation{};
  const unsigned type = allocation.onDevice ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
  for (unsigned i = 0; i < numAttributes; ++i) {
    switch (attributes[i]) {
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: give(data[i], found ? type : 0); break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: give(data[i], found ? 0 : CU_DEVICE_INVALID); break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED: give(data[i], 0U); break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: give(data[i], allocation.address); break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: give(data[i], allocation.bytes); break;
      default: return CUDA_ERROR_NOT_SUPPORTED;
    }
  }
  return CUDA_SUCCESS;
}
