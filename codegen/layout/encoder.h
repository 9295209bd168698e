// From values to codes. A format's own regions are inlined here.
#pragma once

#include <llvm/ADT/SetVector.h>

#include "codegen/layout/format_programs.h"

namespace kvx::ir {

struct Group {
  Words entry;  // all that encoding needs of the group
  // Its numbers are far from overflow, so that a shorter encoding gives the same codes.
  Bool ordinary;
};

// What `encode` computes from a group's parameters alone is computed once, into the group's entry.
class Encoder {
 public:
  // From this bit on, an entry's first word is the caller's.
  static constexpr int kFirstSpareBit = 8;

  Encoder(const TensorSpec& tensor, FloatType dtype);

  [[nodiscard]] const FormatPrograms& programs() const { return programs_; }
  // A multiple of four.
  [[nodiscard]] int entryWords() const;
  [[nodiscard]] Group groupOf(const GroupFacts& facts, const Grid& grid) const;
  // The entry is empty for a format without parameters. `ordinary` needs a true fused multiply-add.
  [[nodiscard]] I32 encode(F32 value, const Words& entry, bool ordinary) const;

 private:
  const TensorSpec& tensor_;
  FloatType dtype_;
  FormatPrograms programs_;
  // An entry holds whether the group fits fp16, these values, and these ones' reciprocals.
  llvm::SmallSetVector<mlir::Value, 4> kept_, divisors_;
};

}  // namespace kvx::ir
