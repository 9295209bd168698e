// Device memory and pinned host memory, with every access checked.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvx::emulator {

using Address = std::uint64_t;

struct Allocation {
  Address address = 0;
  std::size_t bytes = 0;
  std::uint8_t* storage = nullptr;
  // Device memory is stored inverted, so that pages never touched cost nothing and read as 0xff.
  bool onDevice = false;
};

// Device addresses are not the host's, so the host crashes if it follows one. Null when full.
const Allocation* allocateDevice(std::size_t bytes);
const Allocation* allocatePinned(std::size_t bytes);
void release(const Allocation& allocation);
std::size_t deviceBytesInUse();

// The allocation that holds all of the range, or null.
const Allocation* findAllocation(Address at, std::size_t bytes = 1);

// Each faults unless the range is aligned and within one allocation.
const Allocation& checkAccess(const char* verb, Address at, std::size_t bytes,
                              std::size_t alignment);
void readMemory(void* to, Address from, std::size_t bytes, std::size_t alignment = 1);
void writeMemory(Address to, const void* from, std::size_t bytes, std::size_t alignment = 1);

}  // namespace kvx::emulator
