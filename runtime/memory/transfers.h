// Moves many pieces between the caller's memory and the device's, through a bounded amount of
// host-visible memory.
#pragma once

#include "runtime/memory/edits.h"

namespace kvx::runtime {

// A run of device memory. Its address and its size are multiples of 4.
struct Piece {
  Address address = 0;
  std::size_t bytes = 0;
};

std::size_t bytesOf(std::span<const Piece> pieces);

// On the host the pieces lie one after another. A download waits for `stream`.
void download(std::span<const Piece> pieces, std::span<std::byte> to, Driver& driver,
              Staging& staging, kvx_stream stream);
void upload(std::span<const Piece> pieces, std::span<const std::byte> from, Staging& staging,
            kvx_stream stream);

}  // namespace kvx::runtime
