// The tokens among which a policy chooses, and their priorities. A set is one head stream's tokens,
// or those that several head streams, its members, all hold.
#pragma once

#include "codegen/kernels/crowd.h"
#include "codegen/kernels/source/own_cache.h"

namespace kvx::ir {

struct Member {
  Address header;
  Ledger ledger;
};

// Tokens have indices in the order of their positions. Unless the policy needs their ranks, these
// are the slots, and some are not live.
class TokenSet {
 public:
  // `header` is that of the step's own head stream. `index` counts the sets under a shared budget.
  TokenSet(const Step& step, const Crowd& crowd, Address header, I32 index);

  [[nodiscard]] I32 countLive() const;
  // Gives the tokens their indices, and returns how many there are. Call it before using an index.
  [[nodiscard]] I32 number() const;
  // The same number, until some are evicted.
  [[nodiscard]] I32 indices() const;
  // Negative if the token is not live.
  [[nodiscard]] I32 position(I32 index) const;
  // The tokens from this index on are among the `recent` newest. Some before it may be too.
  [[nodiscard]] I32 beginOfRecent(I32 count, I32 recent) const;
  // It may leave out the indices from `end` on.
  void forEachPriority(I32 count, I32 end,
                       llvm::function_ref<void(I32 index, I32 position, F32 priority)> use) const;
  // Scratch that `forEachPriority` leaves alone.
  [[nodiscard]] Address key(I32 index) const { return first_.ledger.temporary(0, index); }

  void evict(I32 index) const;
  // Adds `count` to each member's holes. The whole thread block must call this.
  void countEvicted(I32 count) const;

 private:
  [[nodiscard]] Member member(I32 index) const;
  void eachMember(llvm::function_ref<void(const Member&)> body) const;
  [[nodiscard]] I32 slotOf(const Member& member, I32 index) const;
  [[nodiscard]] F32 signal(Signal kind, I32 index, I32 count) const;
  // The token's priority, or else the operand of the first kvx.normalize that has no entry in
  // `largest`.
  [[nodiscard]] F32 evaluate(I32 index, I32 count, const std::vector<F32>& largest) const;
  [[nodiscard]] F32 pooled(I32 index, I32 end) const;

  const Step& step_;
  const Eviction& eviction_;
  const Crowd& crowd_;
  Address header_;
  bool hasOneMember_;
  Member first_;
  I32 oldest_;
};

}  // namespace kvx::ir
