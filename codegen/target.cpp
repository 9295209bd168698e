#include "codegen/target.h"

#include <array>

namespace kvx {

llvm::Expected<Target> findTarget(llvm::StringRef name) {
  constexpr int kKiB = 1024;
  // Shared memory is from the CUDA programming guide's table of compute capabilities. Vulkan
  // promises only 16 KiB, but desktop drivers and lavapipe all give 32.
  const std::array<Target, 7> targets{{
      {"sm_80", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 163 * kKiB, 164 * kKiB},
      {"sm_86", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 99 * kKiB, 100 * kKiB},
      {"sm_89", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 99 * kKiB, 100 * kKiB},
      {"sm_90", Backend::Cuda, Multiply::Matrices, PageCopy::Bulk, 227 * kKiB, 228 * kKiB},
      {"sm_100", Backend::Cuda, Multiply::Matrices, PageCopy::Bulk, 227 * kKiB, 228 * kKiB},
      {"sm_120", Backend::Cuda, Multiply::Matrices, PageCopy::Async, 99 * kKiB, 100 * kKiB},
      {"vulkan", Backend::Vulkan, Multiply::Floats, PageCopy::None, 32 * kKiB, 0},
  }};
  std::string names;
  for (const Target& target : targets) {
    if (target.name == name) return target;
    names += (names.empty() ? "" : ", ") + target.name;
  }
  return llvm::createStringError("unknown target '" + name + "'; the targets are " + names);
}

}  // namespace kvx
