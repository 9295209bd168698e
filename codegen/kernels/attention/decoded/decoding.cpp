#include "codegen/kernels/attention/decoded/decoding.h"

#include <bit>
#include <cmath>
#include <numeric>

#include "codegen/kernels/attention/level_table.h"
#include "codegen/layout/codec.h"

namespace kvx {
namespace {

int significantBits(FloatType type) { return type == FloatType::BF16 ? 8 : 11; }

// How many bits a product gains from a whole number up to `largest`.
int bitsAddedBy(int largest) {
  const unsigned odd = largest - 1 | 1;
  return odd == 1 ? 0 : std::bit_width(odd);
}

bool decodesInPairs(const TensorLayout& tensor) {
  if (ir::hasTable(*tensor.spec)) return false;
  if (!tensor.scaleType) return true;
  if (tensor.hasByteParameters() || (tensor.side == kValues && tensor.meanType)) return false;
  const Levels levels = tensor.spec->format->levels;
  const bool hasOffsetsInRows = tensor.offsetType && tensor.scaling == Scaling::Rows;
  return tensor.scaleType != FloatType::F32 && levels != Levels::E5M2 && levels != Levels::E2M1 &&
         tensor.offsetType.value_or(*tensor.scaleType) == tensor.scaleType &&
         !(tensor.side == kKeys && hasOffsetsInRows);
}

}  // namespace

Decoding::Decoding(const TensorLayout& tensor, FloatType dtype, Method method)
    : type(tensor.spec->format ? FloatType::F16 : dtype),
      groupTokens_(tensor.spec->tokensTogether()) {
  // Codes are moved to the top of their byte. A shift to the left can run on the multiplier, which
  // is less busy than the unit that masks and shifts to the right.
  if (tensor.codesPerByte > 1) codeShifts_ = {8 - 2 * tensor.bits, 8 - tensor.bits};
  if (!tensor.spec->format) return;
  inPairs = decodesInPairs(tensor);
  dithers = !inPairs && tensor.side == kValues && !tensor.scaleType && !tensor.meanType;
  keepsOffsetsApart = inPairs && tensor.side == kKeys && (tensor.offsetType || tensor.meanType);
  scalesLogits = inPairs && tensor.side == kKeys && tensor.scaleType && tensor.groupTokens == 1 &&
                 tensor.channelGroups == 1;
  int levelBits = 0;
  if (ir::hasTable(*tensor.spec)) {
    reach = ir::tableExponent(*tensor.spec) + 1;
  } else if (const auto minifloat = ir::minifloatOf(*tensor.spec)) {
    reach = std::ilogb(minifloat->largest) + 1;
    levelExponent = 15 - minifloat->bias;
    levelBits = minifloat->mantissaBits + 1;
  } else {
    centre = ir::centreOf(*tensor.spec);
    if (centre == 0 && keepsOffsetsApart && tensor.offsetType) {
      centre = addedCentre = static_cast<float>(1 << (tensor.bits - 1));
    }
    reach = tensor.bits - (centre > 0 ? 1 : 0);
    const bool isWhole = centre > 0 && tensor.spec->format->levels != Levels::Symmetric;
    levelBits = bitsAddedBy(isWhole ? 1 << (tensor.bits - 1) : (1 << tensor.bits) - 1);
  }
  const int bits = levelBits + (tensor.scaleType ? significantBits(*tensor.scaleType) : 0);
  const bool addsOffsets = tensor.offsetType && !keepsOffsetsApart;
  if (!scalesLogits && (!inPairs || addsOffsets || bits > significantBits(type))) exactTerms = 2;
  if (tensor.side == kKeys) terms = exactTerms;
  if (inPairs) preparedBytes = tensor.codesByte + tensor.bytes - tensor.scalesByte;

  scalesWeights = method == Method::Registers && inPairs && tensor.side == kValues &&
                  tensor.scaling == Scaling::Columns &&
                  (!tensor.offsetType || tensor.spec->format->levels == Levels::Uniform);
  if (!scalesWeights) return;
  alternates = !ir::minifloatOf(*tensor.spec);
  const bool errorsAddUp =
      tensor.groupChannels * tensor.spec->groupTokens >= 128 || tensor.channelGroups == 1;
  mendsRounding = alternates && errorsAddUp && dtype == FloatType::F16 && tensor.bits > 1;
  levelExponent = 0;
  reach = kLargestOperand - 2;  // a scale below 4 keeps its product with a weight finite
}

int Decoding::offsetRuns(int tokens) const {
  return keepsOffsetsApart ? tokens / std::gcd(tokens, groupTokens_) : 0;
}

int sweepTokensFor(const PageLayout& layout, FloatType dtype, int wanted, int mostPages) {
  const Decoding keys(layout.keys, dtype);
  int tokens = layout.stripTokens;
  for (int more = tokens; more <= std::min(wanted, mostPages * layout.tokens);
       more += layout.stripTokens) {
    const bool fitsPages = layout.tokens % more == 0 || more % layout.tokens == 0;
    if (fitsPages && keys.offsetRuns(more) <= kMostOffsetRuns) tokens = more;
  }
  return tokens;
}

}  // namespace kvx
