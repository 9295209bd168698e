// The GPU that the emulator poses as, and how it reports a fault.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string>

namespace kvx::emulator {

inline constexpr int kComputeUnits = 3;
inline constexpr int kCacheBytes = 64 << 10;
inline constexpr unsigned kLanes = 32;
inline constexpr unsigned kMaxThreads = 1024;
inline constexpr unsigned kDefaultSharedBytes = 48 << 10;
inline constexpr std::size_t kMemoryBytes = std::size_t{16} << 30;
inline constexpr std::uint8_t kGarbage = 0xff;

inline int setting(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  return text ? std::stoi(text) : otherwise;
}

inline int capability() {
  static const int kValue = setting("KVX_EMULATOR_SM", 90);
  return kValue;
}

// Of which each resident block leaves 1 KiB to the system.
inline int sharedPerUnit() {
  switch (capability()) {
    case 80: return 164 << 10;
    case 90:
    case 100: return 228 << 10;
    default: return 100 << 10;
  }
}
inline int sharedPerBlock() { return sharedPerUnit() - 1024; }

// Prints the message, with the kernel, block and thread that are running, and aborts.
[[noreturn]] void fault(const std::string& message);

}  // namespace kvx::emulator
