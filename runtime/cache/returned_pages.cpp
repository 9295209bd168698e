#include "runtime/cache/returned_pages.h"

#include <atomic>
#include <bit>

namespace kvx::runtime {
namespace {

// Returns the first of `count` tags. They are never 0, and differ from the tags of the queue that
// last lay in the same memory.
std::uint32_t newTags(std::uint32_t count) {
  static std::atomic<std::uint64_t> taken;
  return taken.fetch_add(count) % INT32_MAX + 1;
}

}  // namespace

void ReturnedPages::makeRoom(std::uint64_t pages, std::uint32_t heads, PlanNumber plan, Heap& heap,
                             Edits& edits) {
  if (!queues_.empty() && pages <= queues_.back().mask + std::uint64_t{1}) return;
  const std::uint64_t entries = std::bit_ceil(pages);
  const std::size_t bytes = entries * sizeof(kvx_abi_returned);
  queues_.push_back({.entries = heap.take(Use::HostVisible, bytes),
                     .count = heap.take(Use::Bookkeeping, sizeof(std::uint32_t)),
                     .mask = static_cast<std::uint32_t>(entries - 1),
                     .firstTag = newTags(heads),
                     .heads = heads,
                     .since = plan});
  // The device zeroes the queue, because the memory's last owner may still have launches queued.
  edits.zero(queues_.back().entries.address(), bytes);
  edits.zero(queues_.back().count.address(), sizeof(std::uint32_t));
}

void ReturnedPages::describe(std::uint32_t head, kvx_abi_ledger& ledger) const {
  const Queue& queue = queues_.back();
  ledger.returned = queue.entries.address();
  ledger.returned_count = queue.count.address();
  ledger.returned_mask = queue.mask;
  ledger.tag = queue.firstTag + head;
}

void ReturnedPages::drain(Queue& queue, const Taker& take) noexcept {
  for (;; ++queue.next) {
    auto& entry =
        reinterpret_cast<kvx_abi_returned*>(queue.entries.host())[queue.next & queue.mask];
    // The tag is read first, because one of this queue's tags proves that the zeroing is over.
    const std::uint32_t head = std::atomic_ref(entry.tag).load() - queue.firstTag;
    if (head >= queue.heads) return;
    const Address page = std::atomic_ref(entry.page).load();
    const std::uint32_t layer = std::atomic_ref(entry.layer).load();
    if (page == 0 || layer == 0) return;
    take(page, head, layer - 1);
    entry = {};
  }
}

void ReturnedPages::collect(PlanNumber reached, const Taker& take) noexcept {
  for (Queue& queue : queues_) drain(queue, take);
  while (queues_.size() > 1 && static_cast<std::int32_t>(reached - queues_[1].since) >= 0) {
    queues_.erase(queues_.begin());
  }
}

}  // namespace kvx::runtime
