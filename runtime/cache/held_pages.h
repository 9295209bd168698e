// The pages that a sequence holds under a policy, and those that it shares with forks.
#pragma once

#include <map>
#include <vector>

#include "runtime/memory/edits.h"
#include "runtime/memory/pool.h"

namespace kvx::runtime {

// What one head stream's page table held when the host read it from the device.
struct TableSnapshot {
  kvx_abi_header header{};
  std::vector<Address> pages;
  std::uint32_t settled = 0;  // the first so many are not written again unless tokens are evicted
  std::uint32_t used = 0;     // the first so many hold tokens
};

// For each head stream of a class, the pages that its table must now start with.
using TableStarts = std::vector<std::vector<Address>>;

// Pages are looked up by address, since that is how the device names a page that it returns.
class HeldPages {
 public:
  // What a plan or a fork changes. It is kept apart until the call can no longer fail.
  struct Change {
    std::map<Address, Allocation> added;
    std::vector<Address> removed;

    Address add(Allocation page) {
      const Address address = page.address();
      added.emplace_hint(added.end(), address, std::move(page));
      return address;
    }
  };

  [[nodiscard]] const Allocation& at(Address page) const { return pages_.at(page); }
  // False if the page was not held.
  bool release(Address page) noexcept { return pages_.erase(page) != 0; }
  void apply(Change&& change) noexcept;

  [[nodiscard]] std::uint64_t countShared(const std::vector<TableSnapshot>& tables) const;
  // Gives the sequence its own copies of the pages in `tables` that it still shares.
  [[nodiscard]] TableStarts copyShared(const std::vector<TableSnapshot>& tables, Pool& pool,
                                       Change& change, Edits& edits) const;

 private:
  [[nodiscard]] bool isShared(Address page) const;

  std::map<Address, Allocation> pages_;
};

}  // namespace kvx::runtime
