// Divides a step's work among the thread blocks of a grid. It knows lengths, and no addresses.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "abi/class_layout.h"

namespace kvx::runtime {

// The overheads of a piece, which is one split of a query tile's pages. Each is given as the bytes
// that could be read in the same time.
struct PieceCosts {
  std::uint64_t piece;  // for loading its queries, filling its pipeline and reducing its warps
  std::uint64_t tail;   // added for a tile's last piece, which waits on the rings and the flush
};

// As measured on Hopper. The fewer thread blocks share a compute unit, the more bytes a wait costs
// each of them.
constexpr PieceCosts pieceCosts(std::uint32_t blocksPerUnit) {
  if (blocksPerUnit == 1) return {240 << 10, 224 << 10};
  return blocksPerUnit <= 3 ? PieceCosts{240 << 10, 160 << 10} : PieceCosts{80 << 10, 96 << 10};
}

// An added cost for each piece of a query tile that has several.
inline constexpr std::uint64_t kMergeCost = 16 << 10;
inline constexpr std::uint64_t kSmallestPiece = 40 << 10;
// Of a query tile whose pieces one thread block must merge alone.
inline constexpr std::uint32_t kMostPiecesForOneBlock = 64;
// A step of more tokens than this has items that only flush, each about kFlushPartTokens.
inline constexpr std::uint32_t kInlineFlushTokens = 64;
inline constexpr std::uint32_t kFlushPartTokens = 256;
inline constexpr std::uint64_t kMaxItems = 1 << 24;
// Speculative decoding gives a step a few tokens; more are a prompt.
inline constexpr std::uint32_t kLongestDecodeStep = 16;

struct SequenceWork {
  std::uint32_t length = 0;  // before the first step
  std::uint32_t tokens = 0;  // in each step; 0 gets no items
};

struct StepGeometry {
  std::uint32_t grid = 1;
  std::uint32_t queries = 1;  // in a query tile
  std::uint32_t steps = 1;    // the balance is struck for the middle one
  std::uint32_t splits = 0;   // 0: balance the thread blocks
  PieceCosts costs = pieceCosts(1);
  std::uint32_t pageWork = 0;  // kvx_abi_kernel::page_work
  std::uint32_t mostPieces = kMostPiecesForOneBlock;
};

// A thread block runs its items in the order listed, and the pieces of a tile follow one another.
struct PlannedItem {
  std::uint32_t block = 0;
  std::uint32_t sequence = 0;
  kvx_abi_item item{};  // without addresses, and what else belongs to the sequence
};

std::uint64_t queryTiles(const ClassLayout& layout, std::uint32_t tokens, std::uint32_t queries);

// Under a policy the lengths are estimates of the slots, and the items only attend.
std::vector<PlannedItem> planStep(const ClassLayout& layout, std::span<const SequenceWork> work,
                                  const StepGeometry& geometry);
std::vector<PlannedItem> planAppend(const ClassLayout& layout, std::span<const SequenceWork> work,
                                    std::uint32_t grid);
// Divides each head stream's tiles of `tileRows` slots among pieces. A head stream gets pieces in
// proportion to its queries times its slots.
std::vector<PlannedItem> planScores(const ClassLayout& layout, std::span<const SequenceWork> work,
                                    std::uint32_t grid, std::uint32_t tileRows);
// One item for each head stream.
std::vector<PlannedItem> planEviction(const ClassLayout& layout, std::span<const SequenceWork> work,
                                      std::uint32_t grid);

}  // namespace kvx::runtime
