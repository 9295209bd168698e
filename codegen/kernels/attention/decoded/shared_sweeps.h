// How a thread block that decodes pages into shared memory divides its warps, its registers and
// that memory. Offsets count from the start of the block's workspaces.
#pragma once

#include <array>

#include "abi/schedule.h"
#include "codegen/layout/page_layout.h"
#include "codegen/targets/target.h"

namespace kvx {

// The first warps are the producers, which decode. The others are the consumers, which attend.
inline constexpr int kProducerWarps = kWarpgroupWarps;
inline constexpr int kMostSets = 3;

struct SharedSweeps {
  SharedSweeps(const LayerSpec& layer, const Target& target, const Schedule& schedule);

  // Two for each set, and one for each stage.
  static int mbarriers(const Schedule& schedule) { return schedule.stages + 2 * kMostSets; }

  int consumers;
  int queryTiles;  // of 16, for each consumer
  int producerRegisters, consumerRegisters;

  int tokens = 0;      // in a sweep
  int pages = 0;       // that a sweep lies in
  int keyColumns = 0;  // its tokens, and any that hold offsets

  // A set holds one decoded sweep: its keys, its values, their gains and any scales of logits.
  int sets = 0, setBytes = 0;
  std::array<int, 2> operands{};
  int gains = 0, keyScales = 0;
  // The producers prepare a sweep's scales while they decode the sweep before it.
  std::array<int, 2> prepared{};
  int preparedBytes = 0;
  int stages = 0;
  // A consumer rotates in memory of its own, and parks there the terms of its queries that its
  // registers cannot hold.
  int heldTerms = 0;
  int own = 0, ownBytes = 0;
  int bytes = 0;

 private:
  void place(const LayerSpec& layer, const Schedule& schedule, int wantedTokens);
};

}  // namespace kvx
