// A tuning database.
#include <array>

#include "abi/tuning_db.h"
#include "tests/fuzz/fuzz.h"

void kvx::fuzz::tryInput(std::string_view bytes) {
  TuningDatabase database, again;
  if (database.add(std::string(bytes), "input")) {
    return expect(database.entries().empty(), "a refused file adds nothing");
  }
  expect(!again.add(database.text(), "output") && again.text() == database.text(),
         "what is written is read back");
  for (const TuningEntry& entry : database.entries()) {
    const std::array<CompiledSchedule, 2> schedules{{{entry.schedule, entry.content}, {"x", "y"}}};
    const TuningChoice choice =
        database.lookup({entry.device, entry.target, entry.shape, entry.workload, schedules});
    expect(choice.schedule < schedules.size() && !choice.reason.empty(), "a lookup chooses");
  }
}
