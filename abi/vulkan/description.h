// A device's limits and features as a JSON file; see docs/vulkan.md.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "abi/vulkan/capabilities.h"

namespace kvx::vulkan {

// Names the file whose limits every Vulkan device of the process is held to.
inline constexpr const char* kDescriptionVariable = "KVX_VULKAN_DEVICE_FILE";

// What a description leaves out is not limited. Throws std::invalid_argument, whose
// message begins with `source`.
Capabilities parseDescription(std::string_view text, const std::string& source);
Capabilities readDescription(const std::filesystem::path& file);
std::string printDescription(const Capabilities& device);

// Takes from `device` whatever `described` lacks, and gives it nothing.
void impose(const Capabilities& described, Capabilities& device);

}  // namespace kvx::vulkan
