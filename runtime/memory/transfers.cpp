#include "runtime/memory/transfers.h"

#include <algorithm>
#include <cstring>

namespace kvx::runtime {
namespace {

constexpr std::size_t kBatchBytes = 8 << 20;

// Cuts the pieces into batches of `batchBytes`, of which only the last may be smaller.
void forEachBatch(std::span<const Piece> pieces, std::size_t batchBytes,
                  const std::function<void(std::span<const Piece>)>& move) {
  std::vector<Piece> batch;
  std::size_t room = batchBytes;
  for (Piece piece : pieces) {
    while (piece.bytes > 0) {
      const std::size_t bytes = std::min(piece.bytes, room);
      batch.push_back({piece.address, bytes});
      piece = {piece.address + bytes, piece.bytes - bytes};
      room -= bytes;
      if (room > 0) continue;
      move(batch);
      batch.clear();
      room = batchBytes;
    }
  }
  if (!batch.empty()) move(batch);
}

}  // namespace

std::size_t bytesOf(std::span<const Piece> pieces) {
  std::size_t bytes = 0;
  for (const Piece& piece : pieces) bytes += piece.bytes;
  return bytes;
}

void download(std::span<const Piece> pieces, std::span<std::byte> to, Driver& driver,
              Staging& staging, kvx_stream stream) {
  const std::size_t batchBytes =
      std::min({kBatchBytes, to.size(), driver.properties().maxAllocationBytes / 4 * 4});
  if (batchBytes == 0) return;
  const std::unique_ptr<Buffer> buffer = driver.allocate(batchBytes, Memory::HostVisible);
  forEachBatch(pieces, batchBytes, [&](std::span<const Piece> batch) {
    Edits edits(staging);
    std::size_t filled = 0;
    for (const auto [address, bytes] : batch) {
      edits.copy(buffer->address() + filled, address, bytes);
      filled += bytes;
    }
    edits.submit(stream);
    driver.wait(stream);
    std::memcpy(to.data(), buffer->host(), filled);
    to = to.subspan(filled);
  });
}

void upload(std::span<const Piece> pieces, std::span<const std::byte> from, Staging& staging,
            kvx_stream stream) {
  forEachBatch(pieces, kBatchBytes, [&](std::span<const Piece> batch) {
    Edits edits(staging);
    for (const auto [address, bytes] : batch) {
      edits.write(address, from.first(bytes));
      from = from.subspan(bytes);
    }
    edits.submit(stream);
  });
}

}  // namespace kvx::runtime
