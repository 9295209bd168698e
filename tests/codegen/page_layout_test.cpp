#include "codegen/layout/page_layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <utility>
#include <vector>

namespace kvx {
namespace {

constexpr int kLayouts = 200;

TensorSpec randomTensor(std::mt19937& random) {
  const auto between = [&](int least, int most) {
    return least + static_cast<int>(random() % (most - least + 1));
  };
  const int dim = between(0, 1) ? 16 * between(1, 16) : between(16, 256);
  TensorSpec tensor{.dim = dim, .groupChannels = dim};
  if (between(0, 9) == 0) return tensor;
  tensor.bits = between(1, 8);
  Format& format = tensor.format.emplace();
  if (between(0, 9) == 0) return tensor;
  const auto storedType = [&] { return between(0, 1) ? FloatType::F16 : FloatType::F32; };
  format.scaleType = storedType();
  if (between(0, 1)) format.offsetType = storedType();
  const bool alongTokens = between(0, 1);
  if (alongTokens) tensor.groupTokens = 16 * between(1, 4);
  if (between(0, 2)) tensor.groupChannels = alongTokens ? 1 : std::min(dim, 16 * between(1, 8));
  return tensor;
}

template <class Check>
void forRandomLayouts(Check check) {
  for (int seed = 0; seed < kLayouts && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    std::mt19937 random(seed);
    LayerSpec layer{.keys = randomTensor(random), .values = randomTensor(random)};
    if (seed % 4 == 0) layer.eviction.emplace();
    const PageLayout page(layer);
    for (const Side side : {kKeys, kValues}) check(page, page[side]);
  }
}

TEST(PageLayout, CodesFillTheirBitsExactlyOnce) {
  forRandomLayouts([](const PageLayout& page, const TensorLayout& tensor) {
    const int codeBits = page.tokens * roundUp(tensor.dim, 16) * tensor.spec->bits;
    ASSERT_EQ((tensor.scalesByte - tensor.codesByte) * 8, codeBits);
    std::vector<int> uses(codeBits);
    for (int token = 0; token < page.tokens; ++token) {
      for (int channel = 0; channel < tensor.paddedDim; ++channel) {
        const CodePlace<int> at = tensor.place(token, channel);
        const Cell<int> cell = tensor.cellAt(at);
        ASSERT_TRUE(cell.token == token && cell.channel == channel) << token << ", " << channel;
        for (int bit = at.index * tensor.bits; bit < (at.index + 1) * tensor.bits; ++bit) {
          const int byte = tensor.wordByte(at.strip, at.lane, bit / 16) - tensor.codesByte;
          ++uses.at(byte * 8 + at.element * 16 + bit % 16);
        }
      }
    }
    EXPECT_EQ(std::ranges::count(uses, 1), codeBits);
  });
}

TEST(PageLayout, EachGroupHasItsOwnScaleAndOffset) {
  forRandomLayouts([](const PageLayout& page, const TensorLayout& tensor) {
    if (!tensor.scaleType) return;
    const TensorSpec& spec = *tensor.spec;
    std::map<std::pair<int, int>, int> placeOfGroup;
    std::map<int, std::pair<int, int>> groupAtPlace;
    for (int token = 0; token < page.tokens; ++token) {
      for (int channel = 0; channel < spec.dim; ++channel) {
        const std::pair group(token / tensor.groupTokens, channel / spec.groupChannels);
        const int place = tensor.groupOf(token, channel);
        ASSERT_EQ(placeOfGroup.try_emplace(group, place).first->second, place);
        ASSERT_EQ(groupAtPlace.try_emplace(place, group).first->second, group);
      }
    }
    const int places = groupAtPlace.rbegin()->first + 1;
    EXPECT_LE(tensor.scalesByte + places * bytesOf(*tensor.scaleType), tensor.offsetsByte);
    if (!tensor.offsetType) return;
    EXPECT_LE(tensor.offsetsByte + places * bytesOf(*tensor.offsetType),
              tensor.codesByte + tensor.bytes);
  });
}

TEST(PageLayout, APageHoldsWholeGroupsOfKeysAndThenValues) {
  forRandomLayouts([](const PageLayout& page, const TensorLayout& tensor) {
    EXPECT_EQ(page.tokens % tensor.spec->groupTokens, 0);
    EXPECT_EQ(tensor.codesByte, tensor.side == kKeys ? 0 : page.keys.bytes);
    EXPECT_EQ(tensor.bytes % 16, 0);
    EXPECT_EQ(page.bytes, page.keys.bytes + page.values.bytes);
  });
}

// An engine may keep pages beyond a library's life, and only this version tells it that they
// differ.
TEST(PageLayout, ChangesOnlyWithItsVersion) {
  std::uint64_t hash = 0;
  const auto add = [&](std::initializer_list<int> numbers) {
    for (const int number : numbers) hash = hash * 1000003 + number;
  };
  forRandomLayouts([&](const PageLayout& page, const TensorLayout& tensor) {
    add({page.tokens, page.bytes, tensor.codesByte, tensor.scalesByte, tensor.offsetsByte});
    for (int token = 0; token < page.tokens; ++token) {
      for (int channel = 0; channel < tensor.dim; ++channel) {
        const CodePlace<int> at = tensor.place(token, channel);
        add({tensor.wordByte(at.strip, at.lane, at.index * tensor.bits / 16), at.element, at.index,
             tensor.scaleType ? tensor.groupOf(token, channel) : 0});
      }
    }
  });
  const std::map<int, std::uint64_t> hashOfVersion = {{2, 12956408344284079992U}};
  EXPECT_EQ(hash, hashOfVersion.at(kPageLayoutVersion));
}

}  // namespace
}  // namespace kvx
