#include "runtime/plan/planner.h"

#include <algorithm>
#include <functional>
#include <ranges>

#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

// The search for the thread blocks' capacity stops within this fraction of it.
constexpr std::uint64_t kPrecisionDivisor = 1024;

// What all of a sequence's head streams have in common.
struct Profile {
  std::uint32_t sequence = 0;
  std::uint32_t tokens = 0;
  std::uint32_t tiles = 0;
  std::uint32_t flushItems = 0;  // that only flush
  std::uint32_t firstPage = 0;   // that any step sees
  PageRange pages;               // that pieces can be cut from
  std::uint64_t headTokens = 0;  // that come before those pages, and go to the first piece
  std::uint64_t tailTokens = 0;  // the others, which go to the last piece
};

// A query tile of one head stream, or one part of its flush.
struct Job {
  const Profile* profile;
  std::uint32_t head;
  std::uint32_t index;  // of the tile, or of the part
  bool attends;
  std::uint32_t pages;
  std::uint64_t headCost, tailCost;
};

struct Piece {
  std::uint32_t block;
  std::uint32_t pages;
};

std::uint32_t flushParts(std::uint32_t tokens) { return divideUp(tokens, kFlushPartTokens); }

std::vector<Profile> profilesOf(const ClassLayout& layout, std::span<const SequenceWork> work,
                                const StepGeometry& geometry) {
  const std::uint32_t pageTokens = layout.abi.page_tokens;
  std::vector<Profile> profiles;
  std::uint64_t items = 0;
  for (std::uint32_t sequence = 0; sequence < work.size(); ++sequence) {
    const auto [length, tokens] = work[sequence];
    if (tokens == 0) continue;
    const std::uint64_t tiles = queryTiles(layout, tokens, geometry.queries);
    const std::uint32_t flushItems =
        tokens > kInlineFlushTokens && !layout.policy ? flushParts(tokens) : 0;
    items += (tiles * std::max(geometry.splits, 1U) + flushItems) * layout.kvHeads;
    require(items <= kMaxItems, "plan: the step has more than ", kMaxItems,
            " pieces of work; set append_only, or give the tokens in several plans");
    // A policy's estimates are already those of the middle step.
    const std::uint32_t middle = length + (layout.policy ? 0 : geometry.steps / 2 * tokens);
    const std::uint32_t end = layout.fullPages(middle);
    // Pages with exact first slots are not read as whole pages.
    const std::uint32_t mixed = divideUp(layout.abi.exact_first, pageTokens);
    const auto firstPageAt = [&](std::uint32_t tokensSoFar) {
      return std::min(std::max(layout.firstVisible(tokensSoFar) / pageTokens, mixed), end);
    };
    const std::uint32_t begin = layout.policy ? 0 : firstPageAt(middle);
    const std::uint32_t first = std::min(firstPageAt(length), begin);
    const std::uint32_t head = layout.abi.window ? 0 : std::min(mixed, end) * pageTokens;
    profiles.push_back({sequence, tokens, static_cast<std::uint32_t>(tiles), flushItems, first,
                        PageRange{begin, end}, head,
                        middle - excess(end, mixed) * pageTokens - head});
  }
  return profiles;
}

std::vector<Job> jobsOf(const ClassLayout& layout, std::span<const Profile> profiles,
                        const StepGeometry& geometry) {
  const std::uint32_t queries = geometry.queries;
  std::vector<Job> jobs;
  jobs.reserve(profiles.size() * layout.kvHeads);
  for (const Profile& profile : profiles) {
    for (std::uint32_t head = 0; head < layout.kvHeads; ++head) {
      for (std::uint32_t tile = 0; tile < profile.tiles; ++tile) {
        // A short step's tiles count as equal, so that they are dealt together and share pages in
        // L2.
        std::uint64_t ownTokens = std::min<std::uint64_t>(
            profile.tokens, roundUp(divideUp(std::uint64_t{tile + 1} * queries, layout.headRatio()),
                                    kInlineFlushTokens));
        if (layout.abi.window) ownTokens = std::min<std::uint64_t>(ownTokens, layout.abi.window);
        jobs.push_back(
            {&profile, head, tile, true, profile.pages.size(),
             profile.headTokens * layout.tokenBytes(),
             geometry.costs.tail + (profile.tailTokens + ownTokens) * layout.tokenBytes()});
      }
      for (std::uint32_t part = 0; part < profile.flushItems; ++part) {
        const std::uint64_t partTokens = profile.tokens / profile.flushItems;
        jobs.push_back({&profile, head, part, false, 0, 0, partTokens * layout.tokenBytes()});
      }
    }
  }
  return jobs;
}

// A job's tail waits on memory more than it reads, so a thread block should have few tails. Whole
// jobs are dealt first, which spreads the tails. Then thread blocks above a common capacity shed
// the leading pages of their largest job to those below it.
class Balancer {
 public:
  Balancer(std::vector<Job> jobs, std::uint64_t pageCost, const StepGeometry& geometry)
      : jobs_(std::move(jobs)),
        pageCost_(pageCost),
        pieceCost_(geometry.costs.piece),
        mostPieces_(geometry.mostPieces),
        blocks_(geometry.grid),
        poured_(geometry.grid) {
    deal();
    pour(smallestCapacity());
  }

  // Calls `visit(job, pieces)`, with the longest job first.
  template <typename Visitor>
  void forEachJob(Visitor visit) const {
    std::vector<Piece> pieces;
    for (std::size_t job = 0; job < jobs_.size(); ++job) {
      const std::uint32_t block = blockOfJob_[job];
      std::uint32_t left = jobs_[job].pages;
      pieces.clear();
      if (poured_[block].job == &jobs_[job]) pieces = poured_[block].pieces;
      for (const Piece& piece : pieces) left -= piece.pages;
      pieces.push_back({block, left});
      visit(jobs_[job], pieces);
    }
  }

 private:
  struct Dealt {
    std::uint64_t load = 0;
    std::uint32_t block = 0;
    const Job* largest = nullptr;  // in pages
    bool operator>(const Dealt& other) const {
      return std::pair(load, block) > std::pair(other.load, other.block);
    }
  };

  struct Poured {
    const Job* job = nullptr;
    std::vector<Piece> pieces;
  };

  [[nodiscard]] std::uint64_t costOf(const Job& job) const {
    return pieceCost_ + job.headCost + job.pages * pageCost_ + job.tailCost;
  }

  // Gives each job, longest first, to the least loaded thread block.
  void deal() {
    std::ranges::stable_sort(jobs_, std::greater(), [&](const Job& job) { return costOf(job); });
    for (std::uint32_t block = 0; block < blocks_.size(); ++block) blocks_[block].block = block;
    blockOfJob_.reserve(jobs_.size());
    for (const Job& job : jobs_) {
      std::ranges::pop_heap(blocks_, std::greater());
      Dealt& least = blocks_.back();
      least.load += costOf(job);
      if (!least.largest || job.pages > least.largest->pages) least.largest = &job;
      blockOfJob_.push_back(least.block);
      std::ranges::push_heap(blocks_, std::greater());
    }
    std::ranges::sort(blocks_, [](const Dealt& a, const Dealt& b) { return b > a; });
  }

  // Returns whether the pages above `capacity` found room. Tails stay, however far above it they
  // reach, so that a long tail does not keep the other thread blocks from sharing the pages evenly.
  bool pour(std::uint64_t capacity) {
    const std::uint64_t overhead = pieceCost_ + kMergeCost;
    const std::uint64_t fewestPages = divideUp(kSmallestPiece, pageCost_);
    auto taker = blocks_.begin();
    std::uint64_t room = excess(capacity, taker->load);
    for (const Dealt& giver : std::views::reverse(blocks_)) {
      auto& [job, pieces] = poured_[giver.block];
      job = giver.largest;
      pieces.clear();
      if (giver.load <= capacity || job->pages < fewestPages) continue;
      const std::uint64_t surplus =
          divideUp(excess(giver.load + kMergeCost - job->headCost, capacity), pageCost_);
      std::uint64_t left = std::clamp<std::uint64_t>(surplus, fewestPages, job->pages);
      while (left > 0) {
        if (excess(room, overhead) / pageCost_ < fewestPages) {
          if (++taker == blocks_.end()) return false;
          room = excess(capacity, taker->load);
          continue;
        }
        if (pieces.size() + 1 == mostPieces_) return false;
        room = excess(room, overhead + (pieces.empty() ? job->headCost : 0));
        const std::uint64_t pages = std::min(room / pageCost_, left);
        pieces.push_back({taker->block, static_cast<std::uint32_t>(pages)});
        room -= pages * pageCost_;
        left -= pages;
      }
    }
    return true;
  }

  std::uint64_t smallestCapacity() {
    std::uint64_t low = blocks_.front().load;
    std::uint64_t high = blocks_.back().load;
    while (high > pieceCost_ && high - low > high / kPrecisionDivisor) {
      const std::uint64_t middle = low + (high - low) / 2;
      (pour(middle) ? high : low) = middle;
    }
    return high;
  }

  std::vector<Job> jobs_;
  std::uint64_t pageCost_, pieceCost_;
  std::uint32_t mostPieces_;
  std::vector<std::uint32_t> blockOfJob_;
  std::vector<Dealt> blocks_;   // once dealt, the least loaded first
  std::vector<Poured> poured_;  // by the thread block that sheds
};

kvx_abi_item flushItem(std::uint32_t head, std::uint32_t tokens, std::uint32_t part,
                       std::uint32_t parts, std::uint32_t tiles) {
  return {.work = KVX_ABI_ITEM_FLUSH,
          .kv_head = head,
          .tokens = tokens,
          .pieces = 1,
          .flush_part = part,
          .flush_parts = parts,
          .finishers = tiles + parts};
}

void addItems(const Job& job, std::span<const Piece> pieces, std::uint32_t queries, bool flushes,
              std::vector<PlannedItem>& items) {
  const Profile& profile = *job.profile;
  if (!job.attends) {
    items.push_back(
        {pieces[0].block, profile.sequence,
         flushItem(job.head, profile.tokens, job.index, profile.flushItems, profile.tiles)});
    return;
  }
  kvx_abi_item item{.work = KVX_ABI_ITEM_ATTEND,
                    .kv_head = job.head,
                    .tokens = profile.tokens,
                    .first_query = job.index * queries,
                    .page_begin = profile.firstPage,
                    .page_end = profile.pages.begin,
                    .pieces = static_cast<std::uint32_t>(pieces.size()),
                    .flush_parts = std::max(profile.flushItems, 1U),
                    .finishers = profile.tiles + profile.flushItems,
                    .expected_pages = std::max(profile.pages.end, 1U)};
  for (const Piece& piece : pieces) {
    item.page_end += piece.pages;
    if (item.piece + 1 == item.pieces) {
      item.page_end = KVX_ABI_TO_THE_END;
      if (flushes && job.index == 0 && profile.flushItems == 0) item.work |= KVX_ABI_ITEM_FLUSH;
    }
    items.push_back({piece.block, profile.sequence, item});
    item.page_begin = item.page_end;
    ++item.piece;
  }
}

// Makes `pieces(work)` items for each head stream, and deals them to the thread blocks in turn.
template <typename Pieces>
std::vector<PlannedItem> dealHeadStreams(const ClassLayout& layout,
                                         std::span<const SequenceWork> work, std::uint32_t grid,
                                         Pieces pieces) {
  std::vector<PlannedItem> items;
  items.reserve(work.size() * layout.kvHeads);
  for (std::uint32_t sequence = 0; sequence < work.size(); ++sequence) {
    if (work[sequence].tokens == 0) continue;
    kvx_abi_item item{.work = KVX_ABI_ITEM_ATTEND,
                      .tokens = work[sequence].tokens,
                      .pieces = pieces(work[sequence])};
    for (item.kv_head = 0; item.kv_head < layout.kvHeads; ++item.kv_head) {
      for (item.piece = 0; item.piece < item.pieces; ++item.piece) {
        items.push_back({static_cast<std::uint32_t>(items.size() % grid), sequence, item});
      }
    }
  }
  return items;
}

}  // namespace

std::uint64_t queryTiles(const ClassLayout& layout, std::uint32_t tokens, std::uint32_t queries) {
  return divideUp(std::uint64_t{tokens} * layout.headRatio(), queries);
}

std::vector<PlannedItem> planStep(const ClassLayout& layout, std::span<const SequenceWork> work,
                                  const StepGeometry& geometry) {
  const std::vector<Profile> profiles = profilesOf(layout, work, geometry);
  std::vector<Job> jobs = jobsOf(layout, profiles, geometry);
  std::vector<PlannedItem> items;
  const auto place = [&](const Job& job, std::span<const Piece> pieces) {
    addItems(job, pieces, geometry.queries, !layout.policy, items);
  };

  if (geometry.splits == 0) {
    items.reserve(jobs.size() + 2 * std::size_t{geometry.grid});
    Balancer(std::move(jobs), std::max(layout.abi.page_bytes, geometry.pageWork), geometry)
        .forEachJob(place);
    return items;
  }
  std::uint32_t dealt = 0;
  std::vector<Piece> pieces;
  for (const Job& job : jobs) {
    pieces.resize(job.attends ? geometry.splits : 1);
    std::uint32_t left = job.pages;
    for (std::uint32_t i = 0; i < pieces.size(); ++i) {
      pieces[i] = {dealt++ % geometry.grid, divideUp(left, pieces.size() - i)};
      left -= pieces[i].pages;
    }
    place(job, pieces);
  }
  return items;
}

// Parts are of about one size, so they are simply dealt out. Neighbouring thread blocks then take
// the heads of the same tokens, and read whole rows of the tensors together.
std::vector<PlannedItem> planAppend(const ClassLayout& layout, std::span<const SequenceWork> work,
                                    std::uint32_t grid) {
  std::vector<PlannedItem> items;
  items.reserve(work.size() * layout.kvHeads);
  for (std::uint32_t sequence = 0; sequence < work.size(); ++sequence) {
    const std::uint32_t tokens = work[sequence].tokens;
    const std::uint32_t parts = flushParts(tokens);
    require(items.size() + std::uint64_t{parts} * layout.kvHeads <= kMaxItems,
            "plan: the append has more than ", kMaxItems, " pieces of work");
    for (std::uint32_t part = 0; part < parts; ++part) {
      for (std::uint32_t head = 0; head < layout.kvHeads; ++head) {
        items.push_back({static_cast<std::uint32_t>(items.size() % grid), sequence,
                         flushItem(head, tokens, part, parts, 0)});
      }
    }
  }
  return items;
}

std::vector<PlannedItem> planScores(const ClassLayout& layout, std::span<const SequenceWork> work,
                                    std::uint32_t grid, std::uint32_t tileRows) {
  // A step of one token is nearly always scored as it attends.
  const auto costOf = [](SequenceWork each) {
    return each.tokens > 1 ? each.tokens * (each.length + each.tokens / 2.0) : 0;
  };
  double total = 0;
  std::uint64_t headStreams = 0;
  for (const SequenceWork each : work) {
    total += costOf(each) * layout.kvHeads;
    if (each.tokens > 1) headStreams += layout.kvHeads;
  }
  // With many head streams, one piece for each thread block is too coarse to come out even.
  constexpr std::uint32_t kRounds = 4;
  const double items = headStreams * kRounds <= grid ? grid : grid * kRounds;
  return dealHeadStreams(layout, work, grid, [&](SequenceWork each) -> std::uint32_t {
    if (each.tokens == 1) return 1;
    return std::clamp<double>(items * costOf(each) / total, 1,
                              divideUp(each.length + each.tokens, tileRows));
  });
}

std::vector<PlannedItem> planEviction(const ClassLayout& layout, std::span<const SequenceWork> work,
                                      std::uint32_t grid) {
  return dealHeadStreams(layout, work, grid, [](SequenceWork) { return 1U; });
}

}  // namespace kvx::runtime
