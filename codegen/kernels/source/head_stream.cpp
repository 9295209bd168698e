#include "codegen/kernels/source/head_stream.h"

#include <numeric>

namespace kvx::ir {

I32 flushedAt(const TensorLayout& tensor, I32 length) {
  const Residual& residual = tensor.spec->residual;
  if (residual.kind == Residual::Kind::Block) return length - length % residual.tokens;
  const I32 beyond = max(length - residual.tokens, 0);
  return beyond - beyond % tensor.groupTokens;
}

Stream::Stream(const PageLayout& layout, Address record, Address table, I32 tableMask, I32 layer,
               I32 maxDrop)
    : layout_(layout), tableMask_(tableMask) {
  constexpr int kAlignment = KVX_ABI_RING_ALIGNMENT;
  I32 bytes = sizeof(kvx_abi_stream);
  for (const Side side : {kKeys, kValues}) {
    const kvx_abi_tensor tensor = describeTensor(layout[side]);
    const int fewest = static_cast<int>(kvx_abi_ring_tokens(&tensor, 0));
    const int perDrop = static_cast<int>(kvx_abi_ring_tokens(&tensor, 1)) - fewest;
    ringTokens_[side] = maxDrop * perDrop + fewest;
    ringOffset_[side] = bytes;
    bytes = bytes + divideUp(ringTokens_[side] * (2 * layout[side].dim), kAlignment) * kAlignment;
  }
  recordBytes_ = bytes;
  record_ = record.at(layer, bytes);
  table_ = table.at(layer, (tableMask + 1) * 8);
}

Address Stream::tableEntry(I32 index) const { return table_.at(index & tableMask_, 8); }
I64 Stream::page(I32 index) const { return loadAddress(tableEntry(index)); }

Address Stream::ringRow(Side side, I32 slot) const {
  return record_ +
         (ringOffset_[side] + (slot + ringShift_) % ringTokens_[side] * (2 * layout_[side].dim));
}

Step::Step(const StepContext& context, Address records)
    : StepContext(context),
      item(records),
      header(records + kRecordBytes),
      stream(streamOf(item)),
      policy(records + 2 * kRecordBytes) {
  if (!layer.eviction) return;
  stream.shiftRings(header);
  ledger.emplace(layer, policy.arrays, policy.scratch, policy.capacity, arguments.layer);
}

I32 Step::newFlushed(Side side) const {
  if (storesSurvivors) return header.nextFlushed[side];
  return max(header.flushed[side], flushedAt(layout[side], newLength()));
}

Address Step::stepRow(Side side, I32 slot) const {
  const I32 token = storesSurvivors ? positionOf(loadWord(ledger->position(slot))) - header.position
                                    : slot - header.length;
  const I32 row = item.firstRow + token;
  return side == kKeys ? rowOf(arguments.k, arguments.kStrides, row, item.kvHead, 2)
                       : rowOf(arguments.v, arguments.vStrides, row, item.kvHead, 2);
}

Address Step::exactRow(Side side, I32 slot) const {
  return select(slot < header.length, stream.ringRow(side, slot).device(),
                stepRow(side, slot).device());
}

Address Step::largestScale(Side side, I32 epoch) const {
  return stream.record() + (epoch % 2 * 8 + (offsetof(kvx_abi_stream, largest_scale) + 4L * side));
}

Address rowOf(I64 tensor, const std::array<I32, 2>& strides, I32 row, I32 head, I32 elementBytes) {
  const I64 elements = widen(row) * widen(strides[0]) + widen(head) * widen(strides[1]);
  return tensor + elements * widen(elementBytes);
}

Words loadChannels(const TensorLayout& tensor, Address row, I32 first, int count, bool inside) {
  const int piece = std::gcd(tensor.dim, count);
  Words pairs;
  for (int done = 0; done < count; done += piece) {
    const Bool exists = inside ? Bool(true) : first + done < tensor.dim;
    const Address from =
        inside ? row + first * 2 + done * 2 : row + select(exists, first + done, 0) * 2;
    if (piece > 1) {
      for (const I32 pair : loadWords(from, piece / 2)) pairs.push_back(select(exists, pair, 0));
    } else if (const I32 half = select(exists, loadHalf(from), 0); done % 2 == 0) {
      pairs.push_back(half);
    } else {
      pairs.back() = pairs.back() | (half << 16);
    }
  }
  return pairs;
}

}  // namespace kvx::ir
