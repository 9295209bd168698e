// kvx-tune merge, show and report.
#pragma once

#include <optional>

namespace kvx::autotune {

// The exit status, or nothing if the first argument names none of them.
std::optional<int> runDatabaseCommand(int argc, char** argv);

}  // namespace kvx::autotune
