// A few tiles of 16 tokens of keys or values, as the A operand of mma: codes as they are stored, or
// 16-bit rows. Loads are made where their result is first used.
#pragma once

#include <map>

#include "codegen/kernels/attention/queries.h"
#include "codegen/layout/code_strings.h"

namespace kvx::ir {

// The lane's place in a fragment: it holds rows g and g + 8, and the columns from 2t.
struct Quad {
  explicit Quad(const Team& team) : g(team.lane / 4), t(team.lane % 4) {}
  I32 g, t;
};

// Two neighbouring scales or offsets.
struct ParameterPair {
  FloatType type;
  Words words;
  bool isShort = false;  // both 16-bit types hold it exactly
  [[nodiscard]] F32 operator[](int index) const {
    return type == FloatType::F32 ? fromBits(words[index]) : unpack(type, words[0], index);
  }
};

// A lane's share of some tiles' scales as they are stored, by their type.
using ScaleWords = std::map<FloatType, Words>;

enum class Parameter : unsigned char { Scale, Offset, Mean };
// The layout whose scales are those parameters.
TensorLayout arrayOf(const TensorLayout& tensor, Parameter which);
// Words of any stored type, as words of the widened type.
Words widenAll(const Target& target, FloatType type, const Words& words);

// The B operand. For each half of its rows, it has 16-bit terms that sum to the exact numbers.
using BOperand = std::array<Words, 2>;
Accumulator multiply(FloatType dtype, const Fragment& a, const BOperand& b, Accumulator sum);

// The A operand: the levels of 16 tokens and 16 channels.
struct AOperand {
  [[nodiscard]] Accumulator times(const BOperand& b, Accumulator sum) const;

  FloatType dtype;
  // A table's levels need two 16-bit terms. Those fill a pair as they are looked up, so there is
  // one fragment for the even columns and one for the odd.
  std::vector<Fragment> fragments;
};

// What the tiles of keys, or of values, have in common.
class TileKind {
 public:
  TileKind(const TensorLayout& tensor, FloatType dtype, bool coded);

  [[nodiscard]] Scaling scaling() const { return coded ? tensor.scaling : Scaling::None; }
  [[nodiscard]] bool hasOffsets() const { return coded && tensor.offsetType; }
  [[nodiscard]] bool hasMeans() const { return coded && tensor.meanType; }
  // A level is its fragment's number times 2^exponent.
  [[nodiscard]] int exponent(int channelTile, int rowHalf) const;
  // Adds a sum of levels to a sum of those fragments' numbers.
  [[nodiscard]] F32 addInCodes(F32 to, F32 levels, int channelTile, int rowHalf) const;
  // The exponent of the largest B operand that is safe, if no scale is multiplied into it.
  [[nodiscard]] int headroom() const;

  const TensorLayout& tensor;
  FloatType dtype;
  bool coded;
  // Whether symmetric codes are multiplied as they are. Their centre times their scale then counts
  // as an offset, which saves an instruction for each pair.
  bool leavesCentre;

 protected:
  [[nodiscard]] int shift(int channelTile, int rowHalf) const;
};

class Tiles : public TileKind {
 public:
  // Tiles of a page, from its token `firstToken`.
  Tiles(const Pass& pass, Side side, int count, Address page, I32 firstToken, Address levelTable);
  // Tiles of exact rows.
  Tiles(const Pass& pass, Side side, int count);

  // The tiles start at slot `first`, and what lies outside `live` may be any bits. Values there are
  // made finite; keys are left for the caller to mask.
  void restrict(I32 first, const Slots& live);

  // Levels then come from this table of pairs.
  void lookUpPairsIn(Address table) { pairTable_ = table; }
  // Tiles of channels then count from the start of a slice of so many; see ChannelSlices::areAlike.
  void takeSlice(I32 index, int channelTiles);

  // Starts now the loads of all codes, or of all exact rows.
  void loadEarly();

  AOperand levels(int tile, int channelTile);

  // Loads `pairs` pairs of parameters. They start at the group that holds the tile's token
  // `laneToken` and the channel `laneChannel + channel`.
  [[nodiscard]] std::vector<ParameterPair> parameters(Parameter which, int tile, I32 laneToken,
                                                      I32 laneChannel, int channel,
                                                      int pairs) const;
  // Between them, the warp's lanes get every scale that the tiles multiply into the B operand, and
  // in bf16 every offset too, whose range is as wide. Tiles that are not restricted give those of
  // their whole page, which must be full.
  [[nodiscard]] ScaleWords scalesInOperand() const;
  // Zeroes the elements of a pair whose tokens are not live. The two tokens are neighbouring
  // columns of a fragment of values.
  [[nodiscard]] ParameterPair liveOnly(ParameterPair pair, int tile, int columnHalf) const;
  [[nodiscard]] Bool anyLive(int tile, int tiles) const;
  // How many tiles at a time are sure to lie in one group.
  [[nodiscard]] int tilesPerRun(Parameter which = Parameter::Scale) const;

  const int count;

 protected:
  [[nodiscard]] const Quad& quad() const { return quad_; }
  void loadLevels(int tile, int channelTile);
  // `page` is where a page would start that had these scales and offsets.
  void readParametersFrom(Address page) { page_ = page; }
  // The codes of a fragment's register `index`, at bit `to` of each half. The bits of `flips` are
  // then inverted.
  I32 codesAt(int to, int tile, int channelTile, int index, int flips = 0);

 private:
  [[nodiscard]] Bool isLive(int tile, int columnHalf, int element) const;
  [[nodiscard]] std::pair<int, int> stripAndBit(int tile, int channelTile, int index) const;
  [[nodiscard]] Words wordsOfPage(const TensorLayout& array) const;
  [[nodiscard]] Words wordsOfLiveGroups(const TensorLayout& array) const;
  I32 levelPair(int strip, int bit, int to);
  I32 lookUp(int strip, int bit, int element);
  Fragment lookUpPairs(int tile, int channelTile);
  I32 exactPair(int tile, int tokenHalf, int halfTile);

  const Pass& pass_;
  Quad quad_;
  Address page_, levelTable_;
  std::optional<Address> pairTable_;
  I32 firstToken_, first_;
  I32 firstChannel_ = 0;
  std::optional<Slots> live_;
  std::optional<CodeStrings> strings_;
  std::map<std::pair<int, int>, Words> exactPairs_;
};

// A pair of parameters for the A operand, as terms that sum to it.
Words termsOf(FloatType dtype, const ParameterPair& pair);
// A pair with 2^exponent in both halves.
I32 pairOfPowers(FloatType dtype, int exponent);
inline I32 pairOfOnes(FloatType dtype) { return pairOfPowers(dtype, 0); }
Accumulator zeros();

}  // namespace kvx::ir
