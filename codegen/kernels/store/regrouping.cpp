#include "codegen/kernels/store/regrouping.h"

#include <limits>

#include "codegen/layout/codec.h"

namespace kvx::ir {
namespace {

bool canSlide(const TensorLayout& tensor) {
  return tensor.offsetType && tensor.spec->format->levels != Levels::Table &&
         !minifloatOf(*tensor.spec);
}

float middleLevel(const TensorLayout& tensor) {
  return static_cast<float>((1 << tensor.bits) - 1) / 2 - centreOf(*tensor.spec);
}

Grid evenGrid(const TensorLayout& tensor, F32 scale, F32 offset) {
  const std::vector parameters{scale, roundParameter(*tensor.offsetType, offset)};
  return {parameters, parameters};
}

// A grid that spans one group's range is a poor one for all. Few levels do better closer together,
// and many levels must reach further. An anchor's scale has only three bits of mantissa, which
// shows that it needs no such change.
Grid anchorFrom(const TensorLayout& tensor, const Grid& grid) {
  constexpr int kLowBits = (1 << 20) - 1;
  const float stretch = std::min(0.4F * static_cast<float>(tensor.bits), 1.25F);
  const F32 scale = grid.stored[0];
  const F32 rounded = fromBits((bitsOf(scale * stretch) + (kLowBits + 1) / 2) & ~kLowBits);
  const F32 next =
      select((bitsOf(scale) & kLowBits) == 0, scale, roundParameter(*tensor.scaleType, rounded));
  return evenGrid(tensor, next, fma(scale - next, middleLevel(tensor), grid.stored[1]));
}

// The grid's levels, moved by whole steps to lie around the range.
Grid slidOnto(const TensorLayout& tensor, const Grid& grid, const Range& range) {
  const F32 scale = grid.stored[0];
  const F32 steps =
      roundEven(((range.min + range.max) * 0.5F - grid.stored[1]) / scale - middleLevel(tensor));
  return evenGrid(tensor, scale, fma(steps, scale, grid.stored[1]));
}

// A grid, and how far it moves a group's values.
struct Candidate {
  void add(F32 distance) {
    distance = min(abs(distance), std::numeric_limits<float>::max());  // as is a NaN
    furthest = max(furthest, distance);
    squares = fma(distance, distance, squares);
  }
  void replaceIf(Bool condition, const Candidate& other) {
    furthest = select(condition, other.furthest, furthest);
    for (std::size_t i = 0; i < grid.stored.size(); ++i) {
      grid.encoding[i] = select(condition, other.grid.encoding[i], grid.encoding[i]);
      grid.stored[i] = select(condition, other.grid.stored[i], grid.stored[i]);
    }
  }

  Grid grid;
  Var<F32> furthest = 0.0F;
  Var<F32> squares = 0.0F;
};

}  // namespace

std::vector<Grid> gridsForRegrouping(const TensorLayout& tensor, const FormatPrograms& programs,
                                     llvm::ArrayRef<GroupFacts> facts,
                                     llvm::ArrayRef<Grid> firstGrids, EachValue eachValue) {
  constexpr float kMuchFurther = 3;
  enum : std::uint8_t { kOwn, kAnchor, kSlid };
  std::vector<std::vector<Candidate>> groups;
  for (const auto [known, first] : llvm::zip(facts, firstGrids)) {
    const Grid anchor = canSlide(tensor) ? anchorFrom(tensor, first) : first;
    groups.push_back({{programs.gridOf(known)}, {anchor}});
    if (canSlide(tensor)) groups.back().push_back({slidOnto(tensor, anchor, known.range)});
  }
  eachValue([&](int group, F32 value) {
    for (Candidate& each : groups[group]) {
      each.add(programs.quantized(value, each.grid, facts[group].fitsF16()) - value);
    }
  });
  std::vector<Grid> grids;
  for (std::vector<Candidate>& of : groups) {
    Candidate& best = of[kAnchor];
    if (canSlide(tensor)) best.replaceIf(of[kSlid].squares < best.squares, of[kSlid]);
    best.replaceIf(best.furthest > of[kOwn].furthest * kMuchFurther, of[kOwn]);
    grids.push_back(best.grid);
  }
  return grids;
}

}  // namespace kvx::ir
