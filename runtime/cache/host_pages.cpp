// A sequence's memory without a policy. The host keeps the page tables, and the kernels only tell
// it which pages a sliding window has left.
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>

#include "runtime/cache/page_owner.h"
#include "runtime/cache/page_table.h"
#include "runtime/cache/records.h"
#include "runtime/cache/rewind.h"

namespace kvx::runtime {
namespace {

// An owner is never 0, because memory that no kernel has written reads as 0.
std::uint32_t nextOwner() {
  static std::atomic<std::uint32_t> count;
  return count++ % UINT32_MAX + 1;
}

PageTable::Writes writesOf(const ClassLayout& layout, const Steps& steps) {
  return {layout.writtenPages(steps.length, steps.end()),
          layout.deadPages(steps.length + steps.tokens)};
}

// If the sliding window is shorter than the residual buffer, the current plan may still flush to
// pages that the sliding window has left.
std::uint32_t retirablePages(const ClassLayout& layout, std::uint32_t length) {
  return std::min(layout.deadPages(length), layout.fullPages(length));
}

class HostPages : public PageOwner {
 public:
  explicit HostPages(const CacheResources& cache) : cache_(cache) {
    for (const LayerClass& layerClass : cache.layers.classes) {
      const ClassLayout& layout = layerClass.layout();
      classes_.push_back({layout, {layout, cache.heap}, {layout, cache.heap}});
    }
  }

  [[nodiscard]] Forecast forecast(const Steps& /*taken*/, const Steps& next,
                                  std::size_t /*index*/) const override {
    return Forecast(next);
  }

  void countDemand(const Forecast& forecast, Demand& demand) const override {
    for (const Class& each : classes_) {
      if (!holdsMemory_) each.records.countDemand(demand);
      addDemand(demand, each.table.pool(),
                each.table.pagesWanted(writesOf(each.layout, forecast.steps())));
    }
  }

  void prepare(const Forecast& forecast, Edits& edits) override {
    for (Class& each : classes_) prepare(each, writesOf(each.layout, forecast.steps()), edits);
  }

  void apply() noexcept override {
    for (Class& each : classes_) each.table.apply(std::exchange(each.update, {}));
    holdsMemory_ = true;
  }

  void abandon() noexcept override {
    for (Class& each : classes_) {
      each.update = {};
      if (holdsMemory_) continue;
      each.records.clear();
      each.retired = {};
    }
  }

  void bind(std::size_t layerClass, kvx_abi_item& item) const override {
    const Class& each = classes_[layerClass];
    item.record = each.records.address(item.kv_head);
    item.table = each.table.address(item.kv_head, each.update);
    item.table_mask = each.table.mask(each.update);
    item.owner = owner_;
    if (!each.retired) return;
    item.retired =
        each.retired.address() + sizeof(kvx_abi_retired) * item.kv_head * each.layout.layers;
  }

  void collect(std::uint32_t length) noexcept override {
    for (Class& each : classes_) {
      if (!each.retired) continue;
      auto* words = reinterpret_cast<std::uint64_t*>(each.retired.host());
      std::uint32_t pages = retirablePages(each.layout, length);
      for (std::size_t i = 0; i < each.layout.headStreams() && pages > each.table.firstPage();
           ++i) {
        const auto retired = std::bit_cast<kvx_abi_retired>(std::atomic_ref(words[i]).load());
        pages = std::min(pages, retired.owner == owner_ ? retired.pages : 0);
      }
      each.table.releaseBelow(pages);
    }
  }

  std::unique_ptr<PageOwner> fork(const Steps& taken, bool deviceIsIdle,
                                  kvx_stream stream) override {
    auto child = std::make_unique<HostPages>(cache_);
    if (!holdsMemory_) return child;
    Demand demand;
    for (const Class& each : classes_) each.records.countDemand(demand);
    cache_.heap.reserve(demand, deviceIsIdle);

    Edits edits(cache_.staging);
    for (std::size_t c = 0; c < classes_.size(); ++c) {
      Class& copy = child->classes_[c];
      copy.records = classes_[c].records.copy(edits);
      copy.retired = takeRetired(copy.layout);
      copy.rings = classes_[c].rings;
      copy.table = classes_[c].table.fork(edits);
      // The parent's steps that are still queued retire pages only for the parent.
      copy.table.releaseBelow(retirablePages(copy.layout, taken.end()));
    }
    child->holdsMemory_ = true;
    edits.submit(stream);
    return child;
  }

  void truncate(std::uint32_t length) noexcept override {
    for (Class& each : classes_) {
      const BySide flushed = each.flushed(length);
      each.table.releaseFrom(
          divideUp(std::max(flushed[0], flushed[1]), each.layout.abi.page_tokens));
    }
  }

  void rewind(std::uint32_t length, std::uint32_t tokens, bool /*isExact*/,
              kvx_stream stream) override {
    static_assert(offsetof(kvx_abi_header, position) == 3 * sizeof(std::uint32_t));
    const std::uint32_t kept = length - tokens;
    std::vector<BySide> flushed;
    flushed.reserve(classes_.size());
    for (const Class& each : classes_) flushed.push_back(each.flushedAfterRewind(length, kept));

    Edits edits(cache_.staging);
    for (const Layer& layer : cache_.layers.all()) {
      const Class& each = classes_[layer.layerClass];
      const auto [keys, values] = flushed[layer.layerClass];
      const std::array words{kept, keys, values, kept};
      for (std::uint32_t head = 0; head < each.layout.kvHeads; ++head) {
        edits.write(each.records.address(head, layer.inClass), std::span(words));
      }
    }
    for (const Layer& layer : cache_.layers.all()) {
      reopen(layer, flushed[layer.layerClass], length, kept, stream);
    }
    edits.submit(stream);
    for (std::size_t c = 0; c < classes_.size(); ++c) {
      Class& each = classes_[c];
      const BySide rows = each.firstInRings(length);
      each.rings = {flushed[c],
                    {std::min(rows[0], flushed[c][0]), std::min(rows[1], flushed[c][1])}};
    }
    truncate(kept);
  }

  [[nodiscard]] HeadStreams inspect(std::uint32_t length, std::uint32_t furthest,
                                    kvx_stream /*stream*/) const override {
    HeadStreams streams;
    for (const Layer& layer : cache_.layers.all()) {
      const Class& each = classes_[layer.layerClass];
      const BySide flushed = each.flushed(length), rows = each.firstInRings(length);
      HeadStream stream{{.length = length,
                         .flushed = {flushed[0], flushed[1]},
                         .position = length,
                         .settled = {rows[0], rows[1]}}};
      stream.firstPage = std::min(each.layout.deadPages(furthest), stream.usedPages(each.layout));
      stream.pages.resize(stream.usedPages(each.layout) - stream.firstPage);
      streams.emplace_back(each.layout.kvHeads, stream);
    }
    fillInAddresses(streams);
    return streams;
  }

  void restore(HeadStreams& streams, bool deviceIsIdle, kvx_stream stream) override {
    std::vector<PageTable::Writes> writes(classes_.size());
    Demand demand;
    for (const Layer& layer : cache_.layers.all()) {
      if (layer.inClass > 0) continue;
      Class& each = classes_[layer.layerClass];
      const HeadStream& first = streams[layer.inCache].front();
      const kvx_abi_header& header = first.header;
      each.rings = {std::to_array(header.flushed), std::to_array(header.settled)};
      each.table.startAt(first.firstPage);
      writes[layer.layerClass] = {{first.firstPage, first.usedPages(each.layout)}};
      each.records.countDemand(demand);
      addDemand(demand, each.table.pool(), each.table.pagesWanted(writes[layer.layerClass]));
    }
    cache_.heap.reserve(demand, deviceIsIdle);
    try {
      Edits edits(cache_.staging);
      for (std::size_t c = 0; c < classes_.size(); ++c) prepare(classes_[c], writes[c], edits);
      edits.submit(stream);
    } catch (...) {
      abandon();
      throw;
    }
    apply();
    fillInAddresses(streams);
  }

  [[nodiscard]] std::uint32_t mostLive(const Layer& /*layer*/, const Steps& taken) const override {
    return taken.end();
  }

  [[nodiscard]] bool holdsMemory() const override { return holdsMemory_; }

  void locate(const Layer& layer, std::uint32_t head, std::uint32_t /*signal*/,
              kvx_abi_read_args& arguments) const override {
    const Class& each = classes_[layer.layerClass];
    arguments.record = each.records.address(head, layer.inClass);
    arguments.table_mask = each.table.mask({});
    arguments.table =
        each.table.address(head, {}) + sizeof(Address) * layer.inClass * (arguments.table_mask + 1);
  }

 private:
  // As the latest rewind left them. Until later steps pass these, they take the place of the
  // residual buffer's rule.
  struct Rings {
    BySide flushed{};
    BySide first{};  // the oldest slots whose rows are there
  };

  struct Class {
    const ClassLayout& layout;
    Records records;
    PageTable table;
    PageTable::Update update;  // prepared, and not yet applied
    Allocation retired;        // a kvx_abi_retired for each head stream, under a sliding window
    Rings rings;

    [[nodiscard]] BySide flushed(std::uint32_t length) const {
      return {std::max(rings.flushed[0], layout.flushed(0, length)),
              std::max(rings.flushed[1], layout.flushed(1, length))};
    }

    [[nodiscard]] BySide firstInRings(std::uint32_t length) const {
      return {std::max(rings.first[0], excess(length, layout.ringTokens(0))),
              std::max(rings.first[1], excess(length, layout.ringTokens(1)))};
    }

    // Tokens go back to the ring only as far as the rule asks and their exact rows are still there.
    [[nodiscard]] BySide flushedAfterRewind(std::uint32_t length, std::uint32_t kept) const {
      BySide limits = firstInRings(length);
      for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
        limits[side] = std::clamp(roundUp(limits[side], layout.flushUnit(side)),
                                  layout.flushed(side, kept), kept);
      }
      return flushedWithin(layout, flushed(length), limits);
    }
  };

  void prepare(Class& each, const PageTable::Writes& writes, Edits& edits) const {
    if (!holdsMemory_) {
      each.records.create(edits);
      each.retired = takeRetired(each.layout);
    }
    each.update = each.table.prepare(writes, edits);
  }

  void reopen(const Layer& layer, BySide begin, std::uint32_t length, std::uint32_t kept,
              kvx_stream stream) const {
    const Class& each = classes_[layer.layerClass];
    const std::uint32_t pageTokens = each.layout.abi.page_tokens;
    BySide end = each.firstInRings(length);
    for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
      // The pages before a sliding window may be gone.
      begin[side] = std::max(begin[side], each.layout.beforeWindow(kept) / pageTokens * pageTokens);
      end[side] = std::min(end[side], kept);
    }
    kvx_abi_read_args arguments{};
    if (!setReopenedSlots(begin, end, arguments)) return;
    for (std::uint32_t head = 0; head < each.layout.kvHeads; ++head) {
      locate(layer, head, 0, arguments);
      cache_.layers.classOf(layer).launchRead(arguments, stream);
    }
  }

  void fillInAddresses(HeadStreams& streams) const {
    for (const Layer& layer : cache_.layers.all()) {
      const Class& each = classes_[layer.layerClass];
      for (std::uint32_t head = 0; head < each.layout.kvHeads; ++head) {
        HeadStream& stream = streams[layer.inCache][head];
        stream.record = each.records.address(head, layer.inClass);
        const std::size_t index = std::size_t{head} * each.layout.layers + layer.inClass;
        for (std::uint32_t page = 0; page < stream.pages.size(); ++page) {
          stream.pages[page] = each.table.heldPage(stream.firstPage + page, index).address();
        }
      }
    }
  }

  [[nodiscard]] Allocation takeRetired(const ClassLayout& layout) const {
    if (!layout.abi.window) return {};
    return cache_.heap.take(Use::HostVisible, layout.headStreams() * sizeof(kvx_abi_retired));
  }

  const CacheResources& cache_;
  std::vector<Class> classes_;
  std::uint32_t owner_ = nextOwner();
  bool holdsMemory_ = false;
};

}  // namespace

std::unique_ptr<PageOwner> ownPagesOnHost(const CacheResources& cache) {
  return std::make_unique<HostPages>(cache);
}

}  // namespace kvx::runtime
