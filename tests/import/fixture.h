#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/FormatVariadic.h>

#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include "dsl/import/import.h"

namespace kvx {

class ImportTest : public testing::Test {
 protected:
  ImportTest() {
    llvm::SmallString<128> folder;
    if (llvm::sys::fs::createUniqueDirectory("kvx_import", folder)) {
      throw std::runtime_error("cannot make a temporary folder");
    }
    folder_ = folder.str().str();
  }
  ~ImportTest() override { std::filesystem::remove_all(folder_); }

  std::string write(const std::string& bytes, const std::string& name = "model") const {
    std::ofstream(folder_ / name, std::ios::binary) << bytes;
    return folder_ / name;
  }

  Model modelOf(const std::string& bytes) const {
    llvm::Expected<Model> model = importModel(write(bytes));
    if (!model) throw std::runtime_error(llvm::toString(model.takeError()));
    return *model;
  }

  static std::vector<Attention> cachedLayers(const Model& model) {
    std::vector<Attention> layers;
    for (const auto& layer : model.layers) {
      if (layer) layers.push_back(*layer);
    }
    return layers;
  }

  Attention firstOf(const std::string& bytes) const { return cachedLayers(modelOf(bytes)).at(0); }

  static std::string headsOf(const Attention& layer) {
    return llvm::formatv("{0}/{1} {2}/{3}", layer.qHeads, layer.kvHeads, layer.headDim,
                         layer.valueChannels());
  }

  // "Q/KV KEYS/VALUES" for each layer, with any window or chunk and sinks; "-" if it has no cache.
  std::vector<std::string> layersOf(const std::string& bytes) const {
    std::vector<std::string> all;
    for (const auto& layer : modelOf(bytes).layers) {
      std::string& text = all.emplace_back(layer ? headsOf(*layer) : "-");
      if (!layer) continue;
      if (layer->window > 0) {
        text += (layer->isChunked ? " chunk " : " window ") + std::to_string(layer->window);
      }
      if (layer->sinks) text += " sinks";
    }
    return all;
  }

  // "LAYERS Q/KV KEYS/VALUES TYPE" of the layers with a cache and the first of them, or the error.
  static std::string summaryOfFile(const std::string& path) {
    llvm::Expected<Model> model = importModel(path);
    if (!model) return llvm::toString(model.takeError());
    const std::vector<Attention> layers = cachedLayers(*model);
    return llvm::formatv("{0} {1} {2}", layers.size(), headsOf(layers.at(0)),
                         model->dtype == FloatType::BF16 ? "bf16" : "f16");
  }

  std::string summary(const std::string& bytes) const { return summaryOfFile(write(bytes)); }

  std::vector<int> windows(const std::string& bytes) const {
    std::vector<int> all;
    for (const Attention& layer : cachedLayers(modelOf(bytes))) all.push_back(layer.window);
    return all;
  }

  float lastScale(const std::string& bytes) const {
    return cachedLayers(modelOf(bytes)).back().scale.value();
  }

  std::filesystem::path folder_;
};

}  // namespace kvx
