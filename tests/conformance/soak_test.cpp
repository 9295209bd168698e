// Random joins, forks, drops and evictions in a pool that is too small, with the host running ahead
// of the device. A twin cache gets the calls that succeed, has all the room it wants, and keeps its
// sequences to the end of a round. Where a page lies changes nothing, so the two give the same
// bits.
#include <format>

#include "tests/conformance/soundness.h"
#include "tests/reference/random.h"

namespace kvx::conformance {
namespace {

constexpr int kRows = 1024;  // of made-up tokens, and of the outputs between two comparisons
constexpr int kMostSequences = 6;
constexpr int kLongestPrompt = 160;
constexpr int kCallsInARound = 60;

struct Side {
  Side(const Spec& spec, const kvx_cache_options& options) : cache(spec, options) {
    Sequence& source = cache.create();
    tensors = cache.tensorsFor({{source, kRows}}, {.withLse = false, .withHints = false});
    cache.feed({{source, kRows}}, tensors);
    cache.release(source);
  }

  CheckedCache cache;
  std::vector<StepTensors> tensors;
};

// The reference follows neither.
struct Pair {
  Sequence tight, twin;
};

class Soak {
 public:
  Soak(const Spec& spec, std::uint64_t poolBytes)
      : evicts_(spec.policy),
        random_(environment.firstSeed),
        tight_(spec, {.kv_heads = 1, .max_bytes = poolBytes, .slab_bytes = 1}),
        twin_(spec, {.kv_heads = 1}) {}

  void runRound() {
    for (int call = 0; call < kCallsInARound; ++call) makeACall();
    compareOutputs();
    while (!live_.empty()) leave();
    for (kvx_sequence* sequence : std::exchange(twinsLeft_, {})) kvx_sequence_release(sequence);
    for (const Side* side : {&tight_, &twin_}) {
      const kvx_stats stats = side->cache.stats();
      EXPECT_EQ(stats.sequences + stats.pages + stats.ring_bytes + stats.ledger_bytes, 0U)
          << stats.pages << " pages and " << stats.ring_bytes << " bytes of rings are held";
    }
  }

  struct Counts {
    int steps = 0, forks = 0, drops = 0, refusals = 0, evictions = 0;
  } counts;

 private:
  void makeACall() {
    const int call = live_.empty() ? 0 : random_.between(0, 9);
    if (call <= 2 && live_.size() == kMostSequences) return leave();
    switch (call) {
      case 0:
      case 1: return join();
      case 2: return fork();
      case 3: return drop();
      case 4: return evicts_ ? setBudget(any()) : drop();
      default: return step();
    }
  }

  Pair& any() {
    return *std::next(live_.begin(), random_.between(0, static_cast<int>(live_.size()) - 1));
  }

  // An engine that meets a full pool gives up a request.
  bool hasRoom(kvx_status status) {
    if (status != KVX_OUT_OF_MEMORY) return must(status), true;
    ++counts.refusals;
    leave();
    return false;
  }

  void leave() {
    const Pair& pair = any();
    kvx_sequence_release(pair.tight.handle);
    twinsLeft_.push_back(pair.twin.handle);
    live_.remove_if([&](const Pair& other) { return &other == &pair; });
  }

  void join() {
    Pair& pair = live_.emplace_back();
    must(kvx_sequence_create(tight_.cache.handle(), &pair.tight.handle));
    must(kvx_sequence_create(twin_.cache.handle(), &pair.twin.handle));
    if (evicts_) setBudget(pair);
    const int tokens = random_.between(1, kLongestPrompt);
    take({{pair.tight, tokens}}, {{pair.twin, tokens}}, tokens, Action::Append);
  }

  void setBudget(const Pair& pair) {
    const kvx_budget budget{.struct_size = sizeof budget,
                            .heavy_tokens = random_.between(0, 100),
                            .recent_tokens = random_.between(1, 40),
                            .slack = random_.among({0U, 8U})};
    for (const Sequence* each : {&pair.tight, &pair.twin}) {
      must(kvx_sequence_set_budget(each->handle, &budget));
    }
  }

  void fork() {
    const Pair& parent = any();
    Pair child;
    if (!hasRoom(kvx_sequence_fork(parent.tight.handle, nullptr, &child.tight.handle))) return;
    must(kvx_sequence_fork(parent.twin.handle, nullptr, &child.twin.handle));
    live_.push_back(child);
    ++counts.forks;
  }

  // It may be refused, past max_drop or an eviction, but then by both.
  void drop() {
    const Pair& pair = any();
    const int tokens = random_.between(1, 6);
    const kvx_status status = kvx_sequence_drop(pair.tight.handle, tokens, nullptr);
    ASSERT_EQ(kvx_sequence_drop(pair.twin.handle, tokens, nullptr), status);
    counts.drops += status == KVX_OK;
  }

  void step() {
    Batch tight, twin;
    int rows = 0;
    for (Pair& pair : live_) {
      const int tokens = random_.among({0, 1, 1, 1, 1, 4, sized(1, 40)});
      tight.push_back({pair.tight, tokens});
      twin.push_back({pair.twin, tokens});
      rows += tokens;
    }
    if (rows > 0) take(tight, twin, rows, Action::Step);
  }

  void take(const Batch& tight, const Batch& twin, int rows, Action action) {
    if (!hasRoom(tight_.cache.plan(tight, 1, action))) return;
    must(twin_.cache.plan(twin, 1, action));
    if (outputRows_ + rows > kRows) compareOutputs();
    const int firstRow = random_.between(0, kRows - rows);
    for (Side* side : {&tight_, &twin_}) {
      StepTensors& layer = side->tensors[0];
      for (Tensor* input : {&layer.q, &layer.k, &layer.v}) input->showRows(firstRow, rows);
      layer.out.showRows(outputRows_, rows);
      side->cache.launch(side->tensors, action);
    }
    if (action == Action::Step) outputRows_ += rows;
    ++counts.steps;
    for (const Entry& entry : tight) {
      std::uint32_t held = 0;
      must(kvx_sequence_get_rows(entry.sequence.get().handle, 0, &held));
      counts.evictions += held < kvx_sequence_length(entry.sequence.get().handle);
    }
  }

  void compareOutputs() {
    const auto collect = [&](Side& side) {
      Tensor& out = side.tensors[0].out;
      out.showRows(0, outputRows_);
      const std::vector<float> values = out.download();
      out.upload({});
      return values;
    };
    const std::vector<float> outputs = collect(tight_);
    if (!std::ranges::all_of(outputs, [](float x) { return std::isfinite(x); }) ||
        !sameBits(outputs, collect(twin_))) {
      stop(std::format("the outputs are wrong by step {}, with --first-seed {}", counts.steps,
                       environment.firstSeed));
    }
    outputRows_ = 0;
  }

  bool evicts_;
  reference::Random random_;
  Side tight_, twin_;
  std::list<Pair> live_;
  std::vector<kvx_sequence*> twinsLeft_;
  int outputRows_ = 0;
};

// Of pages and rings.
std::uint64_t bytesOfALongPrompt(const Spec& spec) {
  CheckedCache cache(spec, {.kv_heads = 1});
  must(cache.plan({{cache.create(), kLongestPrompt}}, 1, Action::Append));
  return cache.stats().page_bytes + cache.stats().ring_bytes;
}

class Soaked : public testing::TestWithParam<Named<Spec>> {};

TEST_P(Soaked, EveryPageIsFreeAfterwards) {
  const Spec& spec = GetParam().value;
  Soak soak(spec, 3 * bytesOfALongPrompt(spec));
  const int rounds = environment.isLong ? sized(30, 300) : sized(1, 10);
  for (int round = 0; round < rounds && !HasFailure(); ++round) soak.runRound();
  const auto [steps, forks, drops, refusals, evictions] = soak.counts;
  std::cout << std::format("{} steps, {} forks, {} drops, {} times full\n", steps, forks, drops,
                           refusals);
  EXPECT_GT(forks, 0);
  EXPECT_GT(refusals, 0);
  EXPECT_GT(spec.policy ? evictions : drops, 0);
}

INSTANTIATE_TEST_SUITE_P(Soundness, Soaked, testing::ValuesIn(oneOfEachKind()), kByName);

}  // namespace
}  // namespace kvx::conformance
