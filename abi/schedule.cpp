#include "abi/schedule.h"

#include <algorithm>
#include <charconv>

#include "support/errors.h"

namespace kvx {
namespace {

struct Field {
  std::string_view name;
  int Schedule::* member;
  int least, most;
};

constexpr std::array<Field, 5> kFields{{{"warps", &Schedule::warps, 1, 32},
                                        {"stages", &Schedule::stages, 0, 8},
                                        {"queries", &Schedule::queries, 1, 256},
                                        {"rows", &Schedule::rows, 8, 32},
                                        {"blocks", &Schedule::blocks, 1, kMostBlocksPerUnit}}};

constexpr std::array<std::string_view, 7> kMethodNames{"codes",    "registers",   "shared", "wgmma",
                                                       "channels", "cooperative", "plain"};

bool hasField(Role kernel, const Field& field) {
  if (field.name == "warps" || field.name == "blocks") return true;
  return kernel == (field.name == "rows" ? Role::Score : Role::Step);
}

// Removes what comes before the first `separator`, and the separator, and returns the former.
std::string_view takeUntil(std::string_view& text, char separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + 1, text.size()));
  return taken;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

}  // namespace

std::string_view kernelOfSchedule(std::string_view text) {
  return text.find(':') == std::string_view::npos ? nameOf(Role::Step) : takeUntil(text, ':');
}

std::string Schedule::text() const {
  std::string text = kernel == Role::Step ? "" : concat(nameOf(kernel), ':');
  for (const Field& field : kFields) {
    if (hasField(kernel, field)) text += concat(field.name, '=', this->*field.member, ',');
  }
  text.pop_back();
  if (method == Method::Codes) return text;
  return concat(text, ",method=", kMethodNames.at(static_cast<std::size_t>(method)));
}

std::optional<std::string> Schedule::read(std::string_view text) {
  *this = {};
  Schedule example{8, 2, 4, 2};
  std::string_view parts = text;
  for (const Role role : {Role::Append, Role::Score}) {
    if (kernelOfSchedule(text) != nameOf(role)) continue;
    takeUntil(parts, ':');
    example = *this = {.queries = 0, .rows = role == Role::Score ? 32 : 0, .kernel = role};
    example.warps = 4;
    example.blocks = 2;
  }
  for (auto left = std::ranges::count(parts, ',') + 1; left > 0; --left) {
    std::string_view part = takeUntil(parts, ',');
    const std::string_view name = takeUntil(part, '=');
    if (kernel == Role::Step && trimmed(name) == "method") {
      const auto* known = std::ranges::find(kMethodNames, trimmed(part));
      if (known == kMethodNames.end()) {
        return concat(
            "schedule '", text,
            "': method must be codes, registers, shared, wgmma, channels, cooperative or plain");
      }
      method = static_cast<Method>(known - kMethodNames.begin());
      continue;
    }
    const auto* field = std::ranges::find(kFields, trimmed(name), &Field::name);
    if (field == kFields.end() || !hasField(kernel, *field)) {
      return concat("schedule '", text, "' has no field '", name, "'; one reads like ",
                    example.text());
    }
    const std::string_view number = trimmed(part);
    int& value = this->*field->member;
    const auto [end, error] = std::from_chars(number.begin(), number.end(), value);
    if (error != std::errc() || end != number.end() || value < field->least ||
        value > field->most) {
      return concat("schedule '", text, "': ", field->name, " must be from ", field->least, " to ",
                    field->most);
    }
  }
  return std::nullopt;
}

// A compute unit's four schedulers each have 512 registers a lane, given out in eights.
int registerBudget(const Schedule& schedule) {
  const int warpsPerScheduler = (schedule.warps * schedule.blocks + 3) / 4;
  return std::min(255, 512 / warpsPerScheduler / 8 * 8);
}

}  // namespace kvx
