#include "codegen/kernels/attention/decoded/page_parameters.h"

#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "codegen/kernels/attention/tensor_cores/gain.h"

namespace kvx::ir {
namespace {

// With no scales it stays the gain. A higher one would let the weighted sums overflow.
int firstGain(const TensorLayout& tensor, const Decoding& decoding) {
  if (!tensor.scaleType) {
    return decoding.inPairs ? -decoding.levelExponent : kLargestOperand - decoding.reach;
  }
  const bool staysInF16 =
      decoding.inPairs && (tensor.scaleType == FloatType::F16 || tensor.meanType == FloatType::F16);
  return staysInF16 ? kLargestOperand - decoding.levelExponent : 64;
}

}  // namespace

PageParameters::PageParameters(const KernelContext& context, Side side, Method method)
    : context_(context),
      tensor_(context.layout[side]),
      decoding_(tensor_, context.layer.dtype, method),
      gain_(firstGain(tensor_, decoding_)),
      tooLarge_(powerOfTwo(kLargestOperand - decoding_.reach - gain_)) {}

// The sides share a branch, so that their loads are on their way together.
void PageParameters::prepare(llvm::ArrayRef<Destination> sides, llvm::ArrayRef<Address> pages,
                             Bool isWhole, const Slots& live, Bool stores) {
  std::vector<std::vector<Vector>> loaded;
  for (const auto& [side, to] : sides) {
    // Masks are seldom needed, so what they are made from must not be hoisted into registers.
    const I32 lane = side->context_.team.lane;
    const I32 renewed = constantOf(!isWhole) == 0 ? lane : shuffle(lane, lane) % kLanes;
    loaded.push_back(side->load(pages, renewed, kLanes, 4));
  }
  if (llvm::all_of(loaded, [](const auto& vectors) { return vectors.empty(); })) return;
  std::vector<F32> largest;
  Bool needsRoom = false;
  for (const auto [each, vectors] : llvm::zip(sides, loaded)) {
    each.side->zeroOutside(vectors, isWhole, live);
    largest.push_back(each.side->largestOf(vectors));
    if (!vectors.empty()) needsRoom = needsRoom | !(largest.back() < each.side->tooLarge_);
  }
  when(anyLane(needsRoom), [&] {
    for (const auto [each, number] : llvm::zip(sides, largest)) each.side->makeRoomFor(number);
  });
  for (const auto [each, vectors] : llvm::zip(sides, loaded)) {
    each.side->storeCopies(vectors, each.to, stores);
  }
}

std::vector<PageParameters::Vector> PageParameters::loadShare(llvm::ArrayRef<Address> pages,
                                                              int threads) const {
  const int rounds = (tensor_.offsetsByte - tensor_.scalesByte) / (4 * threads);
  return load(pages, context_.team.thread, threads, std::gcd(std::max(rounds, 1), 4));
}

Bool PageParameters::storeShare(const std::vector<Vector>& share, Address to) const {
  if (share.empty()) return false;
  if (tensor_.hasGapsInGroups()) return true;
  storeCopies(share, to, true);
  return !(largestOf(share) < tooLarge_);
}

void PageParameters::storeCopies(const std::vector<Vector>& vectors, Address to,
                                 Bool stores) const {
  if (!decoding_.inPairs) return;
  for (const Vector& vector : vectors) {
    Words words;
    for (const I32 pair : vector.words) words.push_back(inF16(vector, pair));
    const int further = vector.page * decoding_.preparedBytes - tensor_.scalesByte;
    when(vector.exists & stores, [&] { storeWords(to + (vector.byte + further), words); });
  }
}

std::vector<PageParameters::Vector> PageParameters::load(llvm::ArrayRef<Address> pages, I32 thread,
                                                         int threads, int mostWords) const {
  std::vector<Vector> vectors;
  for (const Parameter which : {Parameter::Scale, Parameter::Offset, Parameter::Mean}) {
    if (which == Parameter::Mean && !tensor_.meanType) continue;
    const TensorLayout array = arrayOf(tensor_, which);
    const int begin = array.scalesByte;
    const int end = array.offsetsByte;
    // A short array is spread over all the threads, each of which then has fewer words to convert.
    // A group stays with its gap, since `zeroOutside` tells the two apart by their place in a
    // vector.
    const int needed = std::max(roundUp(end - begin, 4 * threads) / (4 * threads),
                                array.hasGapsInGroups() ? 2 : 1);
    const int words = std::min(mostWords, static_cast<int>(std::bit_ceil<unsigned>(needed)));
    const int bytes = 4 * words;
    for (int page = 0; array.scaleType && page < std::ssize(pages); ++page) {
      const FloatType type = *array.scaleType;
      for (int done = 0; begin + done < end; done += threads * bytes) {
        const I32 wanted = thread * bytes + done;
        const bool isFull = begin + done + threads * bytes <= end;
        const I32 mine = isFull ? wanted : min(wanted, end - begin - bytes);
        vectors.push_back(
            {widened(type), which, page, mine / bytesOf(type), mine + begin,
             isFull ? Bool(true) : mine == wanted,
             widenAll(context_.team.target, type, loadWords(pages[page] + (mine + begin), words))});
      }
    }
  }
  return vectors;
}

void PageParameters::zeroOutside(std::vector<Vector>& vectors, Bool isWhole,
                                 const Slots& live) const {
  if (constantOf(!isWhole) == 0 && !tensor_.hasGapsInGroups()) return;
  const int tokens = context_.layout.tokens;
  for (Vector& vector : vectors) {
    const TensorLayout array = arrayOf(tensor_, vector.which);
    const I32 begin = live.begin - (vector.page * tokens + array.groupTokens);
    const I32 end = min(live.end - vector.page * tokens, tokens);
    const auto keep = [&](int index, int bits) {
      if (tensor_.hasGapsInGroups() && index % 2 == 1) return I32(0);
      const I32 token = array.firstTokenOf(vector.firstGroup + index);
      return select((token > begin) & (token < end), bits, I32(0));
    };
    for (int i = 0; i < std::ssize(vector.words); ++i) {
      vector.words[i] = vector.words[i] & (vector.type == FloatType::F32
                                               ? keep(i, -1)
                                               : keep(2 * i, 0xffff) | keep(2 * i + 1, ~0xffff));
    }
  }
}

// The lane's largest scale, or offset over 2^reach.
F32 PageParameters::largestOf(const std::vector<Vector>& vectors) const {
  std::array<ScaleWords, 2> words;
  for (const Vector& vector : vectors) {
    llvm::append_range(words[vector.which == Parameter::Scale ? 0 : 1][vector.type], vector.words);
  }
  const F32 scale = largestMagnitude(context_.team.target, words[0]).value_or(0.0F);
  const auto offset = largestMagnitude(context_.team.target, words[1]);
  return offset ? max(scale, *offset * std::ldexp(1.0F, -decoding_.reach)) : scale;
}

// The gain falls one octave further than is needed, so that slightly larger pages fit as well.
void PageParameters::makeRoomFor(F32 largest) {
  if (!tensor_.scaleType) return;
  for (int mask = 1; mask < kLanes; mask *= 2) largest = max(largest, shuffleXor(largest, mask));
  const int room = kLargestOperand - decoding_.reach;
  gain_ = context_.team.uniform(
      select(largest < tooLarge_, gain_, min(gain_, room - 2 - exponentOf(largest))));
  tooLarge_ = powerOfTwo(room - gain_);
}

I32 PageParameters::inF16(const Vector& vector, I32 pair) const {
  const bool isScale = vector.which == Parameter::Scale;
  const I32 gain = gain_ + (isScale ? decoding_.levelExponent : 0);
  const bool negatesSecond = isScale && decoding_.alternates;
  if (vector.type == FloatType::F16) {
    const F32 factor = powerOfTwo(gain);
    return pairProduct(FloatType::F16, pair,
                       packLoosely(FloatType::F16, factor, negatesSecond ? -factor : factor),
                       false);
  }
  // Magnitudes are held above that of fp16's exponent field 0, and are then moved into its fields.
  const I32 floor = (127 - 15 - gain) * inBothHalves(1 << 7);
  const I32 magnitudes = pairMax(FloatType::BF16, pair & inBothHalves(0x7fff), floor);
  const int sign = negatesSecond ? std::numeric_limits<int>::min() : 0;
  return andXor(pair, inBothHalves(0x8000), magnitudes * 8 + (sign - floor * 8));
}

Words offsetTokens(const KernelContext& context, Address prepared, I32 firstToken, int sweepTokens,
                   I32 firstChannel) {
  const TensorLayout& tensor = context.layout.keys;
  const TensorLayout keys = tensor.meanType ? tensor.means() : tensor;
  const Decoding decoding(tensor, context.layer.dtype);
  const Quad quad(context.team);
  const int runs = decoding.offsetRuns(sweepTokens);
  const int pageTokens = context.layout.tokens;
  const I32 token = firstToken + quad.g / 2 % runs * (sweepTokens / runs);
  const I32 page = sweepTokens > pageTokens ? token / pageTokens : I32(0);
  const I32 group =
      keys.groupOf<I32>(token - page * pageTokens, keys.channelAt<I32>(0, quad.t * 2));
  const I32 array = tensor.meanType
                        ? I32(tensor.meansByte - tensor.scalesByte)
                        : select(quad.g % 2 == 0, keys.offsetsByte - keys.scalesByte, I32(0));
  return loadWords(prepared + (page * decoding.preparedBytes + array + group * 2) +
                       keys.groupOf<I32>(0, firstChannel) * 2,
                   keys.span / 8);
}

}  // namespace kvx::ir
