#include "codegen/kernels/source/exact_rows.h"

#include <numeric>

namespace kvx::ir {

Address rowOf(I64 tensor, const std::array<I32, 2>& strides, I32 row, I32 head, I32 elementBytes) {
  const I64 elements = widen(row) * widen(strides[0]) + widen(head) * widen(strides[1]);
  return tensor + elements * widen(elementBytes);
}

Words loadChannels(const TensorLayout& tensor, Address row, I32 first, int count, bool inside,
                   int alignment) {
  const int width = std::gcd(std::gcd(tensor.dim, alignment), count);
  Words pairs;
  for (int done = 0; done < count; done += width) {
    const Bool exists = inside ? Bool(true) : first + done < tensor.dim;
    const Address from =
        inside ? row + first * 2 + done * 2 : row + select(exists, first + done, 0) * 2;
    if (width > 1) {
      for (const I32 pair : loadWords(from, width / 2)) pairs.push_back(select(exists, pair, 0));
    } else if (const I32 half = select(exists, loadHalf(from), 0); done % 2 == 0) {
      pairs.push_back(half);
    } else {
      pairs.back() = pairs.back() | (half << 16);
    }
  }
  return pairs;
}

void copyRows(const TensorLayout& tensor, I32 end, I32 count, I32 thread, I32 threads,
              RowOfSlot source, RowOfSlot destination) {
  const int width = std::gcd(tensor.dim, 8);
  const int perRow = tensor.dim / width;
  loop(thread, count * perRow, threads, [&](I32 index) {
    const I32 slot = end - count + index / perRow;
    const I32 offset = index % perRow * (2 * width);
    const Address from = source(slot) + offset;
    const Address to = destination(slot) + offset;
    if (width == 1) {
      storeHalf(to, loadHalf(from));
    } else {
      storeWords(to, loadWords(from, width / 2));
    }
  });
}

}  // namespace kvx::ir
