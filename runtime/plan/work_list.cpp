#include "runtime/plan/work_list.h"

#include <algorithm>

#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

constexpr std::size_t kChunkBytes = 256 << 10;
constexpr std::size_t kPartialAlignment = 128;

// Hands out memory from a chain of chunks, so that no list needs one large allocation.
class Arena {
 public:
  Arena(Heap& heap, std::vector<Allocation>& memory) : heap_(heap), memory_(memory) {}

  Address take(std::size_t bytes) {
    if (bytes > left_) {
      left_ = std::max(bytes, kChunkBytes);
      next_ = memory_.emplace_back(heap_.take(Use::Bookkeeping, left_)).address();
      chunks_.push_back({next_, 0});
    }
    left_ -= bytes;
    chunks_.back().used += bytes;
    return std::exchange(next_, next_ + bytes);
  }

  void zero(Edits& edits) const {
    for (const auto& [address, used] : chunks_) edits.zero(address, used);
  }

  // `data` is the contents of all that was taken, in order.
  void write(std::span<const std::byte> data, Edits& edits) const {
    for (const auto& [address, used] : chunks_) {
      edits.write(address, data.first(used));
      data = data.subspan(used);
    }
  }

 private:
  struct Chunk {
    Address address;
    std::size_t used;
  };

  Heap& heap_;
  std::vector<Allocation>& memory_;
  std::vector<Chunk> chunks_;
  Address next_ = 0;
  std::size_t left_ = 0;
};

}  // namespace

void writeWorkList(std::span<PlannedItem> items, Address firstItems, std::uint32_t grid,
                   std::uint32_t partialBytes, Heap& heap, Edits& edits,
                   std::vector<Allocation>& memory) {
  Arena further(heap, memory);
  Arena partials(heap, memory);
  Arena counters(heap, memory);
  std::vector<kvx_abi_item> list(grid);  // the first items, and then the further items
  std::vector<std::size_t> last(grid);   // each thread block's, as an index into the list

  Address tilePartials = 0;
  Address tileCounter = 0;
  for (PlannedItem& planned : items) {
    kvx_abi_item& item = planned.item;
    if (item.pieces > 1) {
      if (item.piece == 0) {
        const std::size_t bytes = std::size_t{item.pieces} * partialBytes;
        tilePartials = partials.take(roundUp(bytes, kPartialAlignment));
        tileCounter = counters.take(sizeof(std::uint32_t));
      }
      item.partials = tilePartials;
      item.counter = tileCounter;
    }
    if (list[planned.block].work == 0) {
      list[planned.block] = item;
      last[planned.block] = planned.block;
    } else {
      list[std::exchange(last[planned.block], list.size())].next = further.take(sizeof item);
      list.push_back(item);
    }
  }

  edits.write(firstItems, std::span(list).first(grid));
  further.write(std::as_bytes(std::span(list).subspan(grid)), edits);
  counters.zero(edits);
}

std::vector<Slice> writeSlices(std::span<const PlannedItem> items,
                               std::span<const std::uint32_t> sizes, Heap& heap, Edits& edits,
                               std::vector<Allocation>& memory) {
  Arena arena(heap, memory);
  std::vector<Slice> slices;
  std::vector<kvx_abi_item> list;
  for (const std::uint32_t size : sizes) {
    list.resize(size);
    std::ranges::transform(items.first(size), list.begin(), &PlannedItem::item);
    items = items.subspan(size);
    slices.push_back({arena.take(std::span(list).size_bytes()), size});
    edits.write(slices.back().items, std::span(list));
  }
  return slices;
}

}  // namespace kvx::runtime
