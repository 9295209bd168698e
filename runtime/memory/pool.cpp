#include "runtime/memory/pool.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <ranges>

#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::uint64_t kSmallestGrowth = 256 << 10;
constexpr std::size_t kSmallestAllocation = 16;
constexpr std::uint64_t kMostAllocationsInSlab = 1 << 20;
// A pool takes no more than this fraction of the spare room ahead of need, so that the others can
// still grow.
constexpr std::uint64_t kSpareDivisor = 4;

}  // namespace

Allocation Pool::take() {
  if (!firstFree_) {
    if (use_ == Use::Pages || use_ == Use::Records) {
      heap_.reserve({{this, 1}}, /*deviceIsIdle=*/false);
    } else {
      heap_.grow(*this, 1, UINT64_MAX);
    }
  }
  SlabEntry* entry = std::exchange(firstFree_, firstFree_->nextFree);
  ++entry->slab->used;
  ++used_;
  return Allocation(entry);
}

void Pool::giveBack(SlabEntry& entry) noexcept {
  entry.nextFree = std::exchange(firstFree_, &entry);
  --entry.slab->used;
  --used_;
}

void Pool::add(std::unique_ptr<Buffer> buffer, std::size_t allocations, std::uint64_t serial) {
  if (use_ == Use::HostVisible) std::memset(buffer->host(), 0, buffer->bytes());
  Slab& slab = *slabs_.emplace_back(std::make_unique<Slab>(
      Slab{this, std::move(buffer), std::vector<SlabEntry>(allocations), 0, serial}));
  for (SlabEntry& entry : std::views::reverse(slab.entries)) {
    entry = {&slab, firstFree_, static_cast<std::uint32_t>(&entry - slab.entries.data())};
    firstFree_ = &entry;
  }
  allocations_ += allocations;
}

void Pool::trim(std::uint64_t firstSerial) noexcept {
  const auto goes = [&](const Slab& slab) { return slab.used == 0 && slab.serial >= firstSerial; };
  if (std::ranges::none_of(slabs_, [&](const auto& slab) { return goes(*slab); })) return;
  for (SlabEntry** link = &firstFree_; *link;) {
    if (goes(*(*link)->slab)) {
      *link = (*link)->nextFree;
      --allocations_;
    } else {
      link = &(*link)->nextFree;
    }
  }
  std::erase_if(slabs_, [&](const auto& slab) { return goes(*slab); });
}

std::uint64_t Pool::missing(std::uint64_t wanted) const {
  return wanted - std::min(wanted, allocations_ - used_);
}

void addDemand(Demand& demand, Pool& pool, std::uint64_t allocations) {
  if (allocations == 0) return;
  const auto known = std::ranges::find(demand, &pool, &Demand::value_type::first);
  if (known == demand.end()) {
    demand.emplace_back(&pool, allocations);
  } else {
    known->second += allocations;
  }
}

Pool& Heap::pool(Use use, std::size_t allocationBytes) {
  return pools_.try_emplace({use, allocationBytes}, *this, use, allocationBytes).first->second;
}

Allocation Heap::take(Use use, std::size_t bytes) {
  return pool(use, std::bit_ceil(std::max(bytes, kSmallestAllocation))).take();
}

std::uint64_t Heap::missingBytes(const Demand& demand) {
  std::uint64_t bytes = 0;
  for (const auto& [pool, allocations] : demand)
    bytes += pool->missing(allocations) * pool->allocationBytes_;
  return bytes;
}

std::uint64_t Heap::roomBelowLimit() const {
  return source_.maxBytes - usage(Use::Pages).slabBytes - usage(Use::Records).slabBytes;
}

void Heap::reserve(const Demand& demand, bool deviceIsIdle) {
  if (missingBytes(demand) == 0) return;
  std::uint64_t wanted = 0;
  for (const auto& [pool, allocations] : demand) wanted += allocations * pool->allocationBytes_;
  const std::uint64_t inUse = usage(Use::Pages).bytes + usage(Use::Records).bytes;
  if (deviceIsIdle && wanted <= source_.maxBytes - inUse) trim(0);

  const std::uint64_t missing = missingBytes(demand);
  if (missing > roomBelowLimit()) {
    fail(KVX_OUT_OF_MEMORY, "the pool is full: ", wanted, " more bytes are wanted, ", inUse,
         " are in use, in slabs of ", source_.maxBytes - roomBelowLimit(), ", and max_bytes is ",
         source_.maxBytes);
  }
  const std::uint64_t free = source_.freeBytes();
  if (missing > free) {
    fail(KVX_OUT_OF_MEMORY, "the pool is full: it must grow by ", missing,
         " bytes, and the device has ", free, " free");
  }
  const std::uint64_t spare = std::min(roomBelowLimit(), free) - missing;
  for (const auto& [pool, allocations] : demand) {
    grow(*pool, pool->missing(allocations), spare / kSpareDivisor / demand.size());
  }
}

// Doubles the pool, by at most one slab and `spareBytes` beyond what is needed.
void Heap::grow(Pool& pool, std::uint64_t needed, std::uint64_t spareBytes) {
  const std::size_t size = pool.allocationBytes_;
  const Memory memory = pool.use_ == Use::HostVisible ? Memory::HostVisible : Memory::Device;
  const std::uint64_t doubling = std::max(pool.allocations_, kSmallestGrowth / size);
  std::uint64_t wanted = std::clamp(doubling, needed, needed + spareBytes / size);
  std::uint64_t largest =
      std::clamp<std::uint64_t>(source_.slabBytes / size, 1, kMostAllocationsInSlab);
  while (needed > 0) {
    const std::uint64_t allocations = std::min(wanted, largest);
    try {
      pool.add(source_.allocate(allocations * size, memory), allocations, nextSerial_++);
    } catch (const Error& error) {
      if (error.status() != KVX_OUT_OF_MEMORY) throw;
      if (allocations == 1) {
        fail(KVX_OUT_OF_MEMORY, "the pool is full: it must grow by ", needed * size,
             " more bytes, but ", error.what());
      }
      largest = std::min(allocations / 2, needed);
      continue;
    }
    needed -= std::min(needed, allocations);
    wanted -= allocations;
  }
}

void Heap::trim(std::uint64_t mark) noexcept {
  for (auto& [key, pool] : pools_) pool.trim(mark);
}

Heap::Usage Heap::usage(Use use) const {
  Usage usage;
  for (const auto& [key, pool] : pools_) {
    if (pool.use_ != use) continue;
    usage.allocations += pool.used_;
    usage.bytes += pool.used_ * pool.allocationBytes_;
    usage.slabBytes += pool.allocations_ * pool.allocationBytes_;
  }
  return usage;
}

}  // namespace kvx::runtime
