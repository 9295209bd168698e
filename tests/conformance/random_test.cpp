// Seeded random specs, geometries and calls. Formats that kvx has never seen reach it as text.
#include <format>
#include <iostream>

#include "tests/conformance/exercise.h"
#include "tests/reference/random_layout.h"

namespace kvx::conformance {
namespace {

using reference::Random;

int randomDim(Random& random) {
  if (random.oneIn(4)) return random.between(16, 256);
  return random.among({16, 24, 32, 48, 64, 64, 72, 80, 96, 100, 112, 128, 128, 192, 256});
}

Layer randomLayer(Random& random, const Model& model, const std::string& name) {
  Layer layer{randomLayout(random, "keys_" + name), randomLayout(random, "values_" + name)};
  if (random.oneIn(3)) layer.window = random.between(1, random.among({20, 150, 400}));
  if (random.oneIn(4)) layer.softcap = random.among({1.0F, 5.0F, 50.0F});
  if (random.oneIn(4)) {
    layer.scale = random.among({0.25F, 1.5F}) / std::sqrt(static_cast<float>(model.keyDim));
  }
  return layer;
}

Spec randomSpec(Random& random) {
  Spec spec;
  Model& model = spec.model;
  model.kvHeads = random.between(1, sized(2, 4));
  model.qHeads = model.kvHeads * random.among({1, 1, 2, 3, 4, 4, 5, 7, 8, 12, 17});
  model.keyDim = randomDim(random);
  if (random.oneIn(4)) model.valueDim = randomDim(random);
  if (random.oneIn(3)) model.type = Type::BF16;
  model.sinks = random.oneIn(4);
  spec.layers = {randomLayer(random, model, "a")};
  if (random.oneIn(5)) spec.layers.push_back(randomLayer(random, model, "b"));
  if (random.oneIn(4)) spec.layers.push_back(Layer(spec.layers.front()));
  return spec;
}

kvx_cache_options randomOptions(Random& random) {
  return {.max_drop = random.among({16U, 16U, 1U, 70U, KVX_NO_DROP}),
          .slab_bytes = random.among({0U, 0U, 100000U}),
          .blocks = random.among({0U, 0U, 0U, 1U, 5U}),
          .splits = random.among({0U, 0U, 0U, 1U, 3U, 9U})};
}

// Makes random calls, and keeps a list of them to print if one goes wrong.
class Caller {
 public:
  Caller(Random& random, const Spec& spec, const kvx_cache_options& options)
      : random_(random),
        cache_(spec, options),
        maxDrop_(options.max_drop == KVX_NO_DROP ? 0 : static_cast<int>(options.max_drop)),
        log_(std::format("max_drop {}, slab_bytes {}, blocks {}, splits {}\n", maxDrop_,
                         options.slab_bytes, options.blocks, options.splits)) {}

  void run(int calls) {
    create();
    append();
    for (int i = 0; i < calls; ++i) callAtRandom();
    step();
    cache_.readAll();
  }

  [[nodiscard]] const std::string& log() const { return log_; }

 private:
  static constexpr std::size_t kMostSequences = 5;

  void callAtRandom() {
    const bool roomy = sequences_.size() < kMostSequences;
    switch (random_.between(0, 11)) {
      case 0: return roomy ? create() : release();
      case 1: return roomy ? fork() : release();
      case 2: return sequences_.size() > 1 ? release() : fork();
      case 3:
      case 4: return drop();
      case 5: return append();
      case 6: return decode();
      case 7: return cancelAPlan();
      default: return step();
    }
  }

  int anyIndex() { return random_.between(0, static_cast<int>(sequences_.size()) - 1); }

  Batch batchOf(const char* call, std::initializer_list<int> mostTokens) {
    log_ += call;
    Batch batch;
    const std::size_t first = anyIndex();
    for (std::size_t i = 0; i < sequences_.size(); ++i) {
      const std::size_t index = (first + i) % sequences_.size();
      if (i > 0 && random_.oneIn(3)) continue;
      const int tokens =
          i > 0 && random_.oneIn(6) ? 0 : random_.between(1, random_.among(mostTokens));
      batch.push_back({*sequences_[index], tokens});
      log_ += std::format(" [{}]: {} + {}", index, sequences_[index]->length, tokens);
    }
    log_ += '\n';
    return batch;
  }

  Form anyForm() {
    return {.outIsF32 = random_.oneIn(3),
            .withLse = !random_.oneIn(4),
            .spareRows = random_.between(0, 1),
            .placement = {random_.between(0, 1), random_.among({0, 0, 1, 3}), random_.oneIn(4)}};
  }

  void create() {
    const float size = random_.among({1.0F, 1.0F, 0.05F, 30.0F});
    log_ += std::format("create, with values of about {}\n", size);
    sequences_.push_back(
        &cache_.create([=](const Cell& cell) { return ordinary(cell) * cell.pick(1, 1, size); }));
  }

  void fork() {
    const int index = anyIndex();
    log_ += std::format("fork [{}]\n", index);
    sequences_.push_back(&cache_.fork(*sequences_[index]));
  }

  void release() {
    const int index = anyIndex();
    log_ += std::format("release [{}]\n", index);
    cache_.release(*sequences_[index]);
    sequences_.erase(sequences_.begin() + index);
  }

  void drop() {
    const int index = anyIndex();
    Sequence& sequence = *sequences_[index];
    const int most = sequence.length - std::max(0, sequence.greatestLength - maxDrop_);
    const int tokens = random_.oneIn(3) ? most : random_.between(0, most);
    log_ += std::format("drop [{}]: {} - {}\n", index, sequence.length, tokens);
    cache_.drop(sequence, tokens);
  }

  void append() {
    const Batch batch = batchOf("append", {40, 300, sized(300, 1500)});
    cache_.append(batch, anyForm());
  }

  void step() {
    const Batch batch = batchOf("step", {1, 1, 1, 5, sized(12, 60)});
    cache_.step(batch, anyForm());
  }

  void decode() {
    const int steps = random_.between(2, sized(12, 150));
    log_ += std::format("{} times ", steps);
    cache_.stepUnchecked(batchOf("step", {1, 1, 3}), steps);
  }

  void cancelAPlan() {
    must(cache_.plan(batchOf("cancelled plan", {1, 200}), 3));
    must(cache_.plan({}));
  }

  Random& random_;
  CheckedCache cache_;
  int maxDrop_;
  std::string log_;
  std::vector<Sequence*> sequences_;
};

class RandomSpec : public testing::TestWithParam<int> {};

TEST_P(RandomSpec, MatchesTheReference) {
  SCOPED_TRACE(std::format("--first-seed {} --seeds 1", GetParam()));
  Random random(GetParam());
  const Spec spec = randomSpec(random);
  // At once, since a fault on the device ends the process.
  if (environment.seeds == 1) std::cout << describe(spec) << std::flush;
  Caller caller(random, spec, randomOptions(random));
  try {
    caller.run(sized(14, 30));
  } catch (const testing::AssertionException&) {
    std::cout << "The calls, up to the one that failed:\n" << caller.log() << describe(spec);
    throw;
  }
}

INSTANTIATE_TEST_SUITE_P(Seed, RandomSpec,
                         testing::Range(environment.firstSeed,
                                        environment.firstSeed + environment.seeds),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kvx::conformance
