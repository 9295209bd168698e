// One sequence's streams in one layer class: their records, pages and retirement counts. They hold
// no memory until their first tokens are planned. Under a policy, Ledgers holds the pages instead.
#pragma once

#include <cstdint>
#include <vector>

#include "abi/class_layout.h"
#include "runtime/cache/page_table.h"
#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"

namespace kvx::runtime {

class Streams {
 public:
  struct Records {
    std::vector<Block> heads;  // each with a record per layer
    Block retired;             // a kvx_abi_retired per stream, if the class has a window
    std::uint32_t owner = 0;
  };

  struct Update {
    Records records;  // only the first update has them
    PageTable::Update pages;
  };

  Streams(const ClassLayout& layout, Heap& heap);
  [[nodiscard]] bool started() const { return !records_.heads.empty(); }

  // Growing is all or nothing: count the demand, prepare, submit the edits, and apply.
  void countDemand(const PageTable::Writes& writes, Demand& demand) const;
  [[nodiscard]] Update prepare(const PageTable::Writes& writes, Edits& edits) const;
  void apply(Update&& update) noexcept;
  // Fills in where the item's stream will be once `update` is applied.
  void bind(kvx_abi_item& item, const Update& update) const;

  // Each head's first record, once `update` is applied.
  [[nodiscard]] std::vector<Address> records(const Update& update) const;

  void countForkDemand(Demand& demand) const;
  [[nodiscard]] Streams fork(std::uint32_t length, Edits& edits);

  // Shortening: write the headers, submit the edits, and release.
  void writeLength(std::uint32_t length, Edits& edits) const;
  void releaseBeyond(std::uint32_t length) noexcept;

  // Frees the pages that the kernels have retired so far. Every layer must have been given
  // `length` tokens or more.
  void collectRetired(std::uint32_t length) noexcept;

  void locate(std::uint32_t head, std::uint32_t layer, kvx_abi_read_args& arguments) const;

 private:
  Streams(const Streams& parent, Records records, PageTable pages);
  [[nodiscard]] Records takeRecords() const;
  [[nodiscard]] std::uint32_t retirablePages(std::uint32_t length) const;

  const ClassLayout* layout_;
  Heap* heap_;
  Pool* recordPool_;
  Records records_;
  PageTable pages_;
};

}  // namespace kvx::runtime
