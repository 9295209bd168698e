// A trace, as kvx-run reads it for a library of 2 query heads, 1 KV head and 4 channels.
#include <sys/mman.h>
#include <unistd.h>

#include <stdexcept>
#include <string>

#include "tests/fuzz/fuzz.h"
#include "tools/run/trace.h"

void kvx::fuzz::tryInput(std::string_view bytes) {
  static const int kFile = memfd_create("trace", 0);
  const std::string path = "/proc/self/fd/" + std::to_string(kFile);
  expect(
      ftruncate(kFile, 0) == 0 && pwrite(kFile, bytes.data(), bytes.size(), 0) == std::ssize(bytes),
      "the input is written");
  const kvx_library_info model{.dtype = {kDLFloat, 16, 1},
                               .q_heads = 2,
                               .kv_heads = 1,
                               .key_dim = 4,
                               .value_dim = 4,
                               .signals = "hint"};
  for (const std::uint32_t hasSinks : {0, 1}) {
    try {
      const tools::Trace trace = tools::readTrace(path, model, {.has_sinks = hasSinks});
      const std::size_t tokens = trace.tokens;
      expect(tokens > 0 && trace.q.size() == 8 * tokens && trace.k.size() == 4 * tokens &&
                 trace.v.size() == 4 * tokens && trace.sinks.size() == 2 * hasSinks &&
                 (trace.hints.empty() || trace.hints.size() == tokens),
             "the tensors have the library's shape");
    } catch (const std::runtime_error& error) {
      expect(std::string_view(error.what()).starts_with(path), "a refusal names the file");
    }
  }
}
