#include "runtime/planner.h"

#include <algorithm>

#include "runtime/arithmetic.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

// The search for the blocks' capacity stops within this fraction of it.
constexpr std::uint64_t kPrecisionDivisor = 1024;
// Starting each round on a new block wastes under one block a round, so rounds must be few.
constexpr std::uint32_t kBlocksPerAlignedRound = 16;

// What all of a sequence's streams have in common.
struct Profile {
  std::uint32_t sequence = 0;
  std::uint32_t tokens = 0;
  std::uint32_t tiles = 0;
  std::uint32_t flushItems = 0;  // that only flush
  std::uint32_t firstPage = 0;   // that any step sees
  PageRange pages;               // that pieces can be cut from
  std::uint64_t tailTokens = 0;  // that follow those pages, and go to the last piece
};

// A query tile of one stream, or one part of its flush.
struct Job {
  const Profile* profile;
  std::uint32_t head;
  std::uint32_t index;  // of the tile, or of the part
  bool attends;
  bool startsBlock;
  std::uint32_t pages;
  std::uint64_t tailCost;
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
    const std::uint32_t flushItems = tokens > kInlineFlushTokens ? flushParts(tokens) : 0;
    items += (tiles * std::max(geometry.splits, 1U) + flushItems) * layout.kvHeads;
    require(items <= kMaxItems, "plan: the step has more than ", kMaxItems,
            " pieces of work; set append_only, or give the tokens in several plans");
    const std::uint32_t middle = length + geometry.steps / 2 * tokens;
    const std::uint32_t end = layout.fullPages(middle);
    const std::uint32_t begin = std::min(layout.firstVisible(middle) / pageTokens, end);
    const std::uint32_t first = std::min(layout.firstVisible(length) / pageTokens, begin);
    profiles.push_back({sequence, tokens, static_cast<std::uint32_t>(tiles), flushItems, first,
                        PageRange{begin, end}, middle - end * pageTokens});
  }
  return profiles;
}

// Round r has tile r of every stream. Rounds are cut alike, so the tiles of one stream, which read
// the same pages, get different blocks and run at about the same time.
std::vector<Job> jobsOf(const ClassLayout& layout, std::span<const Profile> profiles,
                        const StepGeometry& geometry) {
  std::vector<const Profile*> active;
  std::uint32_t rounds = 0;
  for (const Profile& profile : profiles) {
    active.push_back(&profile);
    rounds = std::max(rounds, profile.tiles);
  }
  const bool aligned = rounds <= geometry.grid / kBlocksPerAlignedRound;

  std::vector<Job> jobs;
  for (std::uint32_t tile = 0; tile < rounds; ++tile) {
    std::erase_if(active, [&](const Profile* profile) { return profile->tiles <= tile; });
    bool startsBlock = aligned;
    for (const Profile* profile : active) {
      std::uint64_t ownTokens = std::min<std::uint64_t>(
          profile->tokens, divideUp(std::uint64_t{tile + 1} * geometry.queries, layout.headRatio));
      if (layout.abi.window) ownTokens = std::min<std::uint64_t>(ownTokens, layout.abi.window);
      const std::uint64_t tailCost = (profile->tailTokens + ownTokens) * layout.tokenBytes();
      for (std::uint32_t head = 0; head < layout.kvHeads; ++head) {
        jobs.push_back({profile, head, tile, true, startsBlock, profile->pages.size(), tailCost});
        startsBlock = false;
      }
    }
  }
  for (const Profile& profile : profiles) {
    for (std::uint32_t part = 0; part < profile.flushItems; ++part) {
      const std::uint64_t partTokens = profile.tokens / profile.flushItems;
      for (std::uint32_t head = 0; head < layout.kvHeads; ++head) {
        jobs.push_back({&profile, head, part, false, false, 0, partTokens * layout.tokenBytes()});
      }
    }
  }
  return jobs;
}

// Fills the blocks in turn up to `capacity`, calling `placed(job, pieces)` for each job. Returns
// whether the grid was enough.
template <typename Callback>
bool fill(std::span<const Job> jobs, std::uint64_t pageCost, std::uint32_t grid,
          std::uint64_t capacity, Callback placed) {
  std::uint32_t block = 0;
  std::uint64_t room = capacity;
  const auto nextBlock = [&] {
    room = capacity;
    return ++block < grid;
  };
  std::vector<Piece> pieces;
  for (const Job& job : jobs) {
    if (job.startsBlock && room < capacity && !nextBlock()) return false;
    pieces.clear();
    std::uint32_t left = job.pages;
    while (true) {
      const std::uint64_t rest = left * pageCost + job.tailCost;
      const std::uint64_t cost = rest + kPieceCost + (pieces.empty() ? 0 : kMergeCost);
      if (cost <= room) {
        room -= cost;
        break;
      }
      const std::uint64_t bytes =
          std::min(excess(room, kPieceCost + kMergeCost), excess(rest, kSmallestPiece));
      const auto pages =
          static_cast<std::uint32_t>(std::min<std::uint64_t>(bytes / pageCost, left));
      if (pages * pageCost >= kSmallestPiece && pieces.size() + 1 < kMaxPieces) {
        pieces.push_back({block, pages});
        left -= pages;
      } else if (room == capacity) {
        return false;
      }
      if (!nextBlock()) return false;
    }
    pieces.push_back({block, left});
    placed(job, pieces);
  }
  return true;
}

std::uint64_t smallestCapacity(std::span<const Job> jobs, std::uint64_t pageCost,
                               std::uint32_t grid) {
  const auto fits = [&](std::uint64_t capacity) {
    return fill(jobs, pageCost, grid, capacity, [](const Job&, std::span<const Piece>) {});
  };
  std::uint64_t total = 0;
  for (const Job& job : jobs) total += kPieceCost + job.pages * pageCost + job.tailCost;
  std::uint64_t low = std::max(total / grid, kPieceCost);
  std::uint64_t high = low;
  while (!fits(high)) {
    low = high;
    high *= 2;
  }
  while (high - low > high / kPrecisionDivisor) {
    const std::uint64_t middle = low + (high - low) / 2;
    (fits(middle) ? high : low) = middle;
  }
  return high;
}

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

void addItems(const Job& job, std::span<const Piece> pieces, std::uint32_t queries,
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
                    .finishers = profile.tiles + profile.flushItems};
  for (const Piece& piece : pieces) {
    item.page_end += piece.pages;
    if (item.piece + 1 == item.pieces) {
      item.page_end = KVX_ABI_TO_THE_END;
      if (job.index == 0 && profile.flushItems == 0) item.work |= KVX_ABI_ITEM_FLUSH;
    }
    items.push_back({piece.block, profile.sequence, item});
    item.page_begin = item.page_end;
    ++item.piece;
  }
}

}  // namespace

std::uint64_t queryTiles(const ClassLayout& layout, std::uint32_t tokens, std::uint32_t queries) {
  return divideUp(std::uint64_t{tokens} * layout.headRatio, queries);
}

std::vector<PlannedItem> planStep(const ClassLayout& layout, std::span<const SequenceWork> work,
                                  const StepGeometry& geometry) {
  const std::vector<Profile> profiles = profilesOf(layout, work, geometry);
  const std::vector<Job> jobs = jobsOf(layout, profiles, geometry);
  std::vector<PlannedItem> items;
  const auto place = [&](const Job& job, std::span<const Piece> pieces) {
    addItems(job, pieces, geometry.queries, items);
  };

  if (geometry.splits == 0) {
    const std::uint64_t pageCost = layout.abi.page_bytes;
    items.reserve(jobs.size() + geometry.grid);
    fill(jobs, pageCost, geometry.grid, smallestCapacity(jobs, pageCost, geometry.grid), place);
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

// Parts are of about one size, so they are simply dealt out. Neighbouring blocks then take the
// heads of the same tokens, and read whole rows of the tensors together.
std::vector<PlannedItem> planAppend(const ClassLayout& layout, std::span<const SequenceWork> work,
                                    std::uint32_t grid) {
  std::vector<PlannedItem> items;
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

}  // namespace kvx::runtime
