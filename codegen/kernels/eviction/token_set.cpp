#include "codegen/kernels/eviction/token_set.h"

#include "codegen/kernels/eviction/phases.h"
#include "codegen/layout/format_programs.h"
#include "dsl/dialect/kvx_dialect.h"

namespace kvx::ir {
namespace {

using Scope = Eviction::Scope;

I32 slotsOf(const Member& member) {
  const Header header(member.header);
  return header.length + header.pending;
}

}  // namespace

TokenSet::TokenSet(const Step& step, const Crowd& crowd, Address header, I32 index)
    : step_(step),
      eviction_(*step.layer.eviction),
      crowd_(crowd),
      header_(header),
      hasOneMember_(eviction_.scope == Scope::EachHead || eviction_.scope == Scope::SharedBudget),
      first_(member(index)),
      oldest_(eviction_.scope == Scope::OneSet ? I32(0)
                                               : step.visibility().oldest(step.header.seen)) {}

Member TokenSet::member(I32 index) const {
  if (eviction_.scope == Scope::EachHead) return {header_, *step_.ledger};
  const Peer peer(Address(step_.policy.peers).at(index, sizeof(kvx_abi_peer)));
  const I32 layer = eviction_.scope == Scope::OneSet ? I32(0) : step_.arguments.layer;
  return {Address(peer.record).at(layer, step_.item.recordBytes),
          Ledger(step_.layer, peer.arrays, peer.scratch, peer.capacity, layer)};
}

void TokenSet::eachMember(llvm::function_ref<void(const Member&)> body) const {
  if (hasOneMember_) {
    body(first_);
  } else {
    loop(0, step_.policy.peerCount, 1, [&](I32 index) { body(member(index)); });
  }
}

// A layer's heads that keep one set have it in the same slots.
I32 TokenSet::slotOf(const Member& member, I32 index) const {
  const LedgerLayout& layout = first_.ledger.layout;
  return layout.ranks ? loadWord((layout.keepsOrder ? member : first_).ledger.order(index)) : index;
}

I32 TokenSet::countLive() const {
  const I32 slots = slotsOf(first_);
  Var<I32> live = slots - Header(first_.header).holes;
  when(oldest_ > 0, [&] {
    live = crowd_.count(
        slots, [&](I32 slot) { return loadWord(first_.ledger.position(slot)) >= oldest_; });
  });
  return live;
}

I32 TokenSet::number() const {
  const LedgerLayout& layout = first_.ledger.layout;
  Var<I32> count = slotsOf(first_);
  const auto listLive = [&](const Member& member) {
    count = crowd_.rank(
        0, slotsOf(member),
        [&](I32 slot) { return loadWord(member.ledger.position(slot)) >= oldest_; },
        [&](I32 slot, Bool live, I32 rank) {
          when(live, [&] { store(member.ledger.order(rank), slot); });
        });
  };
  if (layout.keepsOrder) {
    eachMember(listLive);
  } else if (layout.ranks) {
    listLive(first_);
  }
  return count;
}

I32 TokenSet::indices() const { return first_.ledger.layout.ranks ? countLive() : slotsOf(first_); }

I32 TokenSet::position(I32 index) const {
  const I32 word = loadWord(first_.ledger.position(slotOf(first_, index)));
  return step_.layer.window > 0 ? select(word >= oldest_, word, I32(-1)) : word;
}

F32 TokenSet::signal(Signal kind, I32 index, I32 count) const {
  const I32 seen = step_.header.seen;
  if (kind == Signal::Age) return toFloat(seen - 1 - position(index));
  if (kind == Signal::Recency) return toFloat(index) / toFloat(max(count - 1, 1));
  if (kind == Signal::Prompt) return select(seen <= step_.policy.promptEnd, F32(1.0F), 0.0F);
  if (hasOneMember_) return loadFloat(first_.ledger.signal(kind, slotOf(first_, index)));
  Var<F32> joined = 0.0F;
  eachMember([&](const Member& member) {
    const F32 own = loadFloat(member.ledger.signal(kind, slotOf(member, index)));
    joined = kind == Signal::MaxAttention ? max(joined, own) : joined + own;
  });
  const bool averages = kind != Signal::Attention && kind != Signal::LastAttention &&
                        kind != Signal::MaxAttention && kind != Signal::Votes;
  return averages ? joined / toFloat(step_.policy.peerCount) : F32(joined);
}

F32 TokenSet::evaluate(I32 index, I32 count, const std::vector<F32>& largest) const {
  std::size_t normalized = 0;
  std::optional<F32> wanted;
  const auto expand = [&](mlir::Operation& op, mlir::ValueRange operands) -> mlir::Value {
    if (wanted) return op.getResult(0).getType().isF32() ? F32(0.0F).value : mlir::Value();
    if (auto read = mlir::dyn_cast<SignalOp>(op)) {
      return signal(static_cast<Signal>(read.getSignal()), index, count).value;
    }
    if (!mlir::isa<NormalizeOp>(op)) return expandRounding(op, operands, step_.layer.dtype, false);
    const F32 operand(operands[0]);
    if (normalized == largest.size()) return wanted.emplace(operand).value;
    const F32 divisor = largest[normalized++];
    return select(divisor > 0.0F, operand / divisor, F32(0.0F)).value;
  };
  const F32 priority = inlineRegion(*eviction_.priority, {}, expand)[0];
  return wanted.value_or(priority);
}

F32 TokenSet::pooled(I32 index, I32 end) const {
  const bool averages = eviction_.pooling == Eviction::Pooling::Average;
  const int reach = eviction_.poolSize / 2;
  const auto priority = [&](I32 at) { return loadFloat(first_.ledger.temporary(1, at)); };
  Var<F32> pool = averages ? F32(0.0F) : priority(index);
  loop(max(index - reach, 0), min(index + (reach + 1), end), 1,
       [&](I32 other) { pool = averages ? pool + priority(other) : max(pool, priority(other)); });
  const F32 result = averages ? pool / static_cast<float>(eviction_.poolSize) : F32(pool);
  return select(index < end, result, priority(index));
}

I32 TokenSet::beginOfRecent(I32 count, I32 recent) const {
  const I32 index = clamp(count - recent, 0, count - 1);
  return select(positionOf(position(index)) >= step_.header.seen - recent, index, count);
}

void TokenSet::forEachPriority(I32 count, I32 end,
                               llvm::function_ref<void(I32, I32, F32)> use) const {
  std::vector<F32> largest;
  const auto sweep = [&](I32 indices, int batch, llvm::function_ref<void(I32, I32, F32)> body) {
    crowd_.sweep(
        indices, batch,
        [&](I32 index) { return Words{position(index), bitsOf(evaluate(index, count, largest))}; },
        [&](I32 index, const Words& loaded) { body(index, loaded[0], fromBits(loaded[1])); });
  };
  for ([[maybe_unused]] const NormalizeOp op : eviction_.priority->getOps<NormalizeOp>()) {
    Var<F32> mine = 0.0F;
    sweep(count, 1, [&](I32 /*index*/, I32 position, F32 number) {
      mine = select((position >= 0) & (abs(number) > mine), abs(number), mine);
    });
    largest.push_back(fromBits(0 - crowd_.least(0 - bitsOf(mine))));
  }
  if (eviction_.pooling == Eviction::Pooling::None) {
    // A short policy for one head stream may run at every step, and is bound by its loads.
    constexpr int kShortPolicy = 8;
    const bool isShort = eviction_.priority->front().getOperations().size() <= kShortPolicy;
    sweep(end, hasOneMember_ && isShort ? 18 : 1, use);
    return;
  }
  Var<I32> beforeObserved = 0;
  sweep(count, 1, [&](I32 index, I32 position, F32 priority) {
    store(first_.ledger.temporary(1, index), priority);
    beforeObserved =
        beforeObserved +
        select(position < step_.header.seen - eviction_.observedQueries, I32(1), I32(0));
  });
  const I32 poolEnd = crowd_.sum(beforeObserved);
  step_.team.eachThread(count,
                        [&](I32 index) { use(index, position(index), pooled(index, poolEnd)); });
}

void TokenSet::evict(I32 index) const {
  eachMember([&](const Member& member) {
    const Address word = member.ledger.position(slotOf(member, index));
    store(word, evicted(loadWord(word)));
  });
}

void TokenSet::countEvicted(I32 count) const {
  syncBlock();
  when(step_.team.thread == 0, [&] {
    eachMember([&](const Member& member) {
      const Address holes = member.header + offsetof(kvx_abi_header, holes);
      store(holes, loadWord(holes) + count);
      store(member.header + offsetof(kvx_abi_header, settled), I32(kJustEvicted));
    });
  });
}

}  // namespace kvx::ir
