// Values whose groups lie within a token need no decoding: their scales can go into the weights,
// which are fewer, and their offsets can be summed apart.
//
// A weight times a scale is rounded. Codes are never negative, so errors that repeat would add up
// over the tokens, where the values themselves cancel. Every other token therefore counts down from
// its largest level: its codes are inverted, its scales negated, and its offsets raised to match.
//
// Where a few tokens get most of the attention, nothing cancels. The error is then that of a weight
// times the middle code, which in a large group is several times the usual value, and which in a
// head's only group moves all channels alike. For an fp16 output that is too much, so it is summed
// with the offsets.
#pragma once

#include "codegen/kernels/attention/decoded/decoded_tiles.h"
#include "codegen/kernels/attention/decoded/row_softmax.h"

namespace kvx::ir {

// Adds the weights times the values to the output, which must be counting in codes.
void addByScaledWeights(const RowFragments& weights, DecodedTiles& values, RowSoftmax& softmax);

}  // namespace kvx::ir
