// One sequence's memory under a policy. The device owns the page tables, so the host only supplies
// pages, takes back those that are returned, and keeps the ledgers large enough for the rest.
//
// A stream never has more slots than fit its pages, and the host knows how many pages it has not
// got back. Every size here follows from that, whatever the policy chooses.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/cache/retention.h"
#include "runtime/cache/returned_pages.h"

namespace kvx::runtime {

class Ledgers {
 public:
  // Of one layer class. Streams are numbered head * layers + layer.
  struct Part {
    std::vector<Address> streams;  // each head's first record
    // For each head:
    std::vector<Block> tables, arrays, scratch, supply;
    Block ledgers, budgets, peers;
    ReturnedPages returned;
    std::vector<std::uint32_t> held;  // by each stream, at most
    std::vector<Address> untaken;     // [page][stream]: supplied since the last step
    std::uint32_t mostHeld = 0;
    std::uint32_t tableCapacity = 0;
    std::uint32_t capacity = 0;
    std::uint32_t supplied = 0;
    std::uint32_t covered = 0;
    std::uint32_t unstored = 0;  // tokens of the next step that `covered` counts on being evicted
  };

  // What replaces the present state; with no parts, nothing does.
  struct Update {
    std::vector<Part> parts;
    std::map<Address, Block> pages;  // to add
    Retention::Budgets budgets;
    Prompts::Span prompt;
    std::optional<std::vector<Address>> unshared;  // pages to let go, if it ends all sharing
  };

  // Steps of `tokens`, from where `retention` stands.
  struct Request {
    const Retention& retention;
    std::uint32_t tokens;
    std::uint32_t steps;
  };

  // What a fork must know of the device's tables: for each class and stream.
  struct HeldPages {
    std::vector<Address> pages;
    std::uint32_t shared = 0;  // the first so many are never written again
    std::uint32_t used = 0;
  };
  using Snapshot = std::vector<std::vector<HeldPages>>;
  // For each class, each head's first record.
  using Records = std::vector<std::vector<Address>>;

  Ledgers(const CachePolicy& policy, Heap& heap) : policy_(&policy), heap_(&heap) {}
  [[nodiscard]] bool started() const { return !parts_.empty(); }

  // Call it once every layer has a step of the latest plan queued.
  void noteStep() noexcept;
  void collect(PlanNumber reached) noexcept;

  // Growing is all or nothing, as for Streams. `records` is read only the first time.
  void countDemand(const Request& request, Demand& demand) const;
  [[nodiscard]] Update prepare(const Request& request, const Records& records, PlanNumber plan,
                               Edits& edits) const;
  void apply(Update&& update) noexcept;
  void bind(std::size_t layerClass, kvx_abi_item& item, const Update& update) const;
  // `signal` counts among the policy's.
  void locate(std::size_t layerClass, std::uint32_t head, std::uint32_t layer, std::uint32_t signal,
              kvx_abi_read_args& arguments) const;

  // In ledgers_fork.cpp. A snapshot waits for the stream.
  [[nodiscard]] Snapshot snapshot(Driver& driver, Staging& staging, kvx_stream stream) const;
  void countForkDemand(const Snapshot& snapshot, Demand& demand) const;
  // The update that makes a new sequence's ledgers a copy of these.
  [[nodiscard]] Update fork(const Snapshot& snapshot, const Records& records, PlanNumber plan,
                            Edits& edits) const;
  // Call it for the parent and for the child.
  void noteFork(std::shared_ptr<const Snapshot> snapshot) noexcept;

 private:
  // For each stream of a class, what its table now starts with. It may be empty.
  using TableStarts = std::vector<std::vector<Address>>;

  struct Growth {
    std::uint32_t pages = 0;  // for each stream
    std::uint32_t covered = 0;
    std::uint32_t unstored = 0;
    std::uint32_t capacity = 0;
  };

  [[nodiscard]] const ClassLayout& layoutOf(std::size_t layerClass) const {
    return *policy_->classes[layerClass].layout;
  }
  [[nodiscard]] Pool& pagePool(std::size_t layerClass) const;
  [[nodiscard]] Growth growthOf(std::size_t layerClass, const Request& request) const;
  [[nodiscard]] Part newPart(std::size_t layerClass, std::vector<Address> streams) const;
  void supply(std::size_t layerClass, std::uint32_t pages, Update& update, Edits& edits) const;
  // These give the part new blocks, with the contents of those that it had.
  void moveTables(std::size_t layerClass, Part& part, const TableStarts& starts,
                  Edits& edits) const;
  void moveArrays(std::size_t layerClass, Part& part, std::uint32_t capacity, Edits& edits) const;
  [[nodiscard]] std::vector<kvx_abi_peer> peersOf(std::size_t layerClass,
                                                  const Update& update) const;
  void writeLedgers(Update& update, PlanNumber plan, Edits& edits) const;

  // In ledgers_fork.cpp. Forks share pages until a later prompt's eviction may rewrite them.
  [[nodiscard]] bool forksShare() const;
  [[nodiscard]] bool mustUnshare(const Request& request) const;
  [[nodiscard]] bool isShared(Address page) const;
  [[nodiscard]] std::uint64_t countShared(std::size_t layerClass) const;
  [[nodiscard]] TableStarts copyShared(std::size_t layerClass, Update& update, Edits& edits) const;

  const CachePolicy* policy_;
  Heap* heap_;
  std::vector<Part> parts_;
  std::map<Address, Block> pages_;
  Retention::Budgets budgets_;
  Prompts::Span prompt_;
  // The tables at the latest fork. Pages that are still shared have not moved since.
  std::shared_ptr<const Snapshot> forked_;
};

}  // namespace kvx::runtime
