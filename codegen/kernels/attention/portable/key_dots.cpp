#include "codegen/kernels/attention/portable/key_dots.h"

#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

constexpr int kRun = 4;  // of channels that are loaded together

}  // namespace

KeyDots::KeyDots(const Pass& pass, const Queries& queries, int sweepTokens)
    : pass_(pass),
      keys_(pass.layout.keys),
      queries_(queries),
      sweepTokens_(sweepTokens),
      isBare_(isBare(pass, kKeys, sweepTokens)),
      ofCentre_(isBare_ ? withCentre() : ForQueries()) {}

// The run of channels from `first + further`, which are both multiples of a run.
std::vector<F32> KeyDots::loadQuery(int query, I32 first, int further, bool isCoded) const {
  const Rows& rows = isCoded ? queries_.rotated : queries_.plain;
  if (!isCoded || !interleaves(keys_)) {
    return loadFloats(rows.at(0, first) + 4 * (query * rows.stride + further), kRun);
  }
  std::vector<F32> numbers(kRun);
  for (int i = 0; i < kRun; ++i) {
    numbers[i] = loadFloat(rows.at(query, unsorted(keys_, first + (further + i))));
  }
  return numbers;
}

// The dots with the level of code zero, over the lane's channels.
ForQueries KeyDots::withCentre() const {
  std::vector sums(queries_.count, Var<F32>(0.0F));
  const I32 mine = laneShift(keys_, pass_.team.lane).channel;
  loop(0, keys_.paddedDim, keys_.span, [&](I32 first) {
    for (int query = 0; query < queries_.count; ++query) {
      for (int channel = 0; channel < keys_.span / 4; channel += kRun) {
        for (const F32 number : loadQuery(query, first + mine, channel, true)) {
          sums[query] = sums[query] + number;
        }
      }
    }
  });
  ForQueries dots(sums.begin(), sums.end());
  for (F32& dot : dots) dot = dot * -centreOf(*keys_.spec);
  return dots;
}

// The mean is the same for all of a sweep's tokens, so lanes that can shuffle divide it further.
int KeyDots::lanesOfMean() const { return pass_.team.target.shufflesInWarp() ? kLanes : 4; }

void KeyDots::eachRunOfMean(llvm::function_ref<void(I32, Bool)> body) const {
  const int atOnce = kRun * lanesOfMean();
  for (int first = 0; first < keys_.paddedDim && isBare_ && keys_.meanType; first += atOnce) {
    const I32 channel = pass_.team.lane % lanesOfMean() * kRun + first;
    const Bool exists = first + atOnce <= keys_.paddedDim ? Bool(true) : channel < keys_.paddedDim;
    body(select(exists, channel, I32(0)), exists);
  }
}

Words KeyDots::fetchMean(Address page, I32 firstToken) const {
  Words pairs;
  eachRunOfMean([&](I32 channel, Bool /*exists*/) {
    const Address run = page + keys_.means().scaleByte(firstToken, channel);
    llvm::append_range(pairs, loadWords(run, kRun / 2, Access::Streaming));
  });
  return pairs;
}

// As with a key, the four lanes of a token have a part of each dot.
ForQueries KeyDots::withMean(const Words& pairs) const {
  ForQueries dots(queries_.count, F32(0.0F));
  auto run = pairs.begin();
  eachRunOfMean([&](I32 channel, Bool exists) {
    for (int query = 0; query < queries_.count; ++query) {
      const std::vector<F32> numbers = loadQuery(query, channel, 0, true);
      for (int i = 0; i < kRun; ++i) {
        const F32 mean = unpack(pass_.layer.dtype, select(exists, run[i / 2], I32(0)), i % 2);
        dots[query] = fma(numbers[i], mean, dots[query]);
      }
    }
    run += kRun / 2;
  });
  for (F32& dot : dots) {
    for (int mask = 4; mask < lanesOfMean(); mask *= 2) dot = dot + shuffleXor(dot, mask);
  }
  return dots;
}

std::vector<ForQueries> KeyDots::of(const Unit& unit, const Sweep& sweep, bool isCoded) const {
  const bool takesCodes = isCoded && isBare_;
  const I32 mine = laneShift(keys_, pass_.team.lane).channel;
  const std::vector<int> tokens = laneTokens(keys_, sweepTokens_);
  const int chunk = !isCoded                       ? keys_.span
                    : sweep.fetched[kKeys].empty() ? chunkChannels(keys_)
                                                   : keys_.paddedDim;
  std::vector sums(tokens.size(), std::vector(queries_.count, Var<F32>(0.0F)));
  std::vector<F32> scales;
  Words mean;
  if (takesCodes) {
    mean = sweep.fetchedMean.empty() ? fetchMean(sweep.page, sweep.firstToken) : sweep.fetchedMean;
    const Numbers scaleAt = codedParts(pass_, kKeys, sweep.from(kKeys, {0, 0}), Part::Scale);
    for (const auto [token, ofToken] : llvm::zip(tokens, sums)) {
      const float unitOfCodes = codeUnit(pass_.team.target, keys_, token, 0);
      scales.push_back(scaleAt(token, 0) * unitOfCodes);
      for (const auto [sum, dot] : llvm::zip(ofToken, ofCentre_)) sum = dot * (1 / unitOfCodes);
    }
  }
  loop(0, keys_.paddedDim, chunk, [&](I32 first) {
    const Numbers keyAt =
        isCoded ? sweep.numbers(pass_, kKeys, {0, first})
                : exactNumbers(pass_, kKeys, {unit.first, first}, {unit.begin, unit.end});
    std::vector<std::vector<F32>> queries(queries_.count);
    for (const int channel : laneChannels(keys_, chunk)) {
      for (int query = 0; query < queries_.count && channel % kRun == 0; ++query) {
        queries[query] = loadQuery(query, first + mine, channel, isCoded);
      }
      for (const auto [token, ofToken] : llvm::zip(tokens, sums)) {
        const F32 key = keyAt(token, channel);
        for (const auto [query, sum] : llvm::zip(queries, ofToken)) {
          sum = fma(query[channel % kRun], key, sum);
        }
      }
    }
  });
  std::vector<ForQueries> dots(tokens.size());
  for (const auto [ofToken, from] : llvm::zip(dots, sums)) ofToken.assign(from.begin(), from.end());
  const ForQueries ofMean = mean.empty() ? ForQueries() : withMean(mean);
  for (const auto [scale, ofToken] : llvm::zip(scales, dots)) {
    for (const auto [query, dot] : llvm::enumerate(ofToken)) {
      dot = ofMean.empty() ? dot * scale : fma(dot, scale, ofMean[query]);
    }
  }
  return dots;
}

}  // namespace kvx::ir
