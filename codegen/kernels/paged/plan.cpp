// The kernel that turns a batch's lengths into a work list, so that the host never reads them.
//
// A write's jobs are dealt to the thread blocks in turn, which spreads a request's flush widely.
//
// Attention's jobs are laid end to end on a line, each taking a stretch of it, and thread block b
// gets what lies between b * capacity and (b + 1) * capacity. A job's pages come first in its
// stretch:
//
//   |-- too few pages --|======== it can be cut here ========|-- the rest of its tail --|
//
// A boundary that falls elsewhere moves to the nearer end of the job. So a job's pieces follow from
// arithmetic alone, and every job is planned by a thread of its own.
//
// Stretches in proportion to cost balance any batch, but give nearly every thread block a piece
// more. Equal stretches cut no job needlessly, and serve where they are estimated to be faster.
#include "codegen/kernels/crowd.h"
#include "codegen/kernels/kernels.h"
#include "codegen/kernels/paged/arguments.h"
#include "codegen/kernels/paged/paged_kernels.h"
#include "codegen/kernels/source/engine_pool.h"
#include "codegen/kernels/visibility.h"

namespace kvx {
namespace ir {
namespace {

constexpr int kLineLength = 1 << 29;  // which leaves room to round every stretch up

// What all of a request's jobs have in common.
struct Request {
  I32 firstRow, tokens, newLength;
  I32 tiles;  // or parts; 0 if the request is left out
  I32 firstPage, pages;
  F32 pagesCost, tailCost;

  [[nodiscard]] F32 cost() const { return pagesCost + tailCost; }
};

struct Line {
  Bool byCost;
  F32 perByte;  // if so
  I32 stretch;  // if not
  I32 capacity;
};

struct Job {
  Request request;
  I32 requestIndex, head, tile;
  I32 start;                  // on the line
  F32 pagesPerStep;           // along it
  I32 firstBlock, lastBlock;  // with a piece each, as have those between them
};

using Abi = kvx_abi_item;

struct ItemWords {
  void set(std::size_t offset, I32 value) { words[offset / 4] = value; }
  void setAddress(std::size_t offset, I64 value) {
    set(offset, lowWord(value));
    set(offset + 4, highWord(value));
  }

  Words words = Words(kItemBytes / 4, I32(0));
};

class Planner {
 public:
  Planner(const LayerSpec& layer, const Team& team)
      : layer_(layer),
        layout_(layer),
        unit_(describeLayer(layer)),
        team_(team),
        crowd_(team, Address::shared(0)) {}

  void plan() {
    clear();
    const I32 allJobs = sumBefore(kJobsBefore, [&](const Request& each) { return jobsOf(each); });
    const I32 jobs = min(allJobs, arguments_.mostJobs);
    when(attends(), [&] { planAttention(allJobs, jobs); }, [&] { planWrites(jobs); });
  }

 private:
  void planWrites(I32 jobs) const {
    team_.eachThread(jobs, [&](I32 index) {
      const I32 requestIndex = requestOfJob(index);
      const Request request = requestAt(requestIndex);
      const I32 inRequest = index - loadWord(prefix(kJobsBefore, requestIndex));
      ItemWords job =
          itemOf(request, requestIndex, inRequest / request.tiles, inRequest % request.tiles);
      const I32 next = index + arguments_.grid;
      job.setAddress(offsetof(Abi, next), select(next < jobs, item(next).device(), I64(0)));
      storeWords(item(index), job.words);
    });
  }

  void planAttention(I32 allJobs, I32 jobs) const {
    const Line line = layOut(max(allJobs, 1));
    sumBefore(kStarts, [&](const Request& each) { return jobsOf(each) * stretchOf(each, line); });
    team_.eachThread(jobs, [&](I32 index) {
      const Job job = jobAt(index, line);
      storeWords(blocksOf(index), {job.firstBlock, job.lastBlock});
    });
    syncBlock();
    team_.eachThread(jobs, [&](I32 index) { writeItems(index, jobs, line); });
  }

  // Scratch has these for each request, and then each job's first and last thread block.
  enum Prefix : int { kJobsBefore, kStarts };  // NOLINT(performance-enum-size)
  [[nodiscard]] Address prefix(Prefix which, I32 request) const {
    return Address(arguments_.scratch).at(request, 8) + 4 * which;
  }
  [[nodiscard]] Address blocksOf(I32 job) const {
    return Address(arguments_.scratch).at(arguments_.requests + job, 8);
  }
  [[nodiscard]] Address item(I32 index) const {
    return Address(arguments_.items).at(index, kItemBytes);
  }
  [[nodiscard]] Bool attends() const { return arguments_.work == int{KVX_ABI_ITEM_ATTEND}; }
  [[nodiscard]] I32 jobsOf(const Request& request) const {
    return request.tiles * arguments_.kvHeads;
  }

  void clear() const {
    team_.eachThread(arguments_.grid, [&](I32 block) {
      storeWords(item(block), Words(kItemBytes / 4, I32(0)));
      storeWords(Address(arguments_.counters).at(block, 8), {I32(0), I32(0)});
    });
    team_.eachThread(arguments_.requests * arguments_.kvHeads, [&](I32 stream) {
      store(Address(arguments_.arrivals).at(stream, 4), I32(0));
    });
    when(team_.thread == 0, [&] {
      Words constants(sizeof(kvx_abi_constants) / 4, I32(0));
      constants[offsetof(kvx_abi_constants, window) / 4] = arguments_.window;
      constants[offsetof(kvx_abi_constants, scale) / 4] = bitsOf(arguments_.scale);
      constants[offsetof(kvx_abi_constants, softcap) / 4] = bitsOf(arguments_.softcap);
      storeWords(arguments_.constants, constants);
    });
  }

  [[nodiscard]] I32 partsOfWrite(I32 length, I32 tokens) const {
    const auto due = [&](const TensorLayout& tensor) {
      return writtenAt(tensor, unit_, length + tokens) - writtenAt(tensor, unit_, length);
    };
    const Bool completesBlock = max(due(layout_.keys), due(layout_.values)) > kFewTokens;
    return select((tokens <= kFewTokens) & completesBlock, I32(kPartsOfFewTokens),
                  divideUp(tokens, arguments_.queries));
  }

  [[nodiscard]] Request requestAt(I32 index) const {
    const Address starts = Address(arguments_.queryStart).at(index, 4);
    const I32 firstRow = loadWord(starts);
    const I32 endRow = loadWord(starts + 4);
    const I32 newLength = loadWord(Address(arguments_.seqLens).at(index, 4));
    const I32 tokens = endRow - firstRow;
    const Bool counts = within(firstRow, 0, endRow) & (endRow <= arguments_.rows) &
                        (tokens >= arguments_.fewestTokens) &
                        (tokens <= min(arguments_.mostTokens, newLength));
    const I32 length = select(counts, newLength - tokens, I32(0));
    const I32 tiles = select(attends(), divideUp(tokens * layer_.headRatio(), arguments_.queries),
                             partsOfWrite(length, tokens));

    const int pageTokens = layout_.tokens;
    const I32 end =
        min(flushedAt(layout_.keys, length), flushedAt(layout_.values, length)) / pageTokens;
    const Visibility visibility(layer_, arguments_.window);
    const int mixed = roundUp(layer_.exactFirst, pageTokens) / pageTokens;  // part of the tail
    const I32 firstPage = min(max(visibility.oldest(length + 1) / pageTokens, mixed), end);
    const I32 pages = end - firstPage;
    const I32 own = min((tokens + 1) / 2, arguments_.window);
    const I32 exact = length - max(end - mixed, 0) * pageTokens + own;
    const F32 pageCost = toFloat(arguments_.pageCost);
    const F32 tokenCost = max(pageCost * (1.0F / static_cast<float>(pageTokens)),
                              2.0F * static_cast<float>(layout_.keys.dim + layout_.values.dim));
    return {.firstRow = firstRow,
            .tokens = tokens,
            .newLength = newLength,
            .tiles = select(counts, tiles, I32(0)),
            .firstPage = firstPage,
            .pages = pages,
            .pagesCost = toFloat(pages) * pageCost,
            .tailCost = toFloat(arguments_.tailCost) + toFloat(exact) * tokenCost};
  }

  I32 sumBefore(Prefix which, llvm::function_ref<I32(const Request&)> term) const {
    return crowd_.scan(
        arguments_.requests, [&](I32 index) { return term(requestAt(index)); },
        [&](I32 index, I32 before) { store(prefix(which, index), before); });
  }

  [[nodiscard]] Line layOut(I32 jobs) const {
    Var<F32> myTotal = 0.0F;
    Var<F32> myLargest = 1.0F;
    team_.eachThread(arguments_.requests, [&](I32 index) {
      const Request request = requestAt(index);
      const F32 cost = select(request.tiles > 0, request.cost(), F32(0.0F));
      myTotal = myTotal + cost * toFloat(jobsOf(request));
      myLargest = max(myLargest, cost);
    });
    const F32 piece = toFloat(arguments_.pieceCost);
    const F32 total = crowd_.sum(myTotal) + toFloat(jobs) * piece;
    const F32 largest = crowd_.largest(myLargest);
    const I32 grid = arguments_.grid;
    const F32 smallest = toFloat(arguments_.smallestPiece);

    const I32 inTurn = divideUp(jobs, grid);
    const I32 worthwhile = truncate(min(largest / smallest, toFloat(arguments_.mostPieces)));
    const I32 pieces = max(min(grid / jobs, worthwhile), 1);
    const I32 ofPiece = I32(kLineLength) / (jobs * pieces);
    const F32 equalTime = toFloat(inTurn) * (piece + largest / toFloat(pieces));

    const F32 perByte = static_cast<float>(kLineLength) / total;
    // The margin covers what rounding adds to the stretches.
    const I32 share = divideUp(jobs + (kLineLength + kLineLength / 4096), grid);
    const F32 least = max(smallest, (largest + piece) / toFloat(arguments_.mostPieces - 2));
    const Bool byCost = total / toFloat(grid) + piece < equalTime;
    return {byCost, perByte, ofPiece * pieces,
            select(byCost, max(share, truncate(least * perByte)), ofPiece * inTurn)};
  }

  [[nodiscard]] F32 costOnLine(const Request& request, const Line& line) const {
    return request.cost() + select(line.byCost, toFloat(arguments_.pieceCost), F32(0.0F));
  }

  [[nodiscard]] I32 stretchOf(const Request& request, const Line& line) const {
    const F32 wanted = costOnLine(request, line) * line.perByte;
    return select(line.byCost, truncate(min(wanted, static_cast<float>(kLineLength))) + 1,
                  line.stretch);
  }

  [[nodiscard]] I32 requestOfJob(I32 job) const {
    Var<I32> low = 0;
    Var<I32> high = arguments_.requests;
    loopWhile([&] { return high - low > 1; },
              [&] {
                const I32 middle = (low + high) / 2;
                const Bool reached = loadWord(prefix(kJobsBefore, middle)) <= job;
                low = select(reached, middle, low);
                high = select(reached, high, middle);
              });
    return low;
  }

  [[nodiscard]] Job jobAt(I32 index, const Line& line) const {
    const I32 requestIndex = requestOfJob(index);
    const Request request = requestAt(requestIndex);
    const Words before = loadWords(prefix(kJobsBefore, requestIndex), 2);
    const I32 inRequest = index - before[kJobsBefore];
    const I32 stretch = stretchOf(request, line);
    const I32 start = before[kStarts] + inRequest * stretch;

    const F32 perByte = toFloat(stretch) / costOnLine(request, line);
    const F32 smallest = toFloat(max(arguments_.smallestPiece, arguments_.pageCost));
    // One cut past the pages leaves the tail a piece of its own, and a second would gain nothing.
    const I32 pastPages = truncate(request.pagesCost * perByte) +
                          min(truncate(request.tailCost * 0.5F * perByte), line.capacity);
    const Bool isWhole = request.pagesCost < smallest;
    const I32 low = clamp(select(isWhole, stretch / 2, truncate(smallest * perByte)), 1, stretch);
    const I32 high = select(isWhole, low, clamp(pastPages, low, stretch));
    const auto blockBefore = [&](I32 offset) {
      return min((start + offset - 1) / line.capacity, arguments_.grid - 1);
    };
    // A prompt's later tiles see more tokens, so late and early ones alternate.
    const I32 turn = inRequest % request.tiles;
    return {.request = request,
            .requestIndex = requestIndex,
            .head = inRequest / request.tiles,
            .tile = select(turn % 2 == 0, request.tiles - 1 - turn / 2, turn / 2),
            .start = start,
            .pagesPerStep = 1.0F / (perByte * toFloat(arguments_.pageCost)),
            .firstBlock = blockBefore(low),
            .lastBlock = blockBefore(high)};
  }

  [[nodiscard]] ItemWords itemOf(const Request& request, I32 requestIndex, I32 head,
                                 I32 tile) const {
    ItemWords job;
    const I32 stream = requestIndex * arguments_.kvHeads + head;
    job.setAddress(offsetof(Abi, record), Address(arguments_.arrivals).at(stream, 4).device());
    job.set(offsetof(Abi, work), arguments_.work);
    job.set(offsetof(Abi, kv_head), head);
    job.set(offsetof(Abi, first_row), request.firstRow);
    job.set(offsetof(Abi, tokens), request.tokens);
    job.set(offsetof(Abi, first_query), tile * arguments_.queries);
    job.set(offsetof(Abi, flush_part), tile);
    job.set(offsetof(Abi, flush_parts), request.tiles);
    job.set(offsetof(Abi, finishers), request.tiles);
    job.set(offsetof(Abi, planned_length), request.newLength);
    job.set(offsetof(Abi, owner), requestIndex);
    return job;
  }

  // A piece that is not the first of its thread block is the first of its job, so it has the
  // job's own place, after the thread blocks' first items.
  void writeItems(I32 index, I32 jobs, const Line& line) const {
    const Job job = jobAt(index, line);
    const Request& request = job.request;
    const Bool follows =
        (index > 0) & (loadWord(blocksOf(max(index - 1, 0)) + 4) == job.firstBlock);
    const Bool isFollowed =
        (index + 1 < jobs) & (loadWord(blocksOf(min(index + 1, jobs - 1))) == job.lastBlock);
    const auto pageAt = [&](I32 block) {
      const F32 page = toFloat(max(block * line.capacity - job.start, 0)) * job.pagesPerStep + 0.5F;
      return request.firstPage + truncate(min(page, toFloat(request.pages)));
    };
    loop(job.firstBlock, job.lastBlock + 1, 1, [&](I32 block) {
      const Bool isFirst = block == job.firstBlock;
      const Bool isLast = block == job.lastBlock;
      ItemWords piece = itemOf(request, job.requestIndex, job.head, job.tile);
      piece.setAddress(
          offsetof(Abi, next),
          select(isLast & isFollowed, item(arguments_.grid + index + 1).device(), I64(0)));
      // A job with n cuts needs n + 1 partial results. It has 2n to itself, since the next job that
      // is cut starts at least n thread blocks later.
      piece.setAddress(
          offsetof(Abi, partials),
          Address(arguments_.partials).at(2 * job.firstBlock, arguments_.partialBytes).device());
      piece.setAddress(offsetof(Abi, counter),
                       Address(arguments_.counters).at(job.firstBlock, 8).device());
      piece.set(offsetof(Abi, page_begin), select(isFirst, request.firstPage, pageAt(block)));
      piece.set(offsetof(Abi, page_end),
                select(isLast, I32(static_cast<int>(KVX_ABI_TO_THE_END)), pageAt(block + 1)));
      piece.set(offsetof(Abi, piece), block - job.firstBlock);
      piece.set(offsetof(Abi, pieces), job.lastBlock - job.firstBlock + 1);
      storeWords(item(select(isFirst & follows, arguments_.grid + index, block)), piece.words);
    });
  }

  const PlanArguments arguments_;
  const LayerSpec& layer_;
  const PageLayout layout_;
  const UnitLayout unit_;
  const Team& team_;
  const Crowd crowd_;
};

}  // namespace
}  // namespace ir

KernelModule buildPlanKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                             const Target& target) {
  constexpr int kWarps = 8;
  ir::Kernel kernel(context);
  const int warps = std::min(kWarps, target.threadsPerBlock / kLanes);
  const ir::Team team(target, target.shufflesInWarp() ? warps : 1);
  ir::Planner(layer, team).plan();
  return kernel.finish("kvx_paged_plan", {team.threads, ir::Crowd::kSharedBytes});
}

}  // namespace kvx
