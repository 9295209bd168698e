#include "runtime/cache/held_pages.h"

#include <algorithm>

namespace kvx::runtime {

void HeldPages::apply(Change&& change) noexcept {
  if (pages_.empty()) pages_.swap(change.added);
  pages_.merge(change.added);
  for (const Address page : change.removed) pages_.erase(page);
}

bool HeldPages::isShared(Address page) const {
  const auto found = pages_.find(page);
  return found != pages_.end() && found->second.shared();
}

std::uint64_t HeldPages::countShared(const std::vector<TableSnapshot>& tables) const {
  std::uint64_t pages = 0;
  for (const TableSnapshot& table : tables) {
    pages += std::ranges::count_if(table.pages, [&](Address page) { return isShared(page); });
  }
  return pages;
}

TableStarts HeldPages::copyShared(const std::vector<TableSnapshot>& tables, Pool& pool,
                                  Change& change, Edits& edits) const {
  TableStarts starts;
  for (const TableSnapshot& table : tables) {
    // After a drop, an earlier fork may share more pages than the latest one does.
    std::vector<Address>& start = starts.emplace_back(table.pages);
    while (!start.empty() && !isShared(start.back())) start.pop_back();
    for (Address& page : start) {
      if (!isShared(page)) continue;
      change.removed.push_back(page);
      page = change.add(pool.take());
      edits.copy(page, change.removed.back(), pool.allocationBytes());
    }
  }
  return starts;
}

}  // namespace kvx::runtime
