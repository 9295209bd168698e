// A cache of described_library.cpp on the host device, and the stamps that it should hold.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "tests/runtime/expectations.h"
#include "tests/runtime/host_driver.h"

namespace kvx::runtime {

class CacheFixture : public testing::Test {
 protected:
  static constexpr std::uint32_t kLayers = 3;
  static constexpr std::uint32_t kWindowedLayer = 1;  // it also has sinks
  static constexpr std::uint32_t kWindow = 40;
  static constexpr int kQHeads = 4, kKvHeads = 2, kDim = 8;
  static constexpr DLDataType kF16{kDLFloat, 16, 1}, kF32{kDLFloat, 32, 1};

  using Batch = std::vector<std::pair<kvx_sequence*, std::uint32_t>>;

  // Tensors that last as long as the fixture, and a step that points to them.
  struct Step {
    DLTensor q, k, v, out, lse, sinks;
    kvx_step step;
  };

  CacheFixture();
  ~CacheFixture() override;

  // Replaces the cache.
  kvx_status createCache(kvx_cache_options options = {});
  kvx_status loadLibrary(const char* tuning, const std::string& variant = "good");
  kvx_sequence* createSequence();
  void release(kvx_sequence* sequence);
  kvx_status fork(kvx_sequence* parent, kvx_sequence*& child);
  kvx_status drop(kvx_sequence* sequence, std::uint32_t tokens);
  kvx_status plan(const Batch& batch, std::uint32_t steps = 1, bool appendOnly = false);
  kvx_stats stats(std::uint32_t layer = 0);

  static std::uint32_t stampOf(std::uint32_t token, std::uint32_t layer, int head, int side) {
    return token << 4 | layer << 2 | head << 1 | side;
  }
  DLTensor tensor(DLDataType type, std::vector<std::int64_t> shape);
  Step& stepFor(std::uint32_t layer, std::int64_t rows);
  // Gives the plan's sequences new stamps in every layer.
  void takeStep(kvx_stream stream = nullptr);
  kvx_sequence* sequenceOf(std::uint32_t tokens);
  void expectStamps();

  std::shared_ptr<HostDriver> driver = std::make_shared<HostDriver>();
  kvx_library* library = nullptr;
  kvx_device* device = nullptr;
  kvx_cache* cache = nullptr;
  std::map<kvx_sequence*, std::vector<std::uint32_t>> tokensOf;

 private:
  void expectStamps(kvx_sequence* sequence, std::uint32_t layer);

  Batch planned_;
  bool appendOnly_ = false;
  std::uint32_t lastToken_ = 0;
  std::vector<std::unique_ptr<Buffer>> buffers_;
  std::deque<std::vector<std::int64_t>> shapes_;
  std::deque<Step> steps_;
};

}  // namespace kvx::runtime
