// Policies that kvx does not ship, both as text and as closures.
#pragma once

#include "tests/reference/policy.h"
#include "tests/reference/random.h"

namespace kvx::reference {

Policy randomPolicy(Random& random);

// Small enough for a few hundred tokens to exceed it, and never all zero.
Budget randomBudget(Random& random);

}  // namespace kvx::reference
