// A sequence's memory without a policy. The host keeps the page tables, and the kernels only tell
// it which pages a sliding window has left.
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>

#include "runtime/cache/page_owner.h"
#include "runtime/cache/page_table.h"
#include "runtime/cache/records.h"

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
    for (Class& each : classes_) {
      if (!holdsMemory_) {
        each.records.create(edits);
        each.retired = takeRetired(each.layout);
      }
      each.update = each.table.prepare(writesOf(each.layout, forecast.steps()), edits);
    }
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
      copy.table = classes_[c].table.fork(edits);
      // The parent's steps that are still queued retire pages only for the parent.
      copy.table.releaseBelow(retirablePages(copy.layout, taken.end()));
    }
    child->holdsMemory_ = true;
    edits.submit(stream);
    return child;
  }

  void drop(const Steps& taken, std::uint32_t tokens, kvx_stream stream) override {
    static_assert(offsetof(kvx_abi_header, position) == 3 * sizeof(std::uint32_t));
    const std::uint32_t length = taken.end() - tokens;
    Edits edits(cache_.staging);
    for (const Class& each : classes_) {
      const std::array words{length, each.layout.flushed(KVX_ABI_KEYS, length),
                             each.layout.flushed(KVX_ABI_VALUES, length), length};
      for (std::uint32_t head = 0; head < each.layout.kvHeads; ++head) {
        for (std::uint32_t layer = 0; layer < each.layout.layers; ++layer) {
          edits.write(each.records.address(head, layer), std::span(words));
        }
      }
    }
    edits.submit(stream);
  }

  void truncate(std::uint32_t length) noexcept override {
    for (Class& each : classes_) each.table.releaseFrom(each.layout.usedPages(length));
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
  struct Class {
    const ClassLayout& layout;
    Records records;
    PageTable table;
    PageTable::Update update;  // prepared, and not yet applied
    Allocation retired;        // a kvx_abi_retired for each head stream, under a sliding window
  };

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
