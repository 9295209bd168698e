// The kernels that one call of step, attend, append or read launches, in their order.
#pragma once

#include "runtime/cache/page_owner.h"
#include "runtime/cache/read_tensors.h"

namespace kvx::runtime {

// Under a policy that reads attention, `scores` says whether to launch the score kernel.
void launchStep(const Layers& layers, const Layer& layer, Action action, StepTensors tensors,
                bool scores, kvx_stream stream);

// The step kernel alone, which is told to store nothing.
void launchAttention(const Layers& layers, const Layer& layer, StepTensors tensors,
                     kvx_stream stream);

// `arguments` are those that checkRead gives.
void launchReads(const CacheResources& cache, const Layer& layer, const PageOwner& pages,
                 std::uint32_t signal, kvx_abi_read_args arguments, kvx_stream stream);

}  // namespace kvx::runtime
