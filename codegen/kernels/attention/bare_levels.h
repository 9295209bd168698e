// A token that has one scale and evenly spaced levels need not be decoded. Its levels are exact in
// fp16, and its scale can go to its logit or to its weight. A key's mean is then multiplied apart.
#pragma once

#include <cmath>

#include "codegen/kernels/attention/level_table.h"
#include "codegen/layout/code_strings.h"
#include "codegen/layout/codec.h"

namespace kvx {

// The tokens of a run are multiplied together, and so must share any mean.
inline bool hasBareLevels(const TensorLayout& tensor, int runTokens) {
  const TensorSpec& spec = *tensor.spec;
  if (!tensor.scaleType || tensor.offsetType || ir::hasTable(spec) || ir::minifloatOf(spec)) {
    return false;
  }
  return tensor.groupTokens == 1 && tensor.channelGroups == 1 &&
         (!tensor.meanType || (tensor.side == kKeys && spec.meanTokens % runTokens == 0));
}

namespace ir {

// The two levels at a place, as a pair of fp16. A code is put in the mantissa of a number in which
// its lowest bit is worth 1, and a centre that is not whole needs one bit below that.
// An instruction takes one immediate, so masking and raising are one only if that number is in a
// register. It stays there if the driver cannot know that `hiddenZero` is 0.
inline I32 bareLevels(const TensorLayout& tensor, CodeStrings& strings, const CodePlace<int>& place,
                      I32 hiddenZero) {
  const float centre = centreOf(*tensor.spec);
  const int at =
      place.index % tensor.codesPerByte * tensor.bits + (centre == std::trunc(centre) ? 0 : 1);
  const unsigned base = (25U - at) << 10;
  const I32 raised = strings.field(place.strip, place.index * tensor.bits, tensor.bits, at) |
                     (hiddenZero + inBothHalves(base));
  return pairAdd(raised,
                 inBothHalves(0x8000U | base | static_cast<unsigned>(std::ldexp(centre, at))));
}

}  // namespace ir
}  // namespace kvx
