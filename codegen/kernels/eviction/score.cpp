// The score kernel: how much attention a step's observed queries pay to each slot. With each
// query's log-sum-exp known, a thread block that holds a tile of keys only has to sum.
#include "codegen/kernels/attention/online_softmax.h"
#include "codegen/kernels/eviction/observation.h"
#include "codegen/kernels/eviction/row_sources.h"
#include "codegen/kernels/item_loop.h"
#include "codegen/kernels/kernels.h"

namespace kvx {
namespace ir {
namespace {

class TileScorer {
 public:
  TileScorer(const Step& step, const RowShape& shape, Address rows, Address floats)
      : step_(step),
        shape_(shape),
        sources_(step, shape, floats),
        products_(shape, step.layer.dtype, step.team, rows),
        ratio_(step.layer.headRatio()),
        factor_(logitFactor(step)) {}

  // Records the log-sum-exp of each query in the tile from `first`.
  void normalize(I32 first) {
    products_.hold([&](Address to, I32 row) { sources_.stageQueries(to, first + row, 1, false); });
    const std::size_t owned = products_.ownRows().size();
    std::vector softmaxes(owned, OnlineSoftmax(step_.team.target));
    const auto add = [&](const std::vector<Notes>& keys, const RowProducts::Products& products) {
      for (const auto [own, softmax] : llvm::enumerate(softmaxes)) {
        std::vector<F32> logits;
        F32 maximum = softmax.maximum;
        for (const auto [key, product] : llvm::zip(keys, products[own])) {
          logits.push_back(logit(products_.ownNotes()[own], key, product));
          maximum = max(maximum, logits.back());
        }
        softmax.raiseMaximum(maximum);
        for (const F32 one : logits) softmax.sum = softmax.sum + softmax.weight(one);
      }
    };
    const I32 length = step_.header.length;
    const I32 end = min(length + (first + (shape_.held - 1)) / ratio_ + 1, step_.newLength());
    const I32 begin =
        step_.visibility().firstSlot(length, step_.header.position, length + first / ratio_ + 1);
    loop(begin, end, shape_.passing, [&](I32 slot) {
      products_.multiply([&](Address to, I32 row) { sources_.stageKeys(to, slot + row); },
                         end - slot, add);
    });
    for (std::size_t own = 0; own < owned; ++own) {
      writeNormalizer(first + products_.ownRows()[own], softmaxes[own]);
    }
  }

  // Sums the attention paid to each slot in the tile from `first`.
  void observe(I32 first, I32 firstObserved) {
    products_.hold([&](Address to, I32 row) { sources_.stageKeys(to, first + row); });
    const I32 tokens = step_.item.tokens;
    const I32 begin = max(firstObserved, first - step_.header.length);
    const I32 lastKey = max(first + (shape_.held - 1) - step_.header.length, 0);
    const I32 end = step_.visibility().endOfViewers(step_.header.position, lastKey, tokens);
    loop(0, ratio_, 1, [&](I32 head) { observeHead(first, head, {begin, end}); });
  }

 private:
  [[nodiscard]] F32 logit(const Notes& query, const Notes& key, F32 product) const {
    return select(step_.visibility().sees(query.position, key.position),
                  capped(step_, product * factor_), kMasked);
  }

  void writeNormalizer(I32 query, OnlineSoftmax& softmax) const {
    softmax.raiseMaximum(
        products_.amongOwners(softmax.maximum, [](F32 a, F32 b) { return max(a, b); }));
    softmax.sum = products_.amongOwners(softmax.sum, std::plus<>());
    if (step_.layer.sinks) softmax.addSink(step_, step_.item.kvHead * ratio_ + query % ratio_);
    when(products_.isFirstOwner() & (query < step_.item.tokens * ratio_),
         [&] { recordNormalizer(step_, query, softmax.logSumExp()); });
  }

  void observeHead(I32 first, I32 head, const Slots& tokens) const {
    const Ledger& ledger = *step_.ledger;
    const I32 lastPosition = step_.header.position + step_.item.tokens - 1;
    const auto keeps = [&](Signal signal) { return ledger.layout.signals.contains(signal); };
    const std::size_t owned = products_.ownRows().size();
    std::vector<Var<F32>> sums(owned, Var<F32>(0.0F));
    std::vector<Var<F32>> lasts = sums;
    std::vector<Var<F32>> largest = sums;
    const auto add = [&](const std::vector<Notes>& queries, const RowProducts::Products& products) {
      for (std::size_t own = 0; own < owned; ++own) {
        F32 sum = 0.0F;
        for (const auto [query, product] : llvm::zip(queries, products[own])) {
          const F32 paid =
              weightAt(step_.team.target,
                       logit(query, products_.ownNotes()[own], product) - query.normalizer);
          sum = sum + paid;
          if (keeps(Signal::MaxAttention)) largest[own] = max(largest[own], paid);
          lasts[own] = select(query.position == lastPosition, paid, lasts[own]);
        }
        sums[own] = sums[own] + sum;
      }
    };
    loop(tokens.begin, tokens.end, shape_.passing, [&](I32 token) {
      const auto stage = [&](Address to, I32 row) {
        sources_.stageQueries(to, (token + row) * ratio_ + head, ratio_, true);
      };
      products_.multiply(stage, tokens.end - token, add);
    });
    const auto write = [&](int firstArray, const std::vector<Var<F32>>& results, auto combine) {
      for (const auto [row, result] : llvm::zip(products_.ownRows(), results)) {
        const F32 total = products_.amongOwners(result, combine);
        when(products_.isFirstOwner() & (first + row < step_.newLength()),
             [&] { store(ledger.scratch(firstArray + head, first + row), total); });
      }
    };
    write(ledger.layout.observed, sums, std::plus<>());
    if (keeps(Signal::LastAttention)) write(ledger.layout.observedLast, lasts, std::plus<>());
    if (keeps(Signal::MaxAttention)) {
      write(ledger.layout.observedMost, largest, [](F32 a, F32 b) { return max(a, b); });
    }
  }

  const Step& step_;
  const RowShape& shape_;
  RowSources sources_;
  RowProducts products_;
  int ratio_;
  F32 factor_;
};

Launch buildScore(const LayerSpec& layer, const Target& target, const Schedule& schedule) {
  const PolicyArguments arguments;
  const Inputs inputs(arguments);
  const PageLayout layout(layer);
  const RowShape shape(layout.keys, target, schedule);
  const Team team(target, shape.warps);
  const KernelContext context{layer, layout, inputs, team};
  const int floatBytes = RowSources::floatBytes(layout.keys);
  const Address records = Address::shared(0);
  const Address rows = Address::shared(kRecordsBytes);
  const Address floats = rows + shape.sharedBytes + team.warp * floatBytes;

  forEachItem(context, records, [&](const Item& item, Address at) {
    stageRecords(context, at, recordsToStage(context, item), records);
    const Step step(context, records);
    const Observation observation(step);
    const auto eachTile = [&](I32 begin, I32 end, llvm::function_ref<void(TileScorer&, I32)> body) {
      loop(begin + step.item.piece * shape.held, end, step.item.pieces * shape.held,
           [&](I32 first) {
             TileScorer scorer(step, shape, rows, floats);
             body(scorer, first);
           });
    };
    when(isAsPlanned(step) & observation.any & !observation.byLogits, [&] {
      when((arguments.phases & int{KVX_ABI_NORMALIZE}) != 0,
           [&] {
             eachTile(observation.firstToken * layer.headRatio(),
                      step.item.tokens * layer.headRatio(),
                      [&](TileScorer& scorer, I32 first) { scorer.normalize(first); });
           },
           [&] {
             eachTile(0, step.newLength(), [&](TileScorer& scorer, I32 first) {
               scorer.observe(first, observation.firstToken);
             });
           });
    });
  });
  return {team.threads, scoreSharedBytes(layer, target, schedule), schedule.blocks};
}

}  // namespace
}  // namespace ir

KernelModule buildScoreKernel(mlir::MLIRContext& context, const LayerSpec& layer,
                              const Target& target, const Schedule& schedule) {
  ir::Kernel kernel(context);
  const ir::Launch launch = ir::buildScore(layer, target, schedule);
  return kernel.finish("kvx_score", launch);
}

int scoreSharedBytes(const LayerSpec& layer, const Target& target, const Schedule& schedule) {
  const PageLayout layout(layer);
  return ir::kRecordsBytes + ir::RowShape(layout.keys, target, schedule).sharedBytes +
         schedule.warps * ir::RowSources::floatBytes(layout.keys);
}

}  // namespace kvx
