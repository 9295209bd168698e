#include "codegen/tool/tuning.h"

#include <llvm/ADT/StringSet.h>

#include "codegen/embedded.h"
#include "codegen/library/hashes.h"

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

}  // namespace

llvm::Expected<Tuning> gatherTuning(const Options& options, const CacheSpec& cache,
                                    llvm::ArrayRef<Target> targets) {
  auto offered = readOffered(options.databases);
  if (!offered) return offered.takeError();
  Tuning tuning;
  TuningDatabase own;
  const auto file = std::filesystem::path(options.output) / kTuningFileName;
  std::error_code ignored;
  if (!options.output.empty() && std::filesystem::exists(file, ignored)) {
    tuning.warning = own.read(file);
  }

  llvm::StringSet<> shapes;
  for (const LayerSpec& layer : cache.classes) shapes.insert(hashShape(layer));
  tuning.database = own;
  for (const TuningEntry& entry : offered->entries()) {
    const auto isTarget = [&](const Target& target) { return target.name == entry.target; };
    if (shapes.contains(entry.shape) && llvm::any_of(targets, isTarget)) tuning.database.put(entry);
  }
  if (options.databases.empty()) {
    for (const TuningEntry& entry : own.entries()) tuning.database.put(entry);
  }
  tuning.changesFile = !tuning.warning && tuning.database.entries() != own.entries();
  return tuning;
}

}  // namespace kvx::gen
