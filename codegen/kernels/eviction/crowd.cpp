#include "codegen/kernels/eviction/crowd.h"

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

I32 Crowd::rank(I32 begin, I32 end, llvm::function_ref<Bool(I32)> keeps,
                llvm::function_ref<void(I32, Bool, I32)> place) const {
  Var<I32> total = 0;
  loop(begin, end, team.threads, [&](I32 first) {
    const I32 index = min(first + team.thread, end - 1);
    const Bool kept = (first + team.thread < end) & keeps(index);
    I32 inPart = select(kept, I32(1), I32(0));
    for (int back = 1; back < kLanes && team.target.shufflesInWarp(); back *= 2) {
      const I32 earlier = shuffle(inPart, max(team.lane - back, 0));
      inPart = inPart + select(team.lane >= back, earlier, I32(0));
    }
    Var<I32> before = total;
    exchange(inPart, [&](I32 other, I32 count) {
      before = before + select(other < part(), count, I32(0));
      total = total + count;
    });
    place(index, kept, before + inPart - 1);
  });
  syncBlock();
  return total;
}

}  // namespace kvx::ir
