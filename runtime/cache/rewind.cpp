#include "runtime/cache/rewind.h"

#include "support/arithmetic.h"

namespace kvx::runtime {

BySide flushedWithin(const ClassLayout& layout, BySide flushed, BySide limits) {
  const auto lower = [&](int side, std::uint32_t limit) {
    const std::uint32_t reopened = roundUp(excess(flushed[side], limit), layout.flushUnit(side));
    flushed[side] = excess(flushed[side], reopened);
  };
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) lower(side, limits[side]);
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
    if (layout.abi.tensors[side].never_leads) lower(side, flushed[1 - side]);
  }
  return flushed;
}

bool setReopenedSlots(BySide begin, BySide end, kvx_abi_read_args& arguments) {
  // The kernel goes through the slots from the first begin to the last end.
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
    const bool isEmpty = end[side] <= begin[side];
    arguments.reopen_begin[side] = isEmpty ? begin[1 - side] : begin[side];
    arguments.reopen_end[side] = isEmpty ? begin[1 - side] : end[side];
  }
  return begin[0] < end[0] || begin[1] < end[1];
}

}  // namespace kvx::runtime
