// A stand-in for NVRTC that compiles nothing: the stand-in driver does, at a kernel's first launch.
// It poses as version 13.0, and a copy named libnvrtc.so.12 as version 12.8.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <regex>
#include <span>
#include <string>
#include <vector>

#include "tests/emulator/image.h"

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): nvrtc.h names it
  std::string source, log, ptx, cubin;
};

namespace {

bool isVersion12() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&isVersion12), &self);
  return std::string_view(self.dli_fname).ends_with(".so.12");
}

std::vector<int> capabilities() {
  if (isVersion12()) return {80, 86, 87, 89, 90, 100, 101, 120};
  return {80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121};
}

nvrtcResult giveSize(const std::string& text, size_t* size) {
  *size = text.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult giveText(const std::string& text, char* to) {
  std::memcpy(to, text.c_str(), text.size() + 1);
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = isVersion12() ? 12 : 13;
  *minor = isVersion12() ? 8 : 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* numArchs) {
  *numArchs = static_cast<int>(capabilities().size());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* supportedArchs) {
  std::ranges::copy(capabilities(), supportedArchs);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult result) {
  return result == NVRTC_SUCCESS ? "NVRTC_SUCCESS" : "NVRTC_ERROR_INVALID_OPTION";
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* prog, const char* src, const char*, int,
                               const char* const*, const char* const*) {
  *prog = new _nvrtcProgram{.source = src};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  delete *prog;
  *prog = nullptr;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char* const* options) {
  const std::regex architecture("(?:-arch|--gpu-architecture)=sm_([0-9]+)a?");
  for (const char* option : std::span(options, numOptions)) {
    if (std::cmatch match; std::regex_match(option, match, architecture)) {
      if (std::ranges::count(capabilities(), std::stoi(match.str(1))) == 0) break;
      const std::string rest =
          match.str(1) + (isVersion12() ? "" : kvx::emulator::kCuda13Tag) + "\n" + prog->source;
      prog->ptx = kvx::emulator::kPtxTag + rest;
      prog->cubin = kvx::emulator::kCubinTag + rest;
      return NVRTC_SUCCESS;
    }
  }
  prog->log = "the emulator needs --gpu-architecture=sm_NN, of a GPU that it knows";
  return NVRTC_ERROR_INVALID_OPTION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t* logSizeRet) {
  return giveSize(prog->log, logSizeRet);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char* log) { return giveText(prog->log, log); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram prog, size_t* ptxSizeRet) {
  return giveSize(prog->ptx, ptxSizeRet);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram prog, char* ptx) { return giveText(prog->ptx, ptx); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  return giveSize(prog->cubin, cubinSizeRet);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) { return giveText(prog->cubin, cubin); }
