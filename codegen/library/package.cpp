#include "codegen/library/package.h"

#include <llvm/ADT/SetVector.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/MemoryBuffer.h>
#include <llvm/Support/Program.h>
#include <llvm/Support/SHA256.h>

#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>

#include "abi/checksum.h"
#include "codegen/embedded.h"
#include "codegen/failure.h"
#include "codegen/library/hashes.h"
#include "codegen/library/policy.h"
#include "support/process.h"

namespace kvx {
namespace {

using Json = nlohmann::ordered_json;

const std::string kSources = "sources/";

// Has the linker leave room for the checksum.
std::string buildIdFlag() {
  return "-Wl,--build-id=0x" + llvm::toHex(kChecksumTag) +
         std::string(2 * sizeof(std::uint64_t), '0');
}

llvm::Expected<std::string> withChecksum(std::string library) {
  const auto at = findChecksum(library);
  if (!at) return failure("the linker of cc did not write the build ID that it was given");
  const std::uint64_t checksum = computeChecksum(library, *at);
  std::memcpy(library.data() + *at, &checksum, sizeof checksum);
  return library;
}

// The bytes of the shared library.
llvm::Expected<std::string> buildWithCc(const FolderContents& sources) {
  const auto cc = llvm::sys::findProgramByName("cc");
  if (!cc) return failure("a C compiler is needed to write a library, and there is no cc on PATH");
  std::error_code error;
  const auto temporary = std::filesystem::temp_directory_path(error);
  if (error) return failure("the temporary folder (TMPDIR): {0}", error.message());
  auto scratch = ScratchFolder::create(temporary);
  if (!scratch) return scratch.takeError();
  if (llvm::Error unwritten = writeFiles(scratch->path(), sources)) return unwritten;

  const std::string source = scratch->path() / "library.c";
  const std::string library = scratch->path() / "library.so";
  const std::string log = scratch->path() / "log";
  // A library needs no other, so it should hold no search path. conda's gcc adds its own unless a
  // link is static, and GNU ld adds that of this variable.
  unsetenv("LD_RUN_PATH");  // NOLINT(concurrency-mt-unsafe): the compiling threads have ended
  const int status = runToEnd(
      {*cc, "-shared", "-static", "-nostdlib", "-fPIC", "-s", buildIdFlag(), source, "-o", library},
      log, scratch->path());
  const auto result = llvm::MemoryBuffer::getFile(status == 0 ? library : log);
  if (status == 0 && result) return withChecksum((*result)->getBuffer().str());
  return failure("{0} could not build the library ({1}): {2}", *cc, describeEnd(status),
                 result ? (*result)->getBuffer().trim() : "it wrote nothing");
}

Json describeKernel(const CacheSpec& cache, const KernelRequest& request, const Image& image) {
  const auto& used = image.resources;
  const auto& layerClass = request.layerClass;
  return {{"target", request.target.name},
          {"role", nameOf(request.role)},
          {"class", layerClass ? Json(*layerClass) : Json()},
          {"shape", layerClass ? Json(hashShape(cache.classes.at(*layerClass))) : Json()},
          {"schedule", request.schedule ? Json(request.schedule->text()) : Json()},
          {"content", image.content},
          {"entry", image.entry},
          {"threads", image.threads},
          {"shared_bytes", image.sharedBytes},
          {"registers", used ? Json(used->registers) : Json()},
          {"spill_bytes", used ? Json(used->spillBytes) : Json()},
          {"local_bytes", used ? Json(used->localBytes) : Json()},
          {"source", kSources + image.sourceFile()}};
}

Json describeLibrary(const CacheSpec& cache, const CompiledKernels& compiled) {
  llvm::SetVector<llvm::StringRef> targets;
  Json kernels = Json::array();
  Json nvrtc;
  for (const auto& [request, image] : compiled.kernels) {
    targets.insert(request.target.name);
    kernels.push_back(describeKernel(cache, request, compiled.images[image]));
    if (request.target.backend == Backend::Cuda) nvrtc = llvm::cantFail(describeNvrtc()).version;
  }
  Json classes = Json::array();
  for (const LayerSpec& layer : cache.classes) {
    const kvx_abi_layer_class described = describeLayer(layer);
    classes.push_back({{"shape", hashShape(layer)},
                       {"q_heads", described.q_heads},
                       {"kv_heads", described.kv_heads},
                       {"page_layout_version", described.page_layout_version},
                       {"page_tokens", described.page_tokens},
                       {"page_bytes", described.page_bytes},
                       {"window", described.window},
                       {"chunked", layer.isChunked},
                       {"latent", layer.isLatent}});
  }
  Json classOfLayer = Json::array();
  for (const int index : cache.classOfLayer) {
    classOfLayer.push_back(index == kNoClass ? Json() : Json(index));
  }
  Json rejected = Json::array();
  for (const auto& [request, localBytes] : compiled.rejected) {
    rejected.push_back({{"target", request.target.name},
                        {"role", nameOf(request.role)},
                        {"class", request.layerClass ? Json(*request.layerClass) : Json()},
                        {"schedule", request.schedule ? Json(request.schedule->text()) : Json()},
                        {"local_bytes", localBytes}});
  }
  const auto policy = describePolicy(cache);
  return {{"version", kManifestVersion},
          {"generator", kGeneratorName},
          {"compiler_version", KVX_VERSION},
          {"abi_version", KVX_ABI_VERSION},
          {"nvrtc", nvrtc},
          {"name", cache.name},
          {"policy", policy ? Json(policy->name.str()) : Json()},
          {"paged", cache.classes.front().paged},
          {"targets", std::vector<std::string>(targets.begin(), targets.end())},
          {"q_heads", cache.classes.front().qHeads},
          {"kv_heads", cache.classes.front().kvHeads},
          {"class_of_layer", classOfLayer},
          {"classes", classes},
          {"kernels", kernels},
          {"rejected", rejected}};
}

}  // namespace

llvm::Expected<FolderContents> packageLibrary(const LoadedSpec& spec,
                                              const CompiledKernels& compiled,
                                              const Constraints& constraints) {
  FolderContents sources = {
      {"library.c", printLibrarySource(spec.cache, compiled, constraints.similarShapes)},
      {kAbiHeaderName, shippedAbiHeader().front().text.str()}};
  auto library = buildWithCc(sources);
  if (!library) return library.takeError();
  for (const Image& image : compiled.images) {
    sources[image.name + ".mlir"] = image.laneIr;
    sources[image.sourceFile()] = image.source;
    if (image.backend != Backend::Cuda) continue;
    sources[image.name + ".ptx"] = image.ptx;
    sources[kPreludeName] = shippedPrelude().front().text;
  }

  const std::string libraryName = libraryFileName(spec.cache);
  FolderContents files = {{libraryName, std::move(*library)}, {kSpecName, spec.text}};
  for (auto& [name, text] : sources) files[kSources + name] = std::move(text);
  Json manifest = describeLibrary(spec.cache, compiled);
  manifest["library"] = libraryName;
  manifest["forced_schedules"] = constraints.schedules;
  manifest["devices"] = Json::array();
  for (const std::string& description : constraints.devices) {
    const std::string name = kSources + "device." + hashBytes(description) + ".json";
    files[name] = description;
    manifest["devices"].push_back(name);
  }
  for (const auto& [name, bytes] : files) {
    manifest["files"].push_back(name);
    manifest["digests"][name] =
        llvm::toHex(llvm::SHA256::hash(llvm::arrayRefFromStringRef(bytes)), /*LowerCase=*/true);
  }
  files[kManifestName] = manifest.dump(2) + "\n";
  return files;
}

}  // namespace kvx
