// Divides a thread block's threads evenly among a tile's queries, for the work between products.
#pragma once

#include "codegen/kernels/attention/cooperative/workspace.h"
#include "codegen/kernels/team.h"

namespace kvx::ir {

class QueryThreads {
 public:
  QueryThreads(const Team& team, int queries, const CooperativeWorkspace& workspace, Address start);

  // The query's threads take turns at `count` things. Past the end, a thread repeats the last.
  struct Turn {
    I32 index;
    Bool exists;
  };
  [[nodiscard]] std::vector<Turn> turns(int count) const;

  // Every thread shares a number. After a barrier, any thread can have the total of its query's, or
  // of the whole thread block's. The total is a sum for kAddends, and otherwise the largest.
  enum Share : std::uint8_t { kAddends, kMagnitudes, kLogits };
  void share(Share kind, F32 number) const;
  [[nodiscard]] F32 ofQuery(Share kind) const { return total(kind, query * perQuery, perQuery); }
  [[nodiscard]] F32 ofBlock(Share kind) const { return total(kind, 0, team_.threads); }

  const int queries, perQuery;
  const I32 query, rank;

 private:
  [[nodiscard]] F32 total(Share kind, I32 firstThread, int threads) const;
  [[nodiscard]] Address shareOf(Share kind, I32 thread) const;

  const Team& team_;
  Address shares_;
  int arrayBytes_, together_;
};

}  // namespace kvx::ir
