// What the commands that run a library share.
#pragma once

#include <CLI/CLI.hpp>
#include <format>
#include <iostream>
#include <optional>
#include <string>

#include "runtime/api/handles.h"
#include "support/run_command.h"

namespace kvx::tools {

// CLI11 takes an empty value, as from an unset shell variable, for a flag that was not given.
inline std::string notEmpty(const std::string& value) { return value.empty() ? "is empty" : ""; }

// The flags that choose a layer of a library, and a device to run it on.
struct LayerFlags {
  std::string folder;
  std::string device;
  std::optional<uint32_t> chosenLayer;

  void declare(CLI::App& app,
               const char* layerHelp = "The layer to run; default: the first with a KV cache") {
    app.add_option("DIR", folder, "A folder that kvx-gen wrote")->required();
    app.add_option("--device", device,
                   "cuda:N or vulkan:N; default: the first one that the library was built for")
        ->check(notEmpty);
    app.add_option("--layer", chosenLayer, layerHelp);
  }

  [[nodiscard]] uint32_t layerIn(const kvx_library* library) const {
    return chosenLayer.value_or(client::cachedLayersOf(library).front());
  }

  [[nodiscard]] client::LibraryHandle load() const {
    client::LibraryHandle library = client::loadLibrary(folder);
    const kvx_library_info info = client::infoOf(library.get());
    const uint32_t layer = layerIn(library.get());
    if (layer >= info.layers) {
      throw CLI::ValidationError("--layer", std::format("the library's layers are 0 to {}, not {}",
                                                        info.layers - 1, layer));
    }
    if (client::infoOf(library.get(), layer).kv_heads == 0) {
      throw CLI::ValidationError("--layer", std::format("layer {} has no KV cache", layer));
    }
    if (info.warning != nullptr) std::cerr << "warning: " << info.warning << '\n';
    return library;
  }
};

}  // namespace kvx::tools
