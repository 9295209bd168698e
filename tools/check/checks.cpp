#include "tools/check/checks.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <random>

#include "autotune/check/output_check.h"
#include "autotune/measure/timing.h"
#include "support/terminal.h"
#include "tools/run/replay.h"

namespace kvx::tools {
namespace {

using autotune::Rig;
using Problem = std::optional<std::string>;

// Multiples of 1/64 below 4, which both f16 and bf16 hold exactly.
Trace normalTrace(const kvx_library_info& model, uint32_t tokens) {
  std::mt19937 random(tokens);
  std::normal_distribution<float> normal(0, 64);
  const auto draw = [&](uint32_t heads, uint32_t dim) {
    std::vector<float> numbers(size_t{tokens} * heads * dim);
    for (float& number : numbers)
      number = std::clamp(std::round(normal(random)), -255.0F, 255.0F) / 64;
    return numbers;
  };
  Trace trace;
  trace.tokens = tokens;
  trace.q = draw(model.q_heads, model.key_dim);
  trace.k = draw(model.kv_heads, model.key_dim);
  trace.v = draw(model.kv_heads, model.value_dim);
  return trace;
}

// A prompt, and then steps that fill another page. What is stored must read back as what was given.
Problem storeProblem(kvx_library* library, kvx_device* device) {
  constexpr uint32_t kPrompt = 300, kTokens = 400;
  // Four bits leave an error of about 0.09 in normal numbers.
  constexpr double kMostError = 0.12;
  const kvx_library_info model = client::modelAt(library, 0);
  const Trace trace = normalTrace(model, kTokens);
  const Replay result =
      replay(library, device, 0, trace,
             {{.end = kPrompt, .chunk = kPrompt}, {.begin = kPrompt, .end = kTokens}});
  const double keys = cacheError(result.keys, trace.k, result.kept, model.kv_heads);
  const double values = cacheError(result.values, trace.v, result.kept, model.kv_heads);
  if (keys <= kMostError && values <= kMostError) return std::nullopt;
  return std::format("the error is {:.2e} in keys and {:.2e} in values", keys, values);
}

Problem stepProblem(kvx_library* library, kvx_device* device, uint32_t tokens) {
  const Rig rig(library, device, 0, {.batch = 3, .context = 700, .tokens = tokens, .ragged = true});
  const autotune::FilledCache filled = rig.fill({.library = library});
  return autotune::OutputCheck(rig, [&](uint32_t sequence) { return rig.read(filled, sequence); })
      .problem(filled);
}

// The workload is small enough for a GPU of 2 GB that also drives a display.
std::string speed(kvx_library* library, kvx_device* device) {
  const bool isCpu = client::infoOf(device).is_cpu != 0;
  const autotune::Effort effort =
      isCpu ? autotune::kCpuEffort : autotune::Effort{.steps = 8, .replays = 5};
  const Rig rig(library, device, 0, {.batch = isCpu ? 1U : 8U, .context = isCpu ? 1024U : 8192U});
  const autotune::Variant variant{.library = library};
  autotune::StepReplays steps(rig, variant, rig.fill(variant), effort);
  const double step =
      autotune::timeInTurn(1, effort.replays, 0, [&](size_t) { return steps.replay(); })[0]
          .microseconds;
  const uint64_t bytes = steps.facts().bytes;
  const double readOnly = autotune::timeReadOnly(rig, library, bytes, effort).microseconds;
  return std::format("{} in {:.1f} us, read only {:.1f} us, share {:.1f}% of {}; {}",
                     rig.workload().text(), step, readOnly, 100 * readOnly / step,
                     formatBytes(bytes), steps.facts().schedule);
}

}  // namespace

bool runChecks(kvx_library* library, kvx_device* device, std::ostream& out) {
  const auto print = [&](std::string_view name, const std::string& result) {
    out << std::format("{:<9} {}\n", name, result) << std::flush;
  };
  bool passed = true;
  const auto judge = [&](std::string_view name, const Problem& problem) {
    print(name, problem ? "WRONG: " + *problem : "correct");
    passed = passed && !problem;
  };
  constexpr uint32_t kChunkTokens = 40;
  judge("storing", storeProblem(library, device));
  judge("decoding", stepProblem(library, device, 1));
  judge("chunks", stepProblem(library, device, kChunkTokens));
  if (passed) print("speed", speed(library, device));
  return passed;
}

}  // namespace kvx::tools
