#include "runtime/memory/edits.h"

#include <algorithm>
#include <cstring>

#include "support/arithmetic.h"

namespace kvx::runtime {
namespace {

constexpr std::size_t kChunkBytes = 1 << 20;
constexpr std::size_t kMostStagedBytes = 16 << 20;  // unless one batch needs more
constexpr std::size_t kCommandBytes = 16 << 10;     // what one thread block copies
constexpr std::size_t kDataAlignment = 16;
constexpr std::uint32_t kBlocksPerUnit = 16;

}  // namespace

Staging::Chunk& Staging::chunkWithRoom(std::size_t bytes) {
  if (chunks_.empty() || chunks_.back().commandsBegin - chunks_.back().dataEnd < bytes) {
    const bool mayReuse = !chunks_.empty() && chunks_.front().batch != batch_;
    if (mayReuse && chunks_.size() * chunks_.front().buffer->bytes() >= kMostStagedBytes) {
      chunks_.front().lastUse->wait();
    }
    if (mayReuse && chunks_.front().lastUse->done()) {
      chunks_.splice(chunks_.end(), chunks_, chunks_.begin());
    } else {
      const DeviceProperties& device = driver_.properties();
      const std::size_t size =
          std::min({kChunkBytes, device.maxAllocationBytes, device.maxSlabBytes});
      chunks_.push_back({driver_.allocate(size, Memory::HostVisible), driver_.createEvent()});
    }
    chunks_.back().dataEnd = 0;
    chunks_.back().commandsBegin = chunks_.back().buffer->bytes();
  }
  chunks_.back().batch = batch_;
  return chunks_.back();
}

void Edits::add(Address to, Address from, const std::byte* data, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += kCommandBytes) {
    kvx_abi_copy command{
        .to = to + offset,
        .from = from ? from + offset : 0,
        .bytes = static_cast<std::uint32_t>(std::min(kCommandBytes, bytes - offset))};
    const std::size_t staged = data ? roundUp(command.bytes, kDataAlignment) : 0;
    Staging::Chunk& chunk = staging_.chunkWithRoom(staged + sizeof command);
    if (runs_.empty() || runs_.back().chunk != &chunk) runs_.push_back({&chunk, 0});
    if (data) {
      command.from = chunk.buffer->address() + chunk.dataEnd;
      std::memcpy(chunk.buffer->host() + chunk.dataEnd, data + offset, command.bytes);
      chunk.dataEnd += staged;
    }
    chunk.commandsBegin -= sizeof command;
    std::memcpy(chunk.buffer->host() + chunk.commandsBegin, &command, sizeof command);
    ++runs_.back().commands;
  }
}

void Edits::submit(kvx_stream stream) {
  Driver& driver = staging_.driver_;
  const std::uint32_t mostBlocks =
      std::min(driver.properties().computeUnits * kBlocksPerUnit, driver.properties().maxBlocks);
  for (const auto& [chunk, commands] : runs_) {
    const kvx_abi_copy_args arguments{chunk->buffer->address() + chunk->commandsBegin, commands};
    driver.launch(staging_.copyKernel_, std::min(commands, mostBlocks), arguments, stream);
    chunk->lastUse->record(stream);
  }
  runs_.clear();
}

}  // namespace kvx::runtime
