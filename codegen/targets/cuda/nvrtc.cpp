#include "codegen/targets/cuda/nvrtc.h"

#include <dlfcn.h>
#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/Regex.h>
#include <nvrtc.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>
#include <vector>

#include "codegen/embedded.h"
#include "codegen/failure.h"
#include "codegen/targets/cuda/warpgroup.h"

namespace kvx {
namespace {

#define KVX_NVRTC_FUNCTIONS(X) \
  X(Version)                   \
  X(GetNumSupportedArchs)      \
  X(GetSupportedArchs)         \
  X(CreateProgram)             \
  X(CompileProgram)            \
  X(DestroyProgram)            \
  X(GetErrorString)            \
  X(GetProgramLogSize)         \
  X(GetProgramLog)             \
  X(GetPTXSize)                \
  X(GetPTX)                    \
  X(GetCUBINSize)              \
  X(GetCUBIN)

// Stays loaded for the life of the process.
struct Nvrtc {
#define KVX_DECLARE(name) decltype(&nvrtc##name) name = nullptr;
  KVX_NVRTC_FUNCTIONS(KVX_DECLARE)
#undef KVX_DECLARE
  std::filesystem::path file;
  std::pair<int, int> version;
  std::string error;  // why it cannot be used
};

// NVRTC opens its builtins by name, and a copy outside the loader's path would not find them.
void preloadBuiltins(const Nvrtc& nvrtc) {
  const std::string name =
      llvm::formatv("libnvrtc-builtins.so.{0}.{1}", nvrtc.version.first, nvrtc.version.second);
  dlopen((nvrtc.file.parent_path() / name).c_str(), RTLD_LAZY);
}

// The major version of CUDA that the driver supports, or 0. Asking does not start the driver.
int driverMajor() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void* function = driver != nullptr ? dlsym(driver, "cuDriverGetVersion") : nullptr;
  int version = 0;
  if (function != nullptr) reinterpret_cast<int (*)(int*)>(function)(&version);
  return version / 1000;
}

void* searchForNvrtc() {
  llvm::SmallVector<llvm::StringRef> folders;
  llvm::StringRef(std::getenv("KVX_NVRTC_PATH")).split(folders, ':', -1, /*KeepEmpty=*/false);
  folders.emplace_back();  // a bare name is the loader's to find
  std::vector<std::pair<int, std::filesystem::path>> candidates;
  for (const llvm::StringRef folder : folders) {
    for (const int major : {13, 12}) {
      const std::string name = "libnvrtc.so." + std::to_string(major);
      candidates.emplace_back(major, std::filesystem::path(folder.str()) / name);
    }
  }
  // A driver cannot load what a later major version compiles, so those come last.
  const int driver = driverMajor();
  std::ranges::stable_partition(candidates, [&](const auto& each) { return each.first <= driver; });
  for (const auto& [major, file] : candidates) {
    if (void* library = dlopen(file.c_str(), RTLD_LAZY)) return library;
  }
  return nullptr;
}

Nvrtc openNvrtc() {
  Nvrtc nvrtc;
  void* library = nullptr;
  const char* chosen = std::getenv("KVX_NVRTC");
  if (chosen != nullptr && *chosen != '\0') {
    library = dlopen(chosen, RTLD_LAZY);
    if (library == nullptr) nvrtc.error = llvm::formatv("KVX_NVRTC: {0}", dlerror());
  } else {
    library = searchForNvrtc();
    if (library == nullptr) {
      nvrtc.error =
          "CUDA targets need NVRTC, and neither libnvrtc.so.13 nor libnvrtc.so.12 was found; set "
          "KVX_NVRTC to its file";
    }
  }
  if (library == nullptr) return nvrtc;
#define KVX_RESOLVE(name)                                                             \
  nvrtc.name = reinterpret_cast<decltype(nvrtc.name)>(dlsym(library, "nvrtc" #name)); \
  if (nvrtc.name == nullptr) nvrtc.error = llvm::formatv("not an NVRTC library: {0}", dlerror());
  KVX_NVRTC_FUNCTIONS(KVX_RESOLVE)
#undef KVX_RESOLVE
  if (!nvrtc.error.empty()) return nvrtc;
  nvrtc.Version(&nvrtc.version.first, &nvrtc.version.second);
  if (Dl_info self{}; dladdr(reinterpret_cast<void*>(nvrtc.Version), &self) != 0) {
    nvrtc.file = self.dli_fname;
  }
  preloadBuiltins(nvrtc);
  return nvrtc;
}

const Nvrtc& theNvrtc() {
  static const Nvrtc kNvrtc = openNvrtc();
  return kNvrtc;
}

std::string fetch(nvrtcProgram program, decltype(&nvrtcGetPTXSize) getSize,
                  decltype(&nvrtcGetPTX) get) {
  size_t size = 0;
  if (getSize(program, &size) != NVRTC_SUCCESS) return "";
  std::string bytes(size, '\0');
  return get(program, bytes.data()) == NVRTC_SUCCESS ? bytes : "";
}

std::string withoutTerminator(llvm::StringRef text) { return text.rtrim('\0').str(); }

std::optional<Resources> parseResources(llvm::StringRef log) {
  llvm::SmallVector<llvm::StringRef> used;
  llvm::SmallVector<llvm::StringRef> frame;
  const llvm::Regex framePattern(
      "([0-9]+) bytes stack frame, ([0-9]+) bytes spill stores, ([0-9]+) bytes spill loads");
  if (!llvm::Regex("Used ([0-9]+) registers").match(log, &used) ||
      !framePattern.match(log, &frame)) {
    return std::nullopt;
  }
  const auto number = [](llvm::StringRef digits) { return std::stoi(digits.str()); };
  return Resources{number(used[1]), number(frame[2]) + number(frame[3]), number(frame[1])};
}

}  // namespace

llvm::Expected<CudaImage> compileCuda(const std::string& source, llvm::StringRef target) {
  const Nvrtc& nvrtc = theNvrtc();
  if (!nvrtc.error.empty()) return llvm::createStringError(nvrtc.error);

  const std::string prelude = shippedPrelude().front().text.str();
  const char* header = prelude.c_str();
  const char* headerName = kPreludeName;
  nvrtcProgram program = nullptr;
  nvrtcResult status =
      nvrtc.CreateProgram(&program, source.c_str(), "kernel.cu", 1, &header, &headerName);
  if (status != NVRTC_SUCCESS) return failure("NVRTC: {0}", nvrtc.GetErrorString(status));
  const auto destroy = llvm::make_scope_exit([&] { nvrtc.DestroyProgram(&program); });

  const std::string architecture =
      "--gpu-architecture=" + target.str() + (cuda::usesWarpgroups(source) ? "a" : "");
  std::vector<const char*> options = {architecture.c_str(), "--std=c++17", "--fmad=false",
                                      "--ptxas-options=-v"};
  // Leaves out declarations that kernels never use, and the time to parse them.
  if (nvrtc.version >= std::pair(12, 4)) options.push_back("--minimal");
  // An answer from the driver's cache would come without ptxas's report.
  if (nvrtc.version >= std::pair(12, 9)) options.push_back("--no-cache");
  status = nvrtc.CompileProgram(program, static_cast<int>(options.size()), options.data());
  const std::string log =
      withoutTerminator(fetch(program, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog));
  if (status != NVRTC_SUCCESS) {
    return failure("NVRTC {0}.{1} failed for {2} ({3}):\n{4}", nvrtc.version.first,
                   nvrtc.version.second, target, nvrtc.GetErrorString(status),
                   llvm::StringRef(log).rtrim());
  }
  CudaImage image{withoutTerminator(fetch(program, nvrtc.GetPTXSize, nvrtc.GetPTX)),
                  fetch(program, nvrtc.GetCUBINSize, nvrtc.GetCUBIN), parseResources(log)};
  if (image.cubin.empty()) return failure("NVRTC gave no cubin for {0}", target);
  return image;
}

llvm::Expected<NvrtcDescription> describeNvrtc() {
  const Nvrtc& nvrtc = theNvrtc();
  if (!nvrtc.error.empty()) return llvm::createStringError(nvrtc.error);
  int count = 0;
  nvrtc.GetNumSupportedArchs(&count);
  std::vector<int> capabilities(count);
  nvrtc.GetSupportedArchs(capabilities.data());
  return NvrtcDescription{nvrtc.file,
                          llvm::formatv("{0}.{1}", nvrtc.version.first, nvrtc.version.second),
                          std::move(capabilities)};
}

}  // namespace kvx
