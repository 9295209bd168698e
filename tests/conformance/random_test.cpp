// Seeded random specs, geometries and calls. Formats that kvx has never seen reach it as text.
#include <format>
#include <iostream>

#include "tests/conformance/checked_engine.h"
#include "tests/conformance/exercise.h"
#include "tests/reference/random_layout.h"
#include "tests/reference/random_policy.h"

namespace kvx::conformance {
namespace {

using reference::Random;

int randomDim(Random& random) {
  if (random.oneIn(12)) return random.among({320, 512, 512, random.between(257, 512)});
  if (random.oneIn(4)) return random.between(16, 256);
  return random.among({16, 24, 32, 48, 64, 64, 72, 80, 96, 100, 112, 128, 128, 192, 256});
}

Layer randomLayer(Random& random, const Model& model, const std::string& name, bool evicts) {
  Layer layer{randomLayout(random, "keys_" + name, evicts),
              randomLayout(random, "values_" + name, evicts)};
  if (random.oneIn(3)) layer.window = random.between(1, random.among({20, 150, 400}));
  layer.isChunked = layer.window > 0 && random.oneIn(3);
  if (random.oneIn(4)) layer.softcap = random.among({1.0F, 5.0F, 50.0F});
  if (random.oneIn(4)) {
    layer.scale = random.among({0.25F, 1.5F}) / std::sqrt(static_cast<float>(model.keyDim));
  }
  return layer;
}

// Under a policy every step is read back and judged, so there are fewer heads.
Model randomHeads(Random& random, Type type, bool evicts) {
  Model model{.kvHeads = random.between(1, evicts ? 3 : sized(2, 4)), .type = type};
  model.qHeads = model.kvHeads * (evicts ? random.among({1, 2, 3, sized(4, 5), sized(2, 8)})
                                         : random.among({1, 1, 2, 3, 4, 4, 5, 7, 8, 12, 17}));
  model.keyDim = randomDim(random);
  if (random.oneIn(4)) model.valueDim = randomDim(random);
  model.sinks = random.oneIn(4);
  return model;
}

Spec randomLayers(Random& random, bool evicts) {
  Spec spec{.model = randomHeads(random, random.oneIn(3) ? Type::BF16 : Type::F16, evicts)};
  spec.layers = {randomLayer(random, spec.model, "a", evicts)};
  if (random.oneIn(4)) {
    if (random.oneIn(2)) spec.unlike[1] = randomHeads(random, spec.model.type, evicts);
    spec.layers.push_back(randomLayer(random, spec.modelOf(1), "b", evicts));
  }
  spec.period = random.among({1, 1, 1, 2, 4});
  if (random.oneIn(4)) spec.layers.push_back(Layer(spec.layers.front()));
  // A stream that lost all its pages would take a new mean, which the reference cannot foresee.
  const bool keepsAPage = evicts && std::ranges::any_of(spec.layers, [](const Layer& layer) {
                            return layer.keys.meanTokens || layer.values.meanTokens;
                          });
  if (keepsAPage || random.oneIn(3))
    spec.layers.front().keys.exactFirst = random.among({1, 4, 16, 37, 70});
  return spec;
}

Spec randomSpec(Random& random) {
  Spec spec = randomLayers(random, false);
  spec.model.latent = random.oneIn(8);
  for (auto& [layer, model] : spec.unlike) model.latent = spec.model.latent;
  return spec;
}

Spec randomEvictingSpec(Random& random) {
  Spec spec = randomLayers(random, true);
  spec.policy = randomPolicy(random);
  // Only a layer without a window shows the whole of a set that all layers keep.
  if (spec.policy->scope == reference::Scope::OneSet) spec.layers.front().window = 0;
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
        spec_(spec),
        cache_(spec, options),
        log_(std::format("max_drop {}, slab_bytes {}, blocks {}, splits {}\n", cache_.maxDrop(),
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
    switch (random_.between(0, 14)) {
      case 0: return roomy ? create() : release();
      case 1: return roomy ? fork() : release();
      case 2: return sequences_.size() > 1 ? release() : fork();
      case 3:
      case 4: return drop();
      case 5: return evicts() && random_.oneIn(3) ? declarePrompt(anyIndex()) : append();
      case 6: return decode();
      case 7: return evicts() && random_.oneIn(2) ? changeBudget(anyIndex()) : cancelAPlan();
      case 8: return moveThroughHost();
      case 9: return rewindAFork();
      case 10: return evicts() ? evictAtOnce() : step();
      default: return step();
    }
  }

  int anyIndex() { return random_.between(0, static_cast<int>(sequences_.size()) - 1); }

  // A step must not pass the end of a declared prompt.
  static int allowed(const Sequence& sequence, int tokens) {
    const int left = sequence.evictor ? sequence.evictor->declaredTokensLeft() : 0;
    return left > 0 ? std::min(left, tokens) : tokens;
  }

  Batch batchOf(const char* call, std::initializer_list<int> mostTokens) {
    log_ += call;
    Batch batch;
    const std::size_t first = anyIndex();
    for (std::size_t i = 0; i < sequences_.size(); ++i) {
      const std::size_t index = (first + i) % sequences_.size();
      if (i > 0 && random_.oneIn(3)) continue;
      const int wanted =
          i > 0 && random_.oneIn(6) ? 0 : random_.between(1, random_.among(mostTokens));
      const int tokens = allowed(*sequences_[index], wanted);
      batch.push_back({*sequences_[index], tokens});
      log_ += std::format(" [{}]: {} + {}", index, sequences_[index]->length, tokens);
    }
    log_ += '\n';
    return batch;
  }

  [[nodiscard]] bool evicts() const { return sequences_.front()->evictor.has_value(); }

  Form anyForm() {
    return {.outIsF32 = random_.oneIn(3),
            .withLse = !random_.oneIn(4),
            .spareRows = random_.between(0, 1),
            .placement = {random_.between(0, 1), random_.among({0, 0, 1, 3}), random_.oneIn(4)},
            .withHints = !random_.oneIn(5),
            .hintsByHead = random_.oneIn(2),
            .attendsFirst = random_.oneIn(4)};
  }

  void create() {
    const float size = random_.among({1.0F, 1.0F, 0.05F, 30.0F});
    log_ += std::format("create, with values of about {}\n", size);
    sequences_.push_back(
        &cache_.create([=](const Cell& cell) { return ordinary(cell) * cell.pick(1, 1, size); }));
    if (evicts() && random_.oneIn(2)) declarePrompt(sequences_.size() - 1);
  }

  void declarePrompt(std::size_t index) {
    Sequence& sequence = *sequences_[index];
    const int prompt = random_.between(20, 260);
    log_ += std::format("prompt [{}]: {} + {}\n", index, sequence.length, prompt);
    cache_.setPromptLength(sequence, prompt);
    while (sequence.evictor->declaredTokensLeft() > 0 && !random_.oneIn(5)) append();
  }

  void changeBudget(int index) {
    const Budget budget = randomBudget(random_);
    log_ += std::format(
        "budget [{}]: heavy {} or {}, recent {} or {}, pin_first {}, slack {}, min_length {}\n",
        index, budget.heavyTokens, budget.heavyRatio, budget.recentTokens, budget.recentRatio,
        budget.pinFirst, budget.slack, budget.minLength);
    cache_.setBudget(*sequences_[index], budget);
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
    const int most = sequence.length - std::max(0, sequence.greatestLength - cache_.maxDrop());
    const int tokens = random_.oneIn(3) ? most : random_.between(0, most);
    log_ += std::format("drop [{}]: {} - {}\n", index, sequence.length, tokens);
    if (!evicts()) return cache_.drop(sequence, tokens);
    // The policy may have acted on them; a refusal must then change nothing.
    if (cache_.tryDrop(sequence, tokens) != KVX_OK) log_ += std::format("{}\n", kvx_last_error());
  }

  void moveThroughHost() {
    const int index = anyIndex();
    log_ += std::format("export and import [{}]\n", index);
    cache_.moveThroughHost(*sequences_[index]);
  }

  // The fork shares pages with a sequence that the reference still follows.
  void rewindAFork() {
    const int index = anyIndex();
    Sequence& child = cache_.fork(*sequences_[index]);
    int furthest = child.greatestLength;
    for (int round = 0; round < 2 && child.length > 0 && !hasLeftTokens(furthest); ++round) {
      const int tokens = random_.between(1, child.length);
      const int more = random_.between(1, 150);
      log_ +=
          std::format("rewind a fork of [{}]: {} - {} + {}\n", index, child.length, tokens, more);
      cache_.rewind(child, tokens);
      if (random_.oneIn(2)) cache_.moveThroughHost(child);
      if (evicts()) cache_.setPromptLength(child, more + 2);
      cache_.step({{child, 1}});
      cache_.append({{child, more}});
      cache_.step({{child, 1}});
      furthest = std::max(furthest, child.length);
    }
    cache_.release(child);
  }

  [[nodiscard]] bool hasLeftTokens(int furthest) const {
    const int shortest = furthest - cache_.maxDrop();
    return std::ranges::any_of(spec_.layers, [&](const Layer& layer) {
      return layer.window > 0 && layer.window < shortest;
    });
  }

  void evictAtOnce() {
    const int index = anyIndex();
    log_ += std::format("evict [{}]\n", index);
    if (spec_.policy->reads.contains(reference::Signal::Hint))
      cache_.replaceHints(*sequences_[index]);
    if (random_.oneIn(2)) changeBudget(index);
    cache_.evict(*sequences_[index]);
  }

  void append() {
    const Batch batch = batchOf("append", {40, 300, evicts() ? 300 : sized(300, 1500)});
    cache_.append(batch, anyForm());
  }

  void step() {
    const Batch batch = batchOf("step", {1, 1, 1, 5, sized(12, 60)});
    cache_.step(batch, anyForm());
  }

  void decode() {
    if (evicts()) {
      for (int i = 0; i < 3; ++i) cache_.step(batchOf("step", {1}));
      return;
    }
    const int steps = random_.between(2, sized(12, 150));
    log_ += std::format("{} times ", steps);
    cache_.stepUnchecked(batchOf("step", {1, 1, 3}), steps);
  }

  void cancelAPlan() {
    must(cache_.plan(batchOf("cancelled plan", {1, 200}), evicts() ? 1 : 3));
    must(cache_.plan({}));
  }

  Random& random_;
  const Spec& spec_;
  CheckedCache cache_;
  std::string log_;
  std::vector<Sequence*> sequences_;
};

// On a GPU compiling is the slow part, so each spec serves several caches.
void runSeed(int seed, Spec (*makeSpec)(Random&)) {
  SCOPED_TRACE(std::format("--first-seed {} --seeds 1", seed));
  Random random(seed);
  const Spec spec = makeSpec(random);
  // At once, since a fault on the device ends the process.
  if (environment.seeds == 1) std::cout << describe(spec) << std::flush;
  for (int round = 0; round < sized(1, 3); ++round) {
    Caller caller(random, spec, randomOptions(random));
    try {
      caller.run(14);
    } catch (const testing::AssertionException&) {
      std::cout << "The calls, up to the one that failed:\n" << caller.log();
      if (environment.seeds > 1) std::cout << describe(spec);
      throw;
    }
  }
}

class Drawn : public testing::TestWithParam<int> {};

TEST_P(Drawn, Spec) { runSeed(GetParam(), randomSpec); }
TEST_P(Drawn, Policy) { runSeed(GetParam(), randomEvictingSpec); }

// Requests come, share prefixes, have drafts rejected and leave.
void serveAtRandom(Random& random, CheckedEngine& engine, const EngineOptions& options) {
  std::vector<Request*> running;
  for (int step = 0; step < 10; ++step) {
    if (running.size() > 1 && random.oneIn(4)) {
      engine.release(*running.front());
      running.erase(running.begin());
    }
    if (engine.hasFreeSlot() && (running.empty() || random.oneIn(2))) {
      const bool shares = !running.empty() && engine.canShare() && random.oneIn(2);
      running.push_back(
          shares ? &engine.share(*running.back(), running.back()->length / engine.blockTokens())
                 : &engine.create());
    }
    Turns turns;
    for (Request* request : running) {
      const int most =
          std::min(random.among({1, 1, 5, 40, 230}), options.maxLength - request->length);
      turns.push_back({*request, most > 0 && !random.oneIn(8) ? random.between(1, most) : 0});
    }
    engine.step(turns);
    for (const auto& [request, tokens] : turns) {
      engine.rewind(request, random.between(0, std::min(options.maxDraft, tokens)));
    }
  }
  Turns last;
  for (Request* request : running) last.push_back({*request, 0});
  engine.step(last);
}

TEST_P(Drawn, Pool) {
  SCOPED_TRACE(std::format("--first-seed {} --seeds 1", GetParam()));
  Random random(GetParam());
  Spec spec = randomSpec(random);
  spec.layers.resize(1);
  spec.unlike.clear();
  spec.period = 1;
  spec.model.qHeads = std::min(spec.model.qHeads, 8 * spec.model.kvHeads);
  for (int round = 0; round < sized(1, 3); ++round) {
    const EngineOptions options{.units = random.among({1, 1, 3}),
                                .tailRows = random.among({0, 0, 16}),
                                .maxDraft = random.among({0, 4}),
                                .blocks = random.among({0, 1, 5, 23}),
                                .headsOutermost = random.oneIn(3),
                                .maxLength = 700};
    CheckedEngine engine(spec, options);
    serveAtRandom(random, engine, options);
  }
}

INSTANTIATE_TEST_SUITE_P(Seed, Drawn,
                         testing::Range(environment.firstSeed,
                                        environment.firstSeed + environment.seeds),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace kvx::conformance
