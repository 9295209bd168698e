// What a policy knows of one stream's tokens, in float64.
#pragma once

#include <map>
#include <vector>

#include "tests/reference/policy.h"
#include "tests/reference/stream.h"

namespace kvx::reference {

class Ledger {
 public:
  Ledger(Layer layer, Type model, int headRatio);

  void enter(const Tokens& tokens, std::span<const float> hints);
  void setHints(std::span<const float> byPosition);
  void decay(double factor);
  void forgetObservers();
  // `queries` are one token's, a query head each; `tokens` are what they attend over.
  void observe(std::span<const Query> queries, const Tokens& tokens, bool inPrompt);
  void setVotes(std::span<const int> positions, const Column& votes);
  void evict(std::span<const int> positions);
  void dropFrom(int position);

  // Of the tokens that are not evicted, from `first` on.
  [[nodiscard]] std::vector<int> positionsFrom(int first) const;
  // For a signal that is kept for each token.
  [[nodiscard]] Column signal(Signal signal, std::span<const int> positions) const;
  // The attention of each query head, summed over the prompts.
  [[nodiscard]] std::vector<Column> attentionByHead(std::span<const int> positions) const;

 private:
  struct Record {
    std::vector<double> promptAttention;  // by query head
    double attention = 0, lastAttention = 0, maxAttention = 0, keyNorm = 0, valueNorm = 0;
    float hint = NAN;
    Interval votes;
  };

  [[nodiscard]] Interval measured(double attention) const;

  Layer layer_;
  int headRatio_;
  double tolerance_;
  std::map<int, Record> records_;  // by position
  std::vector<int> observers_;     // the positions of the observed tokens
};

}  // namespace kvx::reference
