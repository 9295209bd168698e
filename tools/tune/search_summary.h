// What kvx-tune prints of a search.
#pragma once

#include <span>
#include <string>

#include "autotune/search/search.h"

namespace kvx::autotune {

// "32x8192", with the layer if it is not the first.
std::string labelOf(const Search& search);
// Names every rejection, and with `everyTrial` the times too.
std::string summaryOf(const Search& search, bool everyTrial);
std::string jsonOf(std::span<const Search> searches, const std::string& deviceId);

}  // namespace kvx::autotune
