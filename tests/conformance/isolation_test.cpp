// NaN and infinity stay in the sequence that brought them, and every kernel still ends.
#include "tests/conformance/soundness.h"
#include "tests/reference/presets.h"

namespace kvx::conformance {
namespace {

// Puts `x`, of either sign, in about one of every `period` numbers of these roles.
Data spoiled(float x, const std::vector<Role>& roles, int period) {
  return [=](const Cell& cell) {
    const bool hit = std::ranges::count(roles, cell.role) != 0 &&
                     (cell.position * 131 + cell.channel) % period == 0;
    return hit ? std::copysign(x, cell.noise()) : ordinary(cell);
  };
}

void spoilHints(std::vector<StepTensors>& layers, int firstRow, int rows) {
  for (StepTensors& layer : layers) {
    if (!layer.hints) continue;
    std::vector<float> hints = layer.hints->download();
    for (int row = 0; row < rows; ++row) {
      hints[firstRow + row] = std::array{NAN, INFINITY, -INFINITY}[row % 3];
    }
    layer.hints->upload(hints);
  }
}

// Two runs make the same calls, so they get the same plans, and differ only in the neighbours'
// data.
class Neighbours {
 public:
  Neighbours(const Spec& spec, bool areSpoiled)
      : cache_(spec, {.kv_heads = 1, .blocks = environment.onCpu ? 2U : 0U}),
        evicts_(spec.policy),
        areSpoiled_(areSpoiled) {}

  // The outputs of the sequences that got only finite numbers.
  std::vector<float> run() {
    const std::vector everything = {Role::Query, Role::Key, Role::Value};
    const int prompt = sized(150, 1500);
    Sequence &before = create(), &after = create();
    std::vector<Sequence*> neighbours;
    for (const Data& data :
         {spoiled(NAN, everything, 1), spoiled(INFINITY, everything, 7),
          spoiled(NAN, {Role::Key}, 4001), spoiled(INFINITY, {Role::Query, Role::Value}, 4001)}) {
      neighbours.push_back(&create());
      if (areSpoiled_) neighbours.back()->data = data;
    }
    take(Action::Append, before, neighbours, after, prompt);

    // A child shares its parent's pages.
    neighbours.push_back(&cache_.fork(before));
    neighbours.back()->data = neighbours.front()->data;
    for (const int tokens : {1, 12, 1}) take(Action::Step, before, neighbours, after, tokens);

    // An heir gets the pages, rings and scratch that they leave.
    for (Sequence* neighbour : neighbours) cache_.release(*neighbour);
    Sequence& heir = create();
    take(Action::Append, before, {}, heir, prompt / 2);
    take(Action::Step, before, {}, heir, 1);

    for (Sequence* sequence : {&before, &after, &heir}) cache_.release(*sequence);
    EXPECT_EQ(cache_.stats().pages, 0U);
    return outputs_;
  }

 private:
  Sequence& create() {
    Sequence& sequence = cache_.create();
    if (evicts_) cache_.setBudget(sequence, inTokens(sized(50, 400), 20, 2));
    return sequence;
  }

  void take(Action action, Sequence& before, const std::vector<Sequence*>& neighbours,
            Sequence& after, int tokens) {
    Batch batch = {{before, tokens}};
    for (Sequence* neighbour : neighbours) batch.push_back({*neighbour, tokens});
    batch.push_back({after, tokens});
    std::vector<StepTensors> tensors = cache_.tensorsFor(batch, {.outIsF32 = true});
    cache_.feed(batch, tensors, action);
    if (areSpoiled_) spoilHints(tensors, tokens, neighbours.empty() ? 0 : tokens);
    must(cache_.plan(batch, 1, action));
    cache_.launch(tensors, action);
    if (action == Action::Append) return;

    const Output output = cache_.download(batch, tensors);
    for (const std::vector<float>& rows : {output.out, output.lse}) {
      const std::size_t each = rows.size() / batch.size();
      outputs_.insert(outputs_.end(), rows.begin(), rows.begin() + each);
      outputs_.insert(outputs_.end(), rows.end() - each, rows.end());
    }
  }

  CheckedCache cache_;
  bool evicts_, areSpoiled_;
  std::vector<float> outputs_;
};

void expectIsolation(const Spec& spec) {
  const std::vector<float> clean = Neighbours(spec, false).run();
  ASSERT_TRUE(std::ranges::all_of(clean, [](float x) { return std::isfinite(x); }));
  EXPECT_TRUE(sameBits(Neighbours(spec, true).run(), clean)) << describe(spec);
}

class NotFinite : public testing::TestWithParam<Named<Spec>> {};

TEST_P(NotFinite, ReachesNoOtherSequence) { expectIsolation(GetParam().value); }

INSTANTIATE_TEST_SUITE_P(Soundness, NotFinite, testing::ValuesIn(oneOfEachKind()), kByName);

TEST(FullNotFinite, InEveryPreset) {
  for (const auto& [name, layouts] : reference::presets()) expectIsolation(preset(name));
  expectIsolation(shortKivi({.type = Type::BF16}));
}

TEST(FullNotFinite, UnderEveryPolicy) {
  for (const auto& [name, policy] : reference::policies()) expectIsolation(smallEvicting(name));
}

}  // namespace
}  // namespace kvx::conformance
