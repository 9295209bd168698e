// One sequence's records in one layer class: a header and two rings for each head stream.
#pragma once

#include <vector>

#include "abi/class_layout.h"
#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"

namespace kvx::runtime {

// The records hold no memory until the sequence's first tokens are planned.
class Records {
 public:
  Records(const ClassLayout& layout, Heap& heap)
      : layout_(&layout), pool_(&heap.pool(Use::Records, layout.recordBytes() * layout.layers)) {}

  [[nodiscard]] bool exist() const { return !heads_.empty(); }
  [[nodiscard]] Address address(std::uint32_t head, std::uint32_t layer = 0) const {
    return heads_[head].address() + (layer == 0 ? 0 : layer * layout_->recordBytes());
  }

  // Counts what one call of `create` or `copy` takes.
  void countDemand(Demand& demand) const { addDemand(demand, *pool_, layout_->kvHeads); }

  void create(Edits& edits) {
    for (std::uint32_t head = 0; head < layout_->kvHeads; ++head) {
      heads_.push_back(pool_->take());
      for (std::uint32_t layer = 0; layer < layout_->layers; ++layer) {
        edits.zero(address(head, layer), sizeof(kvx_abi_header));
      }
    }
  }

  void clear() noexcept { heads_.clear(); }

  [[nodiscard]] Records copy(Edits& edits) const {
    Records copied = *this;
    for (Allocation& head : copied.heads_) {
      const Address from = std::exchange(head, pool_->take()).address();
      edits.copy(head.address(), from, head.bytes());
    }
    return copied;
  }

 private:
  const ClassLayout* layout_;
  Pool* pool_;
  std::vector<Allocation> heads_;  // each with a record for every layer
};

}  // namespace kvx::runtime
