// What the stand-in NVRTC passes off as a cubin or as PTX: a line of tags, then the CUDA C++.
#pragma once

namespace kvx::emulator {

// Each is followed by a compute capability, such as 90.
inline constexpr char kCubinTag[] = "// kvx emulator cubin sm_";
inline constexpr char kPtxTag[] = "// kvx emulator PTX sm_";
// Ends the line, where NVRTC 13 made the image.
inline constexpr char kCuda13Tag[] = " for CUDA 13";

}  // namespace kvx::emulator
