#include "codegen/kernels/attention/cooperative/query_threads.h"

namespace kvx::ir {
namespace {

F32 both(QueryThreads::Share kind, F32 a, F32 b) {
  return kind == QueryThreads::kAddends ? a + b : max(a, b);
}

}  // namespace

QueryThreads::QueryThreads(const Team& team, int queries, const CooperativeWorkspace& workspace,
                           Address start)
    : queries(queries),
      perQuery(team.threads / queries),
      query(team.thread / perQuery),
      rank(team.thread % perQuery),
      team_(team),
      shares_(start + workspace.shares),
      arrayBytes_(workspace.shareBytes),
      together_(workspace.lanesThatShare) {}

std::vector<QueryThreads::Turn> QueryThreads::turns(int count) const {
  std::vector<Turn> all;
  for (int first = 0; first < count; first += perQuery) {
    const I32 index = rank + first;
    all.push_back(first + perQuery <= count ? Turn{index, true}
                                            : Turn{min(index, count - 1), index < count});
  }
  return all;
}

Address QueryThreads::shareOf(Share kind, I32 thread) const {
  return shares_ + thread / together_ * 4 + kind * arrayBytes_;
}

void QueryThreads::share(Share kind, F32 number) const {
  for (int mask = 1; mask < together_; mask *= 2)
    number = both(kind, number, shuffleXor(number, mask));
  when(team_.thread % together_ == 0, [&] { store(shareOf(kind, team_.thread), number); });
}

F32 QueryThreads::total(Share kind, I32 firstThread, int threads) const {
  const int width = std::min(threads / together_, kLanes);
  const auto ofRun = [&](I32 thread) {
    std::vector<F32> numbers = loadFloats(shareOf(kind, thread), width);
    for (int half = width / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) numbers[i] = both(kind, numbers[i], numbers[i + half]);
    }
    return numbers[0];
  };
  Var<F32> result = 0.0F;
  loop(0, threads, width * together_, [&](I32 done) {
    const F32 more = ofRun(firstThread + done);
    result = select(done == 0, more, both(kind, result, more));
  });
  return result;
}

}  // namespace kvx::ir
