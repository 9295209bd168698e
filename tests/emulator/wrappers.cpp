// The prelude's wrappers for device memory, barriers and exchanges between lanes.
#include <algorithm>

#include "tests/emulator/grid.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/shared_memory.h"

namespace kvx::emulator {
namespace {

template <class T>
T loadDevice(Address at) {
  T value;
  readMemory(&value, at, sizeof(T), sizeof(T));
  return value;
}

template <class T>
void storeDevice(Address at, T value) {
  writeMemory(at, &value, sizeof(T), sizeof(T));
}

u32 exchangeWords(const char* operation, const void* site, u32x2 operands,
                  void (*combine)(Exchange&)) {
  const u32 lane = thread_id() % kLanes;
  Exchange& warp = exchange();
  warp.b[lane] = operands;
  meetWarp(operation, site, combine);
  return warp.words[lane];
}

void shuffleAll(Exchange& warp) {
  for (u32 lane = 0; lane < kLanes; ++lane) warp.words[lane] = warp.b[warp.b[lane].y % kLanes].x;
}

void transposeAll(Exchange& warp) {
  const auto element = [&](u32 row, u32 column) {
    return warp.b[row * 4 + column / 2].x >> (column % 2 * 16) & 0xffff;
  };
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const u32 row = lane / 4, column = lane % 4 * 2;
    warp.words[lane] = element(column, row) | element(column + 1, row) << 16;
  }
}

}  // namespace

void sync_block() { meetBlock(__builtin_return_address(0)); }
void sync_warp() {
  meetWarp("sync_warp", __builtin_return_address(0), [](Exchange&) { shared::orderWarp(); });
}
void fence() {}  // every write is seen at once

bool any(bool condition) {
  return exchangeWords("any", __builtin_return_address(0), {condition, 0}, [](Exchange& warp) {
    warp.words.fill(std::ranges::any_of(warp.b, &u32x2::x));
  });
}
bool any_of_block(bool condition) { return meetBlock(__builtin_return_address(0), condition); }
bool any_of_first_warpgroup(bool condition) {
  return meetFirstWarpgroup(__builtin_return_address(0), condition);
}
u32 shuffle_idx(u32 value, u32 lane) {
  return exchangeWords("shuffle_idx", __builtin_return_address(0), {value, lane}, shuffleAll);
}
u32 shuffle_xor(u32 value, u32 mask) {
  return exchangeWords("shuffle_xor", __builtin_return_address(0), {value, thread_id() ^ mask},
                       shuffleAll);
}
u32 transpose(u32 pair) {
  return exchangeWords("transpose", __builtin_return_address(0), {pair, 0}, transposeAll);
}

u32 atomic_add(u64 at, u32 value) {
  const auto old = loadDevice<u32>(at);
  storeDevice(at, old + value);
  return old;
}
u32 atomic_arrive(u64 at, u32 value) { return atomic_add(at, value); }
// Kernels use it only to wait, and here no other block is running.
u32 acquire(u64 /*at*/) { fault("a block waits for one that is not running"); }

void discard(u64 at) {
  constexpr u64 kLineBytes = 128;
  if (at % kLineBytes != 0) fault("a discarded line is not aligned");
  for (u64 byte = 0; byte < kLineBytes; byte += 4) storeDevice(at + byte, kGarbage * 0x01010101U);
}

u32 load_half_plain(u64 at) { return loadDevice<std::uint16_t>(at); }
u32 load1_plain(u64 at) { return loadDevice<u32>(at); }
u32x2 load2_plain(u64 at) { return loadDevice<u32x2>(at); }
u32x4 load4_plain(u64 at) { return loadDevice<u32x4>(at); }
void store_half(u64 at, u32 v) { storeDevice<std::uint16_t>(at, v); }
void store1(u64 at, u32 v) { storeDevice(at, v); }
void store2(u64 at, u32x2 v) { storeDevice(at, v); }
void store4(u64 at, u32x4 v) { storeDevice(at, v); }

}  // namespace kvx::emulator
