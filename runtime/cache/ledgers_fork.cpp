// Forking under a policy, which must first ask the device what its tables hold.
#include <algorithm>
#include <cstring>

#include "runtime/cache/ledgers.h"
#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

// The pages that neither a flush nor a drop and a flush can write to.
std::uint32_t settledPages(const ClassLayout& layout, const kvx_abi_stream& header) {
  std::uint32_t slots = header.length;
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
    const std::uint32_t ring = kvx_abi_ring_tokens(&layout.abi.tensors[side], layout.maxDrop);
    slots = std::min({slots, header.flushed[side], excess(header.length, ring + layout.maxDrop)});
  }
  return slots / layout.abi.page_tokens;
}

}  // namespace

bool Ledgers::forksShare() const {
  return policy_->abi.when == KVX_ABI_AFTER_PROMPT || policy_->abi.simulates;
}

Ledgers::Snapshot Ledgers::snapshot(Driver& driver, Staging& staging, kvx_stream stream) const {
  // A stream's header, and then its table.
  const auto entryBytes = [](const Part& part) {
    return sizeof(kvx_abi_stream) + part.tableCapacity * sizeof(Address);
  };
  std::vector<Block> copies;
  Edits edits(staging);
  for (std::size_t c = 0; c < parts_.size(); ++c) {
    const Part& part = parts_[c];
    const ClassLayout& layout = layoutOf(c);
    const std::size_t tableBytes = part.tableCapacity * sizeof(Address);
    copies.push_back(heap_->take(Use::HostVisible, layout.streams() * entryBytes(part)));
    for (std::size_t index = 0; index < layout.streams(); ++index) {
      const std::size_t head = index / layout.layers;
      const std::size_t layer = index % layout.layers;
      const Address to = copies.back().address() + index * entryBytes(part);
      edits.copy(to, part.streams[head] + layer * layout.recordBytes(), sizeof(kvx_abi_stream));
      edits.copy(to + sizeof(kvx_abi_stream), part.tables[head].address() + layer * tableBytes,
                 tableBytes);
    }
  }
  edits.submit(stream);
  driver.wait(stream);

  Snapshot snapshot(parts_.size());
  for (std::size_t c = 0; c < parts_.size(); ++c) {
    const ClassLayout& layout = layoutOf(c);
    for (std::size_t index = 0; index < layout.streams(); ++index) {
      const auto* header =
          reinterpret_cast<const kvx_abi_stream*>(copies[c].host() + index * entryBytes(parts_[c]));
      const auto* table = reinterpret_cast<const Address*>(header + 1);
      // The pages that a window leaves can be used again by the same stream.
      const bool shares = forksShare() && !layout.abi.window;
      snapshot[c].push_back({{table, table + header->held_pages},
                             shares ? settledPages(layout, *header) : 0,
                             divideUp(header->length, layout.abi.page_tokens)});
    }
    // A ring of returned pages may lie here next, and must not find what looks like its tags.
    std::memset(copies[c].host(), 0, copies[c].bytes());
  }
  return snapshot;
}

void Ledgers::countForkDemand(const Snapshot& snapshot, Demand& demand) const {
  for (std::size_t c = 0; c < parts_.size(); ++c) {
    std::uint64_t pages = parts_[c].untaken.size();
    for (const HeldPages& held : snapshot[c]) pages += held.pages.size() - held.shared;
    addDemand(demand, pagePool(c), pages);
  }
}

Ledgers::Update Ledgers::fork(const Snapshot& snapshot, const Records& records, PlanNumber plan,
                              Edits& edits) const {
  Update update{.budgets = budgets_, .prompt = prompt_};
  for (std::size_t c = 0; c < parts_.size(); ++c) {
    const Part& parent = parts_[c];
    const ClassLayout& layout = layoutOf(c);
    Pool& pool = pagePool(c);
    Part& child = update.parts.emplace_back(newPart(c, records[c]));
    child.tableCapacity = parent.tableCapacity;
    for (std::size_t head = 0; head < layout.kvHeads; ++head) {
      std::vector<Address> table(std::size_t{layout.layers} * child.tableCapacity);
      for (std::size_t layer = 0; layer < layout.layers; ++layer) {
        const HeldPages& held = snapshot[c][head * layout.layers + layer];
        child.held[head * layout.layers + layer] = held.pages.size();
        for (std::size_t page = 0; page < held.pages.size(); ++page) {
          const Block block = page < held.shared ? pages_.at(held.pages[page]) : pool.take();
          if (page >= held.shared && page < held.used) {
            edits.copy(block.address(), held.pages[page], pool.blockBytes());
          }
          table[layer * child.tableCapacity + page] = block.address();
          update.pages.emplace(block.address(), block);
        }
      }
      child.tables.push_back(heap_->take(Use::Bookkeeping, std::span(table).size_bytes()));
      edits.write(child.tables.back().address(), std::span(table));
    }

    const std::uint32_t untaken = parent.untaken.size() / layout.streams();
    child.supplied = parent.supplied - untaken;
    supply(c, untaken, update, edits);
    child.covered = parent.covered;
    child.unstored = parent.unstored;
    child.arrays = parent.arrays;
    child.capacity = parent.capacity;
    moveArrays(c, child, parent.capacity, edits);
  }
  writeLedgers(update, plan, edits);
  return update;
}

void Ledgers::noteFork(std::shared_ptr<const Snapshot> snapshot) noexcept {
  if (forksShare()) forked_ = std::move(snapshot);
}

bool Ledgers::mustUnshare(const Request& request) const {
  return forked_ && request.retention.mayRewritePages(request.tokens, request.steps);
}

bool Ledgers::isShared(Address page) const {
  const auto found = pages_.find(page);
  return found != pages_.end() && found->second.shared();
}

std::uint64_t Ledgers::countShared(std::size_t layerClass) const {
  std::uint64_t pages = 0;
  for (const HeldPages& held : (*forked_)[layerClass]) {
    pages += std::ranges::count_if(held.pages, [&](Address page) { return isShared(page); });
  }
  return pages;
}

Ledgers::TableStarts Ledgers::copyShared(std::size_t layerClass, Update& update,
                                         Edits& edits) const {
  Pool& pool = pagePool(layerClass);
  TableStarts starts;
  for (const HeldPages& held : (*forked_)[layerClass]) {
    // After a drop, an earlier fork may share more pages than the latest one does.
    std::vector<Address>& start = starts.emplace_back(held.pages);
    while (!start.empty() && !isShared(start.back())) start.pop_back();
    for (Address& page : start) {
      if (!isShared(page)) continue;
      Block copy = pool.take();
      edits.copy(copy.address(), page, pool.blockBytes());
      update.unshared.value().push_back(std::exchange(page, copy.address()));
      update.pages.emplace(page, std::move(copy));
    }
  }
  return starts;
}

}  // namespace kvx::runtime
