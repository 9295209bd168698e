#include "autotune/check/output_check.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <limits>
#include <set>
#include <utility>

#include "autotune/check/attention.h"

namespace kvx::autotune {
namespace {

struct DecodedHead {
  std::vector<float> keys, values;
  std::vector<int32_t> positions;  // negative past the live tokens
};

DecodedHead decodedHead(const HeldTokens& held, uint32_t kvHead) {
  if (!held.tokens) return {};
  const client::DecodedCache& cache = *held.tokens;
  return {.keys = cache.keys.rows(kvHead, 1).downloadFloats(),
          .values = cache.values.rows(kvHead, 1).downloadFloats(),
          .positions = cache.positions.rows(kvHead, 1).download<int32_t>()};
}

HostHead hostHeadOf(const DecodedHead& decoded, const kvx_library_info& model) {
  const auto& [keys, values, positions] = decoded;
  HostHead headStream(model.key_dim, model.value_dim);
  for (size_t row = 0; row < positions.size() && positions[row] >= 0; ++row) {
    headStream.add(positions[row], &keys[row * model.key_dim], &values[row * model.value_dim]);
  }
  return headStream;
}

}  // namespace

std::set<HeadStream> sampledHeadStreams(const Rig& rig) {
  const uint32_t batch = rig.workload().batch;
  const uint32_t heads = rig.model().kv_heads;
  return {{0, 0}, {batch / 2, heads / 2}, {batch - 1, heads - 1}};
}

std::optional<std::string> storedProblem(const Rig& rig, const std::set<HeadStream>& headStreams,
                                         const FilledCache& actual, const FilledCache& expected) {
  for (auto headStream = headStreams.begin(); headStream != headStreams.end();) {
    const uint32_t sequence = headStream->first;
    const auto read = [&](const FilledCache& filled) {
      return client::readSequence(rig.device(), rig.model(), filled.sequences[sequence].get(),
                                  rig.layer());
    };
    const client::DecodedCache own = read(actual);
    const client::DecodedCache usual = read(expected);
    for (; headStream != headStreams.end() && headStream->first == sequence; ++headStream) {
      const auto differs = [&](client::Tensor client::DecodedCache::* part) {
        return (own.*part).rows(headStream->second, 1).download<uint32_t>() !=
               (usual.*part).rows(headStream->second, 1).download<uint32_t>();
      };
      if (differs(&client::DecodedCache::keys) || differs(&client::DecodedCache::values) ||
          differs(&client::DecodedCache::positions)) {
        return std::format(
            "KV head {} of sequence {} reads back with other bits than the default's",
            headStream->second, sequence);
      }
      rig.pulse();
    }
  }
  return std::nullopt;
}

client::Tensor readSignal(const Rig& rig, kvx_sequence* sequence, const char* signal) {
  uint32_t rows = 0;
  client::check(kvx_sequence_get_rows(sequence, rig.layer(), &rows));
  client::Tensor scores(rig.device(), client::kFloat32, {rig.model().kv_heads, rows});
  const kvx_read read{.struct_size = sizeof(kvx_read),
                      .layer = rig.layer(),
                      .scores = scores.get(),
                      .signal = signal};
  client::check(kvx_sequence_read(sequence, &read, nullptr));
  return scores;
}

OutputCheck::OutputCheck(const Rig& rig, const std::function<HeldTokens(uint32_t)>& read)
    : rig_(rig) {
  for (const auto& [sequence, kvHead] : sampledHeadStreams(rig)) {
    headStreams_.push_back(expectedRows(read(sequence), sequence, kvHead));
  }
}

std::vector<OutputCheck::Row> OutputCheck::expectedRows(const HeldTokens& held, uint32_t sequence,
                                                        uint32_t kvHead) const {
  const kvx_library_info& model = rig_.model();
  const size_t tokens = rig_.workload().tokens;
  const size_t firstRow = sequence * tokens;
  const size_t ratio = model.q_heads / model.kv_heads;
  const StepInputs inputs = rig_.inputs(0);
  const auto q = inputs.q.rows(firstRow, tokens).downloadFloats();
  const auto k = inputs.k.rows(firstRow, tokens).downloadFloats();
  const auto v = inputs.v.rows(firstRow, tokens).downloadFloats();
  const auto sinks = rig_.sinks().downloadFloats();

  const DecodedHead decoded = decodedHead(held, kvHead);
  std::vector<Row> rows;
  rig_.onHost([&] {
    HostHead headStream = hostHeadOf(decoded, model);
    for (size_t token = 0; token < tokens; ++token) {
      const auto position = static_cast<int64_t>(held.length + token);
      const size_t own = token * model.kv_heads + kvHead;
      headStream.add(position, &k[own * model.key_dim], &v[own * model.value_dim]);
      for (size_t head = kvHead * ratio; head < (kvHead + 1) * ratio; ++head) {
        const size_t query = token * model.q_heads + head;
        const auto sink =
            rig_.attention().has_sinks != 0 ? std::optional(sinks[head]) : std::nullopt;
        rows.push_back({.offset = (firstRow * model.q_heads + query) * model.value_dim,
                        .values = headStream.attend(&q[query * model.query_dim], position,
                                                    rig_.attention(), sink)});
      }
    }
  });
  return rows;
}

void OutputCheck::poisonOutput() const {
  rig_.out().uploadFloats(
      std::vector(rig_.out().elements(), std::numeric_limits<float>::quiet_NaN()));
}

std::optional<std::string> OutputCheck::problem(const FilledCache& filled) const {
  poisonOutput();
  const Sequences forks = rig_.planOnForks(filled, 1);
  rig_.step(filled.cache.get(), rig_.inputs(0), nullptr);
  return problemOfOutput();
}

std::optional<std::string> OutputCheck::problem(const FilledPool& filled) const {
  poisonOutput();
  filled.step(rig_.inputs(0), nullptr);
  return problemOfOutput();
}

std::optional<std::string> OutputCheck::problemOfOutput() const {
  const std::vector<float> out = rig_.out().downloadFloats();

  if (const auto bad = std::ranges::count_if(out, [](float x) { return !std::isfinite(x); })) {
    return std::format("{} of {} outputs are unwritten or not finite", bad, out.size());
  }
  const double bound = errorBound(rig_.model().dtype);
  for (const std::vector<Row>& rows : headStreams_) {
    RelativeError error;
    for (const Row& row : rows) error.add<double>(&out[row.offset], row.values);
    if (std::isnan(error.value()) || error.value() > bound) {
      return std::format("its output is off by {:.1e}; the bound is {:.0e}", error.value(), bound);
    }
  }
  return std::nullopt;
}

}  // namespace kvx::autotune
