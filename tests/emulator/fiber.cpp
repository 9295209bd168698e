#include "tests/emulator/fiber.h"

#include <sys/mman.h>

#include "tests/emulator/gpu.h"

// x86-64 System V: a context is a stack pointer, with the six callee-saved registers on top.
asm(R"(
  .text
  .globl kvxSwitchFiber
  .hidden kvxSwitchFiber
  .type kvxSwitchFiber, @function
kvxSwitchFiber:
  .irp register, rbp, rbx, r12, r13, r14, r15
  pushq %\register
  .endr
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  popq %\register
  .endr
  ret
  .size kvxSwitchFiber, . - kvxSwitchFiber
)");

namespace kvx::emulator {
namespace {

constexpr std::size_t kStackBytes = 2 << 20;
constexpr std::size_t kGuardBytes = 256 << 10;
constexpr int kSavedRegisters = 6;

}  // namespace

FiberStack::FiberStack() {
  void* mapped = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  if (mapped == MAP_FAILED) fault("no memory for a thread's stack");
  mprotect(mapped, kGuardBytes, PROT_NONE);
  base_ = static_cast<std::byte*>(mapped);
  // Staggered, or the lanes of a warp would all compete for the same sets of the host's caches.
  static std::size_t made = 0;
  top_ = base_ + kStackBytes - made++ % kLanes * (4096 + 128);
}

FiberStack::~FiberStack() { munmap(base_, kStackBytes); }

void* FiberStack::start(void (*body)()) const {
  auto** word = reinterpret_cast<void**>(top_);
  *--word = nullptr;  // the return address of `body`
  *--word = reinterpret_cast<void*>(body);
  for (int i = 0; i < kSavedRegisters; ++i) *--word = nullptr;
  return static_cast<void*>(word);
}

}  // namespace kvx::emulator
