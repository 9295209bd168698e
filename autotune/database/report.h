// Tuning results as a web page that needs nothing else.
#pragma once

#include <string>

#include "abi/tuning_db.h"
#include "autotune/search/journal.h"

namespace kvx::autotune {

// Names what entries can be compared within: the kernels, the KV heads and the device.
std::string headingOf(const TuningEntry& entry);
// "32x8192", or "32x8192, 4 tokens"
std::string labelOf(const TuningWorkload& workload);

std::string reportPage(const TuningDatabase& database, const SearchLogs& logs);

}  // namespace kvx::autotune
