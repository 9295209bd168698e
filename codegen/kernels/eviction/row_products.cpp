#include "codegen/kernels/eviction/row_products.h"

namespace kvx::ir {
namespace {

constexpr int kChunkBytes = 2 * kChunkChannels;
constexpr int kPortableRows = 4;

}  // namespace

RowShape::RowShape(const TensorLayout& keys, const Target& target, const Schedule& schedule)
    : chunks(roundUp(keys.dim, kChunkChannels) / kChunkChannels),
      notesByte(chunks * kChunkBytes),
      // An odd number of chunks keeps neighbouring rows in different banks.
      bytes(target.hasMma() ? ((chunks + 1) | 1) * kChunkBytes : notesByte + 16),
      warps(schedule.warps),
      heldByWarp(schedule.rows),
      stagedByWarp(std::min(heldByWarp, kWarpRows)),
      held(warps * heldByWarp),
      passing(warps * stagedByWarp),
      // Tensor cores hold their rows in registers.
      sharedBytes((passing + (target.hasMma() ? 0 : held)) * bytes) {}

RowProducts::RowProducts(const RowShape& shape, FloatType dtype, const Team& team, Address shared)
    : shape_(shape), dtype_(dtype), team_(team), shared_(shared) {}

Notes RowProducts::notesOf(Address row) const {
  const Words words = loadWords(row + shape_.notesByte, 2);
  return {words[0], fromBits(words[1])};
}

// Both operands take a chunk's channels in the order that one wide load gives them.
void RowProducts::hold(Stager stage) {
  syncBlock();
  if (!team_.target.hasMma()) {
    loop(0, shape_.held, shape_.stagedByWarp,
         [&](I32 first) { stage(row(first + shape_.passing), first); });
    syncBlock();
    // Where shared memory has no room for a row for each lane, the later lanes repeat the first.
    ownRows_ = {shape_.held < kLanes ? team_.lane % shape_.held : team_.lane};
    ownNotes_ = {notesOf(row(ownRows_[0] + shape_.passing))};
    return;
  }
  const Address mine = row(team_.warp * kWarpRows);
  for (int first = 0; first < shape_.heldByWarp; first += kWarpRows) {
    const I32 firstRow = team_.warp * shape_.heldByWarp + first;
    stage(mine, firstRow);
    syncWarp();
    std::array<Address, 2> rows;
    for (const int half : {0, 1}) {
      const I32 index = team_.lane / 4 + 8 * half;
      rows[half] = mine + index * shape_.bytes;
      ownRows_.push_back(firstRow + index);
      ownNotes_.push_back(notesOf(rows[half]));
    }
    std::vector<Fragment>& fragments = fragments_.emplace_back();
    // Word by word: registers from a wide load would be moved into place for every mma.
    for (int tile = 0; tile < 2 * shape_.chunks; ++tile) {
      Fragment& a = fragments.emplace_back();
      for (int i = 0; i < 4; ++i) {
        const int byte = tile / 2 * kChunkBytes + tile % 2 * 8 + i / 2 * 4;
        a[i] = loadWord(rows[i % 2] + team_.lane % 4 * 16 + byte);
      }
    }
    syncWarp();
  }
}

void RowProducts::multiply(Stager stage, I32 count, User use) const {
  syncBlock();
  stage(row(team_.warp * kWarpRows), team_.warp * kWarpRows);
  syncBlock();
  loop(0, min(count, shape_.passing), team_.target.hasMma() ? kWarpRows : kPortableRows,
       [&](I32 first) {
         team_.target.hasMma() ? multiplyOnTensorCores(first, use) : multiplyPortably(first, use);
       });
}

void RowProducts::multiplyOnTensorCores(I32 first, User use) const {
  std::vector<Notes> notes;
  Products products(ownRows_.size());
  for (const int half : {0, 8}) {
    std::vector<Accumulator> sums(fragments_.size(), {0.0F, 0.0F, 0.0F, 0.0F});
    const Address from = row(first + team_.lane / 4) + team_.lane % 4 * 16 + half * shape_.bytes;
    for (int chunk = 0; chunk < shape_.chunks; ++chunk) {
      const Words b = loadWords(from + chunk * kChunkBytes, 4);
      for (const int i : {0, 1}) {
        for (const auto [a, sum] : llvm::zip(fragments_, sums)) {
          sum = mma(dtype_, a[2 * chunk + i], {b[2 * i], b[2 * i + 1]}, sum);
        }
      }
    }
    for (const int column : {0, 1}) {
      notes.push_back(notesOf(row(first + team_.lane % 4 * 2) + (half + column) * shape_.bytes));
      for (std::size_t own = 0; own < products.size(); ++own) {
        products[own].push_back(sums[own / 2][own % 2 * 2 + column]);
      }
    }
  }
  use(notes, products);
}

void RowProducts::multiplyPortably(I32 first, User use) const {
  std::vector<Var<F32>> sums(kPortableRows, Var<F32>(0.0F));
  loop(0, shape_.notesByte, 16, [&](I32 byte) {
    const Words mine = loadWords(row(ownRows_[0] + shape_.passing) + byte, 4);
    for (int i = 0; i < kPortableRows; ++i) {
      for (const auto [a, b] : llvm::zip(mine, loadWords(row(first + i) + byte, 4))) {
        for (const int e : {0, 1})
          sums[i] = fma(unpack(dtype_, a, e), unpack(dtype_, b, e), sums[i]);
      }
    }
  });
  std::vector<Notes> notes;
  notes.reserve(kPortableRows);
  for (int i = 0; i < kPortableRows; ++i) notes.push_back(notesOf(row(first + i)));
  use(notes, {{sums.begin(), sums.end()}});
}

F32 RowProducts::amongOwners(F32 mine, llvm::function_ref<F32(F32, F32)> combine) const {
  for (int mask = 1; mask < 4 && team_.target.hasMma(); mask *= 2)
    mine = combine(mine, shuffleXor(mine, mask));
  return mine;
}

Bool RowProducts::isFirstOwner() const {
  if (team_.target.hasMma()) return team_.lane % 4 == 0;
  return shape_.held < kLanes ? team_.lane < shape_.held : Bool(true);
}

}  // namespace kvx::ir
