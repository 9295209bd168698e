// Changes to device memory, for which the host waits only if it is far ahead of the device. The
// library's copy kernel reads commands and data from host-visible memory, which is used again once
// the device has passed it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <span>
#include <vector>

#include "runtime/device/driver.h"

namespace kvx::runtime {

class Staging {
 public:
  Staging(Driver& driver, const Kernel& copyKernel) : driver_(driver), copyKernel_(copyKernel) {}

 private:
  friend class Edits;

  // Data fills a chunk from its start, and commands from its end.
  struct Chunk {
    std::unique_ptr<Buffer> buffer;
    std::unique_ptr<Event> lastUse;
    std::size_t dataEnd = 0;
    std::size_t commandsBegin = 0;
    std::uint64_t batch = 0;  // the latest that wrote to it
  };

  Chunk& chunkWithRoom(std::size_t bytes);

  Driver& driver_;
  const Kernel& copyKernel_;
  std::list<Chunk> chunks_;  // the least recently used first
  std::uint64_t batch_ = 0;
};

// One batch of edits, which run in any order. Nothing happens unless it is submitted. Addresses
// and sizes are multiples of 4, and a Staging has one batch at a time.
class Edits {
 public:
  explicit Edits(Staging& staging) : staging_(staging) { ++staging_.batch_; }

  void copy(Address to, Address from, std::size_t bytes) { add(to, from, nullptr, bytes); }
  void zero(Address to, std::size_t bytes) { add(to, 0, nullptr, bytes); }
  template <typename T, std::size_t kExtent>
  void write(Address to, std::span<T, kExtent> data) {
    add(to, 0, std::as_bytes(data).data(), data.size_bytes());
  }

  void submit(kvx_stream stream);

 private:
  // A chunk's newest commands.
  struct Run {
    Staging::Chunk* chunk;
    std::uint32_t commands;
  };

  void add(Address to, Address from, const std::byte* data, std::size_t bytes);

  Staging& staging_;
  std::vector<Run> runs_;
};

}  // namespace kvx::runtime
