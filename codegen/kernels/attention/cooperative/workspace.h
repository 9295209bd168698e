// What attention on opaque matrices keeps in shared memory, as byte offsets from the start of the
// thread block's workspaces.
//
//   logits[query][token]   = keys[token][channel]   x queries[query][channel]
//   output[query][channel] = values[channel][token] x weights[query][token]
//
// Keys and values take turns in one buffer, as the A operand. The queries and the output stay in
// the subgroups' matrices, and pass through shared memory only at the start and at the end.
#pragma once

#include <array>

#include "abi/schedule.h"
#include "codegen/layout/page_layout.h"
#include "codegen/targets/target.h"

namespace kvx {

struct CooperativeWorkspace {
  CooperativeWorkspace(const LayerSpec& layer, const Target& target, const Schedule& schedule);

  std::array<bool, 2> keepsScalesApart{};  // see bare_levels.h
  // A coded number is the sum of so many in fp16, and so is a query. Each of a query's terms has a
  // column of its own.
  std::array<int, 2> terms{};
  int queryTerms;
  int lanesThatShare;  // that combine their numbers by shuffles, and then write one word

  int tokens = 0;                // in a sweep
  std::array<int, 2> columns{};  // of each product, in whole tiles
  std::array<int, 2> stride{};   // between the operands' rows
  std::array<int, 2> termBytes{};
  int weights = 0;
  int logits = 0, logitStride = 0;
  // `shares` holds this many arrays, with a word for every `lanesThatShare` threads. `flags` has a
  // word for each side.
  static constexpr int kShareArrays = 3;
  int shares = 0, shareBytes = 0, flags = 0;
  int bytes = 0;

 private:
  void place(const PageLayout& layout, const Schedule& schedule);
};

}  // namespace kvx
