#include "dsl/import/configuration.h"

#include <llvm/Support/FormatVariadic.h>
#include <llvm/Support/Mustache.h>

#include <algorithm>

#include "dsl/import/fields.h"
#include "dsl/import/settings.h"
#include "dsl/import/yaml.h"
#include "dsl/shipped.h"
#include "dsl/text_file.h"

namespace kvx {
namespace {

using importer::Settings;
using Json = nlohmann::ordered_json;

constexpr int kJsonVersion = 1;

llvm::StringRef shippedText(llvm::StringRef name) {
  return findShipped(shippedConfiguration(), name)->text;
}

// The tokens kept at first, how they divide, and how far the scheduler may take them.
Json budgetOf(const Settings& settings) {
  if (settings.idle.contains("scheduler.base_cache_tokens")) return nullptr;
  const auto count = [&](const char* name) { return settings.values[name].get<int>(); };
  const int floor = count("eviction.min_tokens_to_keep");
  const int most = std::max(count("scheduler.max_cache_tokens"), floor);
  const int least = std::clamp(count("scheduler.min_cache_tokens"), floor, most);
  const int first = std::clamp(count("scheduler.base_cache_tokens"), least, most);
  const int unpinned = std::max(first - count("eviction.pin_first_tokens"), 1);
  const int recent = std::min(count("eviction.recent_tokens_to_keep"), unpinned);
  return {{"least", least},
          {"most", most},
          {"first", first},
          {"recent", recent},
          {"heavy", unpinned - recent}};
}

void warnOfOverruledBudget(Settings& settings, const Json& budget, llvm::StringRef path) {
  if (budget.is_null()) return;
  for (const auto& [name, field] : {std::pair{"scheduler.base_cache_tokens", "first"},
                                    {"scheduler.min_cache_tokens", "least"},
                                    {"scheduler.max_cache_tokens", "most"}}) {
    if (settings.values[name] == budget[field]) continue;
    settings.warnings.push_back(
        llvm::formatv("{0}: {1} is {2}, and counts as {3}: a budget stays between the scheduler's "
                      "min_cache_tokens and max_cache_tokens, and above all at "
                      "eviction.min_tokens_to_keep or more",
                      path, name, settings.values[name].dump(), budget[field].dump()));
  }
}

std::string renderSpec(const Settings& settings, const Json& budget) {
  Json view = {{"budget", budget}};
  for (const auto& [name, value] : settings.values.items()) {
    const auto [section, key] = llvm::StringRef(name).split('.');
    const bool isUsed = !settings.idle.contains(name);
    view["uses"][section][key] = isUsed;
    if (value.is_string()) {
      view["is"][section][key][value.get<std::string>()] = isUsed;
    } else if (value.is_number_float()) {
      // MLIR's floats have a point.
      view[section][key] = llvm::formatv("{0:e16}", value.get<double>()).str();
    } else {
      view[section][key] = value;
    }
  }
  std::string spec;
  llvm::raw_string_ostream stream(spec);
  llvm::mustache::Template(shippedText("spec"))
      .render(llvm::cantFail(llvm::json::parse(view.dump())), stream);
  return spec;
}

std::vector<std::string> beyondTheSpec(const Settings& settings) {
  const auto uses = [&](const char* name) { return !settings.idle.contains(name); };
  std::vector<std::string> warnings;
  if (uses("scheduler.compression_interval")) {
    warnings.push_back(
        llvm::formatv("compression.method is {0}, but a library only quantizes and evicts; "
                      "kvx-eval does the rest",
                      settings.values["compression.method"].get<std::string>()));
  }
  if (uses("scheduler.max_cache_tokens") && !uses("scheduler.base_cache_tokens")) {
    warnings.emplace_back(
        "eviction.target_keep_ratio is the library's heavy ratio, so pinned and recent tokens are "
        "kept on top of it");
  }
  return warnings;
}

}  // namespace

llvm::Expected<Configuration> importConfiguration(llvm::StringRef path) {
  llvm::Expected<std::string> text = readTextFile(path, importer::kMaxYamlBytes);
  if (!text) return text.takeError();
  try {
    Settings settings = importer::readSettings(*text, path, shippedText("keys"));
    const Json budget = budgetOf(settings);
    warnOfOverruledBudget(settings, budget, path);
    Configuration configuration{.spec = renderSpec(settings, budget),
                                .warnings = settings.warnings};
    llvm::append_range(configuration.warnings, beyondTheSpec(settings));
    const Json json = {{"version", kJsonVersion},       {"values", settings.values},
                       {"no_effect", settings.idle},    {"budget", budget},
                       {"warnings", settings.warnings}, {"spec", configuration.spec}};
    configuration.json = json.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
    return configuration;
  } catch (const importer::Refusal& refusal) {
    return llvm::createStringError(refusal.what());
  }
}

}  // namespace kvx
