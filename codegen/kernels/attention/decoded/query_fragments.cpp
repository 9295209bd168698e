#include "codegen/kernels/attention/decoded/query_fragments.h"

#include <numeric>

#include "codegen/kernels/attention/tensor_cores/tiles.h"
#include "codegen/kernels/source/exact_rows.h"

namespace kvx {

QueryForm::QueryForm(const TensorLayout& keys, FloatType dtype, bool codedKeys)
    : type(codedKeys ? Decoding(keys, dtype).type : dtype),
      isRotated(codedKeys && keys.spec->rotation),
      hasGain(type == FloatType::F16 && (type != dtype || isRotated)),
      terms(isRotated ? 2 : 1),
      isSummed(codedKeys && Decoding(keys, dtype).scalesLogits &&
               Decoding(keys, dtype).centre != 0),
      mayDropTerm(isRotated && dtype == FloatType::BF16 && Decoding(keys, dtype).scalesLogits),
      channelTiles(keys.channelTiles) {}

namespace ir {
namespace {

// The lane's pair of each half tile of channels, for its two queries. The caller's tensor need not
// be aligned, but it nearly always is.
std::array<Words, 2> loadQueryRows(const KernelContext& context, const Item& item, I32 first) {
  const TensorLayout& keys = context.layout.keys;
  const Inputs& arguments = context.arguments;
  const Quad quad(context.team);
  const I32 mine = keys.channelAt<I32>(0, quad.t * 2);
  const std::array rows{QueryPlace(context, item, first + quad.g).address(context),
                        QueryPlace(context, item, first + quad.g + 8).address(context)};
  std::vector<Var<I32>> pairs(keys.paddedDim / 4, Var<I32>(0));
  const auto load = [&](int alignment) {
    auto next = pairs.begin();
    for (const Address row : rows) {
      for (int span = 0; span < keys.paddedDim; span += keys.span) {
        const bool inside = span + keys.span <= keys.dim;
        next =
            llvm::copy(loadChannels(keys, inside ? row + mine * 2 : row,
                                    inside ? span : mine + span, keys.span / 4, inside, alignment),
                       next);
      }
    }
  };
  const I32 strays = lowWord(arguments.q) / 2 | arguments.qStrides[0] | arguments.qStrides[1];
  when(strays % std::gcd(keys.dim, keys.span / 4) == 0, [&] { load(8); }, [&] { load(1); });
  const auto middle = pairs.begin() + keys.paddedDim / 8;
  return {Words(pairs.begin(), middle), Words(middle, pairs.end())};
}

// Returns the factor that undoes it.
F32 applyQueryGain(std::vector<F32>& numbers) {
  constexpr int kLargest = 13;
  F32 peak = 0x1p-100F;
  for (const F32 number : numbers) peak = max(peak, abs(number));
  for (const int mask : {1, 2}) peak = max(peak, shuffleXor(peak, mask));
  for (F32& number : numbers) number = number * powerOfTwo(kLargest - exponentOf(peak));
  return powerOfTwo(exponentOf(peak) - kLargest);
}

F32 sumOverQuad(F32 number) {
  for (const int mask : {1, 2}) number = number + shuffleXor(number, mask);
  return number;
}

}  // namespace

void rotateQuadsRow(const TensorLayout& tensor, const Team& team, std::vector<F32>& numbers,
                    const Rows& scratch) {
  const auto channelOf = [&](int lane, int index) {
    return tensor.channelAt(index / 2, lane % 4 * 2 + index % 2);
  };
  rotateInLanes(tensor, team, channelOf, numbers, scratch.at(Quad(team).g, 0));
}

QueryFragments::QueryFragments(const KernelContext& context, const QueryForm& form,
                               const Item& item, I32 first, Address scratch)
    : team_(context.team),
      form_(form),
      fragments_(static_cast<std::size_t>(form.terms) * form.channelTiles) {
  const std::array rows = loadQueryRows(context, item, first);
  for (const int rowHalf : {0, 1}) {
    std::vector<F32> numbers;
    for (const I32 pair : rows[rowHalf]) {
      for (const int e : {0, 1}) numbers.push_back(unpack(context.layer.dtype, pair, e));
    }
    if (form.isRotated) {
      const TensorLayout& keys = context.layout.keys;
      rotateQuadsRow(keys, team_, numbers, {scratch, queryStride(keys)});
    }
    setRow(rowHalf, numbers);
    if (form.isRotated || form.hasGain) continue;
    for (const auto [i, pair] : llvm::enumerate(rows[rowHalf]))
      fragments_[i / 2][i % 2 * 2 + rowHalf] = pair;
  }
}

QueryFragments::QueryFragments(const Team& team, const QueryForm& form,
                               const std::array<std::vector<F32>, 2>& rows)
    : team_(team),
      form_(form),
      fragments_(static_cast<std::size_t>(form.terms) * form.channelTiles) {
  for (const int rowHalf : {0, 1}) setRow(rowHalf, rows[rowHalf]);
}

void QueryFragments::setRow(int rowHalf, std::vector<F32> numbers) {
  const FloatType type = form_.type;
  Summary& summary = summaries_[rowHalf];
  if (form_.hasGain) summary.factor = applyQueryGain(numbers);
  std::array<F32, 2> sums{0.0F, 0.0F};
  F32 squares = 0.0F;
  for (int i = 0; i < std::ssize(numbers); i += 2) {
    const int index = i % 4 + rowHalf;
    const I32 pair = fragments_[i / 4][index] =
        (form_.isRotated ? pack : packLoosely)(type, numbers[i], numbers[i + 1]);
    sums[0] = sums[0] + (unpack(type, pair, 0) + unpack(type, pair, 1));
    if (form_.terms == 1) continue;
    const std::array left{numbers[i] - unpack(type, pair, 0),
                          numbers[i + 1] - unpack(type, pair, 1)};
    fragments_[form_.channelTiles + i / 4][index] = packLoosely(type, left[0], left[1]);
    sums[1] = sums[1] + (left[0] + left[1]);
    squares = fma(left[0], left[0], fma(left[1], left[1], squares));
  }
  for (int term = 0; term < form_.terms && form_.isSummed; ++term) {
    summary.sums[term] = sumOverQuad(sums[term]);
  }
  if (form_.mayDropTerm) summary.secondNorm = sqrt(sumOverQuad(squares));
}

QueryFragments::QueryFragments(const Team& team, const QueryForm& form, Address parked)
    : team_(team), form_(form), parked_(parked) {
  if (!form.hasGain) return;
  for (const int rowHalf : {0, 1})
    summaries_[rowHalf].factor = loadFloat(summaryAt(parked, rowHalf));
}

Address QueryFragments::summaryAt(Address parked, int rowHalf) const {
  return parked + Quad(team_).g * 16 + (form_.bytes() - 16 * kTile + rowHalf * 128);
}

void QueryFragments::park(Address to, int heldTerms) {
  const int held = heldTerms * form_.channelTiles;
  parked_ = to + -held * QueryForm::kFragmentBytes;
  for (int i = held; i < std::ssize(fragments_); ++i) {
    storeWords(*parked_ + team_.lane * 16 + i * QueryForm::kFragmentBytes,
               {fragments_[i].begin(), fragments_[i].end()});
  }
  fragments_.resize(held);
  if (!form_.hasGain && !form_.isSummed) return;
  when(Quad(team_).t == 0, [&] {
    for (const int rowHalf : {0, 1}) {
      const auto& [factor, sums, secondNorm] = summaries_[rowHalf];
      storeFloats(summaryAt(*parked_, rowHalf), {factor, sums[0], sums[1], secondNorm});
    }
  });
}

void QueryFragments::unpark() {
  for (int term = 0; term < form_.terms; ++term) {
    for (int c = 0; c < form_.channelTiles; ++c) fragments_.push_back(at(term, c));
  }
  summaries_ = {summary(0), summary(1)};
  parked_.reset();
}

Fragment QueryFragments::at(int term, int channelTile) const {
  const int index = term * form_.channelTiles + channelTile;
  if (index < std::ssize(fragments_)) return fragments_[index];
  const Words words = loadWords(*parked_ + team_.lane * 16 + index * QueryForm::kFragmentBytes, 4);
  return {words[0], words[1], words[2], words[3]};
}

// Only the factor is worth a register while the tile is parked.
QueryFragments::Summary QueryFragments::summary(int rowHalf) const {
  if (!parked_ || (!form_.isSummed && !form_.mayDropTerm)) return summaries_[rowHalf];
  const std::vector<F32> loaded = loadFloats(summaryAt(*parked_, rowHalf), 4);
  return {loaded[0], {loaded[1], loaded[2]}, loaded[3]};
}

}  // namespace ir
}  // namespace kvx
