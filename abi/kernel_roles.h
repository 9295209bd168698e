// The names of library_abi.h's roles, which the compiler shares with the runtime.
#pragma once

#include <array>

namespace kvx {

inline constexpr std::array kRoleNames{"step", "append", "read", "copy", "scan", "score", "evict"};

}  // namespace kvx
