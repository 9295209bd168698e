// Follows one sequence under an eviction policy. It does not predict the cache, since rounding may
// settle a near tie either way: it judges each step by the cache as read before and after.
#pragma once

#include <optional>

#include "tests/reference/choice.h"
#include "tests/reference/ledger.h"
#include "tests/reference/store.h"

namespace kvx::reference {

// A sequence's streams, by layer and then by KV head.
using Contents = std::vector<std::vector<Tokens>>;

struct Heads {
  int kvHeads = 1, ratio = 1, keyDim = 0, valueDim = 0;
};

struct CacheShape {
  std::vector<Layer> layers;
  std::vector<Heads> heads;  // by layer
  int firstLayer = 0, modelLayers = 1;
  Type type = Type::F16;
  Division division = Division::Exact;
  int maxDrop = 0;
};

struct Step {
  Contents tokens;
  std::function<std::vector<float>(int layer, int kvHead)> hints;  // which may be empty
  std::function<std::vector<float>(int layer, int queryHead, int position)> query;
  std::vector<std::vector<float>> sinks;  // by layer and query head; each may be empty
};

// The calls that return a string say what is wrong, or return "".
class Evictor {
 public:
  Evictor(Policy policy, CacheShape shape);

  void setBudget(const Budget& budget) { budget_ = budget; }
  void setPromptLength(int tokens) { declaredEnd_ = seen_ + tokens; }
  [[nodiscard]] int declaredTokensLeft() const {
    return std::max(0, declaredEnd_.value_or(0) - seen_);
  }
  // Comes before `follow`. Steps that are not followed count as cancelled.
  void plan(int tokens, int steps);
  void drop(int tokens);
  void setHints(int layer, int kvHead, std::span<const float> byPosition);

  [[nodiscard]] std::string follow(const Step& step, const Contents& before, const Contents& after);
  // Judges an eviction that the caller asked for between steps.
  [[nodiscard]] std::string followEviction(const Contents& after);
  // With no step since the last call.
  [[nodiscard]] std::string check(const Contents& held);
  [[nodiscard]] std::string checkScores(int layer, int head, Signal signal,
                                        std::span<const float> scores) const;

 private:
  struct Stream {
    int layer, head;
    Ledger ledger;
    Store keys, values;
  };
  using Set = std::span<Stream>;  // streams that keep the same tokens

  [[nodiscard]] std::vector<Set> setsOf(Set streams) const;
  [[nodiscard]] int windowStart(const Stream& stream) const;
  [[nodiscard]] std::vector<int> livePositions(const Stream& stream) const;
  [[nodiscard]] bool isObserved(int position) const;
  void record(Stream& stream, const Step& step, Tokens before);
  void castVotes(Set set, const Quota& quota) const;
  [[nodiscard]] Column signalOf(Set set, Signal signal, std::span<const int> positions) const;
  [[nodiscard]] Ballot ballotOf(Set set, const Contents& after) const;
  // `streams` have one budget, or one for each if they do not keep one set.
  [[nodiscard]] std::string judge(Set streams, const Contents& after, bool atOnce);
  [[nodiscard]] std::string judgeAll(const Contents& after, bool atOnce);
  void evict(Stream& stream, std::span<const int> positions) const;

  Policy policy_;
  CacheShape shape_;
  Budget budget_;
  std::vector<Stream> streams_;
  std::vector<bool> isPrompt_;  // by position, as far as the latest plan's prompt
  std::optional<int> declaredEnd_;
  int seen_ = 0, promptStart_ = 0, promptEnd_ = 0, laterSteps_ = 0;
};

}  // namespace kvx::reference
