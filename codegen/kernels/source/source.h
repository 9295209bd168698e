// Where attention and the flush find one head stream's tokens. A kernel's source is chosen when the
// kernel is built, so these calls cost nothing when it runs. own_cache.h is kvx's own cache, and
// engine_pool.h is an engine's.
#pragma once

#include "codegen/ir/machine.h"
#include "codegen/layout/page_layout.h"

namespace kvx::ir {

// The slots [begin, end).
struct Slots {
  I32 begin, end;
};

// kvx_abi_flushed, on the device.
inline I32 flushedAt(const TensorLayout& tensor, I32 length) {
  const Residual& residual = tensor.spec->residual;
  if (residual.kind == Residual::Kind::Block) return length - length % residual.tokens;
  const I32 beyond = max(length - residual.tokens, 0);
  return beyond - beyond % tensor.spec->tokensTogether();
}

// The part of a source that an item alone determines. Pages can be fetched through it before the
// head stream's length has been loaded.
class PageSource {
 public:
  virtual ~PageSource() = default;

  // The address of the page that holds slots index * tokens, ... Any index can be asked for.
  [[nodiscard]] virtual I64 page(I32 index) const = 0;
};

class Source : public PageSource {
 public:
  // The slots in use before the step. The step's own tokens follow them.
  [[nodiscard]] virtual I32 length() const = 0;
  // The tokens seen before the step, which are more than the slots if some were evicted.
  [[nodiscard]] virtual I32 tokensSeen() const { return length(); }
  // The slots whose keys, or whose values, were in pages before the step.
  [[nodiscard]] virtual I32 flushed(Side side) const = 0;
  // The 16-bit row of an exact first slot, or of one that is not yet flushed, such as the step's
  // own.
  [[nodiscard]] virtual Address exactRow(Side side, I32 slot) const = 0;
};

}  // namespace kvx::ir
