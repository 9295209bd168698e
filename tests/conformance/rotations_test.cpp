// Each method holds a row's channels in other lanes, so each meets every kind of rotation.
#include "tests/conformance/exercise.h"

namespace kvx::conformance {
namespace {

struct Case {
  int dim;
  reference::Rotation rotation;
  std::string method;
};

std::vector<Named<Case>> cases() {
  std::vector<Named<Case>> all;
  for (const std::string method : {"codes", "registers", "shared", "channels"}) {
    all.push_back({method + "_of_a_whole_wide_head", {256, {256, 1}, method}});
    all.push_back({method + "_that_ends_inside_a_tile", {44, {8, 1}, method}});
    all.push_back({method + "_with_an_odd_stride", {80, {8, 3}, method}});
    all.push_back({method + "_of_six_sizes", {123, {123, 1, true}, method}});
  }
  return all;
}

class Rotations : public testing::TestWithParam<Named<Case>> {};

TEST_P(Rotations, AreUndone) {
  const auto& [dim, rotation, method] = GetParam().value;
  Layout layout = minMax(4, 1, 0, kBlock32);
  layout.rotation = rotation;
  Spec spec{{{layout, layout}}, {.qHeads = 7, .kvHeads = 1, .keyDim = dim}};
  const std::vector<std::string> schedules = schedulesOf(spec, method);
  if (schedules.empty()) GTEST_SKIP() << "no schedule of this method fits " << environment.target;
  spec.schedules = {schedules.front()};
  CheckedCache cache(spec, {.splits = 2});
  Sequence& sequence = cache.create();
  cache.append({{sequence, 150}});
  cache.step({{sequence, 2}});
}

INSTANTIATE_TEST_SUITE_P(Method, Rotations, testing::ValuesIn(cases()), kByName);

}  // namespace
}  // namespace kvx::conformance
