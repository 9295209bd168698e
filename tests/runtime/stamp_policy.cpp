// The stand-in kernels under a policy. They keep the pinned tokens and the newest, store straight
// into pages, and throw wherever the host has not given them what kernel_abi.h promises.
#include <algorithm>
#include <utility>

#include "runtime/error.h"
#include "support/arithmetic.h"
#include "tests/runtime/stamp_kernels.h"

namespace kvx::runtime {
namespace {

using std::uint32_t;

void promised(bool kept, const char* what) {
  if (!kept) fail(KVX_DEVICE_ERROR, "the host broke its promise of ", what);
}

class PolicyHead {
 public:
  PolicyHead(HostDriver& device, const kvx_abi_layer_class& layer, const kvx_abi_item& item,
             uint32_t index)
      : device_(device),
        layer_(layer),
        item_(item),
        index_(index),
        ledger_(device.at<kvx_abi_ledger>(item.ledger)),
        header_(device.at<kvx_abi_header>(item.record + index * item.record_bytes)) {}

  void record() {
    promised(header_.position + item_.tokens <= item_.planned_length, "a planned length");
    promised(header_.length + item_.tokens <= ledger_.capacity, "room in the ledger");
    for (uint32_t i = 0; i < item_.tokens; ++i) position(header_.length + i) = header_.position + i;
    header_.pending = item_.tokens;
    header_.seen = header_.position + item_.tokens;
  }

  void cut(uint32_t window, uint32_t maxDrop) {
    const auto budget =
        device_.at<kvx_abi_budget>(ledger_.budgets + index_ * sizeof(kvx_abi_budget));
    const uint32_t slots = header_.length + header_.pending;
    const uint32_t firstLive = excess(header_.seen, window);
    uint32_t live = 0;
    for (uint32_t slot = 0; slot < slots; ++slot) live += position(slot) >= firstLive;
    const bool due = device_.library->policy->when == KVX_ABI_ALWAYS
                         ? live > budget.total + budget.slack
                         : live > budget.total && header_.seen == ledger_.prompt_end;
    uint32_t surplus = due && live >= budget.min_length ? live - budget.total : 0;

    const uint32_t stored = std::exchange(header_.length, 0);
    header_.pending = 0;
    for (uint32_t slot = 0; slot < slots; ++slot) {
      const uint32_t at = position(slot);
      if (at < excess(firstLive, maxDrop)) continue;
      if (surplus > 0 && at >= std::max(firstLive, budget.pin_first)) {
        --surplus;
        continue;
      }
      const uint32_t to = header_.length + header_.pending;
      ++(slot < stored ? header_.length : header_.pending);
      if (to == slot) continue;
      position(to) = at;
      for (int side = 0; side < 2 && slot < stored; ++side) stamp(side, to) = stamp(side, slot);
    }
    flushWholeGroups();
  }

  void tidy() {
    for (; header_.taken_pages != ledger_.supplied; ++header_.taken_pages) {
      promised(header_.held_pages <= item_.table_mask, "room in the table");
      const uint32_t entry =
          index_ * (ledger_.supply_mask + 1) + (header_.taken_pages & ledger_.supply_mask);
      page(header_.held_pages++) = device_.at<Address>(ledger_.supply + entry * sizeof(Address));
    }
    promised(ledger_.covered >= header_.seen, "a supply that covers the step");
    const uint32_t slots = header_.length + header_.pending + ledger_.covered - header_.seen;
    const uint32_t needed = divideUp(slots, layer_.page_tokens) + 1;
    promised(header_.held_pages >= needed, "enough pages");
    while (header_.held_pages > needed) {
      const uint32_t next = device_.at<uint32_t>(ledger_.returned_count)++ & ledger_.returned_mask;
      auto& entry =
          device_.at<kvx_abi_returned>(ledger_.returned + next * sizeof(kvx_abi_returned));
      promised(entry.page == 0 && entry.tag == 0, "room for a returned page");
      entry = {page(--header_.held_pages), ledger_.tag, index_ + 1};
    }
  }

  void append(const kvx_abi_step_args& step) {
    header_.arrivals = (header_.arrivals + 1) % item_.finishers;
    if (header_.arrivals != 0) return;
    for (; header_.pending > 0; --header_.pending, ++header_.length) {
      const uint32_t row = item_.first_row + position(header_.length) - header_.position;
      stamp(KVX_ABI_KEYS, header_.length) = device_.at<uint32_t>(
          step.k + (row * step.k_strides[0] + item_.kv_head * step.k_strides[1]) * 2);
      stamp(KVX_ABI_VALUES, header_.length) = device_.at<uint32_t>(
          step.v + (row * step.v_strides[0] + item_.kv_head * step.v_strides[1]) * 2);
    }
    flushWholeGroups();
    header_.position = header_.seen;
  }

  void drop(uint32_t tokens) {
    promised(position(header_.length - tokens) == header_.position - tokens, "an exact drop");
    header_.length -= tokens;
    flushWholeGroups();
    header_.position -= tokens;
  }

 private:
  // Every stamp is in a page, but the counts must be ones that an import accepts.
  void flushWholeGroups() {
    for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
      header_.flushed[side] = header_.length - header_.length % layer_.tensors[side].group_tokens;
    }
  }
  uint32_t& position(uint32_t slot) {
    const uint32_t array = index_ * device_.library->policy->ledger_words;
    return device_.at<uint32_t>(ledger_.arrays + (array * ledger_.capacity + slot) * 4);
  }
  Address& page(uint32_t index) {
    return device_.at<Address>(item_.table + (index_ * (item_.table_mask + 1) + index) * 8);
  }
  uint32_t& stamp(int side, uint32_t slot) {
    return device_.at<uint32_t>(page(slot / layer_.page_tokens) +
                                side * layer_.tensors[0].page_bytes +
                                slot % layer_.page_tokens * 4);
  }

  HostDriver& device_;
  const kvx_abi_layer_class& layer_;
  const kvx_abi_item& item_;
  uint32_t index_;
  const kvx_abi_ledger& ledger_;
  kvx_abi_header& header_;
};

void readUnderPolicy(HostDriver& device, const kvx_abi_layer_class& layer,
                     const kvx_abi_read_args& to) {
  const kvx_abi_header& header = device.at<kvx_abi_header>(to.record);
  uint32_t row = 0;
  for (uint32_t slot = 0; slot < header.length; ++slot) {
    const uint32_t position = device.at<uint32_t>(to.ledger_positions + slot * 4);
    if (position < excess(header.position, to.window)) continue;
    promised(row < to.rows, "enough rows");
    const Address page = device.at<Address>(to.table + slot / layer.page_tokens * sizeof(Address));
    device.at<uint32_t>(to.keys + row * layer.tensors[0].dim * 4) =
        device.at<uint32_t>(page + slot % layer.page_tokens * 4);
    device.at<uint32_t>(to.positions + row++ * 4) = position;
  }
  for (; row < to.rows; ++row) device.at<int>(to.positions + row * 4) = -1;
}

void evict(HostDriver& device, const kvx_abi_layer_class& layer, const kvx_abi_item& item,
           const kvx_abi_policy_args& arguments) {
  for (uint32_t i = 0; i < arguments.layers; ++i) {
    PolicyHead head(device, layer, item, arguments.layer + i);
    if (arguments.phases & KVX_ABI_DROP) head.drop(arguments.drop);
    if (arguments.phases & KVX_ABI_RECORD) head.record();
    if (arguments.phases & KVX_ABI_SELECT)
      head.cut(constantsOf(device, arguments).window, constantsOf(device, arguments).max_drop);
    if (arguments.phases & KVX_ABI_TIDY) head.tidy();
  }
}

}  // namespace

void runPolicyKernel(HostDriver& device, const kvx_abi_kernel& kernel, uint32_t blocks,
                     const void* arguments) {
  const kvx_abi_layer_class& layer = device.library->classes[kernel.layer_class];
  if (kernel.role == KVX_ABI_READ) {
    readUnderPolicy(device, layer, *static_cast<const kvx_abi_read_args*>(arguments));
  } else if (kernel.role == KVX_ABI_STEP || kernel.role == KVX_ABI_APPEND) {
    const auto& step = *static_cast<const kvx_abi_step_args*>(arguments);
    device.trail += kernel.role == KVX_ABI_STEP ? "step " : "append ";
    forEachItem(device, step.items, blocks, [&](const kvx_abi_item& item) {
      if (kernel.role == KVX_ABI_STEP) {
        promised(item.work == KVX_ABI_ITEM_ATTEND, "items that only attend");
      } else {
        PolicyHead(device, layer, item, step.layer).append(step);
      }
    });
  } else {
    const auto& policy = *static_cast<const kvx_abi_policy_args*>(arguments);
    uint32_t phase = 1;
    for (const char* name : {"normalize+", "observe+", "record+", "select+", "tidy+", "drop+"}) {
      if (policy.phases & std::exchange(phase, phase * 2)) device.trail += name;
    }
    device.trail.back() = ' ';
    forEachItem(device, policy.items, blocks,
                [&](const kvx_abi_item& item) { evict(device, layer, item, policy); });
  }
}

}  // namespace kvx::runtime
