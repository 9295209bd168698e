#include "tools/gen/tuning.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringMap.h>

#include "codegen/embedded.h"
#include "codegen/library/hashes.h"
#include "codegen/library/schedule_space.h"
#include "codegen/library/similar_shape.h"

namespace kvx::gen {
namespace {

llvm::Expected<TuningDatabase> readOffered(llvm::ArrayRef<std::string> paths) {
  TuningDatabase offered;
  for (const std::string& path : paths) {
    if (const auto problem = offered.read(path)) return llvm::createStringError(*problem);
  }
  if (!paths.empty()) return offered;
  for (const ShippedFile& file : shippedTuning()) {
    if (const auto problem = offered.add(file.text.str(), file.name.str())) {
      return llvm::createStringError(*problem);
    }
  }
  return offered;
}

// The entries that are for one cache on some targets.
class Relevance {
 public:
  Relevance(const CacheSpec& cache, llvm::ArrayRef<Target> targets) : targets_(targets) {
    for (const LayerSpec& layer : cache.classes) layerOfShape_[hashShape(layer)] = &layer;
  }

  [[nodiscard]] bool hasTargetOf(const TuningEntry& entry) const {
    return targetOf(entry) != targets_.end();
  }
  [[nodiscard]] bool includes(const TuningEntry& entry) const {
    return layerOfShape_.contains(entry.shape) && hasTargetOf(entry);
  }

  // Of an entry that it includes.
  llvm::Error checkUsable(const TuningEntry& entry) const {
    Schedule schedule;
    if (const auto problem = schedule.read(entry.schedule))
      return llvm::createStringError(*problem);
    return checkSchedule(schedule, *layerOfShape_.at(entry.shape), *targetOf(entry));
  }

 private:
  [[nodiscard]] const Target* targetOf(const TuningEntry& entry) const {
    return std::ranges::find(targets_, entry.target, &Target::name);
  }

  llvm::StringMap<const LayerSpec*> layerOfShape_;
  llvm::ArrayRef<Target> targets_;
};

}  // namespace

llvm::Expected<Tuning> gatherTuning(const Options& options, const CacheSpec& cache,
                                    llvm::ArrayRef<Target> targets) {
  auto offered = readOffered(options.databases);
  if (!offered) return offered.takeError();
  Tuning tuning;
  TuningDatabase own;
  const auto file = std::filesystem::path(options.output) / kTuningFileName;
  std::error_code ignored;
  std::optional<std::string> unreadable;
  if (!options.output.empty() && std::filesystem::exists(file, ignored))
    unreadable = own.read(file);
  if (unreadable) tuning.warnings.push_back(*unreadable + "; it is left as it was");

  TuningDatabase all = *offered;
  all.merge(own);
  for (const LayerSpec& layer : cache.classes) {
    tuning.similarShapes.push_back(similarShape(layer, all, targets));
  }
  const Relevance relevance(cache, targets);
  const auto isOwn = [&](const TuningEntry& entry) { return relevance.includes(entry); };
  const auto isRelevant = [&](const TuningEntry& entry) {
    return isOwn(entry) ||
           (relevance.hasTargetOf(entry) && llvm::is_contained(tuning.similarShapes, entry.shape));
  };
  tuning.database = own;
  for (const TuningEntry& entry : llvm::make_filter_range(offered->entries(), isRelevant)) {
    tuning.database.put(entry);
  }
  if (options.databases.empty()) {
    for (const TuningEntry& entry : own.entries()) tuning.database.put(entry);
  } else if (llvm::none_of(offered->entries(), isRelevant)) {
    tuning.warnings.push_back("--db " + llvm::join(options.databases, ", ") +
                              ": no entry is for this layout, head shape and target");
  }
  for (const TuningEntry& entry : llvm::make_filter_range(tuning.database.entries(), isOwn)) {
    if (llvm::Error error = relevance.checkUsable(entry)) {
      tuning.warnings.push_back("a tuned schedule is left out: " +
                                llvm::toString(std::move(error)));
    }
  }
  tuning.changesFile = !unreadable && tuning.database.entries() != own.entries();
  return tuning;
}

}  // namespace kvx::gen
