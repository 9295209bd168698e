// Work lists cover every query, page and flush exactly once, and keep the blocks even.
#include "runtime/plan/planner.h"

#include <map>
#include <numeric>
#include <random>

#include "runtime/error.h"
#include "tests/runtime/expectations.h"

namespace kvx::runtime {
namespace {

using std::uint32_t;
using Items = std::vector<kvx_abi_item>;

ClassLayout standardLayout() {
  const kvx_abi_tensor keys{128, 4, 32, KVX_ABI_RESIDUAL_BLOCK, 128, 2560};
  const kvx_abi_tensor values{128, 4, 1, KVX_ABI_RESIDUAL_SLIDING, 128, 2560};
  return {.abi = {.q_heads = 32,
                  .kv_heads = 8,
                  .tensors = {keys, values},
                  .page_tokens = 32,
                  .page_bytes = 5120},
          .layers = 1,
          .kvHeads = 8};
}

void expectPiecesToCover(const Items& pieces, uint32_t firstPage) {
  ASSERT_FALSE(pieces.empty());
  EXPECT_LE(pieces.size(), kMostPiecesForOneBlock);
  EXPECT_LE(pieces.front().page_begin, firstPage);
  EXPECT_EQ(pieces.back().page_end, KVX_ABI_TO_THE_END);
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    EXPECT_EQ(pieces[i].piece, i);
    EXPECT_EQ(pieces[i].pieces, pieces.size());
    EXPECT_LE(pieces[i].page_begin, pieces[i].page_end);
    if (i > 0) EXPECT_EQ(pieces[i].page_begin, pieces[i - 1].page_end);
  }
}

// `queries` is 0 for an append.
void expectHeadCovered(const Items& items, const ClassLayout& layout, SequenceWork work,
                       uint32_t queries) {
  std::map<uint32_t, Items> tiles;
  std::map<uint32_t, int> flushes;
  uint32_t onlyFlush = 0;
  for (const kvx_abi_item& item : items) {
    if (item.work & KVX_ABI_ITEM_ATTEND) tiles[item.first_query].push_back(item);
    if (item.work & KVX_ABI_ITEM_FLUSH) ++flushes[item.flush_part];
    onlyFlush += item.work == KVX_ABI_ITEM_FLUSH;
  }
  uint32_t tileCount = 0;
  for (uint32_t query = 0; queries && query < work.tokens * layout.headRatio(); query += queries) {
    expectPiecesToCover(tiles[query], layout.firstVisible(work.length) / layout.abi.page_tokens);
    ++tileCount;
  }
  EXPECT_EQ(tiles.size(), tileCount);
  EXPECT_EQ(flushes.empty(), work.tokens == 0);
  for (const auto& [part, count] : flushes) {
    EXPECT_LT(part, flushes.size());
    EXPECT_EQ(count, 1);
  }
  for (const kvx_abi_item& item : items) {
    EXPECT_EQ(item.tokens, work.tokens);
    EXPECT_EQ(item.flush_parts, flushes.size());
    EXPECT_EQ(item.finishers, tileCount + onlyFlush);
  }
}

void expectCovered(const std::vector<PlannedItem>& planned, const ClassLayout& layout,
                   const std::vector<SequenceWork>& work, uint32_t grid, uint32_t queries) {
  std::vector<Items> streams(work.size() * layout.kvHeads);
  for (const auto& [block, sequence, item] : planned) {
    ASSERT_LT(block, grid);
    ASSERT_LT(item.kv_head, layout.kvHeads);
    streams.at(sequence * layout.kvHeads + item.kv_head).push_back(item);
  }
  for (std::size_t i = 0; i < streams.size(); ++i) {
    expectHeadCovered(streams[i], layout, work[i / layout.kvHeads], queries);
  }
}

TEST(Planner, RandomBatchesAreCoveredExactlyOnce) {
  for (uint32_t seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](uint32_t limit) -> uint32_t { return random() % limit; };
    ClassLayout layout = standardLayout();
    layout.kvHeads = 1 + below(4);
    layout.abi.q_heads = layout.abi.kv_heads * (1 + below(9));
    layout.abi.window = below(3) == 0 ? 1 + below(9000) : 0;
    std::vector<SequenceWork> work(below(8));
    for (SequenceWork& each : work) each = {below(2 << below(19)), below(below(9) ? 4 : 600)};
    const StepGeometry geometry{1 + below(600), 1 + below(8), 1 + below(200),
                                below(4) == 0 ? below(9) : 0};
    expectCovered(planStep(layout, work, geometry), layout, work, geometry.grid, geometry.queries);
    expectCovered(planAppend(layout, work, geometry.grid), layout, work, geometry.grid, 0);
  }
}

// What the busiest block costs, over what the average one does.
double imbalance(const std::vector<SequenceWork>& work, uint32_t blocksPerUnit) {
  const ClassLayout layout = standardLayout();
  const uint32_t grid = 132 * blocksPerUnit;
  const StepGeometry geometry{.grid = grid, .queries = 4, .costs = pieceCosts(blocksPerUnit)};
  std::vector<double> costs(grid);
  for (const auto& [block, sequence, item] : planStep(layout, work, geometry)) {
    const uint32_t length = work[sequence].length;
    const uint32_t full = layout.fullPages(length);
    costs[block] += geometry.costs.piece + (item.pieces > 1 ? kMergeCost : 0) +
                    (std::min(item.page_end, full) - item.page_begin) * layout.abi.page_bytes;
    if (item.page_end != KVX_ABI_TO_THE_END) continue;
    costs[block] +=
        geometry.costs.tail + (length - full * layout.abi.page_tokens) * layout.tokenBytes();
  }
  return std::ranges::max(costs) * grid / std::reduce(costs.begin(), costs.end());
}

std::vector<SequenceWork> raggedBatch() {
  std::vector<SequenceWork> ragged(32, {600, 1});
  for (const int index : {0, 7, 8, 31}) ragged[index].length = 60000;
  return ragged;
}

TEST(Planner, WorkIsSharedEvenlyWhateverTheLengths) {
  for (const uint32_t blocks : {1, 2}) {
    EXPECT_LT(imbalance(std::vector<SequenceWork>(32, {8192, 1}), blocks), 1.1);
    EXPECT_LT(imbalance(std::vector<SequenceWork>(37, {8192, 1}), blocks), 1.1);
    EXPECT_LT(imbalance({{131072, 1}}, blocks), 1.1);
    EXPECT_LT(imbalance(raggedBatch(), blocks), 1.1);
  }
}

TEST(Planner, ADearerPieceKeepsStreamsWhole) {
  const std::vector<SequenceWork> work(32, {32768, 1});
  const auto pieces = [&](uint32_t blocksPerUnit) {
    return planStep(standardLayout(), work,
                    {.grid = 264, .queries = 4, .costs = pieceCosts(blocksPerUnit)})
        .size();
  };
  EXPECT_EQ(pieces(2), 256);
  EXPECT_GT(pieces(8), 256);
}

TEST(Planner, NoBlockHasTwoTailsWhileAnotherHasNone) {
  std::vector<int> tails(264);
  for (const auto& [block, sequence, item] : planStep(standardLayout(), raggedBatch(), {264, 4})) {
    tails[block] += item.page_end == KVX_ABI_TO_THE_END;
  }
  EXPECT_EQ(std::ranges::max(tails), 1);
}

TEST(Planner, TheTilesOfAStreamGoToNeighbouringBlocks) {
  const std::vector<SequenceWork> work(32, {8192, 2});
  for (const auto& [block, sequence, item] : planStep(standardLayout(), work, {256, 4})) {
    EXPECT_EQ(block, ((sequence * 8 + item.kv_head) * 2 + item.first_query / 4) % 256);
  }
}

TEST(Planner, AShortStreamIsNotCutUp) {
  const std::vector<SequenceWork> work{{200, 1}};
  EXPECT_EQ(planStep(standardLayout(), work, {264, 4}).size(), standardLayout().kvHeads);
}

TEST(Planner, AStepOfTooManyItemsIsRefusedBeforeAnyIsMade) {
  const std::vector<SequenceWork> work{{0, 1 << 29}};
  EXPECT_TRUE(refused(guarded([&] { planStep(standardLayout(), work, {264, 4}); }), "append_only"));
}

TEST(Planner, OneLongHeadFillsTheGridIfItsMergeIsShared) {
  ClassLayout layout = standardLayout();
  layout.kvHeads = 1;
  const std::vector<SequenceWork> work{{1 << 20, 1}};
  EXPECT_EQ(planStep(layout, work, {.grid = 264, .queries = 4}).size(), kMostPiecesForOneBlock);
  // The balance is not exact, and may leave a thread block idle.
  EXPECT_GE(
      planStep(layout, work, {.grid = 264, .queries = 4, .mostPieces = KVX_ABI_MOST_PIECES}).size(),
      263);
}

}  // namespace
}  // namespace kvx::runtime
