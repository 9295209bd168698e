// kvx-gen: compiles a spec to a library, or prints a stage on the way.
#include <llvm/ADT/StringExtras.h>

#include <iostream>
#include <set>
#include <stdexcept>

#include "abi/vulkan/description.h"
#include "codegen/failure.h"
#include "codegen/library/package.h"
#include "dsl/dialect/limits.h"
#include "dsl/import/configuration.h"
#include "dsl/import/import.h"
#include "dsl/text_file.h"
#include "support/interruption.h"
#include "support/run_command.h"
#include "support/terminal.h"
#include "tools/gen/devices.h"
#include "tools/gen/emit.h"
#include "tools/gen/footprint.h"
#include "tools/gen/options.h"
#include "tools/gen/tuning.h"
#include "tools/gen/upgrade.h"

namespace kvx::gen {
namespace {

// runCommand turns an exception into the command's one message.
void require(llvm::Error error, const std::string& prefix = "") {
  if (error) throw std::runtime_error(prefix + llvm::toString(std::move(error)));
}

template <typename Value>
Value require(llvm::Expected<Value> value, const std::string& prefix = "") {
  if (!value) throw std::runtime_error(prefix + llvm::toString(value.takeError()));
  return std::move(*value);
}

void print(const std::string& text) {
  if (!(std::cout << text << std::flush)) throw std::runtime_error("cannot write standard output");
}

void warn(const std::string& message) { std::cerr << "kvx-gen: warning: " << message << '\n'; }

void warnOfSpills(const CompiledKernels& compiled, bool wasForced) {
  for (const auto& [request, localBytes] : compiled.rejected) {
    if (!request.tuned) continue;
    warn(
        llvm::formatv("the tuned {0} spills to {1} bytes of local memory and is left out; run "
                      "kvx-tune again",
                      request.name(), localBytes));
  }
  std::set<size_t> named;
  for (const auto& [request, index] : compiled.kernels) {
    const Image& image = compiled.images[index];
    if (!request.spillsTooMuch(image.localBytes()) || !named.insert(index).second) continue;
    warn(llvm::formatv("{0} spills to {1} bytes of local memory and may be slow{2}", image.name,
                       image.localBytes(),
                       wasForced ? "" : "; no schedule with more registers avoids that"));
  }
}

std::string listLines(llvm::StringRef kind, llvm::ArrayRef<Preset> shipped) {
  std::string text;
  for (const Preset& each : shipped) {
    text += llvm::formatv("{0,-10} {1}  {2}\n", each.name, kind, each.description);
  }
  return text;
}

// A stage is printed for one target, which need not be present.
std::string defaultTargetOfStage(llvm::StringRef stage) {
  const std::optional<Backend> wanted = backendOfStage(stage);
  if (wanted == Backend::Vulkan) return "vulkan-portable";
  const std::vector<std::string> present = presentCudaTargets();
  if (!present.empty()) return present.front();
  return wanted == Backend::Cuda ? "sm_90" : "vulkan-portable";
}

Wanted wantedBy(const Options& options) {
  if (options.targets.empty() && options.forDevices.empty() && !options.emit.empty()) {
    return {{defaultTargetOfStage(options.emit)}};
  }
  return resolveWanted(options.targets, options.forDevices);
}

Role scheduledKernel(const std::string& role) {
  for (const Role scheduled : kScheduledRoles) {
    if (role.empty() || role == nameOf(scheduled)) return scheduled;
  }
  throw CLI::ValidationError("--kernel", "only step, append and score have schedules");
}

class Generator {
 public:
  void declare(CLI::App& app) { declareOptions(app, options_); }

  void run() {
    if (options_.upgraded) {
      upgrade();
    } else if (options_.list) {
      print(listLines("preset", listPresets()) + listLines("policy", listPolicies()));
    } else if (options_.listDevices) {
      if (options_.forDevices.empty()) print(listDevices());
      for (const std::string& name : options_.forDevices) print(listPaths(findVulkanDevice(name)));
    } else if (options_.printTargets) {
      print(printWanted(options_.targets, options_.forDevices));
    } else if (options_.describedDevice) {
      print(printDescription(findVulkanDevice(*options_.describedDevice)));
    } else if (options_.laneIrFile) {
      if (options_.emit != "ir" && !backendOfStage(options_.emit)) {
        throw CLI::ValidationError("--ir", "lane IR can be printed as ir, cuda, ptx or spirv");
      }
      print(require(emitLaneIrFile(context_, *options_.laneIrFile,
                                   chooseTargets(wantedBy(options_)).front(), options_.emit)));
    } else if (options_.emit == "config") {
      print(require(importConfiguration(options_.configFile.value_or(""))).json);
    } else if (const LoadedSpec spec = loadSpec(); options_.plan) {
      print(require(describeFootprint(spec.cache, *options_.plan, options_)));
    } else if (!options_.emit.empty()) {
      print(emit(spec));
    } else {
      writeLibrary(spec);
    }
  }

 private:
  LoadedSpec loadSpec() {
    LoadedSpec spec = resolveSpec();
    for (LayerSpec& layer : spec.cache.classes) {
      if (options_.paged && layer.eviction) {
        throw CLI::ValidationError("--paged",
                                   "eviction needs kvx's own cache, and the spec has the policy " +
                                       layer.eviction->policy);
      }
      layer.paged = options_.paged;
    }
    return spec;
  }

  LoadedSpec resolveSpec() {
    Overrides overrides = options_.overrides;
    if (options_.modelFile) overrides.model = require(importModel(*options_.modelFile));
    if (options_.configFile) {
      const Configuration configuration = require(importConfiguration(*options_.configFile));
      LoadedSpec spec = require(loadSpecText(context_, configuration.spec, "--config", overrides));
      llvm::for_each(configuration.warnings, warn);
      return spec;
    }
    return require(options_.preset
                       ? loadPreset(context_, *options_.preset, overrides)
                       : loadSpecFile(context_, options_.specFile.value_or(""), overrides));
  }

  [[nodiscard]] std::vector<Target> chooseTargets(const Wanted& asked) const {
    const std::optional<Backend> wanted = backendOfStage(options_.emit);
    const auto& [names, devices] = asked;
    std::vector<Target> targets;
    for (const std::string& name : names) {
      Target target = require(findTarget(name), "--target: ");
      fitTo(devices, target);
      const bool repeated = llvm::any_of(targets, [&](auto& other) { return other.name == name; });
      if (!repeated && (!wanted || wanted == target.backend)) targets.push_back(std::move(target));
    }
    if (targets.empty()) {
      throw CLI::ValidationError(
          "--emit", options_.emit + " is no stage of --target " + llvm::join(names, ","));
    }
    return targets;
  }

  [[nodiscard]] std::vector<KernelRequest> chooseKernels(const CacheSpec& cache,
                                                         llvm::ArrayRef<Target> targets,
                                                         const Tuning& tuning) const {
    std::vector<Schedule> forced;
    forced.reserve(options_.schedules.size());
    for (const std::string& text : options_.schedules) {
      if (const auto problem = forced.emplace_back().read(text)) {
        throw std::runtime_error("--schedule: " + *problem);
      }
    }
    return require(listKernels(cache, targets, forced, tuning.database, tuning.similarShapes));
  }

  std::string emit(const LoadedSpec& spec) {
    if (options_.emit == "spec") return spec.text;
    const std::vector<Target> targets = chooseTargets(wantedBy(options_));
    if (options_.emit == "schedules")
      return emitSchedules(spec.cache, targets, scheduledKernel(options_.role));
    const Tuning tuning = require(gatherTuning(options_, spec.cache, targets));
    auto requests = chooseKernels(spec.cache, targets, tuning);
    llvm::for_each(tuning.warnings, warn);
    if (!options_.role.empty()) {
      std::erase_if(requests, [&](auto& request) { return nameOf(request.role) != options_.role; });
    }
    return require(emitKernels(context_, spec.cache, requests, options_.emit));
  }

  CompiledKernels compile(const CacheSpec& cache, llvm::ArrayRef<KernelRequest> requests) {
    Progress progress("compiling kernels");
    return require(compileKernels(context_, cache, requests,
                                  [&](size_t done) { progress.show(done, requests.size()); }));
  }

  void writeLibrary(const LoadedSpec& spec) {
    require(checkReplaceable(options_.output));
    const Wanted wanted = wantedBy(options_);
    const std::vector<Target> targets = chooseTargets(wanted);
    const Tuning tuning = require(gatherTuning(options_, spec.cache, targets));
    const CompiledKernels compiled =
        compile(spec.cache, chooseKernels(spec.cache, targets, tuning));
    Constraints constraints{.schedules = options_.schedules, .similarShapes = tuning.similarShapes};
    for (const VulkanDevice& device : wanted.devices)
      constraints.devices.insert(printDescription(device));
    {
      // Until here nothing was on disk, so an interruption could end the process at once.
      const DeferredInterruptions deferred;
      FolderContents files = require(packageLibrary(spec, compiled, constraints));
      if (tuning.changesFile) files[kTuningFileName] = tuning.database.text();
      checkInterruption();
      require(replaceFolder(options_.output, files));
    }

    llvm::for_each(tuning.warnings, warn);
    warnOfSpills(compiled, !options_.schedules.empty());
    const auto names = llvm::map_range(targets, [](auto& target) { return target.name; });
    const auto library = std::filesystem::path(options_.output) / libraryFileName(spec.cache);
    print(llvm::formatv("wrote {0}: {1} kernels for {2}\n", library.string(),
                        compiled.kernels.size(), llvm::join(names, ", ")));
  }

  void upgrade() {
    options_ = require(optionsToRebuild(options_.upgraded.value()));
    for (const std::string& target : options_.targets) {
      // The nearest target would take this one's place in the manifest, for good.
      requireInput(resolveWanted(target, {}).names == std::vector{target}, "the library is for ",
                   target, ", which this NVRTC cannot compile for; KVX_NVRTC can name a later one");
    }
    LoadedSpec spec = loadSpec();
    // The folder keeps its spec as it is, with any comments that someone has added.
    spec.text = require(readTextFile(options_.specFile.value(), kMaxSpecBytes));
    writeLibrary(spec);
  }

  Options options_;
  mlir::MLIRContext context_{mlir::MLIRContext::Threading::DISABLED};
};

}  // namespace
}  // namespace kvx::gen

int main(int argc, char** argv) {
  return kvx::runCommand<kvx::gen::Generator>(
      "kvx-gen", "Compiles a KV cache's spec to a library of kernels.", argc, argv);
}
