#include "tests/reference/stream.h"

#include <algorithm>
#include <cmath>
#include <format>
#include <numeric>

namespace kvx::reference {
namespace {

std::vector<int> livePositions(const Layer& layer, const Tokens& originals) {
  std::vector<int> live = originals.positions;
  std::erase_if(live,
                [&](int position) { return !sees(layer, originals.positions.back(), position); });
  return live;
}

double logitOf(const Layer& layer, std::span<const float> query, std::span<const float> key,
               std::span<const float> value) {
  const auto dot = [](std::span<const float> a, std::span<const float> b) {
    return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus(),
                                 std::multiplies<double>());
  };
  const double scale = layer.scale != 0 ? layer.scale : 1 / std::sqrt(query.size());
  const double logit = scale * (dot(query.first(query.size() - key.size()), value) +
                                dot(query.last(key.size()), key));
  return layer.softcap != 0 ? layer.softcap * std::tanh(logit / layer.softcap) : logit;
}

}  // namespace

bool sees(const Layer& layer, int query, int position) {
  return position <= query && position >= layer.oldestSeen(query);
}

void Tokens::append(const Tokens& newer) {
  positions.insert(positions.end(), newer.positions.begin(), newer.positions.end());
  keys.append(newer.keys.cells);
  values.append(newer.values.cells);
}

void Tokens::keepOldest(int count) {
  positions.resize(count);
  keys.keepRows(count);
  values.keepRows(count);
}

std::string findMismatch(const Layer& layer, Type model, const Tokens& originals,
                         const Tokens& held, Division division) {
  const std::vector<int> live = livePositions(layer, originals);
  if (live.size() != held.positions.size()) {
    return std::format("{} tokens are held, not {}", held.count(), live.size());
  }
  if (const auto [want, got] = std::ranges::mismatch(live, held.positions); want != live.end()) {
    return std::format("row {} has position {}, not {}", want - live.begin(), *got, *want);
  }
  const std::string keys = findMismatch(layer.keys, model, originals.keys, held.keys, division);
  if (!keys.empty()) return "keys: " + keys;
  const std::string values =
      findMismatch(layer.values, model, originals.values, held.values, division);
  return values.empty() ? "" : "values: " + values;
}

AttentionResult attend(const Layer& layer, const Query& query, const Tokens& tokens) {
  std::vector<int> seen;
  std::vector<double> logits;
  for (int row = 0; row < tokens.count(); ++row) {
    if (!sees(layer, query.position, tokens.positions[row])) continue;
    seen.push_back(row);
    logits.push_back(logitOf(layer, query.channels, tokens.keys[row], tokens.values[row]));
  }
  if (query.sink) logits.push_back(*query.sink);  // it has no value

  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - largest);

  AttentionResult result{std::vector<double>(tokens.values.columns), largest + std::log(sum),
                         std::vector<double>(tokens.count())};
  for (std::size_t i = 0; i < seen.size(); ++i) {
    const auto value = tokens.values[seen[i]];
    const double probability = std::exp(logits[i] - largest) / sum;
    result.probabilities[seen[i]] = probability;
    for (std::size_t c = 0; c < value.size(); ++c) result.out[c] += probability * value[c];
  }
  return result;
}

}  // namespace kvx::reference
