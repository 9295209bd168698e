#include "runtime/cache/streams.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>

namespace kvx::runtime {
namespace {

// Never 0, which is what memory that no kernel has written says.
std::uint32_t nextOwner() {
  static std::atomic<std::uint32_t> count;
  return count++ % UINT32_MAX + 1;
}

}  // namespace

Streams::Streams(const ClassLayout& layout, Heap& heap)
    : layout_(&layout),
      heap_(&heap),
      recordPool_(&heap.pool(Use::Records, layout.recordBytes() * layout.layers)),
      pages_(layout, heap) {}

Streams::Streams(const Streams& parent, Records records, PageTable pages)
    : layout_(parent.layout_),
      heap_(parent.heap_),
      recordPool_(parent.recordPool_),
      records_(std::move(records)),
      pages_(std::move(pages)) {}

Streams::Records Streams::takeRecords() const {
  Records records{.owner = nextOwner()};
  for (std::uint32_t head = 0; head < layout_->kvHeads; ++head) {
    records.heads.push_back(recordPool_->take());
  }
  if (layout_->abi.window && !layout_->policy) {
    records.retired = heap_->take(Use::HostVisible, layout_->streams() * sizeof(kvx_abi_retired));
  }
  return records;
}

void Streams::countDemand(const PageTable::Writes& writes, Demand& demand) const {
  if (!started()) addDemand(demand, *recordPool_, layout_->kvHeads);
  if (!layout_->policy) addDemand(demand, pages_.pool(), pages_.pagesWanted(writes));
}

Streams::Update Streams::prepare(const PageTable::Writes& writes, Edits& edits) const {
  Update update{started() ? Records() : takeRecords()};
  if (!layout_->policy) update.pages = pages_.prepare(writes, edits);
  for (const Block& head : update.records.heads) {
    for (std::uint32_t layer = 0; layer < layout_->layers; ++layer) {
      edits.zero(head.address() + layer * layout_->recordBytes(), sizeof(kvx_abi_stream));
    }
  }
  return update;
}

void Streams::apply(Update&& update) noexcept {
  if (!started()) records_ = std::move(update.records);
  pages_.apply(std::move(update.pages));
}

void Streams::bind(kvx_abi_item& item, const Update& update) const {
  const Records& records = started() ? records_ : update.records;
  item.stream = records.heads[item.kv_head].address();
  item.table = pages_.address(item.kv_head, update.pages);
  item.table_mask = pages_.mask(update.pages);
  item.owner = records.owner;
  if (records.retired) {
    item.retired =
        records.retired.address() + sizeof(kvx_abi_retired) * item.kv_head * layout_->layers;
  }
}

std::vector<Address> Streams::records(const Update& update) const {
  const std::vector<Block>& heads = (started() ? records_ : update.records).heads;
  std::vector<Address> addresses(heads.size());
  std::ranges::transform(heads, addresses.begin(), &Block::address);
  return addresses;
}

void Streams::countForkDemand(Demand& demand) const {
  addDemand(demand, *recordPool_, records_.heads.size());
}

Streams Streams::fork(std::uint32_t length, Edits& edits) {
  if (!started()) return *this;
  Streams child(*this, takeRecords(), pages_.fork(edits));
  for (std::uint32_t head = 0; head < layout_->kvHeads; ++head) {
    edits.copy(child.records_.heads[head].address(), records_.heads[head].address(),
               recordPool_->blockBytes());
  }
  // The parent's steps that are still queued retire pages only for the parent.
  child.pages_.releaseBelow(retirablePages(length));
  return child;
}

void Streams::writeLength(std::uint32_t length, Edits& edits) const {
  static_assert(offsetof(kvx_abi_stream, position) == 3 * sizeof(std::uint32_t));
  const std::array words{length, layout_->flushed(KVX_ABI_KEYS, length),
                         layout_->flushed(KVX_ABI_VALUES, length), length};
  for (const Block& head : records_.heads) {
    for (std::uint32_t layer = 0; layer < layout_->layers; ++layer) {
      edits.write(head.address() + layer * layout_->recordBytes(), std::span(words));
    }
  }
}

void Streams::releaseBeyond(std::uint32_t length) noexcept {
  pages_.releaseFrom(layout_->usedPages(length));
}

// A window shorter than the residual leaves pages that the current plan may still flush to.
std::uint32_t Streams::retirablePages(std::uint32_t length) const {
  return std::min(layout_->deadPages(length), layout_->fullPages(length));
}

void Streams::collectRetired(std::uint32_t length) noexcept {
  if (!records_.retired) return;
  auto* words = reinterpret_cast<std::uint64_t*>(records_.retired.host());
  std::uint32_t pages = retirablePages(length);
  for (std::size_t stream = 0; stream < layout_->streams() && pages > pages_.firstPage();
       ++stream) {
    const auto retired = std::bit_cast<kvx_abi_retired>(std::atomic_ref(words[stream]).load());
    pages = std::min(pages, retired.owner == records_.owner ? retired.pages : 0);
  }
  pages_.releaseBelow(pages);
}

void Streams::locate(std::uint32_t head, std::uint32_t layer, kvx_abi_read_args& arguments) const {
  arguments.table_mask = pages_.mask({});
  arguments.table = pages_.address(head, {}) + sizeof(Address) * layer * (arguments.table_mask + 1);
  arguments.stream = records_.heads[head].address() + layer * layout_->recordBytes();
}

}  // namespace kvx::runtime
