// The shipped presets and formats, from their definitions.
#pragma once

#include <map>
#include <string>

#include "tests/reference/layout.h"

namespace kvx::reference {

struct Preset {
  Layout keys, values;
};

const std::map<std::string, Preset>& presets();

// By the name that a spec knows it by.
std::shared_ptr<const Format> shippedFormat(const std::string& name);

// A preset's size of rotation, or tokens of a mean, may depend on the head dim.
inline constexpr int kForHead = -1;
Layout forHead(Layout layout, int dim);

}  // namespace kvx::reference
