// Made-up queries, keys and values. Each number depends only on where it belongs, so a sequence's
// tokens are the same however they are batched.
#pragma once

#include <cstdint>
#include <functional>

namespace kvx::conformance {

enum class Role : std::uint8_t { Query, Key, Value };

struct Cell {
  Role role;
  int layer, position, head, channel;
  unsigned seed;

  // About normal, with mean 0 and deviation 1, and never beyond 3.5.
  [[nodiscard]] float noise() const {
    std::uint64_t bits = seed;
    for (const int part : {static_cast<int>(role), layer, position, head, channel}) {
      bits = (bits + part + 1) * 0x9e3779b97f4a7c15U;
      bits = (bits ^ bits >> 31) * 0xbf58476d1ce4e5b9U;
      bits ^= bits >> 29;
    }
    float sum = 0;
    for (int i = 0; i < 4; ++i) sum += static_cast<float>(bits >> 16 * i & 0xffff) - 32767.5F;
    return sum / 37837;
  }

  // The one of three that suits the cell's role.
  [[nodiscard]] float pick(float query, float key, float value) const {
    return role == Role::Query ? query : role == Role::Key ? key : value;
  }
};

// Its results are rounded to the model's type.
using Data = std::function<float(const Cell&)>;

// Values have no mean, so that a single token too many or too few shows in a long stream's output.
// Sizes differ from token to token and from channel to channel, so that a misplaced scale shows.
inline float ordinary(const Cell& cell) {
  const float byToken = 0.7F + 0.1F * static_cast<float>(cell.position % 7);
  const float byChannel = 0.6F + 0.2F * static_cast<float>((cell.channel + cell.channel / 16) % 5);
  return cell.noise() * cell.pick(1, byChannel, byToken * byChannel);
}

}  // namespace kvx::conformance
