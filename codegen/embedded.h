// The files that the build embeds in the compiler.
#pragma once

#include "dsl/shipped.h"

namespace kvx {

inline constexpr const char* kPreludeName = "kvx_prelude.cuh";
inline constexpr const char* kAbiHeaderName = "library_abi.h";

// One file each.
llvm::ArrayRef<ShippedFile> shippedPrelude();
llvm::ArrayRef<ShippedFile> shippedAbiHeader();

// kernels_generated/tuning/*.json
llvm::ArrayRef<ShippedFile> shippedTuning();
// abi/vulkan/devices/*.json
llvm::ArrayRef<ShippedFile> shippedDevices();

}  // namespace kvx
