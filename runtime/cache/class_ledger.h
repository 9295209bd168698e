// One sequence's ledgers, page tables and supply of pages in one layer class, under a policy.
//
// A head stream never has more slots than fit its pages, and the host knows how many pages it has
// not got back. Every size here follows from that, whatever the policy chooses.
#pragma once

#include <span>
#include <vector>

#include "runtime/cache/forecast.h"
#include "runtime/cache/head_stream.h"
#include "runtime/cache/held_pages.h"
#include "runtime/cache/records.h"
#include "runtime/cache/returned_pages.h"

namespace kvx::runtime {

// A copy shares the original's allocations. So a change is made to a copy, which replaces the
// original once the edits that read from the old allocations are submitted.
class ClassLedger {
 public:
  // How the ledger must grow for a plan's steps.
  struct Growth {
    std::uint32_t pages = 0;     // more for each head stream
    std::uint32_t covered = 0;   // as in kvx_abi_ledger
    std::uint32_t unstored = 0;  // tokens of the next step that `covered` counts on being evicted
    std::uint32_t capacity = 0;  // slots
  };

  ClassLedger(const CachePolicy& policy, std::size_t layerClass, Heap& heap);

  [[nodiscard]] const ClassLayout& layout() const { return *policy_->classes[layerClass_].layout; }
  [[nodiscard]] Pool& pagePool() const { return heap_->pool(Use::Pages, layout().abi.page_bytes); }

  [[nodiscard]] Growth growthFor(const Forecast& forecast) const;
  [[nodiscard]] bool isChangedBy(const Growth& growth) const;
  void countDemand(const Growth& growth, Demand& demand) const;
  // `starts` is empty unless shared pages are being replaced by copies.
  void grow(const Growth& growth, const TableStarts& starts, HeldPages::Change& pages,
            Edits& edits);
  // Appends the head streams of the class's first `layers` layers to `peers`.
  void listPeers(std::uint32_t layers, std::vector<kvx_abi_peer>& peers) const;
  // Writes each head's kvx_abi_ledger, with the budgets and the peers that it points to.
  void write(const Retention& retention, std::span<const kvx_abi_peer> peers, PlanNumber plan,
             Edits& edits);

  // Notes that a step is queued, so the device is sure to take every page supplied so far.
  void noteStep() noexcept;
  void collectReturned(PlanNumber reached, HeldPages& pages) noexcept;

  void bind(kvx_abi_item& item) const;
  void locate(std::uint32_t head, std::uint32_t layer, std::uint32_t signal,
              kvx_abi_read_args& arguments) const;

  // Fills in a head stream's record and ledger.
  void locate(std::uint32_t head, std::uint32_t layer, HeadStream& stream) const;
  // The supply then reaches as far beyond the sequence's end as it did.
  void rewind(std::uint32_t tokens) noexcept { covered_ -= std::exchange(unstored_, 0) + tokens; }

  // These take imported head streams, by their numbers in the class. The ledger must be new.
  void countRestoreDemand(std::span<HeadStream* const> streams, Demand& demand) const;
  void restore(std::span<HeadStream* const> streams, HeldPages::Change& pages, Edits& edits);

  // A fork needs the device's page tables. `downloadTables` copies them to host memory, and
  // `readTables` reads that memory once the device has run the edits.
  [[nodiscard]] Allocation downloadTables(Edits& edits) const;
  [[nodiscard]] std::vector<TableSnapshot> readTables(const Allocation& downloaded,
                                                      bool sharesPages) const;
  void countForkDemand(const std::vector<TableSnapshot>& tables, Demand& demand) const;
  // The child shares the settled pages, which are among `held`, and has copies of the others.
  [[nodiscard]] ClassLedger fork(const std::vector<TableSnapshot>& tables, const HeldPages& held,
                                 HeldPages::Change& childPages, Edits& edits) const;

 private:
  [[nodiscard]] std::size_t tableBytes() const { return tableCapacity_ * sizeof(Address); }
  [[nodiscard]] std::uint32_t supplyCapacity() const;
  // A page is exported whole, so its empty slots must hold nothing of an earlier owner's.
  Address takeZeroedPage(HeldPages::Change& pages, Edits& edits) const;
  void supply(std::uint32_t count, HeldPages::Change& pages, Edits& edits);
  // These take new allocations, and copy the contents of the old ones.
  void moveTables(const TableStarts& starts, Edits& edits);
  void moveArrays(std::uint32_t capacity, Edits& edits);

  const CachePolicy* policy_;
  std::size_t layerClass_;
  Heap* heap_;
  Records records_;
  std::vector<Allocation> tables_, arrays_, scratch_, supply_;  // one for each head
  Allocation ledgers_, budgets_, peers_;
  ReturnedPages returned_;
  std::vector<std::uint32_t> held_;  // pages of each head stream, at most
  std::vector<Address> untaken_;     // [page][head stream]: supplied since the last step
  std::uint32_t mostHeld_ = 0;
  std::uint32_t tableCapacity_ = 0;
  std::uint32_t capacity_ = 0;
  std::uint32_t supplied_ = 0;
  std::uint32_t covered_ = 0;
  std::uint32_t unstored_ = 0;
};

}  // namespace kvx::runtime
