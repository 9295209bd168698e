#include "runtime/plan/work_list.h"

#include <algorithm>
#include <array>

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

// Goes through a small buffer, since a large plan's items would not fit the processor's cache.
void writeItems(std::span<const std::pair<Address, const kvx_abi_item*>> placed, Edits& edits) {
  std::array<kvx_abi_item, 128> run;
  while (!placed.empty()) {
    const Address first = placed.front().first;
    std::size_t count = 0;
    while (count < std::min(run.size(), placed.size()) &&
           placed[count].first == first + count * sizeof(kvx_abi_item)) {
      run[count] = *placed[count].second;
      ++count;
    }
    edits.write(first, std::span(run).first(count));
    placed = placed.subspan(count);
  }
}

}  // namespace

void writeWorkList(std::span<PlannedItem> items, Address firstItems, std::uint32_t grid,
                   std::uint32_t partialBytes, Heap& heap, Edits& edits,
                   std::vector<Allocation>& memory) {
  Arena further(heap, memory);
  Arena partials(heap, memory);
  Arena counters(heap, memory);
  std::vector<kvx_abi_item> firsts(grid);
  std::vector<kvx_abi_item*> last(grid);  // of each thread block so far
  std::vector<std::pair<Address, const kvx_abi_item*>> placed;
  placed.reserve(items.size());

  Address tilePartials = 0;
  Address tileCounter = 0;
  for (PlannedItem& planned : items) {
    kvx_abi_item& item = planned.item;
    if (item.pieces > 1) {
      if (item.piece == 0) {
        const std::size_t bytes = std::size_t{item.pieces} * partialBytes;
        tilePartials = partials.take(roundUp(bytes, kPartialAlignment));
        tileCounter = counters.take(2 * sizeof(std::uint32_t));
      }
      item.partials = tilePartials;
      item.counter = tileCounter;
    }
    if (last[planned.block] == nullptr) {
      last[planned.block] = &(firsts[planned.block] = item);
    } else {
      placed.emplace_back(further.take(sizeof item), &item);
      std::exchange(last[planned.block], &item)->next = placed.back().first;
    }
  }

  edits.write(firstItems, std::span(firsts));
  writeItems(placed, edits);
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
    for (kvx_abi_item& item : list) item.next = 0;  // in a slice, each has its own thread block
    items = items.subspan(size);
    slices.push_back({arena.take(std::span(list).size_bytes()), size});
    edits.write(slices.back().items, std::span(list));
  }
  return slices;
}

}  // namespace kvx::runtime
