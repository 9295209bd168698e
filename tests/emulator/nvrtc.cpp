// A stand-in for NVRTC that compiles nothing: the stand-in driver does, at a kernel's first launch.
#pragma GCC visibility push(default)
#include <nvrtc.h>
#pragma GCC visibility pop

#include <cstring>
#include <regex>
#include <span>
#include <string>

#include "tests/emulator/image.h"

struct _nvrtcProgram {  // NOLINT(bugprone-reserved-identifier): nvrtc.h names it
  std::string source, log, ptx, cubin;
};

namespace {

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
  *major = 13;
  *minor = 0;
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
      const std::string rest = match.str(1) + "\n" + prog->source;
      prog->ptx = kvx::emulator::kPtxTag + rest;
      prog->cubin = kvx::emulator::kCubinTag + rest;
      return NVRTC_SUCCESS;
    }
  }
  prog->log = "the emulator needs --gpu-architecture=sm_NN";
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
