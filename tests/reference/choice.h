// Judges which tokens a cache chose to evict. Only priorities that may be tied leave it a choice.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "tests/reference/policy.h"

namespace kvx::reference {

// The live tokens of a stream, or of the streams that keep one set, oldest first.
struct Ballot {
  std::vector<int> positions;
  Column priorities;
  std::vector<int> kept;  // the positions that the cache holds afterwards
};

// Pools the priorities of the tokens before the policy's window.
void pool(const Policy& policy, int seen, Ballot& ballot);

// Why tokens must go now, if any must.
struct Due {
  bool overBudget = false;
  std::optional<float> threshold;
};

// Several ballots share a budget, of which each is `sure` of some heavy tokens. Says what is wrong,
// or returns "".
std::string findWrongChoice(std::span<const Ballot> ballots, const Quota& quota, int sure, int seen,
                            const Due& due);

// For each token, how many voters have it among their `votes` best.
Column countVotes(std::span<const Column> voters, int votes);

}  // namespace kvx::reference
