#include "runtime/library/library.h"

#include <dirent.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>
#include <system_error>

#include "abi/kernel_roles.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

namespace fs = std::filesystem;

fs::path findLibrary(const fs::path& path) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return path;
  // libstdc++'s directory_iterator ends the process if an allocation fails.
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(path.c_str()), closedir);
  if (!folder) {
    error.assign(errno, std::generic_category());
    fail(KVX_INVALID_ARGUMENT, "cannot list ", path.string(), ": ", error.message());
  }
  std::vector<std::string> names;
  while (const dirent* entry = readdir(folder.get())) {
    const std::string_view name = entry->d_name;
    if (name.starts_with("libkvx_") && name.ends_with(".so")) names.emplace_back(name);
  }
  if (names.empty()) {
    fail(KVX_NOT_FOUND, path.string(), " holds no libkvx_*.so; write one with kvx-gen");
  }
  std::ranges::sort(names);
  require(names.size() == 1, path.string(), " holds several libraries (", names.front(), ", ",
          names.back(), "); give the path of one");
  return path / names.front();
}

const kvx_abi_library& describe(const SharedObject& object, const std::string& name) {
  const auto query = reinterpret_cast<kvx_abi_query>(dlsym(object.get(), KVX_ABI_QUERY_NAME));
  const kvx_abi_library* abi = query ? query(KVX_ABI_VERSION) : nullptr;
  if (!abi) {
    fail(KVX_INCOMPATIBLE, name, " is not a library that kvx-gen wrote: it has no working ",
         KVX_ABI_QUERY_NAME);
  }
  return *abi;
}

std::string obstacleTo(const kvx_abi_kernel& kernel, const Driver& driver) {
  const DeviceProperties& device = driver.properties();
  if (kernel.threads <= device.maxThreads && kernel.shared_bytes <= device.maxSharedBytes) {
    return driver.obstacle(kernel);
  }
  return concat("its ", kRoleNames.at(kernel.role), " kernel does not fit the ", device.maxThreads,
                " threads and ", device.maxSharedBytes, " bytes of shared memory of ", device.id);
}

// Empty if the device can run one of the target's kernels for each role and class.
std::string obstacleTo(std::string_view target, std::span<const kvx_abi_kernel> kernels,
                       const Driver& driver) {
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::string> obstacles;
  for (const kvx_abi_kernel& kernel : kernels) {
    if (kernel.target != target) continue;
    const auto [known, isNew] = obstacles.try_emplace({kernel.role, kernel.layer_class});
    if (isNew || !known->second.empty()) known->second = obstacleTo(kernel, driver);
  }
  for (const auto& [job, obstacle] : obstacles) {
    if (!obstacle.empty()) return obstacle;
  }
  return obstacles.empty() ? "the library was not built for it" : "";
}

// Why the device takes `target`, and no better one.
std::string reasonFor(std::string_view target, std::span<const kvx_abi_kernel> kernels,
                      const Driver& driver) {
  const DeviceProperties& device = driver.properties();
  std::string reason;
  const bool isOffered =
      target.empty() || std::ranges::any_of(device.offers, [&](const auto& offer) {
        const auto& [name, obstacle] = offer;
        return name == target;
      });
  for (const auto& [better, obstacle] : device.offers) {
    if (!isOffered || better == target) break;
    reason += concat(reason.empty() ? "not " : "; not ", better, ": ",
                     obstacle.empty() ? obstacleTo(better, kernels, driver) : obstacle);
  }
  if (!reason.empty()) return reason;
  return target == device.target ? "the device's best"
                                 : "the nearest that the library has to " + device.target;
}

}  // namespace

Library::Library(const fs::path& path, const char* tuning)
    : file_(findLibrary(path)),
      object_(loadSharedObject(file_)),
      description_(describe(object_, file_.string()), file_.string(),
                   file_.has_parent_path() ? file_.parent_path().string() : ".") {
  std::vector<std::string_view> seen;
  for (const kvx_abi_kernel& kernel : kernels()) {
    if (std::ranges::find(seen, kernel.target) != seen.end()) continue;
    targets_ += concat(seen.empty() ? "" : ",", kernel.target);
    seen.emplace_back(kernel.target);
  }

  for (std::uint32_t i = 0; abi().policy && i < abi().policy->signal_count; ++i) {
    signals_ += concat(i == 0 ? "" : ",", abi().policy->signals[i]);
  }

  const fs::path database = tuning ? fs::path(tuning) : file_.parent_path() / kTuningFileName;
  if (std::error_code error; fs::exists(database, error) || error) {
    warning_ = tuning_.read(database);
    if (warning_) *warning_ += "; using the default schedules";
  } else if (tuning) {
    fail(KVX_NOT_FOUND, "tuning database ", tuning, " does not exist");
  }
}

const kvx_abi_layer_class& Library::classOf(std::uint32_t layer) const {
  require(layer < abi().layer_count, "layer ", layer,
          " is not in the library, which has layers 0 to ", abi().layer_count - 1);
  require(abi().class_of_layer[layer] != KVX_ABI_NO_CLASS, "layer ", layer, " has no KV cache");
  return abi().classes[abi().class_of_layer[layer]];
}

std::uint32_t Library::cachedLayersBefore(std::uint32_t layer) const {
  return layer - std::ranges::count(std::span(abi().class_of_layer, layer), KVX_ABI_NO_CLASS);
}

DLDataType Library::dtype() const {
  return {static_cast<std::uint8_t>(abi().dtype == KVX_ABI_BF16 ? kDLBfloat : kDLFloat), 16, 1};
}

TargetChoice Library::chooseTarget(const Driver& driver) const {
  std::set<std::pair<int, std::string_view>, std::greater<>> suitable;
  for (const kvx_abi_kernel& kernel : kernels()) {
    if (const int rank = driver.suitability(kernel)) suitable.emplace(rank, kernel.target);
  }
  // If no target runs whole, the plainest is taken: a cache of some layers may still find all the
  // kernels that it needs there.
  std::string_view target;
  for (const auto& [rank, each] : suitable) {
    target = each;
    if (obstacleTo(target, kernels(), driver).empty()) break;
  }
  return {std::string(target), reasonFor(target, kernels(), driver)};
}

std::vector<const kvx_abi_kernel*> Library::kernelsFor(const Driver& driver, std::uint32_t role,
                                                       std::uint32_t layerClass) const {
  const DeviceProperties& device = driver.properties();
  const auto [target, reason] = chooseTarget(driver);
  if (target.empty()) {
    fail(KVX_INCOMPATIBLE, "library ", abi().name, " was built for ", targets_, ", but ", device.id,
         " (", device.name, ") needs --target ", device.target,
         device.offers.empty() ? "" : " (" + reason + ")");
  }
  std::vector<const kvx_abi_kernel*> found;
  for (const kvx_abi_kernel& kernel : kernels()) {
    if (kernel.target != target || kernel.role != role ||
        (belongsToClass(role) && kernel.layer_class != layerClass) ||
        kernel.threads > device.maxThreads || kernel.shared_bytes > device.maxSharedBytes ||
        driver.suitability(kernel) == 0) {
      continue;
    }
    if (const std::string obstacle = driver.obstacle(kernel); !obstacle.empty()) {
      fail(KVX_INCOMPATIBLE, "library ", abi().name, " cannot run its ", target, " kernels on ",
           device.id, " (", device.name, "): ", obstacle);
    }
    found.push_back(&kernel);
  }
  if (found.empty()) {
    fail(KVX_INCOMPATIBLE, "library ", abi().name, " has no ", kRoleNames.at(role), " kernel for ",
         target, " within the ", device.maxThreads, " threads and ", device.maxSharedBytes,
         " bytes of shared memory of ", device.id, " (", device.name, ")");
  }
  return found;
}

}  // namespace kvx::runtime
