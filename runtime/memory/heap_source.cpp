#include "runtime/memory/heap_source.h"

#include <algorithm>

#include "runtime/api/structs.h"
#include "runtime/error.h"

namespace kvx::runtime {
namespace {

constexpr std::uint64_t kDefaultSlabBytes = 256 << 20;

class CallersBuffer : public Buffer {
 public:
  CallersBuffer(const kvx_allocator& allocator, std::size_t bytes)
      : allocator_(allocator), data_(allocator.allocate(allocator.user, bytes)) {
    if (!data_) {
      fail(KVX_OUT_OF_MEMORY, "the caller's allocator refused ", bytes, " bytes");
    }
    address_ = reinterpret_cast<Address>(data_);
    bytes_ = bytes;
  }
  ~CallersBuffer() override { allocator_.free(allocator_.user, data_, bytes_); }

 private:
  kvx_allocator allocator_;
  void* data_;
};

}  // namespace

HeapSource heapSourceFor(Driver& driver, const kvx_cache_options& options) {
  HeapSource source{
      .allocate = [&driver](std::size_t bytes,
                            Memory memory) { return driver.allocate(bytes, memory); },
      .freeBytes = [&driver] { return driver.freeBytes(); },
      .maxBytes = options.max_bytes ? options.max_bytes : UINT64_MAX,
      .slabBytes =
          std::min({options.slab_bytes ? options.slab_bytes : kDefaultSlabBytes,
                    driver.properties().maxAllocationBytes, driver.properties().maxSlabBytes})};
  if (!options.allocator) return source;

  const kvx_allocator allocator = readStruct(options.allocator, "allocator");
  require(allocator.allocate && allocator.free, "the allocator needs both allocate and free");
  // What the device has free says nothing of what the caller holds.
  source.freeBytes = [] { return UINT64_MAX; };
  source.allocate = [&driver, allocator](std::size_t bytes,
                                         Memory memory) -> std::unique_ptr<Buffer> {
    if (memory == Memory::HostVisible) return driver.allocate(bytes, memory);
    auto buffer = std::make_unique<CallersBuffer>(allocator, bytes);
    require(buffer->address() % kBufferAlignment == 0, "the allocator's memory is not aligned to ",
            kBufferAlignment, " bytes");
    const std::string problem = driver.pointerProblem(buffer->address(), bytes);
    require(problem.empty(), "the allocator's memory ", problem);
    return buffer;
  };
  return source;
}

}  // namespace kvx::runtime
