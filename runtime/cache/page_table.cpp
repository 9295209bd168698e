#include "runtime/cache/page_table.h"

#include <algorithm>
#include <array>
#include <bit>

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kSmallestTable = 8;

}  // namespace

PageTable::PageTable(const ClassLayout& layout, Heap& heap)
    : layout_(&layout), heap_(&heap), pool_(&heap.pool(Use::Pages, layout.abi.page_bytes)) {}

std::size_t PageTable::indexOf(std::uint32_t page, std::uint32_t capacity) const {
  return (page & (capacity - 1)) * layout_->headStreams();
}

std::size_t PageTable::tableBytes(std::uint32_t capacity) const {
  return sizeof(Address) * capacity * layout_->layers;
}

const Allocation& PageTable::heldPage(std::uint32_t page, std::size_t headStream) const {
  static const Allocation kNone;
  return held_.contains(page) ? entries_[indexOf(page, capacity_) + headStream] : kNone;
}

PageRange PageTable::neededPages(const Writes& writes) const {
  return writes.pages.overlap({std::max(writes.firstNeeded, held_.begin), UINT32_MAX});
}

Address PageTable::address(std::uint32_t head, const Update& update) const {
  return (update.capacity ? update.tables : tables_)[head].address();
}

std::uint32_t PageTable::mask(const Update& update) const {
  return (update.capacity ? update.capacity : capacity_) - 1;
}

std::uint64_t PageTable::pagesWanted(const Writes& writes) const {
  if (owned_.contains(writes.pages)) return 0;
  const PageRange needed = neededPages(writes);
  const PageRange known = writes.pages.overlap(held_);
  std::uint64_t wanted = (needed.size() - needed.overlap(known).size()) * layout_->headStreams();
  for (std::uint32_t page = known.begin; page < known.end; ++page) {
    for (std::size_t headStream = 0; headStream < layout_->headStreams(); ++headStream) {
      const Allocation& old = heldPage(page, headStream);
      wanted += (old ? old.shared() : needed.contains(page)) ? 1 : 0;
    }
  }
  return wanted;
}

// Returns the pages whose entries change.
PageRange PageTable::takePages(Update& update, Edits& edits) const {
  const PageRange pages = update.writes.pages;
  const PageRange needed = neededPages(update.writes);
  const std::size_t headStreams = layout_->headStreams();
  update.fresh.resize(pages.size() * headStreams);
  PageRange changed;
  // Each head stream takes its pages in a row, so that those a thread block reads tend to be
  // neighbours.
  for (std::size_t headStream = 0; headStream < headStreams; ++headStream) {
    for (std::uint32_t page = pages.begin; page < pages.end; ++page) {
      const Allocation& old = heldPage(page, headStream);
      if (old ? !old.shared() : !needed.contains(page)) continue;
      Allocation& fresh = update.fresh[(page - pages.begin) * headStreams + headStream];
      fresh = pool_->take();
      // A page is exported whole, so its empty slots must hold nothing of an earlier owner's.
      if (old) {
        edits.copy(fresh.address(), old.address(), fresh.bytes());
      } else {
        edits.zero(fresh.address(), fresh.bytes());
      }
      changed = changed.hull({page, page + 1});
    }
  }
  return changed;
}

Address PageTable::entryAfter(const Update& update, std::uint32_t page,
                              std::size_t headStream) const {
  if (const PageRange pages = update.writes.pages; pages.contains(page)) {
    const Allocation& fresh =
        update.fresh[(page - pages.begin) * layout_->headStreams() + headStream];
    if (fresh) return fresh.address();
  }
  return heldPage(page, headStream).address();
}

void PageTable::writeEntries(const Update& update, PageRange pages, Edits& edits) const {
  std::vector<Address> run;
  for (std::uint32_t first = pages.begin; first < pages.end; first += run.size()) {
    const std::uint32_t place = first & (capacity_ - 1);
    run.resize(std::min(pages.end - first, capacity_ - place));
    for (std::size_t headStream = 0; headStream < layout_->headStreams(); ++headStream) {
      for (std::uint32_t i = 0; i < run.size(); ++i)
        run[i] = entryAfter(update, first + i, headStream);
      const std::size_t entry = headStream % layout_->layers * capacity_ + place;
      const Address table = tables_[headStream / layout_->layers].address();
      edits.write(table + entry * sizeof(Address), std::span(run));
    }
  }
}

void PageTable::writeTables(const Update& update, PageRange pages, Edits& edits) const {
  const std::size_t layers = layout_->layers;
  std::vector<Address> table(layers * update.capacity);
  for (std::size_t head = 0; head < layout_->kvHeads; ++head) {
    for (std::size_t layer = 0; layer < layers; ++layer) {
      for (std::uint32_t page = pages.begin; page < pages.end; ++page) {
        table[layer * update.capacity + (page & mask(update))] =
            entryAfter(update, page, head * layers + layer);
      }
    }
    edits.write(update.tables[head].address(), std::span(table));
  }
}

PageTable::Update PageTable::prepare(const Writes& writes, Edits& edits) const {
  Update update{writes};
  if (capacity_ != 0 && owned_.contains(writes.pages)) return update;
  update.prepared = true;

  // A flush also looks up the pages that it skips, so those need entries of their own too.
  const PageRange span = listed_.hull(writes.pages);
  if (capacity_ == 0 || span.size() > capacity_) {
    update.capacity = std::bit_ceil(std::max(span.size(), kSmallestTable));
    for (std::uint32_t head = 0; head < layout_->kvHeads; ++head) {
      update.tables.push_back(heap_->take(Use::Bookkeeping, tableBytes(update.capacity)));
    }
    update.entries.resize(update.capacity * layout_->headStreams());
    takePages(update, edits);
    writeTables(update, span, edits);
    return update;
  }

  std::array changes{takePages(update, edits), listed_.overlap({0, held_.begin}),
                     listed_.overlap({held_.end, UINT32_MAX})};
  std::ranges::sort(changes, {}, &PageRange::begin);
  std::uint32_t written = 0;
  for (const PageRange pages : changes) {
    if (pages.empty()) continue;
    writeEntries(update, pages.overlap({written, UINT32_MAX}), edits);
    written = std::max(written, pages.end);
  }
  return update;
}

void PageTable::apply(Update&& update) noexcept {
  if (!update.prepared) return;
  const std::size_t headStreams = layout_->headStreams();
  if (update.capacity) {
    for (std::uint32_t page = held_.begin; page < held_.end; ++page) {
      std::move(&entries_[indexOf(page, capacity_)],
                &entries_[indexOf(page, capacity_)] + headStreams,
                &update.entries[indexOf(page, update.capacity)]);
    }
    capacity_ = update.capacity;
    tables_ = std::move(update.tables);
    entries_ = std::move(update.entries);
  }
  const PageRange pages = update.writes.pages;
  for (std::uint32_t page = pages.begin; page < pages.end; ++page) {
    for (std::size_t headStream = 0; headStream < headStreams; ++headStream) {
      Allocation& fresh = update.fresh[(page - pages.begin) * headStreams + headStream];
      if (fresh) entries_[indexOf(page, capacity_) + headStream] = std::move(fresh);
    }
  }
  owned_ = neededPages(update.writes);
  held_.end = std::max(held_.end, pages.end);
  listed_ = held_;
}

PageTable PageTable::fork(Edits& edits) {
  owned_ = {};
  PageTable child = *this;
  for (std::size_t head = 0; head < tables_.size(); ++head) {
    child.tables_[head] = heap_->take(Use::Bookkeeping, tableBytes(capacity_));
    edits.copy(child.tables_[head].address(), tables_[head].address(), tableBytes(capacity_));
  }
  return child;
}

void PageTable::release(PageRange pages) noexcept {
  for (std::uint32_t page = pages.begin; page < pages.end; ++page) {
    std::fill_n(&entries_[indexOf(page, capacity_)], layout_->headStreams(), Allocation());
  }
  owned_ = owned_.overlap(held_);
}

void PageTable::releaseBelow(std::uint32_t page) noexcept {
  const std::uint32_t before = held_.begin;
  held_.begin = std::clamp(page, held_.begin, held_.end);
  release({before, held_.begin});
}

void PageTable::releaseFrom(std::uint32_t page) noexcept {
  const std::uint32_t before = held_.end;
  held_.end = std::clamp(page, held_.begin, held_.end);
  release({held_.end, before});
}

}  // namespace kvx::runtime
