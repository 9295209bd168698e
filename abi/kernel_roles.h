// The roles of library_abi.h: their names, and the sizes of their arguments.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "abi/kernel_abi.h"

namespace kvx {

enum class Role : std::uint8_t {
  Step = KVX_ABI_STEP,
  Append = KVX_ABI_APPEND,
  Read = KVX_ABI_READ,
  Copy = KVX_ABI_COPY,
  Scan = KVX_ABI_SCAN,
  Score = KVX_ABI_SCORE,
  Evict = KVX_ABI_EVICT,
};

inline constexpr std::array kRoleNames{"step", "append", "read", "copy", "scan", "score", "evict"};
inline constexpr std::array kArgumentBytes{sizeof(kvx_abi_step_args),  sizeof(kvx_abi_step_args),
                                           sizeof(kvx_abi_read_args),  sizeof(kvx_abi_copy_args),
                                           sizeof(kvx_abi_scan_args),  sizeof(kvx_abi_policy_args),
                                           sizeof(kvx_abi_policy_args)};

inline const char* nameOf(Role role) { return kRoleNames.at(static_cast<std::size_t>(role)); }

}  // namespace kvx
