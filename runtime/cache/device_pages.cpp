// A sequence's memory under a policy. The device owns the page tables, so the host only supplies
// pages, takes back those that are returned, and keeps the ledgers large enough for the rest.
#include "runtime/cache/class_ledger.h"
#include "runtime/cache/page_owner.h"
#include "runtime/cache/rewind_ledgers.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

class DevicePages : public PageOwner {
 public:
  explicit DevicePages(const CacheResources& cache)
      : cache_(cache), policy_(*cache.layers.policy()), budget_(policy_.abi.budget) {
    for (std::size_t c = 0; c < policy_.classes.size(); ++c) {
      ledgers_.emplace_back(policy_, c, cache.heap);
    }
  }

  [[nodiscard]] Forecast forecast(const Steps& taken, const Steps& next,
                                  std::size_t index) const override {
    Retention retention = retentionAfter(taken);
    const std::uint32_t left = retention.prompts().declaredTokensLeft(retention.length());
    require(left >= next.tokens * next.count || left % next.tokens == 0, "plan: sequence ", index,
            " has ", left, " tokens of its prompt left, and a step of ", next.tokens,
            " would pass the prompt's end");
    retention.begin(policy_, budget_, next.tokens, next.count);
    return {next, policy_, std::move(retention)};
  }

  void countDemand(const Forecast& forecast, Demand& demand) const override {
    countDemand(forecast, mustUnshare(forecast), demand);
  }

  void prepare(const Forecast& forecast, Edits& edits) override {
    Change& change = change_.emplace(forecast.retention(), mustUnshare(forecast));
    const auto mustGrow = [&](const ClassLedger& ledger) {
      return ledger.isChangedBy(ledger.growthFor(forecast));
    };
    if (!change.unshares && !isRewound_ && Written(change.retention) == written_ &&
        std::ranges::none_of(ledgers_, mustGrow)) {
      return;
    }
    changeLedgers(forecast, change, edits);
  }

  void apply() noexcept override {
    if (!change_->ledgers.empty()) ledgers_ = std::move(change_->ledgers);
    pages_.apply(std::move(change_->pages));
    if (change_->unshares) forked_.reset();
    retention_ = std::move(change_->retention);
    written_ = Written(retention_);
    isRewound_ = false;
    change_.reset();
  }

  void abandon() noexcept override { change_.reset(); }

  void bind(std::size_t layerClass, kvx_abi_item& item) const override {
    (change_ && !change_->ledgers.empty() ? change_->ledgers : ledgers_)[layerClass].bind(item);
  }

  void noteStep() noexcept override {
    for (ClassLedger& ledger : ledgers_) ledger.noteStep();
  }

  void finishPlan(const Steps& taken) noexcept override {
    retention_.advance(taken.tokens, taken.count);
  }

  void collect(std::uint32_t /*length*/) noexcept override {
    const PlanNumber reached = cache_.status.reachedPlan();
    for (ClassLedger& ledger : ledgers_) ledger.collectReturned(reached, pages_);
  }

  std::unique_ptr<PageOwner> fork(const Steps& taken, bool deviceIsIdle,
                                  kvx_stream stream) override {
    auto child = std::make_unique<DevicePages>(cache_);
    child->budget_ = budget_;
    child->retention_ = retentionAfter(taken);
    if (!holdsMemory()) return child;

    const auto tables = std::make_shared<const Snapshot>(readTables(stream));
    Demand demand;
    for (std::size_t c = 0; c < ledgers_.size(); ++c) {
      ledgers_[c].countForkDemand((*tables)[c], demand);
    }
    cache_.heap.reserve(demand, deviceIsIdle);

    Edits edits(cache_.staging);
    Change& change = child->change_.emplace(child->retention_);
    for (std::size_t c = 0; c < ledgers_.size(); ++c) {
      change.ledgers.push_back(ledgers_[c].fork((*tables)[c], pages_, change.pages, edits));
    }
    writeLedgers(change, edits);
    edits.submit(stream);
    child->apply();
    if (forksShare()) forked_ = child->forked_ = tables;
    return child;
  }

  // No page is freed here, since the device returns unused pages at the next step.
  void truncate(std::uint32_t /*length*/) noexcept override {}

  void requireDrop(std::uint32_t tokens) const override {
    const bool mayBeDrafts =
        policy_.abi.when == KVX_ABI_AFTER_PROMPT && !retention_.prompts().anyWasDeclared();
    require(retention_.length() - tokens >= untouchedFrom(), "cannot drop ", tokens, " tokens of ",
            retention_.length(), ": policy ", policy_.abi.name, " has acted on the first ",
            untouchedFrom(),
            mayBeDrafts ? "; a step of drafts counts as prompt unless the sequence's prompt was "
                          "declared with set_prompt_length"
                        : "");
  }

  [[nodiscard]] std::uint32_t untouchedFrom() const override { return retention_.untouchedFrom(); }

  void rewind(std::uint32_t length, std::uint32_t tokens, bool isExact,
              kvx_stream stream) override {
    if (isExact) {
      Edits edits(cache_.staging);
      const std::vector<Allocation> lists = listHeads(ledgers_, edits);
      edits.submit(stream);
      launchOnAllLayers(lists, {.phases = KVX_ABI_DROP, .drop = tokens}, stream);
      retention_.drop(tokens);
      return;
    }
    rewindLedgers(cache_, *this, inspect(length, length, stream), length - tokens, stream);
    retention_.rewind(length - tokens);
    for (ClassLedger& ledger : ledgers_) ledger.rewind(tokens);
    isRewound_ = true;
  }

  [[nodiscard]] HeadStreams inspect(std::uint32_t /*length*/, std::uint32_t /*furthest*/,
                                    kvx_stream stream) const override {
    const Snapshot tables = readTables(stream);
    HeadStreams streams;
    for (const Layer& layer : cache_.layers.all()) {
      const ClassLedger& ledger = ledgers_[layer.layerClass];
      const ClassLayout& layout = ledger.layout();
      streams.emplace_back();
      for (std::uint32_t head = 0; head < layout.kvHeads; ++head) {
        const TableSnapshot& table = tables[layer.layerClass][head * layout.layers + layer.inClass];
        HeadStream& found = streams.back().emplace_back(table.header, 0, table.pages);
        found.pages.resize(found.usedPages(layout));
        ledger.locate(head, layer.inClass, found);
      }
    }
    return streams;
  }

  void save(ExportWriter& writer) const override {
    saveBudget(budget_, writer);
    retention_.save(writer);
  }

  void load(ExportReader& reader, std::uint32_t length) override {
    budget_ = loadBudget(reader);
    retention_.load(reader, policy_, length);
  }

  void restore(HeadStreams& streams, bool deviceIsIdle, kvx_stream stream) override {
    std::vector<std::vector<HeadStream*>> byClass(ledgers_.size());
    for (const Layer& layer : cache_.layers.all()) {
      const ClassLayout& layout = ledgers_[layer.layerClass].layout();
      byClass[layer.layerClass].resize(layout.headStreams());
      for (std::uint32_t head = 0; head < layout.kvHeads; ++head) {
        byClass[layer.layerClass][head * layout.layers + layer.inClass] =
            &streams[layer.inCache][head];
      }
    }
    Demand demand;
    for (std::size_t c = 0; c < ledgers_.size(); ++c) {
      ledgers_[c].countRestoreDemand(byClass[c], demand);
    }
    cache_.heap.reserve(demand, deviceIsIdle);

    Edits edits(cache_.staging);
    Change change{.retention = retention_, .ledgers = ledgers_};
    for (std::size_t c = 0; c < ledgers_.size(); ++c) {
      change.ledgers[c].restore(byClass[c], change.pages, edits);
    }
    writeLedgers(change, edits);
    edits.submit(stream);
    change_ = std::move(change);
    apply();
  }

  [[nodiscard]] std::uint32_t mostLive(const Layer& layer, const Steps& taken) const override {
    return retentionAfter(taken).mostLive(layer.inCache);
  }

  [[nodiscard]] bool holdsMemory() const override { return written_.budgets != nullptr; }

  void locate(const Layer& layer, std::uint32_t head, std::uint32_t signal,
              kvx_abi_read_args& arguments) const override {
    ledgers_[layer.layerClass].locate(head, layer.inClass, signal, arguments);
  }

  void setBudget(const kvx_abi_budget_request& budget) override { budget_ = budget; }
  [[nodiscard]] kvx_abi_budget_request budget() const override { return budget_; }
  void declarePrompt(std::uint32_t end) override { retention_.declarePrompt(end); }

  // To the ledgers, an eviction between steps is a plan of no tokens.
  void evict(bool deviceIsIdle, kvx_stream stream) override {
    Change change{retention_, forked_ && (isRewound_ || !policy_.abi.simulates)};
    change.retention.evict(budget_);
    const Forecast forecast({retention_.length()}, policy_, change.retention);
    Demand demand;
    countDemand(forecast, change.unshares, demand);
    cache_.heap.reserve(demand, deviceIsIdle);

    Edits edits(cache_.staging);
    cache_.status.beginPlan(edits);
    changeLedgers(forecast, change, edits);
    const std::vector<Allocation> lists = listHeads(change.ledgers, edits);
    edits.submit(stream);
    change_ = std::move(change);
    apply();

    kvx_abi_policy_args select{.phases = KVX_ABI_SELECT | KVX_ABI_AT_ONCE};
    if (policy_.abi.scope == KVX_ABI_ONE_SET) {
      select.items = lists.front().address();
      select.layers = 1;
      cache_.layers.classes.front().launchBetweenSteps(select, stream);
    } else {
      launchOnAllLayers(lists, select, stream);
    }
    launchOnAllLayers(lists, {.phases = KVX_ABI_TIDY}, stream);
    noteStep();
  }

  void amend(const Layer& layer, const kvx_abi_policy_args& arguments, kvx_stream stream) override {
    Edits edits(cache_.staging);
    const std::vector<Allocation> lists = listHeads({&ledgers_[layer.layerClass], 1}, edits);
    edits.submit(stream);
    kvx_abi_policy_args ofLayer = arguments;
    ofLayer.items = lists.front().address();
    ofLayer.layer = layer.inClass;
    ofLayer.layers = 1;
    cache_.layers.classOf(layer).launchBetweenSteps(ofLayer, stream);
  }

 private:
  using Snapshot = std::vector<std::vector<TableSnapshot>>;  // [class][head stream]

  // The budgets and the prompt that were last written to the device's ledgers.
  struct Written {
    Written() = default;
    explicit Written(const Retention& retention)
        : budgets(retention.budgets()), prompt(retention.prompts().latest()) {}
    bool operator==(const Written&) const = default;

    Retention::Budgets budgets;
    Prompts::Span prompt;
  };

  struct Change {
    Retention retention;
    bool unshares = false;
    std::vector<ClassLedger> ledgers;  // empty if they stay as they are
    HeldPages::Change pages;
  };

  [[nodiscard]] Retention retentionAfter(const Steps& taken) const {
    Retention retention = retention_;
    retention.advance(taken.tokens, taken.count);
    return retention;
  }

  // Forks share pages until a later prompt's eviction may rewrite them. A policy that evicts at
  // every step would rewrite them at once, so its forks get copies.
  [[nodiscard]] bool forksShare() const {
    return policy_.abi.when == KVX_ABI_AFTER_PROMPT || policy_.abi.simulates;
  }

  [[nodiscard]] bool mustUnshare(const Forecast& forecast) const {
    const Steps& steps = forecast.steps();
    return forked_ &&
           (isRewound_ || forecast.retention().mayRewritePages(steps.tokens, steps.count));
  }

  void countDemand(const Forecast& forecast, bool unshares, Demand& demand) const {
    for (std::size_t c = 0; c < ledgers_.size(); ++c) {
      ledgers_[c].countDemand(ledgers_[c].growthFor(forecast), demand);
      if (unshares) addDemand(demand, ledgers_[c].pagePool(), pages_.countShared((*forked_)[c]));
    }
  }

  void changeLedgers(const Forecast& forecast, Change& change, Edits& edits) const {
    change.ledgers = ledgers_;
    for (std::size_t c = 0; c < ledgers_.size(); ++c) {
      ClassLedger& ledger = change.ledgers[c];
      TableStarts starts;
      if (change.unshares) {
        starts = pages_.copyShared((*forked_)[c], ledger.pagePool(), change.pages, edits);
      }
      ledger.grow(ledger.growthFor(forecast), starts, change.pages, edits);
    }
    writeLedgers(change, edits);
  }

  // For each ledger, the evict kernel's items between steps: one for each head.
  [[nodiscard]] std::vector<Allocation> listHeads(std::span<const ClassLedger> ledgers,
                                                  Edits& edits) const {
    std::vector<Allocation> lists;
    for (const ClassLedger& ledger : ledgers) {
      std::vector<kvx_abi_item> items(ledger.layout().kvHeads);
      for (std::uint32_t head = 0; head < items.size(); ++head) {
        items[head] = {.work = KVX_ABI_ITEM_FLUSH, .kv_head = head, .pieces = 1};
        items[head].record_bytes = ledger.layout().recordBytes();
        ledger.bind(items[head]);
      }
      lists.push_back(cache_.heap.take(Use::Bookkeeping, std::span(items).size_bytes()));
      edits.write(lists.back().address(), std::span(items));
    }
    return lists;
  }

  void launchOnAllLayers(std::span<const Allocation> lists, kvx_abi_policy_args arguments,
                         kvx_stream stream) const {
    for (std::size_t c = 0; c < lists.size(); ++c) {
      arguments.items = lists[c].address();
      arguments.layers = ledgers_[c].layout().layers;
      cache_.layers.classes[c].launchBetweenSteps(arguments, stream);
    }
  }

  // Waits for the work on `stream` to finish.
  [[nodiscard]] Snapshot readTables(kvx_stream stream) const {
    Edits edits(cache_.staging);
    std::vector<Allocation> downloaded;
    downloaded.reserve(ledgers_.size());
    for (const ClassLedger& ledger : ledgers_) downloaded.push_back(ledger.downloadTables(edits));
    edits.submit(stream);
    cache_.driver.wait(stream);
    Snapshot tables;
    for (std::size_t c = 0; c < ledgers_.size(); ++c) {
      tables.push_back(ledgers_[c].readTables(downloaded[c], forksShare()));
    }
    return tables;
  }

  void writeLedgers(Change& change, Edits& edits) const {
    std::vector<kvx_abi_peer> everyLayer;
    if (policy_.abi.scope == KVX_ABI_ONE_SET) {
      for (const ClassLedger& each : change.ledgers)
        each.listPeers(each.layout().layers, everyLayer);
    }
    for (ClassLedger& ledger : change.ledgers) {
      std::vector<kvx_abi_peer> peers = everyLayer;
      if (peers.empty() && policy_.abi.scope != KVX_ABI_EACH_HEAD) ledger.listPeers(1, peers);
      ledger.write(change.retention, peers, cache_.status.latestPlan(), edits);
    }
  }

  const CacheResources& cache_;
  const CachePolicy& policy_;
  kvx_abi_budget_request budget_;
  Retention retention_;  // before the current plan's steps
  std::vector<ClassLedger> ledgers_;
  HeldPages pages_;
  Written written_;
  // The tables at the latest fork. Pages that are still shared have not moved since.
  std::shared_ptr<const Snapshot> forked_;
  bool isRewound_ = false;        // since the ledgers were written; flushes may then reach any page
  std::optional<Change> change_;  // prepared, and not yet applied
};

}  // namespace

std::unique_ptr<PageOwner> ownPagesOnDevice(const CacheResources& cache) {
  return std::make_unique<DevicePages>(cache);
}

}  // namespace kvx::runtime
