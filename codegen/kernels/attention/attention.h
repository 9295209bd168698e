// The online softmax of a warp, or of a whole thread block, over the tokens that it is given, for
// one query tile. Each subfolder has a way of multiplying that implements it.
#pragma once

#include <limits>
#include <memory>

#include "codegen/kernels/attention/online_softmax.h"
#include "codegen/kernels/attention/queries.h"
#include "codegen/kernels/shared_layout.h"
#include "codegen/kernels/source/page_pipeline.h"

namespace kvx::ir {

// Some tokens at an edge: of the unitTokens() slots from `first`, those in [begin, end). Their keys
// are either all coded or all exact.
struct Unit {
  I32 first, begin, end;
  Bool codedKeys;
};

class Attention {
 public:
  virtual ~Attention() = default;

  // The tokens in a unit. A page holds a whole number of units.
  [[nodiscard]] virtual int unitTokens() const = 0;

  // Whether all of a thread block's warps attend to each unit, and not one of them.
  [[nodiscard]] virtual bool takesWholeBlock() const { return false; }

  // Units with exact values must come before the switch, and all others after it, since sums of
  // codes are scaled and rotated differently.
  virtual void attendUnit(const Unit& unit) = 0;
  virtual void switchToCodedValues() = 0;
  // Attends to full pages, in which every query sees every live token. `pass` is a new Pass, whose
  // fields have held no registers so far.
  virtual void attendPages(PagePipeline& pipeline, const Pass& pass, const PageRange& range) = 0;

  // Writes a row for each query: the weighted sum of values, then the running maximum and the sum
  // of the weights. On tensor cores, rotated values stay rotated.
  virtual void writePartial(const Rows& partial) = 0;
};

std::unique_ptr<Attention> attendOnTensorCores(const Pass& pass, const Queries& queries,
                                               const SharedLayout& shared);
std::unique_ptr<Attention> attendPortably(const Pass& pass, const Queries& queries,
                                          const SharedLayout& shared);

}  // namespace kvx::ir
