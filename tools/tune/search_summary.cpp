#include "tools/tune/search_summary.h"

#include <algorithm>
#include <format>
#include <nlohmann/json.hpp>

#include "support/terminal.h"

namespace kvx::autotune {

std::string labelOf(const Search& search) {
  if (search.layer == 0) return search.workload.text();
  return std::format("layer {}, {}", search.layer, search.workload.text());
}

std::string summaryOf(const Search& search, bool everyTrial) {
  std::string text = labelOf(search) + ": ";
  if (const auto entry = search.entry("")) {
    text += std::format(
        "{} takes {:.1f} us, a share of {:.1f}%; the best of {}", entry->schedule, entry->stepUs,
        100 * entry->share,
        counted(std::ranges::count(search.trials(), false, &Trial::isFinal), "schedule"));
    if (entry->defaultUs > entry->stepUs) {
      text += std::format(", {:.2f}x the default's speed", entry->defaultUs / entry->stepUs);
    }
  } else {
    text += search.skipped ? "skipped: " + *search.skipped : "not tuned";
  }
  text += '\n';
  if (search.resumed() != 0) {
    text += std::format("  resumed {} from the journal\n", counted(search.resumed(), "trial"));
  }
  for (const Trial& trial : search.trials()) {
    if (trial.rejection) {
      text += std::format("  rejected {}: {}\n", trial.schedule, *trial.rejection);
    } else if (everyTrial) {
      text += std::format("  {:.1f} us  {}{}\n", trial.stepUs, trial.schedule,
                          trial.isFinal ? "  (final)" : "");
    }
  }
  return text;
}

std::string jsonOf(std::span<const Search> searches, const std::string& deviceId) {
  using Json = nlohmann::ordered_json;
  Json list = Json::array();
  for (const Search& search : searches) {
    Json object = {{"version", 1},
                   {"device", deviceId},
                   {"target", search.key.target},
                   {"kernel", search.key.kernel},
                   {"layer", search.layer},
                   {"batch", search.workload.batch},
                   {"context", search.workload.context},
                   {"tokens", search.workload.tokens},
                   {"schedule", search.best() != nullptr ? Json(search.best()->schedule) : Json()},
                   {"skipped", search.skipped ? Json(*search.skipped) : Json()},
                   {"resumed", search.resumed()},
                   {"trials", Json::array()},
                   {"finals", Json::array()}};
    for (const Trial& trial : search.trials()) {
      Json row = {{"schedule", trial.schedule}, {"seconds", trial.seconds}};
      if (trial.rejection) {
        row["rejected"] = *trial.rejection;
      } else {
        row["step_us"] = trial.stepUs;
      }
      object[trial.isFinal ? "finals" : "trials"].push_back(row);
    }
    list.push_back(object);
  }
  return list.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace kvx::autotune
