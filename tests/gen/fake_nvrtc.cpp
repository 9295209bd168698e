// Stands in for NVRTC, so that a test decides which kernels spill. A step or an append spills one
// byte for each thread that its compute unit holds beyond KVX_FAKE_ROOMY_THREADS.
#include <nvrtc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <format>
#include <regex>
#include <string>

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): nvrtc.h names it
struct _nvrtcProgram {
  std::string code, log;
};

namespace {

constexpr std::array kCapabilities{80, 86, 87, 89, 90, 100, 103, 110, 120, 121};

nvrtcResult giveSize(const std::string& text, size_t* size) {
  *size = text.size();
  return NVRTC_SUCCESS;
}

nvrtcResult giveText(const std::string& text, char* to) {
  std::ranges::copy(text, to);
  return NVRTC_SUCCESS;
}

int spilledBytes(const std::string& source) {
  const char* roomy = std::getenv("KVX_FAKE_ROOMY_THREADS");
  const std::string head = source.substr(source.find("KVX_KERNEL("), 512);
  std::smatch bounds;
  if (roomy == nullptr ||
      !std::regex_search(head, bounds, std::regex(R"(\((\d+), (\d+)\) kvx_(step|append))"))) {
    return 0;
  }
  return std::max(0, std::stoi(bounds[1]) * std::stoi(bounds[2]) - std::stoi(roomy));
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* numArchs) {
  *numArchs = kCapabilities.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* supportedArchs) {
  std::ranges::copy(kCapabilities, supportedArchs);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* prog, const char* src, const char* /*name*/,
                               int /*numHeaders*/, const char* const* /*headers*/,
                               const char* const* /*includeNames*/) {
  *prog = new _nvrtcProgram{
      "no code",
      std::format("{0} bytes stack frame, {0} bytes spill stores, {0} bytes spill loads\n"
                  "Used 64 registers\n",
                  spilledBytes(src))};
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram /*prog*/, int /*numOptions*/,
                                const char* const* /*options*/) {
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* prog) {
  delete *prog;
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult /*result*/) { return "error"; }

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t* logSizeRet) {
  return giveSize(prog->log, logSizeRet);
}
nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char* log) { return giveText(prog->log, log); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram prog, size_t* ptxSizeRet) {
  return giveSize(prog->code, ptxSizeRet);
}
nvrtcResult nvrtcGetPTX(nvrtcProgram prog, char* ptx) { return giveText(prog->code, ptx); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t* cubinSizeRet) {
  return giveSize(prog->code, cubinSizeRet);
}
nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) { return giveText(prog->code, cubin); }
