// One KV head of one layer of one sequence. With nothing evicted, a cache depends only on the
// tokens put in it: so a stream is their originals, a fork is a copy, and a drop is a truncation.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tests/reference/layout.h"

namespace kvx::reference {

struct Layer {
  Layout keys, values;
  int window = 0;          // 0: none
  float softcap = 0;       // 0: none
  float scale = 0;         // 0: 1 / sqrt(the keys' dim)
  bool isChunked = false;  // the window starts at each multiple of its size

  // The oldest position that a query at this one sees.
  [[nodiscard]] int oldestSeen(int query) const {
    if (window == 0 || query < window) return 0;
    return isChunked ? query / window * window : query - window + 1;
  }
};

// Some of a stream's tokens, oldest first. Their positions need not be consecutive.
struct Tokens {
  std::vector<int> positions;
  Matrix keys, values;

  [[nodiscard]] int count() const { return static_cast<int>(positions.size()); }
  void append(const Tokens& newer);
  void keepOldest(int count);
  bool operator==(const Tokens&) const = default;
};

// Whether a query at one position attends to a token at the other.
bool sees(const Layer& layer, int query, int position);

// Says where `held` is not what a cache holds after it was given `originals`, or returns "".
std::string findMismatch(const Layer& layer, Type model, const Tokens& originals,
                         const Tokens& held, Division division);

struct Query {
  std::span<const float> channels;  // any that a key lacks come first, and meet the value
  int position = 0;
  std::optional<float> sink;
};

struct AttentionResult {
  std::vector<double> out;
  double logSumExp = 0;
  std::vector<double> probabilities;  // of every token; 0 where it is not seen
};

// `tokens` are those that the cache held before the query's step, decoded, and the step's own.
AttentionResult attend(const Layer& layer, const Query& query, const Tokens& tokens);

}  // namespace kvx::reference
