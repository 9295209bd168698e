// Layouts that no preset has, whose formats come both as text and as closures.
#pragma once

#include "tests/reference/layout.h"
#include "tests/reference/random.h"

namespace kvx::reference {

// If its format is a new one, that is called `name`.
Layout randomLayout(Random& random, const std::string& name, bool isEvicted = false);

}  // namespace kvx::reference
