// Runs a kernel: one block after another, each thread on a fiber, in a seeded random order.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "tests/emulator/gpu.h"
#include "tests/emulator/kvx_prelude.cuh"

namespace kvx::emulator {

inline constexpr u32 kWarpgroupWarps = 4;

struct Launch {
  std::string name;  // for faults
  const Entry* entry = nullptr;
  std::vector<u64> arguments;
  u32 blocks = 0, threads = 0, sharedBytes = 0;
};

// One at a time in a process.
void runGrid(const Launch& launch);

// ---- For the thread that is running ------------------------------------------------------------

u32 blockThreads();

// Where the lanes of a warp leave the operands of a collective operation, and find its results.
struct Exchange {
  std::array<u32x4, kLanes> a;
  std::array<u32x2, kLanes> b;
  std::array<f32x4, kLanes> c;
  std::array<u32, kLanes> words;
  std::array<f32x4, kLanes> sums;
};
Exchange& exchange();

// Returns once the whole warp has come to the same `site` and the last lane has run `combine`.
void meetWarp(const char* operation, const void* site, void (*combine)(Exchange&));
// These give whether any of the threads voted yes.
bool meetBlock(const void* site, bool vote = false);
bool meetFirstWarpgroup(const void* site, bool vote);

// Sleeps until some thread calls wakeSleepers().
void sleepOnMbarrier();
void wakeSleepers();

}  // namespace kvx::emulator
