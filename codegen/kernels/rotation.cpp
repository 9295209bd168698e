#include "codegen/kernels/rotation.h"

#include <cmath>

namespace kvx::ir {
namespace {

int runOf(const Rotation& rotation) { return rotation.size * rotation.stride; }

int rotatedChannels(const TensorLayout& tensor, const Rotation& rotation) {
  return tensor.dim / runOf(rotation) * runOf(rotation);
}

float normOf(const Rotation& rotation) { return static_cast<float>(1 / std::sqrt(rotation.size)); }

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
  const std::optional<Rotation>& rotation = tensor.spec->rotation;
  if (!rotation || rotatedChannels(tensor, *rotation) == 0) return;
  // Each pass does up to three stages of butterflies in registers.
  for (int done = 1; done < rotation->size;) {
    const int radix = std::min(8, rotation->size / done);
    const int distance = done * rotation->stride;
    const int perRow = rotatedChannels(tensor, *rotation) / radix;
    done *= radix;
    const float norm = done == rotation->size ? normOf(*rotation) : 1;
    team.eachLane(count * perRow, [&](I32 index) {
      const I32 inRow = index % perRow;
      const Address first =
          rows.at(index / perRow, inRow / distance * (distance * radix) + inRow % distance);
      std::vector<F32> x;
      x.reserve(radix);
      for (int i = 0; i < radix; ++i) x.push_back(loadFloat(first + 4 * i * distance));
      for (int bit = 1; bit < radix; bit *= 2) {
        for (int i = 0; i < radix; ++i) {
          if ((i & bit) == 0)
            std::tie(x[i], x[i + bit]) = std::pair(x[i] + x[i + bit], x[i] - x[i + bit]);
        }
      }
      for (int i = 0; i < radix; ++i) store(first + 4 * i * distance, x[i] * norm);
    });
    team.syncLanes();
  }
}

F32 unrotated(const TensorLayout& tensor, I32 channel, llvm::function_ref<F32(I32)> rotated) {
  const std::optional<Rotation>& rotation = tensor.spec->rotation;
  if (!rotation) return rotated(channel);
  const Bool moved = channel < rotatedChannels(tensor, *rotation);
  const I32 inRun = channel % runOf(*rotation);
  const I32 first =
      select(moved, channel - inRun + inRun % rotation->stride * rotation->size, channel);
  const F32 norm = select(moved, F32(normOf(*rotation)), F32(1.0F));
  Var<F32> sum = 0.0F;
  loop(0, select(moved, I32(rotation->size), I32(1)), 1, [&](I32 term) {
    I32 parity = term & (inRun / rotation->stride);
    for (const int shift : {4, 2, 1}) parity = parity ^ (parity >> shift);
    sum = fma(rotated(first + term), select((parity & 1) == 0, norm, -norm), sum);
  });
  return sum;
}

}  // namespace kvx::ir
