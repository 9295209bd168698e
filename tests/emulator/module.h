// Loaded images and their kernels, which are compiled for the host when first launched.
#pragma once

#include <map>
#include <string>

#include "tests/emulator/gpu.h"
#include "tests/emulator/kvx_prelude.cuh"

namespace kvx::emulator {

class Kernel {
 public:
  Kernel(std::string name, const std::string& source, u32 maxThreads)
      : name_(std::move(name)), source_(source), maxThreads_(maxThreads) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] u32 maxThreads() const { return maxThreads_; }
  const Entry& entry();
  // The name, and where the source can be read.
  [[nodiscard]] std::string description() const { return name_ + " in " + sourcePath_; }

  u32 maxSharedBytes = kDefaultSharedBytes;

 private:
  std::string name_;
  const std::string& source_;
  u32 maxThreads_;
  std::string sourcePath_;
  const Entry* entry_ = nullptr;
};

class Module {
 public:
  explicit Module(std::string source);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  Kernel* find(const std::string& name);

 private:
  std::string source_;
  std::map<std::string, Kernel> kernels_;
};

}  // namespace kvx::emulator
