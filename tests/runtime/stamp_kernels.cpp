#include "tests/runtime/stamp_kernels.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"
#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

using std::uint32_t;

struct StampedHead {
  [[nodiscard]] uint32_t ringTokens(int side) const {
    return kvx_abi_ring_tokens(&layer.tensors[side], maxDrop);
  }
  [[nodiscard]] Address ringBytes(int side) const {
    return roundUp(ringTokens(side) * layer.tensors[side].dim * 2, KVX_ABI_RING_ALIGNMENT);
  }
  [[nodiscard]] kvx_abi_header& header() const { return device.at<kvx_abi_header>(record); }
  [[nodiscard]] uint32_t& inRing(int side, uint32_t slot) const {
    return device.at<uint32_t>(record + sizeof(kvx_abi_header) + side * ringBytes(KVX_ABI_KEYS) +
                               slot % ringTokens(side) * layer.tensors[side].dim * 2);
  }
  [[nodiscard]] Address pageOf(uint32_t slot) const {
    return device.at<Address>(table + (slot / layer.page_tokens & tableMask) * sizeof(Address));
  }
  [[nodiscard]] uint32_t& inPage(int side, uint32_t slot) const {
    return device.at<uint32_t>(pageOf(slot) + side * layer.tensors[KVX_ABI_KEYS].page_bytes +
                               slot % layer.page_tokens * sizeof(uint32_t));
  }

  HostDriver& device;
  const kvx_abi_layer_class& layer;
  uint32_t maxDrop;
  Address record;
  Address table;
  uint32_t tableMask;
};

void store(const StampedHead& head, const kvx_abi_item& item, const kvx_abi_step_args& step) {
  kvx_abi_header& header = head.header();
  const uint32_t length = header.length + item.tokens;
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
    const auto stampOf = [&](uint32_t slot) {
      if (slot < header.length) return head.inRing(side, slot);
      const uint32_t* strides = side == KVX_ABI_KEYS ? step.k_strides : step.v_strides;
      const uint32_t row = item.first_row + slot - header.length;
      return head.device.at<uint32_t>((side == KVX_ABI_KEYS ? step.k : step.v) +
                                      (row * strides[0] + item.kv_head * strides[1]) * 2);
    };
    const uint32_t flushed = kvx_abi_flushed(&head.layer.tensors[side], length);
    for (uint32_t& slot = header.flushed[side]; slot < flushed; ++slot) {
      if (head.pageOf(slot)) head.inPage(side, slot) = stampOf(slot);
    }
    for (uint32_t slot = header.length; slot < length; ++slot) {
      head.inRing(side, slot) = stampOf(slot);
    }
  }
  header.length = header.position = length;
}

void retire(const StampedHead& head, const kvx_abi_item& item, const kvx_abi_step_args& step) {
  kvx_abi_header& header = head.header();
  const uint32_t shortest = excess(header.length, constantsOf(head.device, step).max_drop);
  const auto& [keys, values] = head.layer.tensors;
  const uint32_t pages =
      std::min({excess(shortest, constantsOf(head.device, step).window),
                kvx_abi_flushed(&keys, shortest), kvx_abi_flushed(&values, shortest)}) /
      head.layer.page_tokens;
  if (pages <= header.retired_pages) return;
  header.retired_pages = pages;
  head.device.at<kvx_abi_retired>(item.retired + step.layer * sizeof(kvx_abi_retired)) = {
      pages, item.owner};
}

// Throws if a page that the step would attend to is not there.
void touchVisiblePages(const StampedHead& head, uint32_t window) {
  const kvx_abi_header& header = head.header();
  const uint32_t end = std::max(header.flushed[KVX_ABI_KEYS], header.flushed[KVX_ABI_VALUES]);
  for (uint32_t slot = excess(header.length + 1, window); slot < end;
       slot = roundUp(slot + 1, head.layer.page_tokens)) {
    head.device.bytesAt(head.pageOf(slot), head.layer.page_bytes);
  }
}

bool arrivesLast(uint32_t& counter, uint32_t expected) {
  counter = (counter + 1) % expected;
  return counter == 0;
}

void runItem(HostDriver& device, const kvx_abi_layer_class& layer, const kvx_abi_item& item,
             const kvx_abi_step_args& step) {
  StampedHead head{device,      layer,      constantsOf(device, step).max_drop,
                   item.record, item.table, item.table_mask};
  require(item.record_bytes == sizeof(kvx_abi_header) + head.ringBytes(KVX_ABI_KEYS) +
                                   head.ringBytes(KVX_ABI_VALUES),
          "an item's record_bytes is wrong");
  head.record += step.layer * item.record_bytes;
  head.table += step.layer * (item.table_mask + 1) * sizeof(Address);
  if (head.header().length + item.tokens > item.planned_length) {
    device.at<uint32_t>(constantsOf(device, step).faults) = KVX_ABI_FAULT_UNPLANNED_STEP;
  } else if (item.first_row + item.tokens > step.rows) {
    device.at<uint32_t>(constantsOf(device, step).faults) = KVX_ABI_FAULT_TOO_FEW_ROWS;
  } else if ((item.pieces == 1 || arrivesLast(device.at<uint32_t>(item.counter), item.pieces)) &&
             arrivesLast(head.header().arrivals, item.finishers)) {
    if (step.q) touchVisiblePages(head, constantsOf(device, step).window);
    store(head, item, step);
    retire(head, item, step);
  }
}

void read(HostDriver& device, const kvx_abi_layer_class& layer, const kvx_abi_read_args& to) {
  const StampedHead head{device, layer, to.max_drop, to.record, to.table, to.table_mask};
  const kvx_abi_header& header = head.header();
  for (uint32_t row = 0; row < to.rows; ++row) {
    const uint32_t slot = excess(header.length, to.window) + row;
    for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
      const Address tensor = side == KVX_ABI_KEYS ? to.keys : to.values;
      if (!tensor) continue;
      uint32_t stamp = 0;
      if (slot < header.length) {
        stamp = slot < header.flushed[side] ? head.inPage(side, slot) : head.inRing(side, slot);
      }
      device.at<uint32_t>(tensor + row * layer.tensors[side].dim * sizeof(float)) = stamp;
    }
  }
}

void copy(HostDriver& device, const kvx_abi_copy_args& arguments) {
  for (uint32_t i = 0; i < arguments.count; ++i) {
    const auto command = device.at<kvx_abi_copy>(arguments.commands + i * sizeof(kvx_abi_copy));
    void* to = device.bytesAt(command.to, command.bytes);
    if (command.from) {
      std::memcpy(to, device.bytesAt(command.from, command.bytes), command.bytes);
    } else {
      std::memset(to, 0, command.bytes);
    }
  }
}

}  // namespace

void runStampKernel(HostDriver& device, const kvx_abi_kernel& kernel, uint32_t blocks,
                    const void* arguments) {
  if (kernel.role == KVX_ABI_COPY) {
    copy(device, *static_cast<const kvx_abi_copy_args*>(arguments));
    return;
  }
  const kvx_abi_layer_class& layer = device.library->classes[kernel.layer_class];
  if (device.library->policy) {
    runPolicyKernel(device, kernel, blocks, arguments);
  } else if (kernel.role == KVX_ABI_READ) {
    read(device, layer, *static_cast<const kvx_abi_read_args*>(arguments));
  } else {
    const auto& step = *static_cast<const kvx_abi_step_args*>(arguments);
    forEachItem(device, step.items, blocks,
                [&](const kvx_abi_item& item) { runItem(device, layer, item, step); });
  }
}

}  // namespace kvx::runtime
