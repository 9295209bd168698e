#include "support/flags.h"

#include <algorithm>
#include <cctype>
#include <cstdint>
#include <filesystem>
#include <format>
#include <numeric>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "support/numbers.h"

namespace kvx {
namespace {

// CLI11 keeps a group of options as a subcommand.
std::vector<CLI::Option*> optionsOf(CLI::App& app) {
  std::vector<CLI::Option*> options = app.get_options();
  for (CLI::App* group : app.get_subcommands([](CLI::App*) { return true; })) {
    std::ranges::copy(group->get_options(), std::back_inserter(options));
  }
  return options;
}

bool isSwitch(const CLI::Option& option) { return option.get_items_expected_max() == 0; }

// Leaves CLI11 a text that it can read in only one way.
template <typename Number>
std::string checkNumber(std::string& text) try {
  text = std::format("{}", parseNumber<Number>(text));
  return "";
} catch (const std::invalid_argument& error) {
  return error.what();
}

std::string describeSwitch(const CLI::Option& option, std::string_view value) {
  return std::format("is a switch, and takes no value such as '{}'. It means: {}", value,
                     option.get_description());
}

// CLI11 gives a switch that has no value the text "true".
bool isTrueOrFalse(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text == "true" || text == "false";
}

void makeStrict(CLI::Option& option) {
  const std::string type = option.get_type_name();
  if (isSwitch(option)) {
    option.check([&option](const std::string& text) {
      return isTrueOrFalse(text) ? "" : describeSwitch(option, text);
    });
  } else if (type.starts_with("INT")) {
    option.transform(CLI::Validator(checkNumber<int64_t>, ""));
  } else if (type.starts_with("UINT")) {
    option.transform(CLI::Validator(checkNumber<uint64_t>, ""));
  } else if (type.starts_with("FLOAT")) {
    option.transform(CLI::Validator(checkNumber<double>, ""));
  }
}

size_t editDistance(std::string_view from, std::string_view to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

// The flag that is a few edits away, or else that holds the given name or lies within it.
std::string suggestionFor(std::string_view given, std::span<CLI::Option* const> options) {
  given.remove_prefix(std::min(given.find_first_not_of('-'), given.size()));
  const size_t tolerated = std::max<size_t>(given.size() / 3, 2);
  std::string suggestion = "--help lists the flags";
  size_t least = SIZE_MAX;
  for (const CLI::Option* option : options) {
    for (const std::string& name : option->get_lnames()) {
      const size_t edits = editDistance(given, name);
      const bool overlaps = name.find(given) != name.npos || given.find(name) != given.npos;
      if (given.size() < 3 || edits >= least || (edits > tolerated && !overlaps)) continue;
      least = edits;
      suggestion = std::format("did you mean --{}?", option->get_lnames().front());
    }
  }
  return suggestion;
}

// CLI11 takes the word after an unknown flag or a switch for a file, and complains of that instead.
void refuseStrayWords(CLI::App& app, std::span<char* const> words) {
  for (const std::string& word : app.remaining(/*recurse=*/true)) {
    if (!word.starts_with('-') || word == "--") continue;
    const std::string name = word.substr(0, word.find('='));
    throw CLI::ValidationError(
        std::format("there is no flag {}; {}", name, suggestionFor(name, optionsOf(app))));
  }
  for (size_t i = 1; i + 1 < words.size(); ++i) {
    const CLI::Option* option = words[i][0] == '-' ? app.get_option_no_throw(words[i]) : nullptr;
    const std::string value = words[i + 1];
    const bool isValue = value.find_first_of("0123456789") == 0 || isTrueOrFalse(value);
    if (std::error_code ignored;
        option && isSwitch(*option) && isValue && !std::filesystem::exists(value, ignored)) {
      throw CLI::ValidationError(
          words[i], isTrueOrFalse(value) ? std::format("is a switch; write {}={}", words[i], value)
                                         : describeSwitch(*option, value));
    }
  }
}

}  // namespace

void parseFlags(CLI::App& app, int argc, char** argv) {
  for (CLI::Option* option : optionsOf(app)) makeStrict(*option);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success&) {
    throw;
  } catch (const CLI::ParseError&) {
    refuseStrayWords(app, {argv, argv + argc});
    throw;
  }
}

}  // namespace kvx
