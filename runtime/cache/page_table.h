// The pages of one sequence in one layer class, and the device's tables of their addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "abi/class_layout.h"
#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"

namespace kvx::runtime {

class PageTable {
 public:
  // The pages that a plan's flushes write. Those that exist must not be shared, and those from
  // `firstNeeded` on must exist.
  struct Writes {
    PageRange pages;
    std::uint32_t firstNeeded = 0;
  };

  // Memory that was taken for a change, and is simply let go if the change is not applied.
  struct Update {
    Writes writes;
    bool prepared = false;
    std::vector<Allocation> fresh;  // [page of `writes`][head stream]; empty if the old page stays
    // Only if the tables grow:
    std::uint32_t capacity = 0;
    std::vector<Allocation> tables;
    std::vector<Allocation> entries;
  };

  PageTable(const ClassLayout& layout, Heap& heap);

  [[nodiscard]] Pool& pool() const { return *pool_; }
  [[nodiscard]] std::uint64_t pagesWanted(const Writes& writes) const;
  [[nodiscard]] Update prepare(const Writes& writes, Edits& edits) const;
  void apply(Update&& update) noexcept;

  // For an empty table whose first pages a sliding window has left.
  void startAt(std::uint32_t page) noexcept { held_ = {page, page}; }

  // A table that shares all of this one's pages.
  [[nodiscard]] PageTable fork(Edits& edits);

  // These let pages go at once. Their entries on the device stay until an update that flushes.
  void releaseBelow(std::uint32_t page) noexcept;
  void releaseFrom(std::uint32_t page) noexcept;
  [[nodiscard]] std::uint32_t firstPage() const { return held_.begin; }

  [[nodiscard]] const Allocation& heldPage(std::uint32_t page, std::size_t headStream) const;

  // A head's table and its index mask, as they will be once `update` is applied.
  [[nodiscard]] Address address(std::uint32_t head, const Update& update) const;
  [[nodiscard]] std::uint32_t mask(const Update& update) const;

 private:
  [[nodiscard]] std::size_t indexOf(std::uint32_t page, std::uint32_t capacity) const;
  [[nodiscard]] std::size_t tableBytes(std::uint32_t capacity) const;
  [[nodiscard]] PageRange neededPages(const Writes& writes) const;
  PageRange takePages(Update& update, Edits& edits) const;
  [[nodiscard]] Address entryAfter(const Update& update, std::uint32_t page,
                                   std::size_t headStream) const;
  void writeEntries(const Update& update, PageRange pages, Edits& edits) const;
  void writeTables(const Update& update, PageRange pages, Edits& edits) const;
  void release(PageRange pages) noexcept;

  const ClassLayout* layout_;
  Heap* heap_;
  Pool* pool_;
  std::uint32_t capacity_ = 0;
  std::vector<Allocation> tables_;   // one per head
  std::vector<Allocation> entries_;  // [page % capacity_][head stream]
  PageRange held_;                   // has every page; a sliding window may leave gaps in it
  PageRange listed_;                 // the device's entries for all other pages are 0
  PageRange owned_;  // known to exist and not to be shared, which spares most plans a scan
};

}  // namespace kvx::runtime
