#include "runtime/cache/ledgers.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

constexpr std::size_t kWordBytes = 4;
constexpr std::uint32_t kSmallestCapacity = 64;

// Shrinks only with a quarter to spare, so that a steady stream does not move back and forth.
std::uint32_t capacityFor(std::uint32_t slots, std::uint32_t present) {
  slots = std::max(slots, kSmallestCapacity);
  if (slots > present) return std::bit_ceil(slots);
  return std::min(present, std::bit_ceil(slots + slots / 4));
}

std::uint32_t supplyCapacity(const Ledgers::Part& part) {
  return std::bit_ceil(part.untaken.size() / part.held.size());
}

}  // namespace

Pool& Ledgers::pagePool(std::size_t layerClass) const {
  return heap_->pool(Use::Pages, layoutOf(layerClass).abi.page_bytes);
}

void Ledgers::noteStep() noexcept {
  for (Part& part : parts_) {
    part.untaken.clear();
    part.unstored = 0;
  }
}

void Ledgers::collect(PlanNumber reached) noexcept {
  for (Part& part : parts_) {
    const std::size_t before = pages_.size();
    part.returned.collect(reached, [&](Address page, std::uint32_t head, std::uint32_t layer) {
      part.held[head * (part.held.size() / part.streams.size()) + layer] -= pages_.erase(page);
    });
    if (pages_.size() != before) part.mostHeld = std::ranges::max(part.held);
  }
}

// A stream needs a page for every page_tokens that `covered` advances by, less the tokens that it
// is sure not to store, and one to spare.
Ledgers::Growth Ledgers::growthOf(std::size_t layerClass, const Request& request) const {
  static const Part kNone;
  const Part& part = started() ? parts_[layerClass] : kNone;
  const std::uint32_t pageTokens = layoutOf(layerClass).abi.page_tokens;
  const std::uint32_t end = request.retention.length() + request.tokens * request.steps;

  Growth growth{.unstored =
                    request.tokens - request.retention.mostStored(layerClass, request.tokens)};
  const std::uint32_t covered = part.covered - part.unstored + growth.unstored;
  growth.pages = divideUp(excess(end, covered), pageTokens);
  growth.covered =
      covered + growth.pages * pageTokens - excess(covered, end) / pageTokens * pageTokens;
  if (!started()) ++growth.pages;
  const std::uint64_t slots =
      std::uint64_t{part.mostHeld + growth.pages} * pageTokens + growth.unstored;
  growth.capacity = capacityFor(std::min<std::uint64_t>(slots, end), part.capacity);
  return growth;
}

void Ledgers::countDemand(const Request& request, Demand& demand) const {
  const bool unshares = mustUnshare(request);
  for (std::size_t c = 0; c < policy_->classes.size(); ++c) {
    const std::uint64_t pages = std::uint64_t{growthOf(c, request).pages} * layoutOf(c).streams() +
                                (unshares ? countShared(c) : 0);
    if (pages > 0) addDemand(demand, pagePool(c), pages);
  }
}

Ledgers::Part Ledgers::newPart(std::size_t layerClass, std::vector<Address> streams) const {
  const ClassLayout& layout = layoutOf(layerClass);
  return {.streams = std::move(streams),
          .ledgers = heap_->take(Use::Bookkeeping, layout.kvHeads * sizeof(kvx_abi_ledger)),
          .budgets = heap_->take(Use::Bookkeeping, layout.layers * sizeof(kvx_abi_budget)),
          .held = std::vector<std::uint32_t>(layout.streams())};
}

// Takes `pages` more for each stream, and lists all that the device has yet to take.
void Ledgers::supply(std::size_t layerClass, std::uint32_t pages, Update& update,
                     Edits& edits) const {
  const ClassLayout& layout = layoutOf(layerClass);
  Part& part = update.parts[layerClass];
  Pool& pool = pagePool(layerClass);
  const std::size_t streams = layout.streams();
  const std::size_t earlier = part.untaken.size() / streams;
  const std::size_t listed = earlier + pages;
  part.untaken.resize(listed * streams);
  for (std::size_t stream = 0; stream < streams; ++stream) {
    for (std::size_t page = earlier; page < listed; ++page) {
      Block block = pool.take();
      const Address address = part.untaken[page * streams + stream] = block.address();
      update.pages.emplace_hint(update.pages.end(), address, std::move(block));
    }
    part.held[stream] += pages;
  }
  part.mostHeld = std::ranges::max(part.held);
  part.supplied += pages;

  const std::uint32_t capacity = supplyCapacity(part);
  std::vector<Address> entries(std::size_t{layout.layers} * capacity);
  part.supply.resize(layout.kvHeads);
  for (std::size_t head = 0; head < layout.kvHeads; ++head) {
    for (std::size_t layer = 0; layer < layout.layers; ++layer) {
      for (std::size_t page = 0; page < listed; ++page) {
        entries[layer * capacity + ((part.supplied - listed + page) & (capacity - 1))] =
            part.untaken[page * streams + head * layout.layers + layer];
      }
    }
    part.supply[head] = heap_->take(Use::Bookkeeping, entries.size() * sizeof(Address));
    edits.write(part.supply[head].address(), std::span(entries));
  }
}

void Ledgers::moveTables(std::size_t layerClass, Part& part, const TableStarts& starts,
                         Edits& edits) const {
  const ClassLayout& layout = layoutOf(layerClass);
  const std::size_t oldBytes = part.tableCapacity * sizeof(Address);
  part.tableCapacity = std::max(part.tableCapacity, std::bit_ceil(part.mostHeld));
  const std::size_t bytes = part.tableCapacity * sizeof(Address);
  part.tables.resize(layout.kvHeads);
  for (std::size_t head = 0; head < layout.kvHeads; ++head) {
    Block& table = part.tables[head];
    const Address from = table.address();
    table = heap_->take(Use::Bookkeeping, layout.layers * bytes);
    if (!from) {
      edits.zero(table.address(), layout.layers * bytes);
      continue;
    }
    for (std::size_t layer = 0; layer < layout.layers; ++layer) {
      const Address to = table.address() + layer * bytes;
      std::span<const Address> start;
      if (!starts.empty()) start = starts[head * layout.layers + layer];
      const std::size_t written = start.size_bytes();
      edits.write(to, start);
      edits.copy(to + written, from + layer * oldBytes + written, oldBytes - written);
      edits.zero(to + oldBytes, bytes - oldBytes);
    }
  }
}

void Ledgers::moveArrays(std::size_t layerClass, Part& part, std::uint32_t capacity,
                         Edits& edits) const {
  const ClassLayout& layout = layoutOf(layerClass);
  const std::size_t arrays = std::size_t{layout.layers} * policy_->abi.ledger_words;
  const std::size_t oldBytes = std::exchange(part.capacity, capacity) * kWordBytes;
  const std::size_t bytes = capacity * kWordBytes;
  part.arrays.resize(layout.kvHeads);
  part.scratch.resize(layout.kvHeads);
  for (std::size_t head = 0; head < layout.kvHeads; ++head) {
    const Address from = part.arrays[head].address();
    part.arrays[head] = heap_->pool(Use::Ledgers, arrays * bytes).take();
    for (std::size_t array = 0; array < arrays; ++array) {
      edits.copy(part.arrays[head].address() + array * bytes, from + array * oldBytes,
                 std::min(bytes, oldBytes));
    }
    if (policy_->abi.scratch_words == 0) continue;
    part.scratch[head] = heap_->pool(Use::Scratch, policy_->abi.scratch_words * bytes).take();
  }
}

std::vector<kvx_abi_peer> Ledgers::peersOf(std::size_t layerClass, const Update& update) const {
  std::vector<kvx_abi_peer> peers;
  const auto add = [&](std::size_t c, std::size_t layer) {
    const Part& part = update.parts[c];
    const std::size_t arrayBytes = kWordBytes * policy_->abi.ledger_words * part.capacity;
    for (std::size_t head = 0; head < part.streams.size(); ++head) {
      peers.push_back({part.streams[head] + layer * layoutOf(c).recordBytes(),
                       part.arrays[head].address() + layer * arrayBytes,
                       part.scratch[head].address(), part.capacity});
    }
  };
  if (policy_->abi.scope == KVX_ABI_ONE_SET) {
    for (std::size_t c = 0; c < update.parts.size(); ++c) {
      for (std::size_t layer = 0; layer < layoutOf(c).layers; ++layer) add(c, layer);
    }
  } else if (policy_->abi.scope != KVX_ABI_EACH_STREAM) {
    add(layerClass, 0);
  }
  return peers;
}

void Ledgers::writeLedgers(Update& update, PlanNumber plan, Edits& edits) const {
  for (std::size_t c = 0; c < update.parts.size(); ++c) {
    Part& part = update.parts[c];
    const ClassLayout& layout = layoutOf(c);
    part.returned.makeRoom(std::reduce(part.held.begin(), part.held.end(), std::uint64_t{0}),
                           layout.kvHeads, plan, *heap_, edits);

    std::vector<kvx_abi_budget> budgets;
    budgets.reserve(layout.layers);
    for (const auto layer : policy_->classes[c].layers) budgets.push_back((*update.budgets)[layer]);
    edits.write(part.budgets.address(), std::span(budgets));

    const std::vector<kvx_abi_peer> peers = peersOf(c, update);
    if (!peers.empty() && !part.peers) {
      part.peers = heap_->take(Use::Bookkeeping, std::span(peers).size_bytes());
    }
    edits.write(part.peers.address(), std::span(peers));

    std::vector<kvx_abi_ledger> ledgers(layout.kvHeads);
    for (std::uint32_t head = 0; head < layout.kvHeads; ++head) {
      ledgers[head] = {.arrays = part.arrays[head].address(),
                       .scratch = part.scratch[head].address(),
                       .budgets = part.budgets.address(),
                       .supply = part.supply[head].address(),
                       .peers = part.peers.address(),
                       .capacity = part.capacity,
                       .prompt_tokens = update.prompt.end,
                       .supplied = part.supplied,
                       .supply_mask = supplyCapacity(part) - 1,
                       .covered = part.covered,
                       .peer_count = static_cast<std::uint32_t>(peers.size()),
                       .prompt_start = update.prompt.start};
      part.returned.describe(head, ledgers[head]);
    }
    edits.write(part.ledgers.address(), std::span(ledgers));
  }
}

Ledgers::Update Ledgers::prepare(const Request& request, const Records& records, PlanNumber plan,
                                 Edits& edits) const {
  const std::size_t classes = policy_->classes.size();
  const Retention& retention = request.retention;
  const Prompts::Span prompt = retention.prompts().latest();
  const bool unshares = mustUnshare(request);
  bool changes = !started() || unshares || retention.budgets() != budgets_ || prompt != prompt_;
  for (std::size_t c = 0; c < classes && !changes; ++c) {
    const Growth growth = growthOf(c, request);
    changes = growth.pages > 0 || growth.covered != parts_[c].covered ||
              growth.unstored != parts_[c].unstored || growth.capacity != parts_[c].capacity;
  }
  if (!changes) return {};

  // The old blocks stay taken until the update is applied, since the edits copy from them.
  Update update{.parts = parts_, .budgets = retention.budgets(), .prompt = prompt};
  if (unshares) update.unshared.emplace();
  for (std::size_t c = 0; c < classes; ++c) {
    if (!started()) update.parts.push_back(newPart(c, records[c]));
    Part& part = update.parts[c];
    const Growth growth = growthOf(c, request);
    part.covered = growth.covered;
    part.unstored = growth.unstored;
    if (growth.pages > 0) supply(c, growth.pages, update, edits);
    const TableStarts starts = unshares ? copyShared(c, update, edits) : TableStarts{};
    if (unshares || part.mostHeld > part.tableCapacity) moveTables(c, part, starts, edits);
    if (growth.capacity != part.capacity) moveArrays(c, part, growth.capacity, edits);
  }
  writeLedgers(update, plan, edits);
  return update;
}

void Ledgers::apply(Update&& update) noexcept {
  if (update.parts.empty()) return;
  parts_ = std::move(update.parts);
  if (pages_.empty()) pages_.swap(update.pages);
  pages_.merge(update.pages);
  budgets_ = std::move(update.budgets);
  prompt_ = update.prompt;
  if (!update.unshared) return;
  for (const Address page : *update.unshared) pages_.erase(page);
  forked_.reset();
}

void Ledgers::bind(std::size_t layerClass, kvx_abi_item& item, const Update& update) const {
  const Part& part = (update.parts.empty() ? parts_ : update.parts)[layerClass];
  item.stream = part.streams[item.kv_head];
  item.table = part.tables[item.kv_head].address();
  item.table_mask = part.tableCapacity - 1;
  item.ledger = part.ledgers.address() + item.kv_head * sizeof(kvx_abi_ledger);
}

void Ledgers::locate(std::size_t layerClass, std::uint32_t head, std::uint32_t layer,
                     std::uint32_t signal, kvx_abi_read_args& arguments) const {
  const Part& part = parts_[layerClass];
  const std::size_t arrayBytes = part.capacity * kWordBytes;
  arguments.stream = part.streams[head] + layer * layoutOf(layerClass).recordBytes();
  arguments.table = part.tables[head].address() + sizeof(Address) * layer * part.tableCapacity;
  arguments.table_mask = part.tableCapacity - 1;
  arguments.ledger_positions =
      part.arrays[head].address() + arrayBytes * layer * policy_->abi.ledger_words;
  arguments.ledger_signal =
      arguments.ledger_positions + (arguments.scores ? (1 + signal) * arrayBytes : 0);
}

}  // namespace kvx::runtime
