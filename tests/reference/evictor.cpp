#include "tests/reference/evictor.h"

#include <format>

namespace kvx::reference {
namespace {

std::vector<int> without(std::span<const int> all, std::span<const int> some) {
  std::vector<int> rest;
  std::ranges::set_difference(all, some, std::back_inserter(rest));
  return rest;
}

bool isSummedOverStreams(Signal signal) {
  return signal == Signal::Attention || signal == Signal::LastAttention || signal == Signal::Votes;
}

}  // namespace

Evictor::Evictor(Policy policy, CacheShape shape)
    : policy_(std::move(policy)), shape_(std::move(shape)), budget_(policy_.budget) {
  for (int layer = 0; layer < std::ssize(shape_.layers); ++layer) {
    const Layer& spec = shape_.layers[layer];
    const Heads& heads = shape_.heads[layer];
    for (int head = 0; head < heads.kvHeads; ++head) {
      streams_.push_back({layer,
                          head,
                          {spec, shape_.type, heads.ratio},
                          {spec.keys, shape_.type, heads.keyDim, shape_.division},
                          {spec.values, shape_.type, heads.valueDim, shape_.division}});
    }
  }
}

void Evictor::plan(int tokens, int steps) {
  const bool unfinished = promptStart_ < seen_ && seen_ < promptEnd_;
  const bool areDrafts = declaredEnd_ && tokens <= shape_.maxDrop;
  int ahead = declaredTokensLeft();
  if (tokens > 1 && !areDrafts) ahead = std::max(ahead, tokens * steps);
  if (ahead == 0 && (seen_ == 0 || unfinished)) ahead = tokens;
  if (!unfinished) promptStart_ = seen_;
  promptEnd_ = seen_ + ahead;
  isPrompt_.resize(seen_, false);
  isPrompt_.resize(promptEnd_, true);
}

void Evictor::drop(int tokens) {
  if (declaredEnd_ && *declaredEnd_ <= seen_) declaredEnd_ = 0;
  if (promptEnd_ <= seen_) promptEnd_ = std::min(promptEnd_, seen_ - tokens);
  seen_ -= tokens;
  for (Stream& stream : streams_) {
    stream.ledger.dropFrom(seen_);
    stream.keys.dropFrom(seen_);
    stream.values.dropFrom(seen_);
  }
}

void Evictor::setHints(int layer, int kvHead, std::span<const float> byPosition) {
  std::ranges::find(streams_, layer, &Stream::layer)[kvHead].ledger.setHints(byPosition);
}

std::vector<Evictor::Set> Evictor::setsOf(Set streams) const {
  if (policy_.scope != Scope::SharedBudget) return {streams};
  std::vector<Set> sets;
  for (Stream& stream : streams) sets.emplace_back(&stream, 1);
  return sets;
}

int Evictor::windowStart(const Stream& stream) const {
  return shape_.layers[stream.layer].oldestSeen(seen_ - 1);
}

std::vector<int> Evictor::livePositions(const Stream& stream) const {
  return stream.ledger.positionsFrom(policy_.scope == Scope::OneSet ? 0 : windowStart(stream));
}

bool Evictor::isObserved(int position) const {
  if (position < promptEnd_)
    return policy_.observedQueries == 0 || position >= promptEnd_ - policy_.observedQueries;
  return policy_.always && laterSteps_ % policy_.every == 0;
}

void Evictor::record(Stream& stream, const Step& step, Tokens before) {
  const Tokens& own = step.tokens[stream.layer][stream.head];
  stream.keys.add(own.positions, own.keys);
  stream.values.add(own.positions, own.values);
  stream.ledger.enter(own, step.hints(stream.layer, stream.head));
  if (seen_ > promptEnd_ && policy_.always) stream.ledger.decay(policy_.decay);
  const bool startsPrompt = seen_ <= promptEnd_ && own.positions.front() == promptStart_;
  if (startsPrompt && policy_.observedQueries) stream.ledger.forgetObservers();
  before.append(own);
  const int ratio = shape_.heads[stream.layer].ratio;
  const std::vector<float>& sinks = step.sinks[stream.layer];
  for (const int position : own.positions) {
    if (!isObserved(position)) continue;
    std::vector<std::vector<float>> rows(ratio);
    std::vector<Query> queries;
    for (int i = 0; i < ratio; ++i) {
      const int head = stream.head * ratio + i;
      rows[i] = step.query(stream.layer, head, position);
      queries.push_back({rows[i], position});
      if (!sinks.empty()) queries.back().sink = sinks[head];
    }
    stream.ledger.observe(queries, before, seen_ <= promptEnd_);
  }
}

void Evictor::castVotes(Set set, const Quota& quota) const {
  int voters = 0;
  for (const Stream& stream : set) voters += shape_.heads[stream.layer].ratio;
  const int votes = std::max(1, quota.total() / std::max(voters, 1));
  for (Stream& stream : set) {
    const std::vector<int> live = livePositions(stream);
    stream.ledger.setVotes(live, countVotes(stream.ledger.attentionByHead(live), votes));
  }
}

Column Evictor::signalOf(Set set, Signal signal, std::span<const int> positions) const {
  const auto count = static_cast<int>(positions.size());
  Column column(count);
  if (signal > Signal::Votes) {
    for (int i = 0; i < count; ++i) {
      if (signal == Signal::Age) column[i] = seen_ - 1 - positions[i];
      if (signal == Signal::Recency) column[i] = Interval(i) / std::max(1, count - 1);
      if (signal == Signal::Prompt) column[i] = seen_ <= promptEnd_ ? 1 : 0;
    }
    return column;
  }
  if (set.size() == 1) return set.front().ledger.signal(signal, positions);
  for (const Stream& stream : set) {
    const Column own = stream.ledger.signal(signal, positions);
    column =
        signal == Signal::MaxAttention ? each(larger, column, own) : each(std::plus(), column, own);
  }
  if (signal == Signal::MaxAttention || isSummedOverStreams(signal)) return column;
  return each([&](Interval sum) { return sum / static_cast<double>(set.size()); }, column);
}

Ballot Evictor::ballotOf(Set set, const Contents& after) const {
  Ballot ballot{.positions = livePositions(set.front())};
  Signals signals;
  for (const Signal signal : policy_.reads) {
    signals[signal] = signalOf(set, signal, ballot.positions);
  }
  ballot.priorities = policy_.priority(signals);
  pool(policy_, seen_, ballot);
  // A layer with a window shows only part of the set.
  const Stream& widest =
      *std::ranges::min_element(set, {}, [&](const Stream& stream) { return windowStart(stream); });
  ballot.kept = after[widest.layer][widest.head].positions;
  return ballot;
}

void Evictor::evict(Stream& stream, std::span<const int> positions) const {
  stream.ledger.evict(positions);
  if (policy_.simulates || positions.empty()) return;
  std::vector<int> vanishing, holes;
  for (const int position : positions) {
    const bool exact = stream.keys.isExact(position) && stream.values.isExact(position);
    (exact ? vanishing : holes).push_back(position);
  }
  for (Store* store : {&stream.keys, &stream.values}) {
    store->vanish(vanishing);
    store->leaveHoles(holes);
  }
}

std::string Evictor::judge(Set streams, const Contents& after, bool atOnce) {
  const int prompt = static_cast<int>(std::ranges::count(isPrompt_, true));
  const Quota quota = quotaOf(policy_, budget_, prompt, shape_.firstLayer + streams.front().layer,
                              shape_.modelLayers);
  const std::vector<Set> sets = setsOf(streams);
  std::vector<Ballot> ballots;
  long live = 0;
  for (const Set set : sets) {
    if (!atOnce && seen_ == promptEnd_ && policy_.reads.contains(Signal::Votes))
      castVotes(set, quota);
    live += std::ssize(ballots.emplace_back(ballotOf(set, after)).positions);
  }

  const bool needsWholePrompt = policy_.observedQueries || policy_.reads.contains(Signal::Votes);
  const bool inSeason =
      policy_.always ? seen_ >= promptEnd_ || !needsWholePrompt : seen_ == promptEnd_;
  const long most = long{quota.total()} + (policy_.always && !atOnce ? budget_.slack : 0);
  Due due;
  if ((inSeason || atOnce) && !isSpared(policy_, budget_, prompt) &&
      live >= budget_.minLength * std::ssize(sets)) {
    due.overBudget = live > most * std::ssize(sets);
    if (policy_.hasThreshold) due.threshold = budget_.threshold;
  }
  const int sure = static_cast<int>(quota.heavy * policy_.sureShare);
  if (const std::string wrong = findWrongChoice(ballots, quota, sure, seen_, due); !wrong.empty()) {
    return std::format("layer {}, from KV head {}, with pin_first {}, recent {} and heavy {}: {}",
                       streams.front().layer, streams.front().head, quota.pinFirst, quota.recent,
                       quota.heavy, wrong);
  }
  for (std::size_t i = 0; i < sets.size(); ++i) {
    const std::vector<int> evicted = without(ballots[i].positions, ballots[i].kept);
    for (Stream& stream : sets[i]) evict(stream, evicted);
  }
  return "";
}

std::string Evictor::follow(const Step& step, const Contents& before, const Contents& after) {
  const int tokens = step.tokens.front().front().count();
  seen_ += tokens;
  laterSteps_ = seen_ > promptEnd_ ? laterSteps_ + 1 : 0;
  for (Stream& stream : streams_) record(stream, step, before[stream.layer][stream.head]);

  if (policy_.scope == Scope::OneSet) {
    // Each layer has flushed before anything is evicted.
    for (Stream& stream : streams_) {
      stream.keys.flush();
      stream.values.flush();
    }
  }
  return judgeAll(after, false);
}

std::string Evictor::followEviction(const Contents& after) { return judgeAll(after, true); }

std::string Evictor::judgeAll(const Contents& after, bool atOnce) {
  for (std::size_t first = 0, together = 1; first < streams_.size(); first += together) {
    if (policy_.scope != Scope::EachHead) together = shape_.heads[streams_[first].layer].kvHeads;
    if (policy_.scope == Scope::OneSet) together = streams_.size();
    std::string wrong = judge(std::span(streams_).subspan(first, together), after, atOnce);
    if (!wrong.empty()) return wrong;
  }
  return check(after);
}

std::string Evictor::check(const Contents& held) {
  for (Stream& stream : streams_) {
    const Tokens& tokens = held[stream.layer][stream.head];
    const auto report = [&](const std::string& what) {
      return std::format("layer {}, KV head {}: {}", stream.layer, stream.head, what);
    };
    const std::vector<int> live = stream.ledger.positionsFrom(windowStart(stream));
    if (const auto [want, got] = std::ranges::mismatch(live, tokens.positions);
        live != tokens.positions) {
      return report(std::format("{} tokens are held and {} live; row {} is the first to differ",
                                tokens.count(), live.size(), want - live.begin()));
    }
    if (const auto wrong = stream.keys.check(live, tokens.keys); !wrong.empty()) {
      return report("keys: " + wrong);
    }
    if (const auto wrong = stream.values.check(live, tokens.values); !wrong.empty()) {
      return report("values: " + wrong);
    }
  }
  return "";
}

std::string Evictor::checkScores(int layer, int head, Signal signal,
                                 std::span<const float> scores) const {
  const Stream& stream = std::ranges::find(streams_, layer, &Stream::layer)[head];
  const std::vector<int> live = stream.ledger.positionsFrom(windowStart(stream));
  const Column wanted = stream.ledger.signal(signal, live);
  for (std::size_t row = 0; row < scores.size(); ++row) {
    const Interval want = row < live.size() ? wanted[row] : 0;
    if (want.holds(scores[row])) continue;
    return std::format("layer {}, KV head {}, row {} of {}: {} is {}, not {:.7} to {:.7}", layer,
                       head, row, live.size(), nameOf(signal), scores[row], want.low, want.high);
  }
  return "";
}

}  // namespace kvx::reference
