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

  // "LAYERS Q/KV KEYS/VALUES TYPE", or the error.
  static std::string summaryOfFile(const std::string& path) {
    llvm::Expected<Model> model = importModel(path);
    if (!model) return llvm::toString(model.takeError());
    return llvm::formatv("{0} {1}/{2} {3}/{4} {5}", model->layers.size(), model->qHeads,
                         model->kvHeads, model->headDim, model->valueDim.value_or(model->headDim),
                         model->dtype == FloatType::BF16 ? "bf16" : "f16");
  }

  std::string summary(const std::string& bytes) const { return summaryOfFile(write(bytes)); }

  std::vector<int> windows(const std::string& bytes) const {
    std::vector<int> all;
    for (const Attention& layer : modelOf(bytes).layers) all.push_back(layer.window);
    return all;
  }

  float lastScale(const std::string& bytes) const {
    return modelOf(bytes).layers.back().scale.value();
  }

  std::filesystem::path folder_;
};

}  // namespace kvx
