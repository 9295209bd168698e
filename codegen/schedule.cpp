#include "codegen/schedule.h"

#include <llvm/ADT/STLExtras.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FormatVariadic.h>

#include <algorithm>
#include <array>

namespace kvx {
namespace {

struct Field {
  llvm::StringRef name;
  int Schedule::* member;
  int least, most;
};
constexpr std::array<Field, 5> kFields{{{"warps", &Schedule::warps, 1, 32},
                                        {"stages", &Schedule::stages, 0, 8},
                                        {"queries", &Schedule::queries, 1, 16},
                                        {"rows", &Schedule::rows, 16, 32},
                                        {"blocks", &Schedule::blocks, 1, kMostBlocksPerUnit}}};

// In the order of Scheduled.
constexpr std::array<llvm::StringRef, 3> kPrefixes{"", "append:", "score:"};

bool hasField(Scheduled kernel, const Field& field) {
  if (field.name == "warps" || field.name == "blocks") return true;
  return kernel == (field.name == "rows" ? Scheduled::Score : Scheduled::Step);
}

}  // namespace

std::string Schedule::text() const {
  std::vector<std::string> parts;
  for (const Field& field : kFields) {
    if (!hasField(kernel, field)) continue;
    parts.push_back((field.name + "=" + llvm::Twine(this->*field.member)).str());
  }
  return kPrefixes.at(static_cast<size_t>(kernel)).str() + llvm::join(parts, ",");
}

llvm::Expected<Schedule> Schedule::parse(llvm::StringRef text) {
  Schedule schedule;
  Schedule example{8, 2, 4, 2};
  llvm::StringRef fields = text;
  for (const Scheduled kernel : {Scheduled::Append, Scheduled::Score}) {
    if (fields != text || !fields.consume_front(kPrefixes.at(static_cast<size_t>(kernel))))
      continue;
    schedule = {.queries = 0, .rows = kernel == Scheduled::Score ? 32 : 0, .kernel = kernel};
    example = schedule;
    example.warps = 4;
    example.blocks = 2;
  }
  for (const llvm::StringRef part : llvm::split(fields, ',')) {
    const auto [name, number] = part.split('=');
    const auto* field =
        llvm::find_if(kFields, [&](const Field& f) { return f.name == name.trim(); });
    if (field == kFields.end() || !hasField(schedule.kernel, *field)) {
      return llvm::createStringError("schedule '" + text + "' has no field '" + name +
                                     "'; one reads like " + example.text());
    }
    int& value = schedule.*field->member;
    if (number.trim().getAsInteger(10, value) || value < field->least || value > field->most) {
      return llvm::createStringError(llvm::formatv("schedule '{0}': {1} must be from {2} to {3}",
                                                   text, field->name, field->least, field->most));
    }
  }
  return schedule;
}

// A compute unit's four schedulers each have 512 registers a lane, given out in eights.
int registerBudget(const Schedule& schedule) {
  const int warpsPerScheduler = (schedule.warps * schedule.blocks + 3) / 4;
  return std::min(255, 512 / warpsPerScheduler / 8 * 8);
}

}  // namespace kvx
