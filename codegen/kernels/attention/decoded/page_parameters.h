// One warp looks over the scales and offsets of some pages before they are decoded. It lowers the
// gain if they need that, and leaves a copy of them in shared memory, in fp16 and times the gain.
#pragma once

#include "codegen/kernels/attention/decoded/decoding.h"
#include "codegen/kernels/attention/tensor_cores/tiles.h"
#include "codegen/kernels/work.h"

namespace kvx::ir {

class PageParameters {
 public:
  PageParameters(const KernelContext& context, Side side, Method method = Method::Shared);

  // Where the copies of one side go, one page's after another's.
  struct Destination {
    PageParameters* side;
    Address to;
  };
  // Unless `isWhole`, groups with no token in `live`
  // may hold any bits, and become zeros. `live` counts from the first page's start.
  static void prepare(llvm::ArrayRef<Destination> sides, llvm::ArrayRef<Address> pages,
                      Bool isWhole, const Slots& live, Bool stores = true);

  // The first `threads` threads can instead share this work, if the pages are whole and the gain
  // can stay. `storeShare` gives whether it cannot.
  struct Vector;
  [[nodiscard]] std::vector<Vector> loadShare(llvm::ArrayRef<Address> pages, int threads) const;
  [[nodiscard]] Bool storeShare(const std::vector<Vector>& share, Address to) const;

  // Decoded numbers are 2^gain times too large. It never rises.
  [[nodiscard]] I32 gain() const { return gain_; }

 private:
  [[nodiscard]] std::vector<Vector> load(llvm::ArrayRef<Address> pages, I32 thread, int threads,
                                         int mostWords) const;
  void zeroOutside(std::vector<Vector>& vectors, Bool isWhole, const Slots& live) const;
  [[nodiscard]] F32 largestOf(const std::vector<Vector>& vectors) const;
  void makeRoomFor(F32 largest);
  void storeCopies(const std::vector<Vector>& vectors, Address to, Bool stores) const;
  [[nodiscard]] I32 inF16(const Vector& vector, I32 pair) const;

  const KernelContext& context_;
  const TensorLayout& tensor_;
  Decoding decoding_;
  Var<I32> gain_;
  Var<F32> tooLarge_;  // for that gain, as `largestOf` measures
};

// Some neighbouring words of one kind of parameter, widened if they were bytes.
struct PageParameters::Vector {
  FloatType type;
  Parameter which;
  int page;
  I32 firstGroup, byte;
  Bool exists;
  Words words;
};

// The lane's part of the eight more tokens that hold keys' offsets: a word for each half tile of
// the span that starts at `firstChannel`. Tokens 2r and 2r + 1 are run r's offsets and its scales,
// or both its means. `prepared` is where PageParameters put the first page's, of which the sweep
// starts at `firstToken`.
Words offsetTokens(const KernelContext& context, Address prepared, I32 firstToken, int sweepTokens,
                   I32 firstChannel);

}  // namespace kvx::ir
