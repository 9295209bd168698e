#include "runtime/cache/returned_pages.h"

#include <atomic>
#include <bit>

namespace kvx::runtime {
namespace {

// Never 0, and not those of the ring that last lay in the same memory.
std::uint32_t newTags(std::uint32_t count) {
  static std::atomic<std::uint64_t> taken;
  return taken.fetch_add(count) % INT32_MAX + 1;
}

}  // namespace

void ReturnedPages::makeRoom(std::uint64_t pages, std::uint32_t heads, PlanNumber plan, Heap& heap,
                             Edits& edits) {
  if (!rings_.empty() && pages <= rings_.back().mask + std::uint64_t{1}) return;
  const std::uint64_t entries = std::bit_ceil(pages);
  const std::size_t bytes = entries * sizeof(kvx_abi_returned);
  rings_.push_back({.entries = heap.take(Use::HostVisible, bytes),
                    .count = heap.take(Use::Bookkeeping, sizeof(std::uint32_t)),
                    .mask = static_cast<std::uint32_t>(entries - 1),
                    .firstTag = newTags(heads),
                    .heads = heads,
                    .since = plan});
  // By the device, because the memory's last owner may still have launches queued.
  edits.zero(rings_.back().entries.address(), bytes);
  edits.zero(rings_.back().count.address(), sizeof(std::uint32_t));
}

void ReturnedPages::describe(std::uint32_t head, kvx_abi_ledger& ledger) const {
  const Ring& ring = rings_.back();
  ledger.returned = ring.entries.address();
  ledger.returned_count = ring.count.address();
  ledger.returned_mask = ring.mask;
  ledger.tag = ring.firstTag + head;
}

void ReturnedPages::drain(Ring& ring, const Taker& take) noexcept {
  for (;; ++ring.next) {
    auto& entry = reinterpret_cast<kvx_abi_returned*>(ring.entries.host())[ring.next & ring.mask];
    // The tag first: once it is this ring's, the zeroing is over.
    const std::uint32_t head = std::atomic_ref(entry.tag).load() - ring.firstTag;
    if (head >= ring.heads) return;
    const Address page = std::atomic_ref(entry.page).load();
    const std::uint32_t layer = std::atomic_ref(entry.layer).load();
    if (page == 0 || layer == 0) return;
    take(page, head, layer - 1);
    entry = {};
  }
}

void ReturnedPages::collect(PlanNumber reached, const Taker& take) noexcept {
  for (Ring& ring : rings_) drain(ring, take);
  while (rings_.size() > 1 && static_cast<std::int32_t>(reached - rings_[1].since) >= 0) {
    rings_.erase(rings_.begin());
  }
}

}  // namespace kvx::runtime
