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

// The lane's pair of each half tile of channels, for query g of each eight from `firsts`. The
// caller's tensor need not be aligned, but it nearly always is.
std::vector<Words> loadQueryRows(const KernelContext& context, const Item& item,
                                 llvm::ArrayRef<I32> firsts) {
  const TensorLayout& keys = context.layout.keys;
  const Inputs& arguments = context.arguments;
  const Quad quad(context.team);
  const I32 mine = keys.channelAt<I32>(0, quad.t * 2);
  std::vector<Address> rows;
  for (const I32 first : firsts)
    rows.push_back(QueryPlace(context, item, first + quad.g).address(context));
  std::vector pairs(rows.size(), std::vector(keys.paddedDim / 8, Var<I32>(0)));
  const auto load = [&](int alignment) {
    for (const auto [row, ofRow] : llvm::zip(rows, pairs)) {
      for (int span = 0; span < keys.paddedDim; span += keys.span) {
        const bool inside = span + keys.span <= keys.dim;
        llvm::copy(loadChannels(keys, inside ? row + mine * 2 : row, inside ? span : mine + span,
                                keys.span / 4, inside, alignment),
                   ofRow.begin() + span / 8);
      }
    }
  };
  const I32 strays = lowWord(arguments.q) / 2 | arguments.qStrides[0] | arguments.qStrides[1];
  when(strays % std::gcd(keys.dim, keys.span / 4) == 0, [&] { load(8); }, [&] { load(1); });
  std::vector<Words> loaded;
  loaded.reserve(pairs.size());
  for (const auto& ofRow : pairs) loaded.emplace_back(ofRow.begin(), ofRow.end());
  return loaded;
}

// Returns the factor that undoes it.
F32 applyQueryGain(std::vector<F32>& numbers) {
  F32 peak = kLeastPeak;
  for (const F32 number : numbers) peak = max(peak, abs(number));
  for (const int mask : {1, 2}) peak = max(peak, shuffleXor(peak, mask));
  for (F32& number : numbers) number = number * powerOfTwo(kTopExponent - exponentOf(peak));
  return powerOfTwo(exponentOf(peak) - kTopExponent);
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

QueryFragments::QueryFragments(const Team& team, const QueryForm& form)
    : team_(team),
      form_(form),
      fragments_(static_cast<std::size_t>(form.terms) * form.channelTiles) {}

QueryFragments::QueryFragments(const KernelContext& context, const QueryForm& form,
                               const Item& item, I32 first, Address scratch)
    : QueryFragments(context.team, form) {
  const std::vector<Words> rows = loadQueryRows(context, item, {first, first + 8});
  for (const int rowHalf : {0, 1}) setRow(context, rowHalf, rows[rowHalf], scratch);
}

void QueryFragments::parkEight(const KernelContext& context, const Item& item, I32 octet,
                               llvm::ArrayRef<Parking> parkings, Address scratch) {
  const Team& team = context.team;
  const Words row = loadQueryRows(context, item, octet * 8).front();
  const I32 rowHalf = octet % 2;
  for (const auto& [form, firstTile] : parkings) {
    QueryFragments half(team, form);
    half.setRow(context, 0, row, scratch);
    const Address tile = firstTile + octet / 2 * form.bytes();
    const Address mine = tile + (team.lane * 16 + rowHalf * 4);
    for (int i = 0; i < std::ssize(half.fragments_); ++i) {
      for (const int index : {0, 2}) {
        store(mine + (i * QueryForm::kFragmentBytes + index * 4), half.fragments_[i][index]);
      }
    }
    half.storeSummary(0, half.summaryAt(tile, rowHalf));
  }
}

void QueryFragments::setRow(const KernelContext& context, int rowHalf, const Words& pairs,
                            Address scratch) {
  std::vector<F32> numbers;
  for (const I32 pair : pairs) {
    for (const int e : {0, 1}) numbers.push_back(unpack(context.layer.dtype, pair, e));
  }
  if (form_.isRotated) {
    const TensorLayout& keys = context.layout.keys;
    rotateQuadsRow(keys, team_, numbers, {scratch, queryStride(keys)});
  }
  setRow(rowHalf, numbers);
  if (form_.isRotated || form_.hasGain) return;
  for (const auto [i, pair] : llvm::enumerate(pairs)) fragments_[i / 2][i % 2 * 2 + rowHalf] = pair;
}

QueryFragments::QueryFragments(const Team& team, const QueryForm& form,
                               const std::array<std::vector<F32>, 2>& rows)
    : QueryFragments(team, form) {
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
  if (!form_.mayDropTerm) return;
  F32& norm = summary.secondNorm = sqrt(sumOverQuad(squares)) * summary.factor;
  for (const int mask : {4, 8, 16}) norm = max(norm, shuffleXor(norm, mask));
}

QueryFragments::QueryFragments(const Team& team, const QueryForm& form, Address parked)
    : team_(team), form_(form), parked_(parked) {
  if (!form.hasGain) return;
  for (const int rowHalf : {0, 1})
    summaries_[rowHalf].factor = loadFloat(summaryAt(parked, rowHalf));
}

Address QueryFragments::summaryAt(Address parked, I32 rowHalf) const {
  return parked + (Quad(team_).g + rowHalf * 8) * 16 + (form_.bytes() - 16 * kTile);
}

void QueryFragments::park(Address to, int heldTerms) {
  const int held = heldTerms * form_.channelTiles;
  parked_ = to + -held * QueryForm::kFragmentBytes;
  for (int i = held; i < std::ssize(fragments_); ++i) {
    storeWords(*parked_ + team_.lane * 16 + i * QueryForm::kFragmentBytes,
               {fragments_[i].begin(), fragments_[i].end()});
  }
  fragments_.resize(held);
  for (const int rowHalf : {0, 1}) storeSummary(rowHalf, summaryAt(*parked_, rowHalf));
}

void QueryFragments::storeSummary(int rowHalf, Address to) const {
  const Summary& of = summaries_[rowHalf];
  when(form_.hasGain || form_.isSummed ? Quad(team_).t == 0 : Bool(false),
       [&] { storeFloats(to, {of.factor, of.sums[0], of.sums[1], of.secondNorm}); });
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
