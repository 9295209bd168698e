#include "tests/emulator/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <format>
#include <map>

#include "tests/emulator/gpu.h"

namespace kvx::emulator {
namespace {

// Each device allocation has a range of addresses to itself, which is never used again.
constexpr Address kFirstRange = Address{1} << 60;
constexpr Address kRangeBytes = 4 * kMemoryBytes;
// It starts just short of a multiple of 2^32, to catch a lost carry, and is no better aligned
// than CUDA promises.
constexpr Address kStartInRange = (Address{1} << 32) - Address{3} * 256;

struct Memory {
  std::map<Address, Allocation, std::greater<>> allocations;
  const Allocation* latest = nullptr;
  Address nextRange = kFirstRange;
  std::size_t deviceBytes = 0;
};
// Never destroyed: a program may free memory from its own static destructors.
Memory& memory = *new Memory;

std::uint8_t* mapZeros(std::size_t bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return mapped == MAP_FAILED ? nullptr : static_cast<std::uint8_t*>(mapped);
}

bool holds(const Allocation& allocation, Address at, std::size_t bytes) {
  const Address offset = at - allocation.address;
  return offset < allocation.bytes && bytes <= allocation.bytes - offset;
}

void transfer(std::uint8_t* to, const std::uint8_t* from, std::size_t bytes, bool invert) {
  const std::uint32_t mask = invert ? ~0U : 0;
  std::size_t done = 0;
  for (std::uint32_t word = 0; done + sizeof word <= bytes; done += sizeof word) {
    std::memcpy(&word, from + done, sizeof word);
    word ^= mask;
    std::memcpy(to + done, &word, sizeof word);
  }
  for (; done < bytes; ++done) to[done] = from[done] ^ mask;
}

[[noreturn]] void badAccess(const char* verb, Address at, std::size_t bytes, const char* problem) {
  std::string message = std::format("{} {} of {} bytes at {:#x}", problem, verb, bytes, at);
  const auto below = memory.allocations.lower_bound(at);
  if (below != memory.allocations.end() && at - below->first < kMemoryBytes) {
    message += std::format(", which is {} bytes into an allocation of {}", at - below->first,
                           below->second.bytes);
  }
  fault(message);
}

}  // namespace

const Allocation* allocateDevice(std::size_t bytes) {
  std::uint8_t* storage = bytes <= kMemoryBytes - memory.deviceBytes ? mapZeros(bytes) : nullptr;
  if (!storage) return nullptr;
  const Address address = memory.nextRange + kStartInRange;
  memory.nextRange += kRangeBytes;
  memory.deviceBytes += bytes;
  return &(memory.allocations[address] = {address, bytes, storage, true});
}

const Allocation* allocatePinned(std::size_t bytes) {
  std::uint8_t* storage = bytes <= kMemoryBytes ? mapZeros(bytes) : nullptr;
  if (!storage) return nullptr;
  std::memset(storage, kGarbage, bytes);
  const auto address = reinterpret_cast<Address>(storage);
  return &(memory.allocations[address] = {address, bytes, storage, false});
}

void release(const Allocation& allocation) {
  munmap(allocation.storage, allocation.bytes);
  if (allocation.onDevice) memory.deviceBytes -= allocation.bytes;
  memory.latest = nullptr;
  memory.allocations.erase(Address{allocation.address});
}

std::size_t deviceBytesInUse() { return memory.deviceBytes; }

const Allocation* findAllocation(Address at, std::size_t bytes) {
  if (memory.latest && holds(*memory.latest, at, bytes)) return memory.latest;
  const auto below = memory.allocations.lower_bound(at);
  if (below == memory.allocations.end() || !holds(below->second, at, bytes)) return nullptr;
  return memory.latest = &below->second;
}

const Allocation& checkAccess(const char* verb, Address at, std::size_t bytes,
                              std::size_t alignment) {
  const Allocation* allocation = findAllocation(at, bytes);
  if (!allocation) badAccess(verb, at, bytes, "out-of-bounds");
  if (at & (alignment - 1)) badAccess(verb, at, bytes, "misaligned");
  return *allocation;
}

void readMemory(void* to, Address from, std::size_t bytes, std::size_t alignment) {
  const Allocation& source = checkAccess("read", from, bytes, alignment);
  transfer(static_cast<std::uint8_t*>(to), source.storage + (from - source.address), bytes,
           source.onDevice);
}

void writeMemory(Address to, const void* from, std::size_t bytes, std::size_t alignment) {
  const Allocation& target = checkAccess("write", to, bytes, alignment);
  transfer(target.storage + (to - target.address), static_cast<const std::uint8_t*>(from), bytes,
           target.onDevice);
}

}  // namespace kvx::emulator
