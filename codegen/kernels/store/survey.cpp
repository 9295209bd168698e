#include "codegen/kernels/store/survey.h"

#include <bit>
#include <limits>

namespace kvx::ir {
namespace {

// Terms of a decode step's one token. With fewer the step waits for each, and with more it waits
// for the longer code.
constexpr int kInFlight = 4;

struct RunningRange {
  void add(const Range& next) {
    min = ir::min(min, next.min);
    max = ir::max(max, next.max);
    peak = select(abs(next.peak) > abs(peak), next.peak, peak);
  }
  void add(F32 value) { add({value, value, value}); }
  [[nodiscard]] Range range() const { return {min, max, peak}; }

  Var<F32> min = std::numeric_limits<float>::max();
  Var<F32> max = std::numeric_limits<float>::lowest();
  Var<F32> peak = 0.0F;
};

struct RunningSums {
  explicit RunningSums(int count) : totals(count, Var<F32>(0.0F)) {}
  void add(llvm::ArrayRef<F32> terms) {
    for (const auto [total, term] : llvm::zip(totals, terms)) total = total + term;
  }
  [[nodiscard]] std::vector<F32> sums() const { return {totals.begin(), totals.end()}; }

  std::vector<Var<F32>> totals;
};

}  // namespace

Range Survey::rangeOfRow(I32 slot, I32 firstChannel, int channels) const {
  const bool whole = tensor_.dim % tensor_.groupChannels == 0;
  RunningRange running;
  const auto add = [&](I32 i) {
    running.add(tile_.at(slot, whole ? firstChannel + i : min(firstChannel + i, tensor_.dim - 1)));
  };
  loop(0, channels, 1, add, 8);
  return running.range();
}

// Of 16 channels, which may lie past the row's end.
Survey::Numbers Survey::sumsOfRun(I32 slot, I32 first, const FormatPrograms::Terms& terms,
                                  int count) const {
  const bool whole = tensor_.dim % tensor_.groupChannels == 0;
  RunningSums running(count);
  const auto add = [&](I32 i) {
    Numbers added = terms(tile_.at(slot, whole ? first + i : min(first + i, tensor_.dim - 1)));
    for (F32& term : added) term = whole ? term : select(first + i < tensor_.dim, term, F32(0.0F));
    running.add(added);
  };
  loop(0, kTile, 1, add, !team_.target.unrolls ? 1 : size_ == FlushSize::Many ? 8 : kInFlight);
  return running.sums();
}

Survey::Numbers Survey::sumsOfRow(I32 slot, I32 firstChannel, const FormatPrograms::Terms& terms,
                                  int count) const {
  RunningSums running(count);
  loop(0, tensor_.groupChannels, kTile,
       [&](I32 done) { running.add(sumsOfRun(slot, firstChannel + done, terms, count)); });
  return running.sums();
}

// A decode step waits for its one token, whose few groups would leave most lanes idle.
int Survey::lanesOfGroup() const {
  const unsigned runs = tensor_.groupChannels / kTile;
  const bool isWorthIt = size_ == FlushSize::Few && !programs_.passes().empty();
  return isWorthIt && team_.target.shufflesInWarp() ? static_cast<int>(std::bit_ceil(runs)) : 1;
}

GroupFacts Survey::withinToken(I32 slot, I32 firstChannel) const {
  const int lanes = lanesOfGroup();
  const int runs = lanes > 1 ? tensor_.groupChannels / kTile : 1;
  const I32 run = runs < lanes ? min(team_.lane % lanes, runs - 1) : team_.lane % lanes;
  const I32 mine = firstChannel + run * kTile;
  const auto ofEachLane = [&](const Numbers& own, llvm::function_ref<void(const Numbers&)> add) {
    const auto addLane = [&](I32 nth) {
      Numbers theirs;
      for (const F32 number : own)
        theirs.push_back(shuffle(number, team_.lane - team_.lane % lanes + nth));
      add(theirs);
    };
    loop(0, runs, 1, addLane, runs % kInFlight == 0 ? kInFlight : runs);
  };
  GroupFacts facts{rangeOfRow(slot, mine, tensor_.groupChannels / runs), {}};
  if (lanes > 1) {
    RunningRange all;
    ofEachLane({facts.range.min, facts.range.max, facts.range.peak},
               [&](const Numbers& of) { all.add({of[0], of[1], of[2]}); });
    facts.range = all.range();
  }
  for (const int count : programs_.passes()) {
    const FormatPrograms::Terms terms = programs_.termsOf(facts, count);
    if (lanes == 1) {
      llvm::append_range(facts.sums, sumsOfRow(slot, firstChannel, terms, count));
      continue;
    }
    RunningSums all(count);
    ofEachLane(sumsOfRun(slot, mine, terms, count), [&](const Numbers& of) { all.add(of); });
    llvm::append_range(facts.sums, all.sums());
  }
  return facts;
}

int Survey::groupsOfLane() const {
  return byChannel() ? roundUp(tensor_.paddedDim, team_.lanes) / team_.lanes : 1;
}

void Survey::eachToken(I32 first, Address scratch, bool loads,
                       llvm::function_ref<Numbers(I32)> ofRow,
                       llvm::function_ref<void(int, const Numbers&)> add) {
  constexpr int kWords = FormatPrograms::kMostSumsInPass;
  const int tokens = tile_.tokens();
  loop(0, tensor_.spec->groupTokens, tokens, [&](I32 offset) {
    if (loads) tile_.load(first + offset, first + offset + tokens);
    if (!byChannel()) {
      when(team_.lane < tokens, [&] {
        Numbers numbers = ofRow(team_.lane);
        numbers.resize(kWords, 0.0F);
        storeFloats(scratch + team_.lane * (4 * kWords), numbers);
      });
      team_.syncLanes();
    }
    const auto addRow = [&](I32 row) {
      if (!byChannel()) return add(0, loadFloats(scratch + row * (4 * kWords), kWords));
      for (int i = 0; i < groupsOfLane(); ++i) {
        add(i, {tile_.at(row, min(team_.lane + i * team_.lanes, tensor_.paddedDim - 1))});
      }
    };
    const bool hasIdleWarps = byChannel() && team_.lanes >= tensor_.paddedDim + kLanes;
    const Bool works = hasIdleWarps ? team_.lane < tensor_.paddedDim : Bool(true);
    loop(0, select(works, I32(tokens), I32(0)), 1, addRow, size_ == FlushSize::Many ? 4 : 1);
    team_.syncLanes();
  });
}

std::vector<GroupFacts> Survey::acrossTokens(I32 first, Address scratch) {
  std::vector<RunningRange> ranges(groupsOfLane());
  eachToken(
      first, scratch, true,
      [&](I32 row) {
        const Range range = rangeOfRow(row, 0, tensor_.groupChannels);
        return Numbers{range.min, range.max, range.peak};
      },
      [&](int group, const Numbers& of) {
        byChannel() ? ranges[group].add(of[0]) : ranges[group].add({of[0], of[1], of[2]});
      });
  std::vector<GroupFacts> facts;
  facts.reserve(ranges.size());
  for (const RunningRange& range : ranges) facts.push_back({range.range(), {}});

  for (const int count : programs_.passes()) {
    std::vector<FormatPrograms::Terms> terms;
    terms.reserve(facts.size());
    for (const GroupFacts& known : facts) terms.push_back(programs_.termsOf(known, count));
    std::vector<RunningSums> sums(facts.size(), RunningSums(count));
    eachToken(
        first, scratch, tensor_.spec->groupTokens > tile_.tokens(),
        [&](I32 row) { return sumsOfRow(row, 0, terms[0], count); },
        [&](int group, const Numbers& of) {
          sums[group].add(byChannel() ? terms[group](of[0]) : of);
        });
    for (const auto [known, found] : llvm::zip(facts, sums))
      llvm::append_range(known.sums, found.sums());
  }
  return facts;
}

void Survey::eachValue(I32 first, Address scratch,
                       llvm::function_ref<void(int group, F32 value)> body) {
  eachToken(first, scratch, tensor_.groupTokens > tile_.tokens(), nullptr,
            [&](int group, const Numbers& of) { body(group, of[0]); });
}

}  // namespace kvx::ir
