#include "codegen/kernels/rotation.h"

#include <bit>
#include <cmath>
#include <map>
#include <set>

namespace kvx::ir {
namespace {

int runOf(const Rotation& rotation) { return rotation.size * rotation.stride; }

int rotatedChannels(const TensorLayout& tensor, const Rotation& rotation) {
  return tensor.dim / runOf(rotation) * runOf(rotation);
}

// The channels [begin, end) go through transforms of one size.
struct Transforms {
  [[nodiscard]] float norm() const { return static_cast<float>(1 / std::sqrt(size)); }

  int begin, end, size;
};

// From the widest to the narrowest.
std::vector<Transforms> transformsOf(const TensorLayout& tensor) {
  const Rotation& rotation = *tensor.spec->rotation;
  if (std::has_single_bit<unsigned>(rotation.size)) {
    return {{0, rotatedChannels(tensor, rotation), rotation.size}};
  }
  std::vector<Transforms> all;
  for (int begin = 0; begin < rotation.size; begin = all.back().end) {
    const int size = static_cast<int>(std::bit_floor<unsigned>(rotation.size - begin));
    all.push_back({begin, begin + size, size});
  }
  return all;
}

constexpr int kMostRadix = 8;
constexpr int kSignBit = static_cast<int>(0x80000000U);

// The fixed sign of an original channel. The top bit of a hash gives it.
I32 signOf(const TensorLayout& tensor, I32 channel) {
  const Rotation& rotation = *tensor.spec->rotation;
  if (!rotation.isSigned) return 0;
  const I32 spread = (channel + 1) * static_cast<int>(0x9E3779B1U);
  const I32 sign = ((spread ^ (spread >> 15)) * static_cast<int>(0x85EBCA6BU)) & kSignBit;
  const int rotated = rotatedChannels(tensor, rotation);
  return rotated < tensor.paddedDim ? select(channel < rotated, sign, I32(0)) : sign;
}

F32 withSign(const TensorLayout& tensor, I32 channel, F32 number) {
  return fromBits(bitsOf(number) ^ signOf(tensor, channel));
}

// A warp's lanes start at only a few channels, so each picks its signs from words that are made
// now.
void applySigns(const TensorLayout& tensor, ChannelInLane channelOf, I32 firstChannel,
                llvm::MutableArrayRef<F32> numbers) {
  constexpr int kBits = 32;
  std::set<int> starts;
  for (int lane = 0; lane < kLanes; ++lane) starts.insert(channelOf(lane, 0));
  for (int first = 0; first < std::ssize(numbers); first += kBits) {
    const int count = std::min(kBits, static_cast<int>(numbers.size()) - first);
    I32 mine = 0;
    for (const int start : starts) {
      I32 signs = 0;
      for (int i = 0; i < count; ++i) {
        signs = signs | (signOf(tensor, start + channelOf(0, first + i)) >> i);
      }
      mine = select(firstChannel == start, signs, mine);
    }
    for (int i = 0; i < count; ++i) {
      numbers[first + i] = fromBits(bitsOf(numbers[first + i]) ^ ((mine << i) & kSignBit));
    }
  }
}

// The part of its channels that depends on the lane.
I32 firstChannelOf(const Team& team, ChannelInLane channelOf) {
  I32 channel = 0;
  for (int mask = 1; mask < kLanes; mask *= 2) {
    channel = channel + (team.lane & mask) / mask * channelOf(mask, 0);
  }
  return channel;
}

// Where the lanes' channels at one index lie on both sides of a limit, only the lane can tell.
Bool isBelow(const Team& team, ChannelInLane channelOf, int firstLanes, int limit) {
  if (firstLanes >= limit || firstLanes + channelOf(kLanes - 1, 0) < limit) {
    return firstLanes < limit;
  }
  return firstChannelOf(team, channelOf) + firstLanes < limit;
}

void butterflies(const TensorLayout& tensor, const Team& team, ChannelInLane channelOf,
                 llvm::MutableArrayRef<F32> numbers) {
  const std::vector<Transforms> all = transformsOf(tensor);
  std::map<int, F32*> byChannel;  // of the first lane
  for (int i = 0; i < std::ssize(numbers); ++i) byChannel[channelOf(0, i)] = &numbers[i];
  for (int bit = 1; bit < all.front().size; bit *= 2) {
    const int limit = all.back().end / (2 * bit) * (2 * bit);
    int mask = kLanes / 2;
    while (mask > 0 && channelOf(mask, 0) != bit) mask /= 2;
    for (const auto [channel, x] : byChannel) {
      if (channel >= limit) break;
      const Bool moves = isBelow(team, channelOf, channel, limit);
      if (mask > 0) {
        const F32 sign = select((team.lane & mask) == 0, F32(1.0F), F32(-1.0F));
        *x = select(moves, fma(*x, sign, shuffleXor(*x, mask)), *x);
      } else if ((channel & bit) == 0) {
        F32& y = *byChannel.at(channel + bit);
        std::tie(*x, y) = std::pair(select(moves, *x + y, *x), select(moves, *x - y, y));
      }
    }
  }
  for (const auto [channel, x] : byChannel) {
    if (channel >= all.back().end) break;
    F32 norm = 1.0F;
    for (const Transforms& each : llvm::reverse(all)) {
      norm = select(isBelow(team, channelOf, channel, each.end), F32(each.norm()), norm);
    }
    *x = *x * norm;
  }
}

// Does up to three stages of butterflies in registers, after those of `done` channels.
void transformPass(const TensorLayout& tensor, const Team& team, const Transforms& transforms,
                   const Rows& rows, I32 count, int done, bool undoes) {
  const int radix = std::min(kMostRadix, transforms.size / done);
  const int distance = done * tensor.spec->rotation->stride;
  const int perRow = (transforms.end - transforms.begin) / radix;
  const bool isLast = done * radix == transforms.size;
  const float norm = isLast ? transforms.norm() : 1;
  team.eachLane(count * perRow, [&](I32 index) {
    const I32 inRow = index % perRow;
    const I32 channel = inRow / distance * (distance * radix) + inRow % distance + transforms.begin;
    const Address first = rows.at(index / perRow, channel);
    const auto signedIf = [&](bool applies, int i, F32 number) {
      return applies ? withSign(tensor, channel + i * distance, number) : number;
    };
    std::vector<F32> x;
    x.reserve(radix);
    for (int i = 0; i < radix; ++i)
      x.push_back(signedIf(!undoes && done == 1, i, loadFloat(first + 4 * i * distance)));
    for (int bit = 1; bit < radix; bit *= 2) {
      for (int i = 0; i < radix; ++i) {
        if ((i & bit) == 0)
          std::tie(x[i], x[i + bit]) = std::pair(x[i] + x[i + bit], x[i] - x[i + bit]);
      }
    }
    for (int i = 0; i < radix; ++i)
      store(first + 4 * i * distance, signedIf(undoes && isLast, i, x[i] * norm));
  });
}

void transformRows(const TensorLayout& tensor, const Team& team, const Rows& rows, I32 count,
                   bool undoes) {
  if (!tensor.spec->rotation) return;
  const std::vector<Transforms> all = transformsOf(tensor);
  for (int done = 1; done < all.front().size; done *= kMostRadix) {
    for (const Transforms& each : all) {
      if (done == 1 || done < each.size) {
        transformPass(tensor, team, each, rows, count, done, undoes);
      }
    }
    team.syncLanes();
  }
}

}  // namespace

I32 unsorted(const TensorLayout& tensor, I32 channel) {
  const std::optional<Rotation>& rotation = tensor.spec->rotation;
  if (!rotation || rotation->stride == 1) return channel;
  const I32 inRun = channel % runOf(*rotation);
  const I32 moved =
      channel - inRun + inRun % rotation->size * rotation->stride + inRun / rotation->size;
  if (rotatedChannels(tensor, *rotation) == tensor.paddedDim) return moved;
  return select(channel < rotatedChannels(tensor, *rotation), moved, channel);
}

void rotateInPlace(const TensorLayout& tensor, const Team& team, const Rows& rows, I32 count) {
  transformRows(tensor, team, rows, count, /*undoes=*/false);
}

void unrotateInPlace(const TensorLayout& tensor, const Team& team, const Rows& rows, I32 count) {
  transformRows(tensor, team, rows, count, /*undoes=*/true);
}

void rotateInLanes(const TensorLayout& tensor, const Team& team, ChannelInLane channelOf,
                   llvm::MutableArrayRef<F32> numbers, Address scratch) {
  if (!tensor.spec->rotation) return;
  const I32 mine = firstChannelOf(team, channelOf);
  if (tensor.spec->rotation->isSigned) applySigns(tensor, channelOf, mine, numbers);
  if (interleaves(tensor)) {
    for (int i = 0; i < std::ssize(numbers); ++i) {
      store(scratch + mine * 4 + channelOf(0, i) * 4, numbers[i]);
    }
    team.syncLanes();
    for (int i = 0; i < std::ssize(numbers); ++i) {
      numbers[i] = loadFloat(scratch + unsorted(tensor, mine + channelOf(0, i)) * 4);
    }
    team.syncLanes();
  }
  butterflies(tensor, team, channelOf, numbers);
}

void unrotateInLanes(const TensorLayout& tensor, const Team& team, ChannelInLane channelOf,
                     llvm::MutableArrayRef<F32> numbers) {
  if (!tensor.spec->rotation) return;
  butterflies(tensor, team, channelOf, numbers);
  for (int i = 0; i < std::ssize(numbers); ++i) {
    const I32 channel = unsorted(tensor, firstChannelOf(team, channelOf) + channelOf(0, i));
    numbers[i] = withSign(tensor, channel, numbers[i]);
  }
}

}  // namespace kvx::ir
