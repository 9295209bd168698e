// A library's description of itself, checked, and in this runtime's own structs.
#pragma once

#include <string>
#include <vector>

#include "abi/library_abi.h"

namespace kvx::runtime {

// It points to the library's strings and images, so the library must stay loaded.
class Description {
 public:
  // Messages call the library `file`, and its folder `folder`.
  Description(const kvx_abi_library& given, const std::string& file, const std::string& folder);
  Description(const Description&) = delete;
  Description& operator=(const Description&) = delete;

  [[nodiscard]] const kvx_abi_library& abi() const { return abi_; }

 private:
  kvx_abi_library abi_{};
  std::vector<kvx_abi_layer_class> classes_;
  std::vector<kvx_abi_kernel> kernels_;
  std::vector<kvx_abi_policy> policy_;  // one or none
};

inline bool belongsToClass(uint32_t role) { return role != KVX_ABI_COPY && role != KVX_ABI_SCAN; }

}  // namespace kvx::runtime
