// The keys, or the values, of a stream from which tokens are evicted. What such a cache holds
// depends on its history, so each read is held against the one before.
#pragma once

#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "tests/reference/shared_means.h"

namespace kvx::reference {

class Store {
 public:
  Store(Layout layout, Type model, int dim, Division division);

  void add(std::span<const int> positions, const Matrix& rows);
  void dropFrom(int position);
  // Applies the residual's rule now. Otherwise that waits for the next check.
  void flush();

  [[nodiscard]] bool isExact(int position) const;
  // Takes out tokens that are exact, so that the others close up.
  void vanish(std::span<const int> positions);
  // These tokens keep their slots, until a repack moves their neighbours.
  void leaveHoles(std::span<const int> positions);

  // Says where the rows that were read are wrong, or returns "" and remembers them.
  [[nodiscard]] std::string check(std::span<const int> positions, const Matrix& decoded);

 private:
  void keepSlots(const std::function<bool(int slot)>& keeps);
  [[nodiscard]] int slotOf(int position) const;
  // The rule counts live tokens, and stops at the last whole group of slots. Among holes, a full
  // ring may force a longer flush.
  [[nodiscard]] int quantizedByRule() const;
  [[nodiscard]] bool ruleMeetsHoles() const;
  [[nodiscard]] int inferQuantized(std::span<const int> positions, const Matrix& decoded) const;
  // The most that one quantization can change each rotated channel by.
  [[nodiscard]] std::vector<float> largestErrors() const;
  // Whether a repack, and so many other quantizations, explain the difference.
  [[nodiscard]] bool wasRegrouped(std::span<const float> before, std::span<const float> after,
                                  int others);

  Layout layout_;
  Type model_;
  SharedMeans means_;
  // The positions in the newest slots. The first `settled_` were flushed before the last eviction,
  // and the first `quantized_` are flushed now.
  std::vector<int> slots_;
  Matrix originals_;
  int settled_ = 0, quantized_ = 0;
  int ruleStart_ = 0;  // where the last flush among holes stopped, or `settled_`
  bool hasFirstSlots_ = true;
  bool flushIsDue_ = false;                    // the rule applies once a step
  std::set<int> holes_;                        // positions
  std::vector<float> largest_;                 // magnitude ever, of each rotated channel
  std::vector<float> errors_;                  // largestErrors(), once it is needed
  std::map<int, std::vector<float>> decoded_;  // of quantized tokens, by position
};

}  // namespace kvx::reference
