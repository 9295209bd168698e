// Tiles of 16 queries as mma's A operand, for decoded keys or for exact ones.
#pragma once

#include "codegen/kernels/attention/decoded/decoding.h"
#include "codegen/kernels/rotation.h"
#include "codegen/kernels/work.h"

namespace kvx {

// What queries must be, to meet keys of one kind.
struct QueryForm {
  QueryForm(const TensorLayout& keys, FloatType dtype, bool codedKeys);
  bool operator==(const QueryForm&) const = default;

  // Of one tile in shared memory, without the first terms if registers hold those.
  [[nodiscard]] int bytes(int heldTerms = 0) const {
    return (terms - heldTerms) * channelTiles * kFragmentBytes + 16 * kTile;
  }
  [[nodiscard]] int registers() const { return 4 * terms * channelTiles; }
  static constexpr int kFragmentBytes = 2 * kTile * kTile;

  FloatType type;
  bool isRotated;
  bool hasGain;   // each query is scaled to the top of fp16's range
  int terms;      // a rotated query is no longer exact in 16 bits
  bool isSummed;  // the keys' centre meets the sum of its channels
  // Whether the keys get the second term only where that could matter to the error bound.
  bool mayDropTerm;
  int channelTiles;
};

// A warp rotates so many queries at a time.
inline constexpr int kRotatedQueries = 8;

namespace ir {

// Each quad of lanes holds a row, as mma has the rows of A and of its result.
void rotateQuadsRow(const TensorLayout& tensor, const Team& team, std::vector<F32>& numbers,
                    const Rows& scratch);

class QueryFragments {
 public:
  // What is known of one query beside its fragments.
  struct Summary {
    F32 factor = 1.0F;                    // undoes its gain
    std::array<F32, 2> sums{0.0F, 0.0F};  // of each term, if the form is summed
    // The largest norm of a second term in this half of the tile, with its query's gain undone.
    // It is set only if that term may be dropped.
    F32 secondNorm = 0.0F;
  };

  // Loads the tile that starts at the item's query `first` into registers.
  QueryFragments(const KernelContext& context, const QueryForm& form, const Item& item, I32 first,
                 Address scratch);
  // From the lane's numbers of its queries g and g + 8, which are rotated if the form is.
  QueryFragments(const Team& team, const QueryForm& form,
                 const std::array<std::vector<F32>, 2>& rows);
  // A tile that was parked at this address. Its fragments are loaded each time that they are used.
  QueryFragments(const Team& team, const QueryForm& form, Address parked);

  // Where the tiles of one form are parked, one after another.
  struct Parking {
    QueryForm form;
    Address firstTile;
  };
  // Parks eight of the item's queries, which are half a tile, in each of those forms.
  static void parkEight(const KernelContext& context, const Item& item, I32 octet,
                        llvm::ArrayRef<Parking> parkings, Address scratch);

  void park(Address to, int heldTerms = 0);
  void unpark();

  [[nodiscard]] Fragment at(int term, int channelTile) const;
  // Of the lane's query g, or g + 8.
  [[nodiscard]] Summary summary(int rowHalf) const;

 private:
  QueryFragments(const Team& team, const QueryForm& form);
  [[nodiscard]] Address summaryAt(Address parked, I32 rowHalf) const;
  void storeSummary(int rowHalf, Address to) const;
  void setRow(const KernelContext& context, int rowHalf, const Words& pairs, Address scratch);
  void setRow(int rowHalf, std::vector<F32> numbers);

  const Team& team_;
  QueryForm form_;
  std::optional<Address> parked_;
  std::vector<Fragment> fragments_;
  std::array<Summary, 2> summaries_;
};

}  // namespace ir
}  // namespace kvx
