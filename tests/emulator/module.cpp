#include "tests/emulator/module.h"

#include <dlfcn.h>

#include <regex>

#include "tests/support/process.h"

namespace kvx::emulator {
namespace {

namespace fs = std::filesystem;

// Without optimization a kernel compiles several times as fast and runs little slower, since the
// time goes in the wrappers. It also keeps one call site for each statement, by which divergence is
// told.
const std::vector<std::string> kCompile = {KVX_EMULATOR_COMPILER,
                                           "-std=c++20",
                                           "-O0",
                                           "-ffp-contract=off",
                                           "-march=x86-64-v3",
                                           "-fno-math-errno",
                                           "-fPIC",
                                           "-fno-plt",
                                           "-fno-exceptions",
                                           "-w",
                                           "-shared",
                                           "-nostdlib",
                                           "-nostdinc",
                                           "-DKVX_KERNEL_SOURCE"};

void compile(const std::string& source, const fs::path& folder) {
  support::writeFile(folder / "kernel.cpp", source);
  std::vector<std::string> command = kCompile;
  command.insert(command.end(),
                 {"-I", KVX_EMULATOR_DIR, folder / "kernel.cpp",
                  fs::path(KVX_EMULATOR_DIR) / "libcuda.so.1", "-o", folder / "kernel.so"});
  const support::Finished compiler = support::run(command);
  if (compiler.status) throw std::runtime_error(compiler.errors);
}

}  // namespace

const Entry& Kernel::entry() try {
  if (entry_) return *entry_;
  const std::string source = source_ + "\nKVX_EXPORT(" + name_ + ")\n";
  std::string key = source + support::readFile(KVX_EMULATOR_DIR "/kvx_prelude.cuh");
  for (const std::string& word : kCompile) key += word;
  const fs::path folder = support::cached(KVX_EMULATOR_DIR "/kernels", key,
                                          [&](const fs::path& draft) { compile(source, draft); });
  sourcePath_ = folder / "kernel.cpp";
  // Never closed: queued work and graphs may outlive the module.
  void* library = dlopen((folder / "kernel.so").c_str(), RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  entry_ = static_cast<const Entry*>(dlsym(library, "kvx_emulator_entry"));
  return *entry_;
} catch (const std::exception& error) {
  fault("cannot compile kernel " + name_ + ": " + error.what());
}

Module::Module(std::string source) : source_(std::move(source)) {
  static const std::regex kHeader(R"(KVX_KERNEL\((\d+),\s*\d+\)\s*(\w+))");
  constexpr char kStart[] = "KVX_KERNEL(";
  for (auto at = source_.find(kStart); at != std::string::npos; at = source_.find(kStart, at + 1)) {
    if (std::cmatch header; std::regex_search(source_.c_str() + at, header, kHeader,
                                              std::regex_constants::match_continuous)) {
      kernels_.try_emplace(header[2], header[2], source_, std::stoul(header[1]));
    }
  }
}

Kernel* Module::find(const std::string& name) {
  const auto found = kernels_.find(name);
  return found == kernels_.end() ? nullptr : &found->second;
}

}  // namespace kvx::emulator
