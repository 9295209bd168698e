// The means of a stream under a policy. A run of tokens takes an earlier run's mean in place of its
// own, unless it has drifted from that mean.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "tests/reference/layout.h"

namespace kvx::reference {

class SharedMeans {
 public:
  SharedMeans(Type model, Division division) : model_(model), division_(division) {}

  // Notes the runs among the first `quantized` rows. `areFirst` if they begin the stream.
  void note(const Layout& layout, const Matrix& originals, int quantized, bool areFirst);
  // If not, every run has the first one's mean, and no repack can change a token.
  [[nodiscard]] bool mayDiffer() const { return mayDiffer_; }
  // As the function of this name, for any of the means that each run may have taken.
  [[nodiscard]] std::string findMismatch(Layout layout, const Matrix& originals, int quantized,
                                         const Matrix& decoded, std::span<const int> slots) const;

 private:
  using Mean = std::vector<float>;

  Type model_;
  Division division_;
  Mean first_;
  std::set<Mean> all_;
  int leftOut_ = 0;  // of the first run that was last noted
  bool mayDiffer_ = false;
};

}  // namespace kvx::reference
