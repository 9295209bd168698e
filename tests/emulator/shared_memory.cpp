#include "tests/emulator/shared_memory.h"

#include <algorithm>
#include <array>
#include <bit>
#include <format>
#include <map>
#include <vector>

#include "tests/emulator/grid.h"
#include "tests/emulator/memory.h"

namespace kvx::emulator {
namespace {

constexpr u32 kGarbageWord = 0x01010101U * kGarbage;
constexpr u32 kCopyAlignment = 16;
// What an mbarrier's 8 bytes hold until something overwrites them.
constexpr u32x2 kMbarrierMark = {0x7fc05167, 0x7fc0a1a1};

struct Access {
  u32 time = 0;  // the count of barriers before it
  u32 thread = 0;
};
// No barrier orders a copy in flight.
constexpr Access kInFlight = {~0U, ~0U};

struct History {
  Access write, read;
  Access otherRead;  // one that `read` does not follow
};

struct Copy {
  u32 to;
  Address from;
  u32 bytes;
};

// For each warp, the time before which its accesses are known to be done.
using Clock = std::array<u32, kMaxThreads / kLanes>;

// A copy lands as late as it may: when a thread waits for the phase that it belongs to.
struct Mbarrier {
  u32 expected = 0, arrived = 0, phase = 0;
  std::vector<Copy> copies;
  Clock arriving{}, completed{};  // what this phase's arrivals show, and what earlier ones did
};

// A copy_fence, and what had come before it.
struct Fence {
  u32 time = 0, blockBarrier = 0;
  Clock known{};
};

struct Block {
  std::vector<u32> words;
  std::vector<History> histories;
  u32 time = 0, blockBarrier = 0;
  Clock warpBarriers{};
  std::array<Clock, kMaxThreads / kLanes> awaited{};  // through mbarriers, by the warp that waited
  std::vector<std::vector<Fence>> fences;             // by thread, oldest first
  std::map<u32, Mbarrier> mbarriers;
  std::map<u32, std::vector<Copy>> unannounced;  // by thread, until its copy_arrive
  bool allowRaces = setting("KVX_EMULATOR_ALLOW_RACES", 0);
};
Block& block = *new Block;

bool precedes(Access access, u32 thread) {
  if (access.time < block.blockBarrier || access.thread == thread) return true;
  if (access.thread == kInFlight.thread) return false;
  const u32 mine = thread / kLanes, theirs = access.thread / kLanes;
  return access.time < (mine == theirs ? block.warpBarriers[mine] : block.awaited[mine][theirs]);
}

// Bulk copies and warpgroup_mma go through PTX's async proxy. No barrier alone orders them after an
// ordinary access: a proxy fence must lie between the two, in the thread of either.
bool isFenced(Access access, u32 copier) {
  const std::vector<Fence>& own = block.fences[access.thread];
  const auto next = std::ranges::upper_bound(own, access.time, {}, &Fence::time);
  if (next != own.end() && precedes({next->time, access.thread}, copier)) return true;
  if (block.fences[copier].empty()) return false;
  const Fence& fence = block.fences[copier].back();
  return access.time < std::max(fence.blockBarrier, fence.known[access.thread / kLanes]);
}

void requireFence(const char* operation, u32 word, const char* verb, Access access) {
  const bool isOrdinary = access.time != 0 && access.thread != kInFlight.thread;
  if (!isOrdinary || block.allowRaces || isFenced(access, thread_id())) return;
  fault(std::format("{} {} follows a {} by thread {} with no copy_fence between", operation,
                    word * 4, verb, access.thread));
}

[[gnu::cold]] void race(const char* verb, u32 word, const char* earlierVerb, Access earlier) {
  if (block.allowRaces) return;
  const std::string other =
      earlier.thread == kInFlight.thread
          ? "a copy that nobody has waited for"
          : std::format("a {} by thread {} with no barrier between", earlierVerb, earlier.thread);
  fault(std::format("race in shared memory: a {} at {} follows {}", verb, word * 4, other));
}

void checkRange(const char* verb, u32 at, u32 bytes, u32 alignment) {
  const bool inside = u64{at} + bytes <= block.words.size() * 4;
  if (inside && at % alignment == 0) return;
  fault(std::format("{} {} of {} bytes at {} in {} bytes of shared memory",
                    inside ? "misaligned" : "out-of-bounds", verb, bytes, at,
                    block.words.size() * 4));
}

u32 readWord(u32 word, u32 thread) {
  History& history = block.histories[word];
  if (!precedes(history.write, thread)) race("read", word, "write", history.write);
  if (!precedes(history.read, thread)) {
    // Another warp's read stays unordered for longest, so it is the one to remember.
    const bool keep = history.otherRead.thread / kLanes != thread / kLanes &&
                      !precedes(history.otherRead, thread);
    if (!keep) history.otherRead = history.read;
  }
  history.read = {block.time, thread};
  return block.words[word];
}

void writeWord(u32 word, u32 value, u32 thread, Access stamp) {
  History& history = block.histories[word];
  const bool repeats = value == block.words[word] && history.write.thread != kInFlight.thread &&
                       stamp.thread != kInFlight.thread;
  if (!repeats && !precedes(history.write, thread)) race("write", word, "write", history.write);
  for (const Access read : {history.read, history.otherRead}) {
    if (!precedes(read, thread)) race("write", word, "read", read);
  }
  history.write = stamp;
  block.words[word] = value;
}

template <class T>
T load(u32 at) {
  checkRange("read", at, sizeof(T), sizeof(T));
  const u32 thread = thread_id();
  std::array<u32, sizeof(T) / 4> words;
  for (u32 i = 0; i < words.size(); ++i) words[i] = readWord(at / 4 + i, thread);
  return std::bit_cast<T>(words);
}

template <class T>
void store(u32 at, T value) {
  checkRange("write", at, sizeof(T), sizeof(T));
  const u32 thread = thread_id();
  const auto words = std::bit_cast<std::array<u32, sizeof(T) / 4>>(value);
  for (u32 i = 0; i < words.size(); ++i) {
    writeWord(at / 4 + i, words[i], thread, {block.time, thread});
  }
}

Copy startCopy(u32 to, Address from, u32 bytes) {
  if (!bytes || bytes % kCopyAlignment) fault(std::format("a copy of {} bytes", bytes));
  checkRange("copy", to, bytes, kCopyAlignment);
  checkAccess("copy", from, bytes, kCopyAlignment);
  const u32 thread = thread_id();
  for (u32 word = to / 4; word < (to + bytes) / 4; ++word) {
    writeWord(word, kGarbageWord, thread, kInFlight);
  }
  return {to, from, bytes};
}

void land(const Copy& copy) {
  readMemory(&block.words[copy.to / 4], copy.from, copy.bytes);
  std::fill_n(&block.histories[copy.to / 4], copy.bytes / 4, History{});
}

Mbarrier& mbarrierAt(u32 at) {
  const auto found = block.mbarriers.find(at);
  if (found == block.mbarriers.end() ||
      std::bit_cast<u64>(load<u32x2>(at)) != std::bit_cast<u64>(kMbarrierMark)) {
    fault(std::format("the mbarrier at {} was never made, or has been overwritten", at));
  }
  return found->second;
}

void arrive(u32 at, const std::vector<Copy>& copies) {
  Mbarrier& mbarrier = mbarrierAt(at);
  if (mbarrier.arrived == mbarrier.expected) {
    fault(std::format("an arrival on the mbarrier at {} before its last phase was waited for", at));
  }
  mbarrier.copies.insert(mbarrier.copies.end(), copies.begin(), copies.end());
  if (++mbarrier.arrived == mbarrier.expected) wakeSleepers();
}

void join(Clock& into, const Clock& other) {
  std::ranges::transform(into, other, into.begin(), std::ranges::max);
}

void requireCapability(int least, const char* operation) {
  if (capability() < least) fault(std::format("sm_{} has no {}", capability(), operation));
}

}  // namespace

void shared::beginBlock(u32 bytes) {
  block.words.assign(bytes / 4, kGarbageWord);
  block.histories.assign(bytes / 4, {});
  block.time = block.blockBarrier = 1;
  block.warpBarriers = {};
  block.awaited = {};
  block.fences.assign(blockThreads(), {});
  block.mbarriers.clear();
  block.unannounced.clear();
}

void shared::endBlock() {
  const auto busy = [](const auto& entry) { return !entry.second.copies.empty(); };
  if (!block.unannounced.empty() || std::ranges::any_of(block.mbarriers, busy)) {
    fault("the block ended with a copy in flight");
  }
}

void shared::orderBlock() { block.blockBarrier = ++block.time; }
void shared::orderFirstWarpgroup() {
  Clock all{};
  std::fill_n(all.begin(), kWarpgroupWarps, ++block.time);
  std::fill_n(block.warpBarriers.begin(), kWarpgroupWarps, block.time);
  for (u32 warp = 0; warp < kWarpgroupWarps; ++warp) join(all, block.awaited[warp]);
  std::fill_n(block.awaited.begin(), kWarpgroupWarps, all);
}
void shared::orderWarp() { block.warpBarriers[thread_id() / kLanes] = ++block.time; }

u32 shared::readAsynchronously(u32 at) {
  const auto word = load<u32>(at);
  requireFence("a warpgroup_mma's read at", at / 4, "write", block.histories[at / 4].write);
  return word;
}

u32 load1_shared(u32 at) { return load<u32>(at); }
u32x2 load2_shared(u32 at) { return load<u32x2>(at); }
u32x4 load4_shared(u32 at) { return load<u32x4>(at); }
void store1_shared(u32 at, u32 v) { store(at, v); }
void store2_shared(u32 at, u32x2 v) { store(at, v); }
void store4_shared(u32 at, u32x4 v) { store(at, v); }

void store_matrices(u32 row, u32x4 matrices) {
  requireCapability(90, "store_matrices");
  checkRange("write", row, 16, 16);
  const u32 lane = thread_id() % kLanes;
  Exchange& warp = exchange();
  warp.b[lane].x = row;
  meetWarp("store_matrices", __builtin_return_address(0),
           [](Exchange& all) { std::ranges::transform(all.b, all.words.begin(), &u32x2::x); });
  const auto pairs = std::bit_cast<std::array<u32, 4>>(matrices);
  for (u32 i = 0; i < pairs.size(); ++i)
    store(warp.words[8 * i + lane / 4] + lane % 4 * 4, pairs[i]);
}

void mbarrier_init(u32 mbarrier, u32 arrivals) {
  Mbarrier& made = block.mbarriers[mbarrier];
  if (!made.copies.empty()) fault("an mbarrier was made again with a copy in flight");
  store(mbarrier, kMbarrierMark);
  made = {.expected = arrivals};
}

void mbarrier_arrive(u32 mbarrier) {
  const u32 warp = thread_id() / kLanes;
  Clock& shown = mbarrierAt(mbarrier).arriving;
  join(shown, block.awaited[warp]);
  shown[warp] = block.warpBarriers[warp];
  arrive(mbarrier, {});
}

void mbarrier_wait(u32 mbarrier, u32 parity) {
  if (parity > 1) fault(std::format("a wait for parity {}", parity));
  Mbarrier& awaited = mbarrierAt(mbarrier);
  while (awaited.phase % 2 == parity) {
    if (awaited.arrived < awaited.expected) {
      sleepOnMbarrier();
      continue;
    }
    std::ranges::for_each(awaited.copies, land);
    join(awaited.completed, awaited.arriving);
    awaited = {
        .expected = awaited.expected, .phase = awaited.phase + 1, .completed = awaited.completed};
  }
  join(block.awaited[thread_id() / kLanes], awaited.completed);
}

void copy_async(u32 to, u64 from) {
  block.unannounced[thread_id()].push_back(startCopy(to, from, kCopyAlignment));
}

void copy_arrive(u32 mbarrier) {
  arrive(mbarrier, block.unannounced[thread_id()]);
  block.unannounced.erase(thread_id());
}

void copy_fence() {
  requireCapability(90, "copy_fence");
  const u32 thread = thread_id();
  Clock known = block.awaited[thread / kLanes];
  known[thread / kLanes] = block.warpBarriers[thread / kLanes];
  block.fences[thread].push_back({++block.time, block.blockBarrier, known});
}

void copy_bulk(u32 to, u64 from, u32 bytes, u32 mbarrier) {
  requireCapability(90, "copy_bulk");
  checkRange("copy", to, bytes, kCopyAlignment);
  for (u32 word = to / 4; word < (to + bytes) / 4; ++word) {
    const History& history = block.histories[word];
    requireFence("a bulk copy to", word, "write", history.write);
    for (const Access read : {history.read, history.otherRead}) {
      requireFence("a bulk copy to", word, "read", read);
    }
  }
  arrive(mbarrier, {startCopy(to, from, bytes)});
}

}  // namespace kvx::emulator
