// One warp's online softmax and weighted sums, with its queries as mma's rows. A lane has queries g
// and g + 8 of each tile of 16, and of every eight tokens, or channels, those at 2t and 2t + 1.
#pragma once

#include "codegen/kernels/attention/decoded/scaled_logits.h"
#include "codegen/kernels/attention/online_softmax.h"
#include "codegen/kernels/attention/tensor_cores/tiles.h"

namespace kvx::ir {

// [tile of queries][eight columns]
using RowSums = std::vector<std::vector<Accumulator>>;
// [tile of queries][tile of the other axis]
using RowFragments = std::vector<std::vector<Fragment>>;

// Adds the products with the two halves of a fragment's rows to two neighbouring sums.
inline void addProducts(FloatType type, const Fragment& a, const Fragment& b, Accumulator* sums) {
  for (const int half : {0, 1}) sums[half] = mma(type, a, {b[half], b[half + 2]}, sums[half]);
}

// The same for queries and keys of several terms. The product of two second terms is too small to
// matter.
inline void addTermProducts(FloatType type, llvm::ArrayRef<Fragment> queries,
                            llvm::ArrayRef<Fragment> keys, Accumulator* sums) {
  for (const auto [term, key] : llvm::enumerate(keys)) {
    for (const Fragment& query : queries.take_front(term == 0 ? queries.size() : 1))
      addProducts(type, query, key, sums);
  }
}

// The tokens that one update of the online softmax takes.
struct Sweep {
  I32 first;
  int tokens;
  Slots live;       // the others are masked
  Bool isWhole;     // all are live, and every query sees them unless the hook says otherwise
  Slots fullPages;  // as slots; they decide how the hook gets logits
  Words loaded;     // by loadForHook
};

// The queries times a sweep's keys.
struct KeyProducts {
  RowSums sums;  // followed by those of offsetTokens, if `offsetRuns` is not 0
  llvm::ArrayRef<QueryFragments> queries;
  I32 keyGain;
  int offsetRuns;
  std::optional<LogitScales> scales;  // if the sums are those of codes
};

// Runs `change` on the sums if the condition holds.
RowSums changedIf(Bool condition, const RowSums& sums, llvm::function_ref<void(RowSums&)> change);

class RowSoftmax {
 public:
  // `firstQuery` counts within the item's query tile. With Method::Channels, the output is the
  // warp's slice.
  RowSoftmax(const KernelContext& context, I32 firstQuery, int tiles, Method method);

  // Gives the sweep's weights, for values of this type and gain. The caller must then add their
  // products with the values to the output.
  RowFragments weigh(const Pass& pass, const Sweep& sweep, const KeyProducts& products,
                     FloatType valueType, I32 valueGain);
  // Where several products make up the logits, each is scaled, and their sum is weighed. It has the
  // lane's tokens for each query in turn, before any soft cap.
  [[nodiscard]] std::vector<F32> scaled(const Pass& pass, const Sweep& sweep,
                                        const KeyProducts& products) const;
  RowFragments weigh(const Pass& pass, const Sweep& sweep, llvm::ArrayRef<F32> sum,
                     FloatType valueType, I32 valueGain);
  [[nodiscard]] RowSums output() const;
  void setOutput(const RowSums& sums);

  // Between these two calls the output is a sum of codes, as they lie in their fragments.
  void startCountingInCodes();
  void stopCountingInCodes();
  // Meanwhile this adds the offsets: lane t has two sums for group t of each four, and each is
  // multiplied by its factor.
  void addOffsets(const RowSums& sums, std::array<float, 2> factors);

  // Rotates the output as the values of pages are. `scratch` has kRotatedQueries rows.
  void rotateOutput(const Rows& scratch);
  // The same for a slice. The whole thread block calls it, and `rotate` is to rotate `common`.
  void rotateSlices(const Rows& common, Body rotate);
  // As Attention::writePartial.
  void write(const Rows& partial);

 private:
  // A number for each of the lane's tokens, by its query.
  using ByQuery = std::vector<std::vector<F32>>;
  struct Query {
    OnlineSoftmax softmax;
    std::vector<Var<F32>> output, offsets;
  };
  // A logit, before any soft cap, is product * factor + offset.
  struct Unscaled {
    ByQuery products, offsets;
    std::vector<F32> factors;
  };

  [[nodiscard]] Unscaled unscaled(const Pass& pass, const Sweep& sweep,
                                  const KeyProducts& products) const;
  RowFragments weigh(const Pass& pass, const Sweep& sweep, const Unscaled& from,
                     FloatType valueType, I32 valueGain);
  [[nodiscard]] Bool hasWeights() const;
  [[nodiscard]] ByQuery logitsOf(const Pass& pass, const Sweep& sweep, const Unscaled& from) const;
  void raiseMaxima(const ByQuery& logits, I32 exponent);
  void record(const Pass& pass, const Sweep& sweep, const ByQuery& logits) const;
  [[nodiscard]] I32 queryAt(int index) const;
  [[nodiscard]] I32 channelAt(int index) const;
  [[nodiscard]] float codeUnit(int index) const;

  const KernelContext& context_;
  Quad quad_;
  I32 firstQuery_;
  int slices_;
  I32 slice_;  // only the first records logits, and writes the maxima and sums
  // An mma would queue behind the wgmma of other warps, so there each lane sums its own weights.
  bool sumsByLane_;
  std::vector<Query> queries_;
  Var<I32> exponent_ = 0;  // the output is this power of two too large
};

}  // namespace kvx::ir
