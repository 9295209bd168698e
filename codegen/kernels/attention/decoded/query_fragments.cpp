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
  factors_.push_back(form_.hasGain ? applyQueryGain(numbers) : F32(1.0F));
  for (int i = 0; i < std::ssize(numbers); i += 2) {
    const int index = i % 4 + rowHalf;
    const I32 pair = fragments_[i / 4][index] =
        (form_.isRotated ? pack : packLoosely)(type, numbers[i], numbers[i + 1]);
    if (form_.terms == 1) continue;
    fragments_[form_.channelTiles + i / 4][index] = packLoosely(
        type, numbers[i] - unpack(type, pair, 0), numbers[i + 1] - unpack(type, pair, 1));
  }
}

QueryFragments::QueryFragments(const Team& team, const QueryForm& form, Address parked)
    : team_(team), form_(form), parked_(parked) {
  factors_ = form.hasGain ? loadFloats(factorsAt(parked), 2) : std::vector<F32>(2, 1.0F);
}

Address QueryFragments::factorsAt(Address parked) const {
  return parked + Quad(team_).g * 8 + (form_.bytes() - 4 * kTile);
}

void QueryFragments::park(Address to) const {
  for (int i = 0; i < std::ssize(fragments_); ++i) {
    storeWords(to + team_.lane * 16 + i * QueryForm::kFragmentBytes,
               {fragments_[i].begin(), fragments_[i].end()});
  }
  if (form_.hasGain) when(Quad(team_).t == 0, [&] { storeFloats(factorsAt(to), factors_); });
}

void QueryFragments::unpark() {
  for (int term = 0; term < form_.terms; ++term) {
    for (int c = 0; c < form_.channelTiles; ++c) fragments_.push_back(at(term, c));
  }
  parked_.reset();
}

Fragment QueryFragments::at(int term, int channelTile) const {
  const int index = term * form_.channelTiles + channelTile;
  if (!parked_) return fragments_[index];
  const Words words = loadWords(*parked_ + team_.lane * 16 + index * QueryForm::kFragmentBytes, 4);
  return {words[0], words[1], words[2], words[3]};
}

F32 QueryFragments::factor(int rowHalf) const { return factors_[rowHalf]; }

}  // namespace ir
}  // namespace kvx
