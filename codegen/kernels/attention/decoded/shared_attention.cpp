// Attention for 64 queries and more. A thread block's producers decode each sweep once, into shared
// memory, and each of its consumers multiplies the sweep by queries of its own.
#include "codegen/kernels/attention/block_attention.h"
#include "codegen/kernels/attention/decoded/producer.h"
#include "codegen/kernels/attention/edges.h"

namespace kvx::ir {
namespace {

// One warp's attention over an item.
class Consumer {
 public:
  Consumer(const KernelContext& context, SweepQueue& queue)
      : context_(context),
        queue_(queue),
        sweeps_(queue.sweeps),
        firstQuery_((context.team.warp - kProducerWarps) * (sweeps_.queryTiles * kTile)),
        own_(queue.at((context.team.warp - kProducerWarps) * sweeps_.ownBytes + sweeps_.own)),
        softmax_(context, firstQuery_, sweeps_.queryTiles, queue.schedule.method) {}

  void consume(const SweptSegment& segment) {
    const Pass& pass = segment.pass;
    const int count = queue_.schedule.queries;
    const std::vector<QueryFragments> queries = loadQueries(segment);
    const Slots seenByAll{max(segment.slots.begin, Queries::visibleTo(pass, count - 1).begin),
                          min(segment.slots.end, Queries::visibleTo(pass, 0).end)};
    const Slots full = fullPages(pass, count);
    const int together = queue_.schedule.method == Method::Wgmma ? kWarpgroupWarps * kTile : 1;
    const Bool hasQueries = pass.item.firstQuery + firstQuery_ / together * together <
                            pass.item.tokens * pass.layer.headRatio();
    loop(0, segment.count, 1, [&](I32 index) {
      const I32 first = segment.firstSlot(index);
      const Sweep sweep{first,
                        sweeps_.tokens,
                        segment.slots,
                        (first >= seenByAll.begin) & (first + sweeps_.tokens <= seenByAll.end),
                        {full.begin * pass.layout.tokens, full.end * pass.layout.tokens},
                        loadForHook(pass, first, sweeps_.tokens)};
      queue_.awaitFilled();
      when(count > together ? hasQueries : Bool(true), [&] { attend(segment, sweep, queries); });
      queue_.release();
    });
    context_.team.syncLanes();
  }

  void switchToCodedValues() { softmax_.rotateOutput({own_, queryStride(context_.layout.values)}); }

  // The partial result takes the place of the sets, and of what each consumer kept for itself.
  void writePartial() {
    const TensorLayout& values = context_.layout.values;
    const Rows partial{queue_.at(firstQuery_ * (queryStride(values) * 4)), queryStride(values)};
    queue_.finishConsuming();
    softmax_.write(partial);
  }

 private:
  [[nodiscard]] std::vector<QueryFragments> loadQueries(const SweptSegment& segment) const {
    const Pass& pass = segment.pass;
    const QueryForm form(pass.layout.keys, pass.layer.dtype, segment.coded[kKeys]);
    std::vector<QueryFragments> loaded;
    loaded.reserve(sweeps_.queryTiles);
    for (int tile = 0; tile < sweeps_.queryTiles; ++tile) {
      loaded.emplace_back(pass, form, pass.item, firstQuery_ + tile * kTile, own_);
    }
    if (sweeps_.heldTerms >= form.terms) return loaded;
    for (int tile = 0; tile < sweeps_.queryTiles; ++tile) {
      loaded[tile].park(own_ + tile * form.bytes(sweeps_.heldTerms), sweeps_.heldTerms);
    }
    pass.team.syncLanes();
    return loaded;
  }

  [[nodiscard]] KeyProducts score(const Pass& pass, bool coded,
                                  llvm::ArrayRef<QueryFragments> queries, I32 gain) const {
    const int depth = context_.layout.keys.channelTiles;
    const Decoding keys(context_.layout.keys, context_.layer.dtype);
    const QueryForm form(context_.layout.keys, context_.layer.dtype, coded);
    const OperandBuffer buffer = queue_.buffer(kKeys);
    const auto multiply = [&](int queryTerm, OperandBuffer::Part part, RowSums& sums,
                              bool alone = false) {
      // Fragments of queries need registers, of which the held ones and the sums leave few.
      const bool isTight = queryTerm > 0 && queryTerm == sweeps_.heldTerms && !sums.empty();
      const int atOnce = (isTight ? 4 : 8) / sweeps_.queryTiles;
      for (int first = 0; first < depth; first += atOnce, part.firstDepth += atOnce) {
        RowFragments a(queries.size());
        for (const auto [ofTile, fragments] : llvm::zip(queries, a)) {
          for (int c = first; c < std::min(first + atOnce, depth); ++c) {
            fragments.push_back(ofTile.at(queryTerm, c));
          }
        }
        alone ? buffer.multiplyAlone(form.type, a, part, sums)
              : buffer.multiply(form.type, a, part, sums);
      }
    };
    const int tokens = sweeps_.tokens;
    const int columns = coded ? sweeps_.keyColumns : tokens;
    // The second term meets the offsets first, while the keys' sums take no registers yet.
    RowSums sums, ofOffsets;
    if (form.mayDropTerm && tokens < columns) multiply(1, {0, tokens, columns}, ofOffsets);
    for (int term = 0; term < (form.mayDropTerm ? 1 : form.terms); ++term) {
      multiply(term, {0, 0, columns}, sums);
    }
    for (const auto [row, more] : llvm::zip(sums, ofOffsets)) {
      for (const auto [sum, part] : llvm::zip(row.back(), more.back())) sum = sum + part;
    }
    std::optional<LogitScales> scales;
    if (coded && keys.scalesLogits) {
      scales.emplace(pass, queries, form.mayDropTerm, queue_.keyScales(), tokens, gain);
    }
    if (form.mayDropTerm) {
      sums = changedIf(scales.value().needsSecondTerm(), sums,
                       [&](RowSums& all) { multiply(1, {0, 0, tokens}, all, /*alone=*/true); });
    }
    if (coded && keys.terms > 1) multiply(0, {depth, 0, tokens}, sums);
    return {sums, queries, coded ? gain : 0, coded ? keys.offsetRuns(tokens) : 0, scales};
  }

  void attend(const SweptSegment& segment, const Sweep& sweep,
              llvm::ArrayRef<QueryFragments> queries) {
    const TensorLayout& values = context_.layout.values;
    const FloatType dtype = context_.layer.dtype;
    const bool coded = segment.coded[kValues];
    const FloatType type = coded ? Decoding(values, dtype).type : dtype;
    const Words gains = loadWords(queue_.gains(), 2);
    const KeyProducts products = score(segment.pass, segment.coded[kKeys], queries, gains[kKeys]);
    const RowFragments weights =
        softmax_.weigh(segment.pass, sweep, products, type, coded ? gains[kValues] : 0);
    RowSums sums = softmax_.output();
    queue_.buffer(kValues).multiply(type, weights, {0, 0, values.paddedDim}, sums);
    softmax_.setOutput(sums);
  }

  const KernelContext& context_;
  SweepQueue& queue_;
  const SharedSweeps& sweeps_;
  I32 firstQuery_;
  Address own_;
  RowSoftmax softmax_;
};

class SharedAttention : public BlockAttention {
 public:
  SharedAttention(const KernelContext& context, const Schedule& schedule,
                  const SharedLayout& shared, Access access)
      : context_(context),
        queue_(context, schedule, shared),
        producer_(context, shared, access, queue_) {}

  void attend(NewPass newPass) override {
    const SharedSweeps& sweeps = queue_.sweeps;
    syncShared();  // a flush may have used the workspaces
    const auto produce = [&] {
      std::array parameters{PageParameters(context_, kKeys), PageParameters(context_, kValues)};
      for (const bool codedValues : {false, true}) {
        eachSegment(newPass, codedValues,
                    [&](const SweptSegment& segment) { producer_.produce(segment, parameters); });
      }
      // They must not take their registers back before every consumer has had them.
      queue_.finishProducing();
    };
    const auto consume = [&] {
      Consumer consumer(context_, queue_);
      for (const bool codedValues : {false, true}) {
        if (codedValues) consumer.switchToCodedValues();
        eachSegment(newPass, codedValues,
                    [&](const SweptSegment& segment) { consumer.consume(segment); });
      }
      consumer.writePartial();
    };
    when(
        context_.team.warp < kProducerWarps,
        [&] { withRegisters(sweeps.producerRegisters, produce); },
        [&] { withRegisters(sweeps.consumerRegisters, consume); });
  }

 private:
  void withRegisters(int count, Body body) const {
    const int usual = registerBudget(queue_.schedule);
    if (count == usual) return body();
    setRegisters(usual, count);
    body();
    setRegisters(count, usual);
  }

  void eachSegment(NewPass newPass, bool codedValues,
                   llvm::function_ref<void(const SweptSegment&)> body) const {
    for (const bool codedKeys : {false, true}) {
      if (codedKeys != codedValues && !context_.layout[codedKeys ? kKeys : kValues].canLead)
        continue;
      const auto sweep = [&](Bool takesFirst) {
        const Pass& pass = newPass();
        const int queries = queue_.schedule.queries;
        const Slots usual = segmentOf(pass, queries, codedKeys, codedValues);
        const Slots first = firstSlots(pass, queries);
        const SweptSegment segment(pass, queue_.sweeps, {codedKeys, codedValues},
                                   {select(takesFirst, first.begin, usual.begin),
                                    select(takesFirst, first.end, usual.end)});
        when(segment.count > 0, [&] { body(segment); });
      };
      if (codedKeys || codedValues || context_.layer.exactFirst == 0) {
        sweep(false);
      } else {
        loop(0, 2, 1, [&](I32 turn) { sweep(turn == 0); });
      }
    }
  }

  const KernelContext& context_;
  SweepQueue queue_;
  Producer producer_;
};

}  // namespace

std::unique_ptr<BlockAttention> attendTogether(const KernelContext& context,
                                               const Schedule& schedule, const SharedLayout& shared,
                                               Access access) {
  return std::make_unique<SharedAttention>(context, schedule, shared, access);
}

}  // namespace kvx::ir
