// The roles of library_abi.h: their names, and the sizes of their arguments.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "abi/paged_abi.h"

namespace kvx {

enum class Role : std::uint8_t {
  Step = KVX_ABI_STEP,
  Append = KVX_ABI_APPEND,
  Read = KVX_ABI_READ,
  Copy = KVX_ABI_COPY,
  Scan = KVX_ABI_SCAN,
  Score = KVX_ABI_SCORE,
  Evict = KVX_ABI_EVICT,
  Plan = KVX_ABI_PLAN,
};

inline constexpr std::array kRoleNames{"step", "append", "read",  "copy",
                                       "scan", "score",  "evict", "plan"};

constexpr std::size_t argumentBytesOf(Role role, bool paged = false) {
  switch (role) {
    case Role::Step:
    case Role::Append: return paged ? sizeof(kvx_abi_paged_step_args) : sizeof(kvx_abi_step_args);
    case Role::Read: return paged ? sizeof(kvx_abi_paged_read_args) : sizeof(kvx_abi_read_args);
    case Role::Copy: return sizeof(kvx_abi_copy_args);
    case Role::Scan: return sizeof(kvx_abi_scan_args);
    case Role::Score:
    case Role::Evict: return sizeof(kvx_abi_policy_args);
    case Role::Plan: return sizeof(kvx_abi_plan_args);
  }
  return 0;
}

inline const char* nameOf(Role role) { return kRoleNames.at(static_cast<std::size_t>(role)); }

}  // namespace kvx
