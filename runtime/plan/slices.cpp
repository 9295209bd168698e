#include "runtime/plan/slices.h"

#include <algorithm>
#include <cmath>

namespace kvx::runtime {
namespace {

// What quantizing a value costs, or ranking and moving it.
constexpr double kWorkPerStoredValue = 16;
constexpr double kItemsPerUnit = 4;
constexpr double kMostPartialBytes = 64 << 20;
constexpr double kMostScoreItems = 1 << 18;
// A slice's items lie in one allocation, which this keeps within 1 MiB.
constexpr std::uint32_t kMostItemsInSlice = 8192;

}  // namespace

Slicer::Slicer(const ClassLayout& layout, std::span<const SequenceWork> work,
               const DeviceProperties& device)
    : layout_(layout),
      work_(work),
      isBounded_(
          device.maxLaunchWork != UINT64_MAX &&
          std::ranges::any_of(work, [](auto each) { return each.tokens > kLongestDecodeStep; })),
      channels_(layout.abi.tensors[KVX_ABI_KEYS].dim + layout.abi.tensors[KVX_ABI_VALUES].dim),
      launchWork_(static_cast<double>(device.maxLaunchWork)),
      itemWork_(launchWork_ / device.computeUnits / kItemsPerUnit),
      mostItems_(std::min(kMostItemsInSlice, device.maxBlocks)) {}

double Slicer::visibleTokens(double length) const {
  return layout_.abi.window ? std::min<double>(length, layout_.abi.window) : length;
}

double Slicer::scoringWork(SequenceWork sequence) const {
  const kvx_abi_policy& policy = *layout_.policy;
  const bool seesAll = policy.observed_queries == 0 || policy.when == KVX_ABI_ALWAYS;
  const double observed =
      seesAll ? sequence.tokens : std::min(sequence.tokens, policy.observed_queries);
  return observed * layout_.headRatio() * visibleTokens(sequence.length + sequence.tokens) *
         layout_.abi.tensors[KVX_ABI_KEYS].dim;
}

std::vector<PlannedItem> Slicer::planStep(StepGeometry geometry, std::uint32_t partialBytes) const {
  if (isBounded_ && geometry.splits == 0) {
    double tiles = 0;
    double longest = 0;
    for (const auto [length, tokens] : work_) {
      if (tokens == 0) continue;
      tiles += static_cast<double>(queryTiles(layout_, tokens, geometry.queries) * layout_.kvHeads);
      longest = std::max(longest, visibleTokens(length));
    }
    const double wanted = std::ceil(longest * geometry.queries * channels_ / itemWork_);
    const double affordable = kMostPartialBytes / (tiles * std::max(partialBytes, 1U));
    const auto splits =
        static_cast<std::uint32_t>(std::min({wanted, affordable, 1.0 * geometry.mostPieces}));
    if (splits > 1) geometry.splits = splits;
  }
  return runtime::planStep(layout_, work_, geometry);
}

std::vector<PlannedItem> Slicer::planScores(std::uint32_t grid, std::uint32_t tileRows) const {
  double total = 0;
  for (const SequenceWork sequence : work_) total += scoringWork(sequence) * layout_.kvHeads;
  const double wanted = isBounded_ ? std::min(total / itemWork_, kMostScoreItems) : 0;
  std::vector<PlannedItem> items = runtime::planScores(
      layout_, work_, std::max(grid, static_cast<std::uint32_t>(wanted)), tileRows);
  for (PlannedItem& planned : items) planned.block %= grid;
  return items;
}

double Slicer::workOf(const PlannedItem& planned, const kvx_abi_kernel& kernel) const {
  const auto [length, tokens] = work_[planned.sequence];
  const kvx_abi_item& item = planned.item;
  if (kernel.role == KVX_ABI_SCORE) return scoringWork({length, tokens}) / item.pieces;
  if (kernel.role == KVX_ABI_EVICT) return kWorkPerStoredValue * (length + tokens) * channels_;
  double work = 0;
  if ((item.work & KVX_ABI_ITEM_FLUSH) != 0) {
    work += kWorkPerStoredValue * tokens / item.flush_parts * channels_;
  }
  if ((item.work & KVX_ABI_ITEM_ATTEND) != 0) {
    const std::uint32_t own =
        std::min(tokens, (item.first_query + kernel.queries) / layout_.headRatio());
    const double pageTokens = layout_.abi.page_tokens;
    const double end =
        item.page_end == KVX_ABI_TO_THE_END ? length + own : item.page_end * pageTokens;
    work += visibleTokens(std::max(end - item.page_begin * pageTokens, 1.0)) * kernel.queries *
            channels_;
  }
  return work;
}

std::vector<std::uint32_t> Slicer::cut(std::span<const PlannedItem> items,
                                       const kvx_abi_kernel& kernel) const {
  if (!isBounded_) return {};
  std::vector<std::uint32_t> slices;
  double total = 0;
  double inSlice = 0;
  for (const PlannedItem& planned : items) {
    const double work = workOf(planned, kernel);
    if (slices.empty() || inSlice + work > launchWork_ || slices.back() == mostItems_) {
      slices.push_back(0);
      inSlice = 0;
    }
    ++slices.back();
    inSlice += work;
    total += work;
  }
  if (total <= launchWork_) slices.clear();
  return slices;
}

}  // namespace kvx::runtime
