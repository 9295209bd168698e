#include "tools/gen/upgrade.h"

#include <filesystem>

#include "codegen/failure.h"
#include "codegen/library/folder.h"
#include "support/json_tree.h"

namespace kvx::gen {
namespace {

// A list that is absent or null is empty.
std::vector<std::string> listIn(nlohmann::json& manifest, const char* key) {
  const nlohmann::json& list = manifest[key];
  if (list.is_null()) return {};
  if (!list.is_array() || !std::ranges::all_of(list, &nlohmann::json::is_string)) {
    throw std::runtime_error(std::string("\"") + key + "\" is not a list of strings");
  }
  return list;
}

}  // namespace

llvm::Expected<Options> optionsToRebuild(const std::string& folder) {
  const std::filesystem::path root(folder);
  const std::filesystem::path file = root / kManifestName;
  Options options{.specFile = root / kSpecName, .upgraded = folder, .output = folder};
  try {
    JsonTree tree(readJsonText(file, kMaxManifestBytes));
    nlohmann::json& manifest = tree.root();
    if (!manifest.is_object() || manifest["generator"] != kGeneratorName) {
      throw std::runtime_error("kvx-gen did not write it");
    }
    if (manifest["version"] != kManifestVersion) {
      throw std::runtime_error("it is not of version " + std::to_string(kManifestVersion));
    }
    options.targets = listIn(manifest, "targets");
    if (options.targets.empty()) throw std::runtime_error("it lists no targets");
    options.paged = manifest["paged"] == true;
    options.schedules = listIn(manifest, "forced_schedules");
    for (const std::string& device : listIn(manifest, "devices")) {
      options.forDevices.push_back(std::filesystem::absolute(root / device));
    }
  } catch (const std::runtime_error& error) {
    return failure("--upgrade needs a folder that kvx-gen wrote; {0}: {1}", file.string(),
                   error.what());
  }
  return options;
}

}  // namespace kvx::gen
