#include "tests/runtime/cache_fixture.h"

#include <numeric>

#include "runtime/api/internal.h"

namespace kvx::runtime {

using std::uint32_t;

CacheFixture::CacheFixture() : device(deviceFor(driver)) {
  EXPECT_TRUE(succeeds(loadLibrary(nullptr)));
  EXPECT_TRUE(succeeds(createCache()));
}

CacheFixture::~CacheFixture() {
  EXPECT_TRUE(succeeds(kvx_device_wait(device, nullptr)));
  kvx_cache_release(cache);
  kvx_library_release(library);
  kvx_device_release(device);
  buffers_.clear();
  EXPECT_EQ(driver->allocations(), 0) << "device memory leaked";
}

kvx_status CacheFixture::createCache(kvx_cache_options options) {
  kvx_cache_release(cache);
  tokensOf.clear();
  options.struct_size = sizeof options;
  return kvx_cache_create(library, device, &options, &cache);
}

kvx_status CacheFixture::loadLibrary(const char* tuning, const std::string& variant) {
  kvx_library_release(library);
  const kvx_status status =
      kvx_library_load((KVX_TEST_LIBRARIES "/" + variant).c_str(), tuning, &library);
  if (status == KVX_OK) driver->library = &descriptionOf(library);
  return status;
}

kvx_sequence* CacheFixture::createSequence() {
  kvx_sequence* sequence = nullptr;
  EXPECT_TRUE(succeeds(kvx_sequence_create(cache, &sequence)));
  tokensOf[sequence] = {};
  return sequence;
}

void CacheFixture::release(kvx_sequence* sequence) {
  kvx_sequence_release(sequence);
  tokensOf.erase(sequence);
  for (auto& member : planned_) {
    if (member.first == sequence) member.first = nullptr;
  }
}

kvx_status CacheFixture::fork(kvx_sequence* parent, kvx_sequence*& child) {
  const kvx_status status = kvx_sequence_fork(parent, nullptr, &child);
  if (status == KVX_OK) tokensOf[child] = tokensOf[parent];
  return status;
}

kvx_status CacheFixture::drop(kvx_sequence* sequence, uint32_t tokens) {
  const kvx_status status = kvx_sequence_drop(sequence, tokens, nullptr);
  if (status == KVX_OK) tokensOf[sequence].resize(tokensOf[sequence].size() - tokens);
  return status;
}

kvx_status CacheFixture::plan(const Batch& batch, uint32_t steps, bool appendOnly) {
  std::vector<kvx_sequence*> sequences;
  std::vector<uint32_t> tokens;
  for (const auto& [sequence, count] : batch) {
    sequences.push_back(sequence);
    tokens.push_back(count);
  }
  const kvx_plan request{sizeof request, batch.size(), sequences.data(),
                         tokens.data(),  steps,        appendOnly};
  const kvx_status status = kvx_cache_plan(cache, &request, nullptr);
  if (status == KVX_OK) {
    planned_ = batch;
    appendOnly_ = appendOnly;
  }
  return status;
}

kvx_stats CacheFixture::stats(uint32_t layer) {
  kvx_stats stats{sizeof stats};
  EXPECT_TRUE(succeeds(kvx_cache_get_stats(cache, layer, &stats)));
  return stats;
}

DLTensor CacheFixture::tensor(DLDataType type, std::vector<std::int64_t> shape) {
  const std::size_t bytes =
      std::accumulate(shape.begin(), shape.end(), std::int64_t{type.bits / 8}, std::multiplies());
  return {.data = buffers_.emplace_back(driver->allocate(bytes, Memory::Device))->host(),
          .device = driver->properties().tensors,
          .ndim = static_cast<int>(shape.size()),
          .dtype = type,
          .shape = shapes_.emplace_back(std::move(shape)).data()};
}

CacheFixture::Step& CacheFixture::stepFor(uint32_t layer, std::int64_t rows) {
  Step& made = steps_.emplace_back(Step{.q = tensor(kF16, {rows, kQHeads, kDim}),
                                        .k = tensor(kF16, {rows, kKvHeads, kDim}),
                                        .v = tensor(kF16, {rows, kKvHeads, kDim}),
                                        .out = tensor(kF16, {rows, kQHeads, kDim}),
                                        .lse = tensor(kF32, {rows, kQHeads}),
                                        .sinks = tensor(kF32, {kQHeads})});
  made.step = {sizeof made.step, layer, &made.q, &made.k, &made.v, &made.out, &made.lse};
  if (layer == kWindowedLayer) made.step.sinks = &made.sinks;
  return made;
}

void CacheFixture::takeStep(kvx_stream stream) {
  std::vector<uint32_t> rows;
  for (const auto& [sequence, count] : planned_) {
    for (uint32_t i = 0; i < count; ++i) {
      rows.push_back(++lastToken_);
      if (sequence) tokensOf[sequence].push_back(lastToken_);
    }
  }
  for (uint32_t layer = 0; layer < kLayers; ++layer) {
    const Step& made = stepFor(layer, std::ssize(rows));
    for (std::size_t i = 0; i < rows.size() * kKvHeads; ++i) {
      for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
        static_cast<uint32_t*>(side == KVX_ABI_KEYS ? made.k.data : made.v.data)[i * kDim / 2] =
            stampOf(rows[i / kKvHeads], layer, i % kKvHeads, side);
      }
    }
    const auto call = appendOnly_ ? kvx_cache_append : kvx_cache_step;
    ASSERT_TRUE(succeeds(call(cache, &made.step, stream)));
  }
}

kvx_sequence* CacheFixture::sequenceOf(uint32_t tokens) {
  kvx_sequence* sequence = createSequence();
  EXPECT_TRUE(succeeds(plan({{sequence, tokens}})));
  takeStep();
  return sequence;
}

void CacheFixture::expectStamps() {
  for (const auto& [sequence, tokens] : tokensOf) {
    for (uint32_t layer = 0; layer < kLayers; ++layer) expectStamps(sequence, layer);
  }
}

void CacheFixture::expectStamps(kvx_sequence* sequence, uint32_t layer) {
  std::span<const uint32_t> live = tokensOf[sequence];
  if (layer == kWindowedLayer && live.size() > kWindow) live = live.last(kWindow);
  const std::int64_t rows = std::ssize(live) + 1;
  const DLTensor keys = tensor(kF32, {kKvHeads, rows, kDim});
  const DLTensor values = tensor(kF32, {kKvHeads, rows, kDim});
  const kvx_read read{sizeof read, layer, &keys, &values};
  ASSERT_TRUE(succeeds(kvx_sequence_read(sequence, &read, nullptr)));
  ASSERT_TRUE(succeeds(kvx_device_wait(device, nullptr)));
  for (const int side : {KVX_ABI_KEYS, KVX_ABI_VALUES}) {
    const auto* stamps = static_cast<uint32_t*>(side == KVX_ABI_KEYS ? keys.data : values.data);
    for (std::int64_t i = 0; i < kKvHeads * rows; ++i) {
      const std::size_t row = i % rows;
      ASSERT_EQ(stamps[i * kDim], row < live.size() ? stampOf(live[row], layer, i / rows, side) : 0)
          << "layer " << layer << ", row " << row << " of " << live.size();
    }
  }
  buffers_.resize(buffers_.size() - 2);
}

}  // namespace kvx::runtime
