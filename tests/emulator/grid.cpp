#include "tests/emulator/grid.h"

#include <algorithm>
#include <bit>
#include <cstdio>
#include <deque>
#include <format>
#include <numeric>
#include <random>
#include <utility>

#include "tests/emulator/fiber.h"
#include "tests/emulator/shared_memory.h"

namespace kvx::emulator {
namespace {

// A warp that could go on gives way at one collective operation in this many.
constexpr unsigned kTurnLength = 64;

// Sets of lanes are masks.
struct Warp {
  u32 lanes = 0, runnable = 0, sleeping = 0, atBarrier = 0, atVote = 0, met = 0, exited = 0;
  const char* operation = "";  // that the lanes in `met` wait at
  const void* site = nullptr;
  Exchange exchange{};
};

struct Grid {
  const Launch* launch = nullptr;
  std::minstd_rand random{static_cast<unsigned>(setting("KVX_EMULATOR_SEED", 1))};
  std::deque<FiberStack> stacks;
  std::array<void*, kMaxThreads> contexts{};
  void* host = nullptr;

  u32 block = 0, thread = 0;
  std::vector<Warp> warps;
  u32 atBarrier = 0, exited = 0;
  int spareRegisters = 0;  // that the block's threads have given up
  const void* barrierSite = nullptr;
  struct {
    u32 threads = 0;
    const void* site = nullptr;
    bool any = false, result = false;
  } vote, blockVote;        // of the first warpgroup, and of all threads
  bool descending = false;  // the order of lanes
};
Grid& grid = *new Grid;

Warp& myWarp() { return grid.warps[grid.thread / kLanes]; }
u32 myLaneBit() { return 1U << grid.thread % kLanes; }

[[noreturn]] void deadlock() {
  std::string message = "deadlock";
  for (std::size_t i = 0; i < grid.warps.size(); ++i) {
    const Warp& warp = grid.warps[i];
    message += std::format("\n  warp {}:", i);
    for (const auto& [lanes, where] : {std::pair{warp.met, warp.operation},
                                       {warp.atBarrier, "sync_block"},
                                       {warp.atVote, "any_of_first_warpgroup"},
                                       {warp.sleeping, "mbarrier_wait or set_registers"},
                                       {warp.exited, "the end"}}) {
      if (lanes) message += std::format(" lanes {:#010x} at {};", lanes, where);
    }
  }
  fault(message);
}

std::size_t pickWarp() {
  grid.descending = grid.random() % 2;
  const std::size_t first = grid.random();
  for (std::size_t i = 0; i < grid.warps.size(); ++i) {
    const std::size_t index = (first + i) % grid.warps.size();
    if (grid.warps[index].runnable) return index;
  }
  deadlock();
}

void runLaneOf(std::size_t warp, void** saveTo) {
  const u32 runnable = grid.warps[warp].runnable;
  const u32 lane = grid.descending ? std::bit_width(runnable) - 1 : std::countr_zero(runnable);
  grid.thread = warp * kLanes + lane;
  void** next = &grid.contexts[grid.thread];
  if (next != saveTo) kvxSwitchFiber(saveTo, *next);
}

void giveWay(bool toAnyWarp) {
  const bool stay = myWarp().runnable && !toAnyWarp;
  runLaneOf(stay ? grid.thread / kLanes : pickWarp(), &grid.contexts[grid.thread]);
}

void waitIn(u32& set) {
  set |= myLaneBit();
  myWarp().runnable &= ~myLaneBit();
  giveWay(false);
}

void wake(Warp& warp, u32& set) { warp.runnable |= std::exchange(set, 0); }

void threadBody() {
  grid.launch->entry->call(grid.launch->arguments.data());
  if (++grid.exited < grid.launch->threads) waitIn(myWarp().exited);
  kvxSwitchFiber(&grid.contexts[grid.thread], grid.host);
}

void runBlock(u32 block) {
  const u32 threads = grid.launch->threads;
  grid.block = block;
  grid.exited = 0;
  grid.spareRegisters = 0;
  grid.warps.assign((threads + kLanes - 1) / kLanes, {});
  for (grid.thread = 0; grid.thread < threads; ++grid.thread) {
    myWarp().runnable = myWarp().lanes |= myLaneBit();
    grid.contexts[grid.thread] = grid.stacks[grid.thread].start(threadBody);
  }
  shared::beginBlock(grid.launch->sharedBytes);
  runLaneOf(pickWarp(), &grid.host);
  shared::endBlock();
}

}  // namespace

void runGrid(const Launch& launch) {
  while (grid.stacks.size() < launch.threads) grid.stacks.emplace_back();
  std::vector<u32> order(launch.blocks);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, grid.random);
  grid.launch = &launch;
  for (const u32 block : order) runBlock(block);
  grid.launch = nullptr;
}

void fault(const std::string& message) {
  std::string text = "kvx emulator: " + message;
  if (grid.launch) {
    text += std::format("\n  in thread {} of block {} of {}, kernel {}", grid.thread, grid.block,
                        grid.launch->blocks, grid.launch->name);
  }
  std::fprintf(stderr, "%s\n", text.c_str());
  std::abort();
}

u32 thread_id() { return grid.thread; }
u32 block_id() { return grid.block; }
u32 grid_dim() { return grid.launch->blocks; }
u32 blockThreads() { return grid.launch->threads; }

Exchange& exchange() { return myWarp().exchange; }

void meetWarp(const char* operation, const void* site, void (*combine)(Exchange&)) {
  Warp& warp = myWarp();
  if (!warp.met) {
    warp.operation = operation;
    warp.site = site;
  } else if (warp.site != site) {
    fault(std::format("divergent warp: this lane is at {}, and lanes {:#010x} at another {}",
                      operation, warp.met, warp.operation));
  }
  if ((warp.met | myLaneBit()) != warp.lanes) return waitIn(warp.met);
  combine(warp.exchange);
  wake(warp, warp.met);
  giveWay(grid.random() % kTurnLength == 0);
}

bool meetBlock(const void* site, bool vote) {
  if (grid.atBarrier && grid.barrierSite != site) {
    fault("divergent block: its threads are at different sync_block calls");
  }
  grid.barrierSite = site;
  grid.blockVote.any |= vote;
  if (++grid.atBarrier < grid.launch->threads) {
    waitIn(myWarp().atBarrier);
    return grid.blockVote.result;
  }
  grid.atBarrier = 0;
  grid.blockVote = {.result = grid.blockVote.any};
  shared::orderBlock();
  for (Warp& warp : grid.warps) wake(warp, warp.atBarrier);
  giveWay(true);
  return grid.blockVote.result;
}

bool meetFirstWarpgroup(const void* site, bool vote) {
  constexpr u32 kThreads = kWarpgroupWarps * kLanes;
  if (grid.thread >= kThreads || (grid.vote.threads > 0 && grid.vote.site != site)) {
    fault("divergent warpgroup: this thread is not at the first warpgroup's vote");
  }
  grid.vote.site = site;
  grid.vote.any |= vote;
  if (++grid.vote.threads < kThreads) {
    waitIn(myWarp().atVote);
    return grid.vote.result;
  }
  grid.vote = {.result = grid.vote.any};
  shared::orderFirstWarpgroup();
  for (Warp& warp : grid.warps) wake(warp, warp.atVote);
  giveWay(true);
  return grid.vote.result;
}

void change_registers(int by) {
  while (grid.spareRegisters < by) waitIn(myWarp().sleeping);
  grid.spareRegisters -= by;
  if (by < 0) wakeSleepers();
}

void sleepOnMbarrier() { waitIn(myWarp().sleeping); }

void wakeSleepers() {
  for (Warp& warp : grid.warps) wake(warp, warp.sleeping);
}

}  // namespace kvx::emulator
