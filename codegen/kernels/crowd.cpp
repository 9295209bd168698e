#include "codegen/kernels/crowd.h"

#include <limits>

namespace kvx::ir {

void Crowd::exchange(I32 ofPart, llvm::function_ref<void(I32, I32)> use) const {
  when(team.target.shufflesInWarp() ? team.lane == kLanes - 1 : Bool(true),
       [&] { store(shared_ + part() * 4, ofPart); });
  syncBlock();
  loop(0, parts(), 4, [&](I32 first) {
    const Words values = loadWords(shared_ + first * 4, 4);
    for (int i = 0; i < std::min(4, parts()); ++i) use(first + i, values[i]);
  });
  syncBlock();
}

I32 Crowd::reduce(I32 mine, int neutral, Combine combine) const {
  for (int mask = 1; mask < kLanes && team.target.shufflesInWarp(); mask *= 2) {
    mine = combine(mine, bitsOf(shuffleXor(fromBits(mine), mask)));
  }
  Var<I32> result = neutral;
  exchange(mine, [&](I32 /*part*/, I32 value) { result = combine(result, value); });
  return result;
}

I32 Crowd::sum(I32 mine) const {
  return reduce(mine, 0, [](I32 a, I32 b) { return a + b; });
}

F32 Crowd::sum(F32 mine) const {
  return fromBits(
      reduce(bitsOf(mine), 0, [](I32 a, I32 b) { return bitsOf(fromBits(a) + fromBits(b)); }));
}

F32 Crowd::largest(F32 mine) const {
  return fromBits(reduce(bitsOf(mine), 0, [](I32 a, I32 b) { return max(a, b); }));
}

I32 Crowd::least(I32 mine) const {
  return reduce(mine, std::numeric_limits<int>::max(), [](I32 a, I32 b) { return min(a, b); });
}

I32 Crowd::count(I32 end, llvm::function_ref<Bool(I32)> holds) const {
  Var<I32> mine = 0;
  const auto add = [&](I32 index) { mine = mine + select(holds(index), I32(1), I32(0)); };
  loop(team.thread, end, team.threads, add, team.target.unrolls ? 4 : 1);
  return sum(mine);
}

void Crowd::sweep(I32 end, int batch, llvm::function_ref<Words(I32)> load,
                  llvm::function_ref<void(I32, const Words&)> use) const {
  if (!team.target.unrolls) batch = 1;
  loop(team.thread, end, team.threads * batch, [&](I32 first) {
    std::vector<Words> loaded;
    loaded.reserve(batch);
    for (int i = 0; i < batch; ++i) loaded.push_back(load(min(first + i * team.threads, end - 1)));
    for (int i = 0; i < batch; ++i) {
      const I32 index = first + i * team.threads;
      when(i == 0 ? Bool(true) : index < end, [&] { use(index, loaded[i]); });
    }
  });
}

I32 Crowd::sumUpToMine(I32 mine, Var<I32>& total) const {
  for (int back = 1; back < kLanes && team.target.shufflesInWarp(); back *= 2) {
    const I32 earlier = shuffle(mine, max(team.lane - back, 0));
    mine = mine + select(team.lane >= back, earlier, I32(0));
  }
  Var<I32> before = total;
  exchange(mine, [&](I32 other, I32 count) {
    before = before + select(other < part(), count, I32(0));
    total = total + count;
  });
  return before + mine;
}

I32 Crowd::scan(I32 end, llvm::function_ref<I32(I32)> term,
                llvm::function_ref<void(I32, I32)> place) const {
  Var<I32> total = 0;
  loop(0, end, team.threads, [&](I32 first) {
    const I32 index = first + team.thread;
    const I32 mine = select(index < end, term(min(index, end - 1)), I32(0));
    const I32 before = sumUpToMine(mine, total) - mine;
    when(index < end, [&] { place(index, before); });
  });
  syncBlock();
  return total;
}

I32 Crowd::rank(I32 begin, I32 end, llvm::function_ref<Bool(I32)> keeps,
                llvm::function_ref<void(I32, Bool, I32)> place) const {
  Var<I32> total = 0;
  loop(begin, end, team.threads, [&](I32 first) {
    const I32 index = min(first + team.thread, end - 1);
    const Bool kept = (first + team.thread < end) & keeps(index);
    place(index, kept, sumUpToMine(select(kept, I32(1), I32(0)), total) - 1);
  });
  syncBlock();
  return total;
}

}  // namespace kvx::ir
