// A cache's memory: pools of equal allocations, cut from slabs that never move.
//
// An allocation that is let go can be taken again at once, because whatever the device does with it
// next is queued behind whatever it did before.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "runtime/device/driver.h"

namespace kvx::runtime {

class Heap;
class Pool;
struct Slab;

enum class Use : std::uint8_t {
  Pages,        // counts against the limit
  Records,      // head streams' headers and rings; counts against the limit
  Bookkeeping,  // tables, work lists and scratch
  Ledgers,      // what a policy knows of each token
  Scratch,      // a policy's working memory
  HostVisible,  // zeroed when first taken, and not when taken again
};

struct SlabEntry {
  Slab* slab = nullptr;
  SlabEntry* nextFree = nullptr;
  std::uint32_t index = 0;
  std::uint32_t references = 0;
};

struct Slab {
  Pool* pool = nullptr;
  std::unique_ptr<Buffer> buffer;
  std::vector<SlabEntry> entries;
  std::size_t used = 0;
  std::uint64_t serial = 0;
};

// A counted reference to one allocation of a pool, or to none.
class Allocation {
 public:
  Allocation() = default;
  Allocation(const Allocation& other) noexcept : Allocation(other.entry_) {}
  Allocation(Allocation&& other) noexcept : entry_(std::exchange(other.entry_, nullptr)) {}
  Allocation& operator=(Allocation other) noexcept {
    std::swap(entry_, other.entry_);
    return *this;
  }
  ~Allocation();

  explicit operator bool() const { return entry_ != nullptr; }
  [[nodiscard]] bool shared() const { return entry_ && entry_->references > 1; }
  [[nodiscard]] Address address() const;  // 0 for none
  [[nodiscard]] std::byte* host() const;
  [[nodiscard]] std::size_t bytes() const;

 private:
  friend class Pool;
  explicit Allocation(SlabEntry* entry) : entry_(entry) {
    if (entry_) ++entry_->references;
  }

  SlabEntry* entry_ = nullptr;
};

class Pool : public Resource {
 public:
  Pool(Heap& heap, Use use, std::size_t allocationBytes)
      : heap_(heap), use_(use), allocationBytes_(allocationBytes) {}

  Allocation take();
  [[nodiscard]] std::size_t allocationBytes() const { return allocationBytes_; }

 private:
  friend class Allocation;
  friend class Heap;

  void add(std::unique_ptr<Buffer> buffer, std::size_t allocations, std::uint64_t serial);
  void giveBack(SlabEntry& entry) noexcept;
  void trim(std::uint64_t firstSerial) noexcept;
  [[nodiscard]] std::uint64_t missing(std::uint64_t wanted) const;

  Heap& heap_;
  Use use_;
  std::size_t allocationBytes_;
  std::vector<std::unique_ptr<Slab>> slabs_;
  SlabEntry* firstFree_ = nullptr;
  std::uint64_t allocations_ = 0;
  std::uint64_t used_ = 0;
};

struct HeapSource {
  std::function<std::unique_ptr<Buffer>(std::size_t bytes, Memory memory)> allocate;
  std::function<std::uint64_t()> freeBytes;
  std::uint64_t maxBytes = UINT64_MAX;  // of the slabs that hold pages and records
  std::uint64_t slabBytes = 0;          // exceeded only by a slab of one allocation
};

// How many allocations are about to be taken from pools of pages or records, which grow only on
// demand.
using Demand = std::vector<std::pair<Pool*, std::uint64_t>>;
void addDemand(Demand& demand, Pool& pool, std::uint64_t allocations);

class Heap : public Resource {
 public:
  struct Usage {
    std::uint64_t allocations = 0;
    std::uint64_t bytes = 0;
    std::uint64_t slabBytes = 0;
  };

  explicit Heap(HeapSource source) : source_(std::move(source)) {}

  Pool& pool(Use use, std::size_t allocationBytes);
  // An allocation of at least `bytes`, from a pool whose size is a power of two.
  Allocation take(Use use, std::size_t bytes);

  // Grows the pools to meet the whole demand, or fails with KVX_OUT_OF_MEMORY. If the device is
  // idle, empty slabs may be freed to make room.
  void reserve(const Demand& demand, bool deviceIsIdle);

  // `trim(mark())` later frees the empty slabs that were added in between.
  [[nodiscard]] std::uint64_t mark() const { return nextSerial_; }
  void trim(std::uint64_t mark) noexcept;

  [[nodiscard]] Usage usage(Use use) const;

 private:
  friend class Pool;

  [[nodiscard]] static std::uint64_t missingBytes(const Demand& demand);
  [[nodiscard]] std::uint64_t roomBelowLimit() const;
  void grow(Pool& pool, std::uint64_t needed, std::uint64_t spareBytes);

  HeapSource source_;
  std::map<std::pair<Use, std::size_t>, Pool> pools_;
  std::uint64_t nextSerial_ = 0;
};

inline Allocation::~Allocation() {
  if (entry_ && --entry_->references == 0) entry_->slab->pool->giveBack(*entry_);
}

inline Address Allocation::address() const {
  if (!entry_) return 0;
  return entry_->slab->buffer->address() + entry_->index * entry_->slab->pool->allocationBytes();
}

inline std::size_t Allocation::bytes() const {
  return entry_ ? entry_->slab->pool->allocationBytes() : 0;
}

inline std::byte* Allocation::host() const {
  const Buffer& buffer = *entry_->slab->buffer;
  return buffer.host() + (address() - buffer.address());
}

}  // namespace kvx::runtime
