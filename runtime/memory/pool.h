// A cache's memory: pools of equal blocks, cut from slabs that never move.
//
// A block that is let go can be taken again at once, because whatever the device does with it next
// is queued behind whatever it did before.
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
  Records,      // stream headers and rings; counts against the limit
  Bookkeeping,  // tables, work lists and scratch
  Ledgers,      // what a policy knows of each token
  Scratch,      // a policy's
  HostVisible,  // zeroed when first taken, and not when taken again
};

struct Slot {
  Slab* slab = nullptr;
  Slot* nextFree = nullptr;
  std::uint32_t index = 0;
  std::uint32_t references = 0;
};

struct Slab {
  Pool* pool = nullptr;
  std::unique_ptr<Buffer> buffer;
  std::vector<Slot> slots;
  std::size_t used = 0;
  std::uint64_t serial = 0;
};

// A counted reference to one block of a pool, or to none.
class Block {
 public:
  Block() = default;
  Block(const Block& other) noexcept : Block(other.slot_) {}
  Block(Block&& other) noexcept : slot_(std::exchange(other.slot_, nullptr)) {}
  Block& operator=(Block other) noexcept {
    std::swap(slot_, other.slot_);
    return *this;
  }
  ~Block();

  explicit operator bool() const { return slot_ != nullptr; }
  [[nodiscard]] bool shared() const { return slot_ && slot_->references > 1; }
  [[nodiscard]] Address address() const;  // 0 for none
  [[nodiscard]] std::byte* host() const;
  [[nodiscard]] std::size_t bytes() const;

 private:
  friend class Pool;
  explicit Block(Slot* slot) : slot_(slot) {
    if (slot_) ++slot_->references;
  }

  Slot* slot_ = nullptr;
};

class Pool : public Resource {
 public:
  Pool(Heap& heap, Use use, std::size_t blockBytes)
      : heap_(heap), use_(use), blockBytes_(blockBytes) {}

  Block take();
  [[nodiscard]] std::size_t blockBytes() const { return blockBytes_; }

 private:
  friend class Block;
  friend class Heap;

  void add(std::unique_ptr<Buffer> buffer, std::size_t blocks, std::uint64_t serial);
  void giveBack(Slot& slot) noexcept;
  void trim(std::uint64_t firstSerial) noexcept;
  [[nodiscard]] std::uint64_t missing(std::uint64_t wanted) const;

  Heap& heap_;
  Use use_;
  std::size_t blockBytes_;
  std::vector<std::unique_ptr<Slab>> slabs_;
  Slot* firstFree_ = nullptr;
  std::uint64_t blocks_ = 0;
  std::uint64_t used_ = 0;
};

struct HeapSource {
  std::function<std::unique_ptr<Buffer>(std::size_t bytes, Memory memory)> allocate;
  std::function<std::uint64_t()> freeBytes;
  std::uint64_t maxBytes = UINT64_MAX;  // of the slabs that hold pages and records
  std::uint64_t slabBytes = 0;          // exceeded only by a slab of one block
};

// How many blocks are about to be taken from pools of pages or records, which grow only on demand.
using Demand = std::vector<std::pair<Pool*, std::uint64_t>>;
void addDemand(Demand& demand, Pool& pool, std::uint64_t blocks);

class Heap : public Resource {
 public:
  struct Usage {
    std::uint64_t blocks = 0;
    std::uint64_t bytes = 0;
    std::uint64_t slabBytes = 0;
  };

  explicit Heap(HeapSource source) : source_(std::move(source)) {}

  Pool& pool(Use use, std::size_t blockBytes);
  // A block of at least `bytes`, from a pool whose size is a power of two.
  Block take(Use use, std::size_t bytes);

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

inline Block::~Block() {
  if (slot_ && --slot_->references == 0) slot_->slab->pool->giveBack(*slot_);
}

inline Address Block::address() const {
  if (!slot_) return 0;
  return slot_->slab->buffer->address() + slot_->index * slot_->slab->pool->blockBytes();
}

inline std::size_t Block::bytes() const { return slot_ ? slot_->slab->pool->blockBytes() : 0; }

inline std::byte* Block::host() const {
  const Buffer& buffer = *slot_->slab->buffer;
  return buffer.host() + (address() - buffer.address());
}

}  // namespace kvx::runtime
