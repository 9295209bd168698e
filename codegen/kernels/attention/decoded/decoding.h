// What decoding makes of keys, or of values. It follows from the layout alone.
//
// Codes decode to fp16 whatever the model's type, since only fp16 has the digits for a 4-bit level
// times a bf16 scale. A gain, a power of two that follows the pages' scales, supplies the range.
#pragma once

#include <array>

#include "abi/schedule.h"
#include "codegen/layout/page_layout.h"

namespace kvx {

struct Decoding {
  // The method matters only to what concerns `scalesWeights`.
  Decoding(const TensorLayout& tensor, FloatType dtype, Method method = Method::Shared);

  // The runs of tokens with offsets of their own, in so many tokens. 0 if offsets are not apart.
  [[nodiscard]] int offsetRuns(int tokens) const;

  // Under `scalesLogits`, the bit at which whole codes lie in the tokens of either half of a tile.
  [[nodiscard]] int codeShift(int tokenHalf) const { return codeShifts_.at(tokenHalf); }

  FloatType type;
  // Whether it works on pairs of fp16. Otherwise it goes through floats, at four times the cost.
  bool inPairs = true;
  // It takes `exactTerms` numbers to add up to an entry. A key gets them all, and a value is
  // rounded.
  int exactTerms = 1, terms = 1;
  // Without scales, all tokens would round a table's level alike, and the errors would add up.
  bool dithers = false;
  // Keys' offsets and means hold the outliers, and would spoil exactness. So where a run of tokens
  // shares them, they are multiplied by the queries apart, as a few more tokens.
  bool keepsOffsetsApart = false;
  // If a key has one scale, its codes are multiplied as they are, and its logit is scaled instead.
  bool scalesLogits = false;
  // Values may stay codes instead, and then whole numbers alternate. See scaled_weights.h.
  bool scalesWeights = false, alternates = false;
  bool mendsRounding = false;  // adds back what rounding took from the scaled weights
  float centre = 0;            // is subtracted from each code
  float addedCentre = 0;       // how much of that the offsets must make up for, in scales
  int levelExponent = 0;       // in pairs, a level is divided by this power of two
  int reach = 0;               // a scale needs this many octaves more room than an offset
  int preparedBytes = 0;       // of a page's scales and offsets, once they are in fp16

 private:
  int groupTokens_;
  std::array<int, 2> codeShifts_{};
};

// Weights in fp16 are at most this power of two. So are decoded numbers and their offsets.
inline constexpr int kLargestOperand = 14;

// The products with offsets fill one tile of eight columns, two for each run.
inline constexpr int kMostOffsetRuns = 4;

// The most tokens, up to `wanted`, that can be attended to with one update of the online softmax.
// They are part of one page, or up to `mostPages` whole pages.
int sweepTokensFor(const PageLayout& layout, FloatType dtype, int wanted, int mostPages);

}  // namespace kvx
