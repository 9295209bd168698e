// What every fuzzer shares. A parser may refuse its input; any other end is a finding.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace kvx::fuzz {

// Each fuzzer defines it.
void tryInput(std::string_view bytes);

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "this does not hold: %s\n", what);
  std::abort();
}

}  // namespace kvx::fuzz
