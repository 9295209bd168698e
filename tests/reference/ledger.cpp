#include "tests/reference/ledger.h"

#include <numeric>

namespace kvx::reference {
namespace {

constexpr double kNormTolerance = 1e-5;
constexpr double kUnderflow = 1e-30;

// Attention is scored against keys in the model's type, to which decoded ones must be rounded. The
// softmax's denominator is the step's own, a sum of terms that are rounded to that type too.
double attentionTolerance(const Layer& layer, Type model) {
  if (layer.keys.format) return model == Type::F16 ? 1e-2 : 4e-2;
  return 1e-4 + (model == Type::F16 ? 0x1p-11 : 0x1p-8);
}

double exactNormOf(std::span<const float> row) {
  return std::sqrt(std::transform_reduce(row.begin(), row.end(), row.begin(), 0.0, std::plus(),
                                         std::multiplies<double>()));
}

}  // namespace

Ledger::Ledger(Layer layer, Type model, int headRatio)
    : layer_(std::move(layer)),
      headRatio_(headRatio),
      tolerance_(attentionTolerance(layer_, model)) {}

void Ledger::enter(const Tokens& tokens, std::span<const float> hints) {
  for (int row = 0; row < tokens.count(); ++row) {
    records_[tokens.positions[row]] = {.promptAttention = std::vector<double>(headRatio_),
                                       .keyNorm = exactNormOf(tokens.keys[row]),
                                       .valueNorm = exactNormOf(tokens.values[row]),
                                       .hint = hints.empty() ? NAN : hints[row]};
  }
}

void Ledger::setHints(std::span<const float> byPosition) {
  for (auto& [position, record] : records_) record.hint = byPosition[position];
}

void Ledger::decay(double factor) {
  for (auto& [position, record] : records_) record.attention *= factor;
}

void Ledger::forgetObservers() {
  decay(0);
  for (auto& [position, record] : records_) {
    record.promptAttention.assign(headRatio_, 0);
    record.maxAttention = 0;
  }
  observers_.clear();
}

void Ledger::observe(std::span<const Query> queries, const Tokens& tokens, bool inPrompt) {
  observers_.push_back(queries.front().position);
  for (auto& [position, record] : records_) record.lastAttention = 0;
  for (int head = 0; head < headRatio_; ++head) {
    const std::vector<double> probabilities = attend(layer_, queries[head], tokens).probabilities;
    for (int row = 0; row < tokens.count(); ++row) {
      Record& record = records_.at(tokens.positions[row]);
      if (inPrompt) record.promptAttention[head] += probabilities[row];
      record.attention += probabilities[row];
      record.lastAttention += probabilities[row];
      record.maxAttention = std::max(record.maxAttention, probabilities[row]);
    }
  }
}

void Ledger::setVotes(std::span<const int> positions, const Column& votes) {
  for (std::size_t i = 0; i < positions.size(); ++i) records_.at(positions[i]).votes = votes[i];
}

void Ledger::evict(std::span<const int> positions) {
  for (const int position : positions) records_.erase(position);
}

void Ledger::dropFrom(int position) {
  records_.erase(records_.lower_bound(position), records_.end());
  std::erase_if(observers_, [&](int observer) { return observer >= position; });
}

std::vector<int> Ledger::positionsFrom(int first) const {
  std::vector<int> positions;
  for (const auto& [position, record] : records_) {
    if (position >= first) positions.push_back(position);
  }
  return positions;
}

Interval Ledger::measured(double attention) const {
  return Interval(attention).widened(tolerance_, attention == 0 ? 0 : kUnderflow);
}

Column Ledger::signal(Signal signal, std::span<const int> positions) const {
  const auto of = [&](int position) -> Interval {
    const Record& record = records_.at(position);
    switch (signal) {
      case Signal::Attention: return measured(record.attention);
      case Signal::LastAttention: return measured(record.lastAttention);
      case Signal::MaxAttention: return measured(record.maxAttention);
      case Signal::KeyNorm: return Interval(record.keyNorm).widened(kNormTolerance);
      case Signal::ValueNorm: return Interval(record.valueNorm).widened(kNormTolerance);
      case Signal::Hint: return record.hint;
      case Signal::Votes: return record.votes;
      default:
        return static_cast<double>(std::ranges::count_if(
            observers_, [&](int observer) { return sees(layer_, observer, position); }));
    }
  };
  Column column(positions.size());
  std::ranges::transform(positions, column.begin(), of);
  return column;
}

std::vector<Column> Ledger::attentionByHead(std::span<const int> positions) const {
  std::vector<Column> heads(headRatio_);
  for (const int position : positions) {
    for (int head = 0; head < headRatio_; ++head) {
      heads[head].push_back(measured(records_.at(position).promptAttention[head]));
    }
  }
  return heads;
}

}  // namespace kvx::reference
