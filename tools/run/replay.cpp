#include "tools/run/replay.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <span>

#include "autotune/check/attention.h"
#include "runtime/api/handles.h"
#include "support/terminal.h"

namespace kvx::tools {
namespace {

// A few seconds of float64 attention.
constexpr uint64_t kComparisonMultiplies = 2'000'000'000;

// Moves each live row to its original position.
std::vector<float> byPosition(const std::vector<float>& rows, const std::vector<int32_t>& positions,
                              size_t heads, size_t tokens) {
  const size_t dim = rows.size() / positions.size();
  std::vector<float> result(heads * tokens * dim);
  for (size_t row = 0; row < positions.size(); ++row) {
    if (positions[row] < 0) continue;
    const size_t head = row / (positions.size() / heads);
    std::copy_n(&rows[row * dim], dim, &result.at((head * tokens + positions[row]) * dim));
  }
  return result;
}

void collectCache(const client::DecodedCache& decoded, size_t heads, size_t tokens,
                  Replay& result) {
  const auto positions = decoded.positions.download<int32_t>();
  result.keys = byPosition(decoded.keys.downloadFloats(), positions, heads, tokens);
  result.values = byPosition(decoded.values.downloadFloats(), positions, heads, tokens);
  const auto live = byPosition(std::vector<float>(positions.size(), 1), positions, heads, tokens);
  result.kept.assign(live.begin(), live.end());
}

}  // namespace

Replay replay(kvx_library* library, kvx_device* device, uint32_t layer, const Trace& trace,
              const std::vector<Phase>& phases) {
  const kvx_library_info model = client::modelAt(library, layer);
  const client::CacheHandle cache = client::createCache(
      library, device,
      {.struct_size = sizeof(kvx_cache_options), .first_layer = layer, .layer_count = 1});
  const client::SequenceHandle sequence = client::createSequence(cache.get());

  const client::Tensor q(device, model.dtype, {trace.tokens, model.q_heads, model.query_dim});
  const client::Tensor k(device, model.dtype, {trace.tokens, model.kv_heads, model.key_dim});
  const client::Tensor v(device, model.dtype, {trace.tokens, model.kv_heads, model.value_dim});
  const client::Tensor out(device, client::kFloat32,
                           {trace.tokens, model.q_heads, model.value_dim});
  const client::Tensor sinks(device, client::kFloat32, {model.q_heads});
  const client::Tensor hints(device, client::kFloat32, {trace.tokens});
  q.uploadFloats(trace.q);
  k.uploadFloats(trace.k);
  v.uploadFloats(trace.v);
  if (!trace.sinks.empty()) sinks.uploadFloats(trace.sinks);
  if (!trace.hints.empty()) hints.uploadFloats(trace.hints);

  Replay result;
  Progress progress("replaying token");
  for (const Phase& phase : phases) {
    const auto start = std::chrono::steady_clock::now();
    for (uint32_t first = phase.begin; first < phase.end;) {
      const uint32_t count = std::min(phase.chunk, phase.end - first);
      const client::Tensor stepQ = q.rows(first, count);
      const client::Tensor stepK = k.rows(first, count);
      const client::Tensor stepV = v.rows(first, count);
      const client::Tensor stepOut = out.rows(first, count);
      const client::Tensor stepHints = hints.rows(first, count);
      const kvx_step step{.struct_size = sizeof(kvx_step),
                          .layer = layer,
                          .q = stepQ.get(),
                          .k = stepK.get(),
                          .v = stepV.get(),
                          .out = stepOut.get(),
                          .sinks = trace.sinks.empty() ? nullptr : sinks.get(),
                          .hints = trace.hints.empty() ? nullptr : stepHints.get()};
      client::plan(cache.get(), {&sequence, 1}, {&count, 1});
      client::check(kvx_cache_step(cache.get(), &step, nullptr));
      first += count;
      progress.show(first, trace.tokens);
    }
    client::check(kvx_device_wait(device, nullptr));
    result.microseconds.push_back(
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
            .count());
  }

  const kvx_stats stats = client::statsOf(cache.get(), layer);
  result.pageBytes = stats.page_bytes;
  result.ringBytes = stats.ring_bytes;
  result.ledgerBytes = stats.ledger_bytes;
  result.target = stats.target;
  result.targetReason = stats.target_reason;
  result.schedule = stats.schedule;
  result.tuning = stats.tuning;
  result.out = out.downloadFloats();
  collectCache(client::readSequence(device, model, sequence.get(), layer), model.kv_heads,
               trace.tokens, result);
  return result;
}

OutputError outputError(const kvx_library_info& model, const kvx_layer_info& layer,
                        const Trace& trace, const Replay& result, const Phase& phase) {
  const uint64_t perToken =
      uint64_t{phase.end} * model.q_heads * (model.query_dim + model.value_dim);
  const auto samples = static_cast<uint32_t>(
      std::clamp<uint64_t>(kComparisonMultiplies / perToken, 1, phase.tokens()));
  const size_t ratio = model.q_heads / model.kv_heads;

  autotune::RelativeError error;
  Progress progress("comparing head");
  for (size_t kvHead = 0; kvHead < model.kv_heads; ++kvHead) {
    progress.show(kvHead + 1, model.kv_heads);
    autotune::HostHead stream(model.key_dim, model.value_dim);
    for (uint32_t token = 0; token < phase.end; ++token) {
      const size_t row = size_t{token} * model.kv_heads + kvHead;
      stream.add(token, &trace.k[row * model.key_dim], &trace.v[row * model.value_dim]);
    }
    for (int64_t sample = 0; sample < samples; ++sample) {
      const int64_t token = phase.end - 1 - sample * phase.tokens() / samples;
      for (size_t head = kvHead * ratio; head < (kvHead + 1) * ratio; ++head) {
        const size_t row = token * model.q_heads + head;
        const auto sink = trace.sinks.empty() ? std::nullopt : std::optional(trace.sinks[head]);
        error.add<double>(&result.out[row * model.value_dim],
                          stream.attend(&trace.q[row * model.query_dim], token, layer, sink));
      }
    }
  }
  return {.relative = error.value(), .comparedTokens = samples};
}

double cacheError(const std::vector<float>& decoded, const std::vector<float>& original,
                  const std::vector<uint8_t>& kept, uint32_t heads) {
  const size_t tokens = kept.size() / heads;
  const size_t dim = decoded.size() / kept.size();
  autotune::RelativeError error;
  for (size_t row = 0; row < kept.size(); ++row) {
    if (kept[row] == 0) continue;
    const size_t originalRow = row % tokens * heads + row / tokens;
    error.add(&decoded[row * dim], std::span(original).subspan(originalRow * dim, dim));
  }
  return error.value();
}

}  // namespace kvx::tools
