// The calls that act on one sequence of a cache, after its last planned step.
#pragma once

#include "runtime/cache/cache.h"

namespace kvx::runtime {

void drop(Cache& cache, Sequence& sequence, std::uint32_t tokens, kvx_stream stream);
void rewind(Cache& cache, Sequence& sequence, std::uint32_t tokens, kvx_stream stream);
std::size_t exportSequence(Cache& cache, Sequence& sequence, std::span<std::byte> to,
                           kvx_stream stream);
void setHints(Cache& cache, Sequence& sequence, std::uint32_t layerNumber, const DLTensor* hints,
              kvx_stream stream);
void evict(Cache& cache, Sequence& sequence, kvx_stream stream);
void setFirstKeys(Cache& cache, Sequence& sequence, std::uint32_t layerNumber, const DLTensor* keys,
                  kvx_stream stream);

}  // namespace kvx::runtime
