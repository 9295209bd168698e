// The structs of kernel_abi.h, as a kernel reads them. Fields that it does not use cost nothing.
#pragma once

#include <array>
#include <cstddef>

#include "abi/kernel_abi.h"
#include "codegen/ir/kernel.h"
#include "codegen/ir/machine.h"

namespace kvx::ir {

// A struct loaded from memory, of which `at` gives the field at a byte offset.
template <class Struct>
class Record {
 public:
  explicit Record(Address from) : words_(loadWords(from, sizeof(Struct) / 4)) {}

 protected:
  template <class T>
  [[nodiscard]] T at(std::size_t offset) const {
    if constexpr (std::is_same_v<T, I64>) {
      return join(words_[offset / 4], words_[offset / 4 + 1]);
    } else if constexpr (std::is_same_v<T, F32>) {
      return fromBits(words_[offset / 4]);
    } else {
      return words_[offset / 4];
    }
  }

 private:
  Words words_;
};

// A struct passed as the kernel's arguments; its fields must be declared in order.
class Arguments {
 protected:
  template <class T>
  static T at(std::size_t offset) {
    return Kernel::current().argument<T>(offset);
  }
};

#define KVX_FIELD(Type, name, field) Type name = at<Type>(offsetof(Abi, field))
#define KVX_FIELDS(name, field) \
  std::array<I32, 2> name { at<I32>(offsetof(Abi, field)), at<I32>(offsetof(Abi, field) + 4) }

struct StepArguments : Arguments {
  using Abi = kvx_abi_step_args;
  KVX_FIELD(I64, items, items);
  KVX_FIELD(I64, constants, constants);
  KVX_FIELD(I64, q, q);
  KVX_FIELD(I64, k, k);
  KVX_FIELD(I64, v, v);
  KVX_FIELD(I64, out, out);
  KVX_FIELD(I64, lse, lse);
  KVX_FIELD(I64, sinks, sinks);
  KVX_FIELDS(qStrides, q_strides);
  KVX_FIELDS(kStrides, k_strides);
  KVX_FIELDS(vStrides, v_strides);
  KVX_FIELDS(outStrides, out_strides);
  KVX_FIELD(I32, lseStride, lse_stride);
  KVX_FIELD(I32, rows, rows);
  KVX_FIELD(I32, layer, layer);
  KVX_FIELD(I32, flags, flags);
};

struct PolicyArguments : Arguments {
  using Abi = kvx_abi_policy_args;
  KVX_FIELD(I64, items, items);
  KVX_FIELD(I64, constants, constants);
  KVX_FIELD(I64, q, q);
  KVX_FIELD(I64, k, k);
  KVX_FIELD(I64, v, v);
  KVX_FIELD(I64, sinks, sinks);
  KVX_FIELD(I64, hints, hints);
  KVX_FIELDS(qStrides, q_strides);
  KVX_FIELDS(kStrides, k_strides);
  KVX_FIELDS(vStrides, v_strides);
  KVX_FIELDS(hintStrides, hint_strides);
  KVX_FIELD(I32, rows, rows);
  KVX_FIELD(I32, layer, layer);
  KVX_FIELD(I32, layers, layers);
  KVX_FIELD(I32, phases, phases);
  KVX_FIELD(I32, attended, attended);
  KVX_FIELD(I32, drop, drop);
};

// What the arguments of the step kernel and of a policy's kernels have in common.
struct Inputs {
  explicit Inputs(const StepArguments& from) : Inputs(from, true) {}
  explicit Inputs(const PolicyArguments& from) : Inputs(from, from.attended != 0) {}

  I64 items, constants, q, k, v, sinks;
  std::array<I32, 2> qStrides, kStrides, vStrides;
  I32 rows, layer;
  Bool attended;

 private:
  Inputs(const auto& from, Bool attended)
      : items(from.items),
        constants(from.constants),
        q(from.q),
        k(from.k),
        v(from.v),
        sinks(from.sinks),
        qStrides(from.qStrides),
        kStrides(from.kStrides),
        vStrides(from.vStrides),
        rows(from.rows),
        layer(from.layer),
        attended(attended) {}
};

struct ReadArguments : Arguments {
  using Abi = kvx_abi_read_args;
  KVX_FIELD(I64, record, record);
  KVX_FIELD(I64, table, table);
  KVX_FIELD(I64, keys, keys);
  KVX_FIELD(I64, values, values);
  KVX_FIELD(I64, positions, positions);
  KVX_FIELD(I32, rows, rows);
  KVX_FIELD(I32, tableMask, table_mask);
  KVX_FIELD(I32, maxDrop, max_drop);
  KVX_FIELD(I32, window, window);
  KVX_FIELD(I64, ledgerPositions, ledger_positions);
  KVX_FIELD(I64, ledgerSignal, ledger_signal);
  KVX_FIELD(I64, scores, scores);
  KVX_FIELDS(reopenBegin, reopen_begin);
  KVX_FIELDS(reopenEnd, reopen_end);
};

struct CopyArguments : Arguments {
  using Abi = kvx_abi_copy_args;
  KVX_FIELD(I64, commands, commands);
  KVX_FIELD(I32, count, count);
  KVX_FIELD(I32, reserved, reserved);
};

struct ScanArguments : Arguments {
  using Abi = kvx_abi_scan_args;
  KVX_FIELD(I64, from, from);
  KVX_FIELD(I64, checksum, checksum);
  KVX_FIELD(I32, vectors, vectors);
  KVX_FIELD(I32, reserved, reserved);
};

struct CopyCommand : Record<kvx_abi_copy> {
  using Abi = kvx_abi_copy;
  using Record::Record;
  KVX_FIELD(I64, to, to);
  KVX_FIELD(I64, from, from);
  KVX_FIELD(I32, bytes, bytes);
};

struct Item : Record<kvx_abi_item> {
  using Abi = kvx_abi_item;
  using Record::Record;
  KVX_FIELD(I64, next, next);
  KVX_FIELD(I64, record, record);
  KVX_FIELD(I64, table, table);
  KVX_FIELD(I64, retired, retired);
  KVX_FIELD(I64, partials, partials);
  KVX_FIELD(I64, counter, counter);
  KVX_FIELD(I32, work, work);
  KVX_FIELD(I32, kvHead, kv_head);
  KVX_FIELD(I32, firstRow, first_row);
  KVX_FIELD(I32, tokens, tokens);
  KVX_FIELD(I32, firstQuery, first_query);
  KVX_FIELD(I32, pageBegin, page_begin);
  KVX_FIELD(I32, pageEnd, page_end);
  KVX_FIELD(I32, piece, piece);
  KVX_FIELD(I32, pieces, pieces);
  KVX_FIELD(I32, flushPart, flush_part);
  KVX_FIELD(I32, flushParts, flush_parts);
  KVX_FIELD(I32, finishers, finishers);
  KVX_FIELD(I32, tableMask, table_mask);
  KVX_FIELD(I32, plannedLength, planned_length);
  KVX_FIELD(I32, owner, owner);
  KVX_FIELD(I32, expectedPages, expected_pages);
  KVX_FIELD(I64, ledger, ledger);
  KVX_FIELD(I32, recordBytes, record_bytes);

  [[nodiscard]] Bool attends() const { return (work & int{KVX_ABI_ITEM_ATTEND}) != 0; }
  [[nodiscard]] Bool flushes() const { return (work & int{KVX_ABI_ITEM_FLUSH}) != 0; }
  [[nodiscard]] Bool isLastPiece() const { return pageEnd == static_cast<int>(KVX_ABI_TO_THE_END); }
};

struct Constants : Record<kvx_abi_constants> {
  using Abi = kvx_abi_constants;
  using Record::Record;
  KVX_FIELD(I64, faults, faults);
  KVX_FIELD(I32, maxDrop, max_drop);
  KVX_FIELD(I32, window, window);
  KVX_FIELD(F32, scale, scale);
  KVX_FIELD(F32, softcap, softcap);
};

struct Header : Record<kvx_abi_header> {
  using Abi = kvx_abi_header;
  using Record::Record;
  KVX_FIELD(I32, length, length);
  KVX_FIELDS(flushed, flushed);
  KVX_FIELD(I32, position, position);
  KVX_FIELD(I32, retiredPages, retired_pages);
  KVX_FIELD(I32, holes, holes);
  KVX_FIELD(I32, removedSlots, removed_slots);
  KVX_FIELD(I32, pending, pending);
  KVX_FIELD(I32, seen, seen);
  KVX_FIELDS(nextFlushed, next_flushed);
  KVX_FIELDS(settled, settled);
  KVX_FIELD(I32, heldPages, held_pages);
  KVX_FIELD(I32, takenPages, taken_pages);
  KVX_FIELD(I32, laterSteps, later_steps);
};

struct LedgerRecord : Record<kvx_abi_ledger> {
  using Abi = kvx_abi_ledger;
  using Record::Record;
  KVX_FIELD(I64, arrays, arrays);
  KVX_FIELD(I64, scratch, scratch);
  KVX_FIELD(I64, budgets, budgets);
  KVX_FIELD(I64, supply, supply);
  KVX_FIELD(I64, returned, returned);
  KVX_FIELD(I64, returnedCount, returned_count);
  KVX_FIELD(I64, peers, peers);
  KVX_FIELD(I32, capacity, capacity);
  KVX_FIELD(I32, promptEnd, prompt_end);
  KVX_FIELD(I32, supplied, supplied);
  KVX_FIELD(I32, supplyMask, supply_mask);
  KVX_FIELD(I32, covered, covered);
  KVX_FIELD(I32, returnedMask, returned_mask);
  KVX_FIELD(I32, tag, tag);
  KVX_FIELD(I32, peerCount, peer_count);
  KVX_FIELD(I32, promptStart, prompt_start);
};

struct BudgetRecord : Record<kvx_abi_budget> {
  using Abi = kvx_abi_budget;
  using Record::Record;
  KVX_FIELD(I32, total, total);
  KVX_FIELD(I32, pinFirst, pin_first);
  KVX_FIELD(I32, recent, recent);
  KVX_FIELD(I32, slack, slack);
  KVX_FIELD(I32, minLength, min_length);
  KVX_FIELD(I32, sure, sure);
  KVX_FIELD(I32, votes, votes);
  KVX_FIELD(F32, threshold, threshold);
};

struct Peer : Record<kvx_abi_peer> {
  using Abi = kvx_abi_peer;
  using Record::Record;
  KVX_FIELD(I64, record, record);
  KVX_FIELD(I64, arrays, arrays);
  KVX_FIELD(I64, scratch, scratch);
  KVX_FIELD(I32, capacity, capacity);
};

// A thread block keeps its records in shared memory, one after the other: its item, the constants,
// and its source's. For kvx's own cache those are the start of the header and the kvx_abi_ledger.
// Tuned schedules fill shared memory to the last byte, so more bytes here would rule some out.
inline constexpr int kItemBytes = sizeof(kvx_abi_item);
inline constexpr int kConstantsByte = kItemBytes;
inline constexpr int kHeaderByte = kConstantsByte + sizeof(kvx_abi_constants);
inline constexpr int kStagedHeaderBytes = 96;
inline constexpr int kLedgerByte = kHeaderByte + kStagedHeaderBytes;
inline constexpr int kRecordsBytes = kLedgerByte + sizeof(kvx_abi_ledger);
static_assert(offsetof(kvx_abi_header, reserved) <= kStagedHeaderBytes &&
              kRecordsBytes == 3 * 4 * kLanes);

#undef KVX_FIELD
#undef KVX_FIELDS

}  // namespace kvx::ir
