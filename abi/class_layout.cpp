#include "abi/class_layout.h"

#include "support/arithmetic.h"

namespace kvx {
namespace {

constexpr std::uint32_t kElementBytes = 2;

}  // namespace

std::size_t ClassLayout::recordBytes() const { return ringOffset(KVX_ABI_VALUES + 1); }

std::size_t ClassLayout::ringOffset(int tensor) const {
  std::size_t bytes = sizeof(kvx_abi_header);
  for (int earlier = 0; earlier < tensor; ++earlier) {
    const std::size_t rows = ringTokens(earlier) + abi.exact_first;
    bytes += roundUp(rows * abi.tensors[earlier].dim * kElementBytes, KVX_ABI_RING_ALIGNMENT);
  }
  return bytes;
}

std::uint32_t ClassLayout::tokenBytes() const {
  return (abi.tensors[KVX_ABI_KEYS].dim + abi.tensors[KVX_ABI_VALUES].dim) * kElementBytes;
}

std::uint32_t ClassLayout::usedPages(std::uint32_t length) const {
  return writtenPages(0, length).end;
}

std::uint32_t ClassLayout::fullPages(std::uint32_t length) const {
  return std::min(flushed(KVX_ABI_KEYS, length), flushed(KVX_ABI_VALUES, length)) / abi.page_tokens;
}

PageRange ClassLayout::writtenPages(std::uint32_t from, std::uint32_t to) const {
  PageRange pages;
  for (const int tensor : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
    const std::uint32_t before = flushed(tensor, from);
    const std::uint32_t after = flushed(tensor, to);
    if (after == before) continue;
    pages = pages.hull({before / abi.page_tokens, divideUp(after, abi.page_tokens)});
  }
  return pages;
}

std::uint32_t ClassLayout::firstVisible(std::uint32_t length) const {
  return length + 1 - inWindow(length + 1);
}

std::uint32_t ClassLayout::deadPages(std::uint32_t length) const {
  return beforeWindow(excess(length, maxDrop)) / abi.page_tokens;
}

std::uint32_t ClassLayout::retiredPages(std::uint32_t length) const {
  return std::min(deadPages(length), fullPages(excess(length, maxDrop)));
}

double ClassLayout::visibleBytes(std::uint32_t length) const {
  const std::uint32_t first = firstVisible(length);
  double bytes = 0;
  for (const int index : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
    const kvx_abi_tensor& tensor = abi.tensors[index];
    const std::uint32_t exactFrom = std::max(first, flushed(index, length));
    const std::uint32_t coded = exactFrom - std::clamp(abi.exact_first, first, exactFrom);
    bytes += static_cast<double>(coded) * tensor.page_bytes / abi.page_tokens;
    bytes += static_cast<double>(length - first - coded) * tensor.dim * kElementBytes;
  }
  return bytes;
}

}  // namespace kvx
