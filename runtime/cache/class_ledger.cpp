#include "runtime/cache/class_ledger.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>

#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

constexpr std::uint32_t kSmallestCapacity = 64;

// The capacity shrinks only if a quarter would be left to spare, so that a steady length does not
// move the arrays back and forth.
std::uint32_t capacityFor(std::uint32_t slots, std::uint32_t present) {
  slots = std::max(slots, kSmallestCapacity);
  if (slots > present) return std::bit_ceil(slots);
  return std::min(present, std::bit_ceil(slots + slots / 4));
}

// Counts the leading pages that no flush will write again, even after a drop.
std::uint32_t settledPages(const ClassLayout& layout, const kvx_abi_header& header) {
  std::uint32_t slots = header.length;
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
    const std::uint32_t ring = kvx_abi_ring_tokens(&layout.abi.tensors[side], layout.maxDrop);
    slots = std::min({slots, header.flushed[side], excess(header.length, ring + layout.maxDrop)});
  }
  return slots / layout.abi.page_tokens;
}

// One is to spare, for a repack.
std::uint32_t pagesToHold(const ClassLayout& layout, const kvx_abi_header& header) {
  return divideUp(header.length, layout.abi.page_tokens) + 1;
}

}  // namespace

ClassLedger::ClassLedger(const CachePolicy& policy, std::size_t layerClass, Heap& heap)
    : policy_(&policy),
      layerClass_(layerClass),
      heap_(&heap),
      records_(layout(), heap),
      held_(layout().headStreams()) {}

// A head stream needs a page for every page_tokens that `covered` advances by, less the tokens
// that it is sure not to store, and one to spare.
ClassLedger::Growth ClassLedger::growthFor(const Forecast& forecast) const {
  const std::uint32_t pageTokens = layout().abi.page_tokens;
  const std::uint32_t end = forecast.steps().end();
  Growth growth{.unstored = forecast.steps().tokens - forecast.stored(layerClass_).tokens};
  const std::uint32_t covered = covered_ - unstored_ + growth.unstored;
  growth.pages = divideUp(excess(end, covered), pageTokens);
  growth.covered =
      covered + growth.pages * pageTokens - excess(covered, end) / pageTokens * pageTokens;
  if (!records_.exist()) ++growth.pages;
  const std::uint64_t slots =
      std::uint64_t{mostHeld_ + growth.pages} * pageTokens + growth.unstored;
  growth.capacity = capacityFor(std::min<std::uint64_t>(slots, end), capacity_);
  return growth;
}

bool ClassLedger::isChangedBy(const Growth& growth) const {
  return growth.pages > 0 || growth.covered != covered_ || growth.unstored != unstored_ ||
         growth.capacity != capacity_;
}

void ClassLedger::countDemand(const Growth& growth, Demand& demand) const {
  if (!records_.exist()) records_.countDemand(demand);
  if (growth.pages > 0) addDemand(demand, pagePool(), growth.pages * layout().headStreams());
}

void ClassLedger::grow(const Growth& growth, const TableStarts& starts, HeldPages::Change& pages,
                       Edits& edits) {
  if (!records_.exist()) records_.create(edits);
  covered_ = growth.covered;
  unstored_ = growth.unstored;
  if (growth.pages > 0) supply(growth.pages, pages, edits);
  if (!starts.empty() || mostHeld_ > tableCapacity_) moveTables(starts, edits);
  if (growth.capacity != capacity_) moveArrays(growth.capacity, edits);
}

std::uint32_t ClassLedger::supplyCapacity() const {
  return std::bit_ceil(untaken_.size() / held_.size());
}

Address ClassLedger::takeZeroedPage(HeldPages::Change& pages, Edits& edits) const {
  const Address page = pages.add(pagePool().take());
  edits.zero(page, layout().abi.page_bytes);
  return page;
}

// Takes `count` more pages for each head stream, and lists all that the device has yet to take.
void ClassLedger::supply(std::uint32_t count, HeldPages::Change& pages, Edits& edits) {
  const std::size_t layers = layout().layers;
  const std::size_t headStreams = held_.size();
  const std::size_t earlier = untaken_.size() / headStreams;
  const std::size_t listed = earlier + count;
  untaken_.resize(listed * headStreams);
  for (std::size_t headStream = 0; headStream < headStreams; ++headStream) {
    for (std::size_t page = earlier; page < listed; ++page) {
      untaken_[page * headStreams + headStream] = takeZeroedPage(pages, edits);
    }
    held_[headStream] += count;
  }
  mostHeld_ = std::ranges::max(held_);
  supplied_ += count;

  const std::uint32_t capacity = supplyCapacity();
  std::vector<Address> entries(layers * capacity);
  supply_.resize(layout().kvHeads);
  for (std::size_t head = 0; head < supply_.size(); ++head) {
    for (std::size_t layer = 0; layer < layers; ++layer) {
      for (std::size_t page = 0; page < listed; ++page) {
        entries[layer * capacity + ((supplied_ - listed + page) & (capacity - 1))] =
            untaken_[page * headStreams + head * layers + layer];
      }
    }
    supply_[head] = heap_->take(Use::Bookkeeping, entries.size() * sizeof(Address));
    edits.write(supply_[head].address(), std::span(entries));
  }
}

void ClassLedger::moveTables(const TableStarts& starts, Edits& edits) {
  const std::size_t layers = layout().layers;
  const std::size_t oldBytes = tableBytes();
  tableCapacity_ = std::max(tableCapacity_, std::bit_ceil(mostHeld_));
  const std::size_t bytes = tableBytes();
  tables_.resize(layout().kvHeads);
  for (std::size_t head = 0; head < tables_.size(); ++head) {
    const Address from = tables_[head].address();
    tables_[head] = heap_->take(Use::Bookkeeping, layers * bytes);
    if (!from) {
      edits.zero(tables_[head].address(), layers * bytes);
      continue;
    }
    for (std::size_t layer = 0; layer < layers; ++layer) {
      const Address to = tables_[head].address() + layer * bytes;
      std::span<const Address> start;
      if (!starts.empty()) start = starts[head * layers + layer];
      const std::size_t written = start.size_bytes();
      edits.write(to, start);
      edits.copy(to + written, from + layer * oldBytes + written, oldBytes - written);
      edits.zero(to + oldBytes, bytes - oldBytes);
    }
  }
}

void ClassLedger::moveArrays(std::uint32_t capacity, Edits& edits) {
  const std::size_t arrays = std::size_t{layout().layers} * policy_->abi.ledger_words;
  const std::size_t oldBytes = std::exchange(capacity_, capacity) * kWordBytes;
  const std::size_t bytes = capacity * kWordBytes;
  arrays_.resize(layout().kvHeads);
  scratch_.resize(layout().kvHeads);
  for (std::size_t head = 0; head < arrays_.size(); ++head) {
    const Address from = arrays_[head].address();
    arrays_[head] = heap_->pool(Use::Ledgers, arrays * bytes).take();
    for (std::size_t array = 0; array < arrays; ++array) {
      edits.copy(arrays_[head].address() + array * bytes, from + array * oldBytes,
                 std::min(bytes, oldBytes));
    }
    if (policy_->abi.scratch_words == 0) continue;
    scratch_[head] = heap_->pool(Use::Scratch, policy_->abi.scratch_words * bytes).take();
  }
}

void ClassLedger::listPeers(std::uint32_t layers, std::vector<kvx_abi_peer>& peers) const {
  const std::size_t layerBytes = kWordBytes * policy_->abi.ledger_words * capacity_;
  for (std::uint32_t layer = 0; layer < layers; ++layer) {
    for (std::uint32_t head = 0; head < layout().kvHeads; ++head) {
      peers.push_back({records_.address(head, layer), arrays_[head].address() + layer * layerBytes,
                       scratch_[head].address(), capacity_});
    }
  }
}

void ClassLedger::write(const Retention& retention, std::span<const kvx_abi_peer> peers,
                        PlanNumber plan, Edits& edits) {
  returned_.makeRoom(std::reduce(held_.begin(), held_.end(), std::uint64_t{0}), layout().kvHeads,
                     plan, *heap_, edits);
  const auto writeArray = [&](Allocation& to, const auto& array) {
    const std::span values(array);
    if (!to && !values.empty()) to = heap_->take(Use::Bookkeeping, values.size_bytes());
    edits.write(to.address(), values);
  };

  std::vector<kvx_abi_budget> budgets;
  budgets.reserve(layout().layers);
  for (const std::uint32_t layer : policy_->classes[layerClass_].layers) {
    budgets.push_back((*retention.budgets())[layer]);
  }
  writeArray(budgets_, budgets);
  writeArray(peers_, peers);

  const Prompts::Span prompt = retention.prompts().latest();
  std::vector<kvx_abi_ledger> ledgers(layout().kvHeads);
  for (std::uint32_t head = 0; head < ledgers.size(); ++head) {
    ledgers[head] = {.arrays = arrays_[head].address(),
                     .scratch = scratch_[head].address(),
                     .budgets = budgets_.address(),
                     .supply = supply_[head].address(),
                     .peers = peers_.address(),
                     .capacity = capacity_,
                     .prompt_start = prompt.start,
                     .prompt_end = prompt.end,
                     .supplied = supplied_,
                     .supply_mask = supplyCapacity() - 1,
                     .covered = covered_,
                     .peer_count = static_cast<std::uint32_t>(peers.size())};
    returned_.describe(head, ledgers[head]);
  }
  writeArray(ledgers_, ledgers);
}

void ClassLedger::noteStep() noexcept {
  untaken_.clear();
  unstored_ = 0;
}

void ClassLedger::collectReturned(PlanNumber reached, HeldPages& pages) noexcept {
  bool anyCame = false;
  const auto take = [&](Address page, std::uint32_t head, std::uint32_t layer) {
    if (!pages.release(page)) return;
    --held_[head * layout().layers + layer];
    anyCame = true;
  };
  returned_.collect(reached, std::ref(take));  // a reference, so that nothing is allocated
  if (anyCame) mostHeld_ = std::ranges::max(held_);
}

void ClassLedger::bind(kvx_abi_item& item) const {
  item.record = records_.address(item.kv_head);
  item.table = tables_[item.kv_head].address();
  item.table_mask = tableCapacity_ - 1;
  item.ledger = ledgers_.address() + item.kv_head * sizeof(kvx_abi_ledger);
}

void ClassLedger::locate(std::uint32_t head, std::uint32_t layer, std::uint32_t signal,
                         kvx_abi_read_args& arguments) const {
  const std::size_t arrayBytes = capacity_ * kWordBytes;
  arguments.record = records_.address(head, layer);
  arguments.table = tables_[head].address() + layer * tableBytes();
  arguments.table_mask = tableCapacity_ - 1;
  arguments.ledger_positions =
      arrays_[head].address() + arrayBytes * layer * policy_->abi.ledger_words;
  arguments.ledger_signal =
      arguments.ledger_positions + (arguments.scores ? (1 + signal) * arrayBytes : 0);
}

void ClassLedger::locate(std::uint32_t head, std::uint32_t layer, HeadStream& stream) const {
  stream.record = records_.address(head, layer);
  stream.ledgerStride = capacity_ * kWordBytes;
  stream.ledger = arrays_[head].address() + stream.ledgerStride * layer * policy_->abi.ledger_words;
}

void ClassLedger::countRestoreDemand(std::span<HeadStream* const> streams, Demand& demand) const {
  records_.countDemand(demand);
  std::uint64_t pages = 0;
  for (const HeadStream* stream : streams) pages += pagesToHold(layout(), stream->header);
  addDemand(demand, pagePool(), pages);
}

void ClassLedger::restore(std::span<HeadStream* const> streams, HeldPages::Change& pages,
                          Edits& edits) {
  const std::uint32_t layers = layout().layers;
  records_.create(edits);
  for (std::size_t index = 0; index < streams.size(); ++index) {
    held_[index] = pagesToHold(layout(), streams[index]->header);
  }
  supply(0, pages, edits);
  covered_ = streams.front()->header.position;
  tableCapacity_ = std::bit_ceil(mostHeld_);
  const std::uint64_t slots = std::uint64_t{mostHeld_} * layout().abi.page_tokens;
  moveArrays(capacityFor(std::min<std::uint64_t>(slots, covered_), 0), edits);

  for (std::uint32_t head = 0; head < layout().kvHeads; ++head) {
    std::vector<Address> entries(std::size_t{layers} * tableCapacity_);
    for (std::uint32_t layer = 0; layer < layers; ++layer) {
      HeadStream& stream = *streams[head * layers + layer];
      kvx_abi_header& header = stream.header;
      header.seen = header.position;
      header.held_pages = held_[head * layers + layer];
      const auto table = std::span(entries).subspan(std::size_t{layer} * tableCapacity_);
      std::generate_n(table.begin(), header.held_pages,
                      [&] { return takeZeroedPage(pages, edits); });
      std::copy_n(table.begin(), stream.pages.size(), stream.pages.begin());
      locate(head, layer, stream);
    }
    tables_.push_back(heap_->take(Use::Bookkeeping, std::span(entries).size_bytes()));
    edits.write(tables_.back().address(), std::span(entries));
  }
}

// In the download, each head stream's header is followed by its page table.
Allocation ClassLedger::downloadTables(Edits& edits) const {
  const std::size_t stride = sizeof(kvx_abi_header) + tableBytes();
  Allocation downloaded = heap_->take(Use::HostVisible, held_.size() * stride);
  Address to = downloaded.address();
  for (std::uint32_t head = 0; head < layout().kvHeads; ++head) {
    for (std::uint32_t layer = 0; layer < layout().layers; ++layer, to += stride) {
      edits.copy(to, records_.address(head, layer), sizeof(kvx_abi_header));
      edits.copy(to + sizeof(kvx_abi_header), tables_[head].address() + layer * tableBytes(),
                 tableBytes());
    }
  }
  return downloaded;
}

std::vector<TableSnapshot> ClassLedger::readTables(const Allocation& downloaded,
                                                   bool sharesPages) const {
  const std::size_t stride = sizeof(kvx_abi_header) + tableBytes();
  // The pages that a sliding window leaves can be used again by the same head stream.
  sharesPages = sharesPages && !layout().abi.window;
  std::vector<TableSnapshot> tables;
  for (std::size_t index = 0; index < held_.size(); ++index) {
    const auto* header =
        reinterpret_cast<const kvx_abi_header*>(downloaded.host() + index * stride);
    const auto* table = reinterpret_cast<const Address*>(header + 1);
    tables.push_back({*header,
                      {table, table + header->held_pages},
                      sharesPages ? settledPages(layout(), *header) : 0,
                      divideUp(header->length, layout().abi.page_tokens)});
  }
  // A queue of returned pages may reuse this memory, and must not take old bytes for its tags.
  std::memset(downloaded.host(), 0, downloaded.bytes());
  return tables;
}

void ClassLedger::countForkDemand(const std::vector<TableSnapshot>& tables, Demand& demand) const {
  records_.countDemand(demand);
  std::uint64_t pages = untaken_.size();
  for (const TableSnapshot& table : tables) pages += table.pages.size() - table.settled;
  addDemand(demand, pagePool(), pages);
}

ClassLedger ClassLedger::fork(const std::vector<TableSnapshot>& tables, const HeldPages& held,
                              HeldPages::Change& childPages, Edits& edits) const {
  Pool& pool = pagePool();
  const std::size_t layers = layout().layers;
  ClassLedger child(*policy_, layerClass_, *heap_);
  child.records_ = records_.copy(edits);
  child.tableCapacity_ = tableCapacity_;
  for (std::size_t head = 0; head < layout().kvHeads; ++head) {
    std::vector<Address> entries(layers * tableCapacity_);
    for (std::size_t layer = 0; layer < layers; ++layer) {
      const auto& [header, pages, settled, used] = tables[head * layers + layer];
      child.held_[head * layers + layer] = pages.size();
      for (std::size_t index = 0; index < pages.size(); ++index) {
        const Address page = index >= used     ? takeZeroedPage(childPages, edits)
                             : index < settled ? childPages.add(held.at(pages[index]))
                                               : childPages.add(pool.take());
        if (index >= settled && index < used)
          edits.copy(page, pages[index], pool.allocationBytes());
        entries[layer * tableCapacity_ + index] = page;
      }
    }
    child.tables_.push_back(heap_->take(Use::Bookkeeping, std::span(entries).size_bytes()));
    edits.write(child.tables_.back().address(), std::span(entries));
  }
  const std::uint32_t untaken = untaken_.size() / held_.size();
  child.supplied_ = supplied_ - untaken;
  child.supply(untaken, childPages, edits);
  child.covered_ = covered_;
  child.unstored_ = unstored_;
  child.arrays_ = arrays_;
  child.capacity_ = capacity_;
  child.moveArrays(capacity_, edits);
  return child;
}

}  // namespace kvx::runtime
