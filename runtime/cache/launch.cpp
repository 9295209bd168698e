#include "runtime/cache/launch.h"

namespace kvx::runtime {
namespace {

kvx_abi_policy_args policyArguments(Action action, const StepTensors& tensors) {
  const kvx_abi_step_args& step = tensors.arguments;
  return {.q = step.q,
          .k = step.k,
          .v = step.v,
          .sinks = step.sinks,
          .hints = tensors.hints.address,
          .q_strides = {step.q_strides[0], step.q_strides[1]},
          .k_strides = {step.k_strides[0], step.k_strides[1]},
          .v_strides = {step.v_strides[0], step.v_strides[1]},
          .hint_strides = {tensors.hints.strides[0], tensors.hints.strides[1]},
          .rows = step.rows,
          .layer = step.layer,
          .layers = 1,
          .attended = action == Action::Step ? 1U : 0U};
}

// The section on eviction in kernel_abi.h explains the order of these launches.
void launchUnderPolicy(const Layers& layers, const Layer& layer, Action action,
                       const StepTensors& tensors, bool scores, kvx_stream stream) {
  const kvx_abi_policy& policy = layers.policy()->abi;
  const LayerClass& layerClass = layers.classOf(layer);
  kvx_abi_policy_args arguments = policyArguments(action, tensors);
  const auto run = [&](std::uint32_t phases) {
    layerClass.launchPolicy(phases, arguments, stream);
  };

  if (action == Action::Step) layerClass.launch(Action::Step, tensors.arguments, stream);
  if (policy.reads_attention && scores) {
    if (action == Action::Append) run(KVX_ABI_NORMALIZE);
    run(KVX_ABI_OBSERVE);
  }
  if (policy.scope == KVX_ABI_EACH_HEAD) {
    run(KVX_ABI_RECORD | KVX_ABI_SELECT | KVX_ABI_TIDY);
  } else if (policy.scope == KVX_ABI_ONE_SET) {
    run(KVX_ABI_RECORD | KVX_ABI_TIDY);
  } else {
    for (const std::uint32_t phase : {KVX_ABI_RECORD, KVX_ABI_SELECT, KVX_ABI_TIDY}) run(phase);
  }
  layerClass.launch(Action::Append, tensors.arguments, stream);

  if (policy.scope != KVX_ABI_ONE_SET || &layer != &layers.all().back()) return;
  run(KVX_ABI_SELECT);
  arguments.layer = 0;
  for (const LayerClass& each : layers.classes) {
    arguments.layers = each.layout().layers;
    each.launchPolicy(KVX_ABI_TIDY, arguments, stream);
  }
}

}  // namespace

void launchStep(const Layers& layers, const Layer& layer, Action action, StepTensors tensors,
                bool scores, kvx_stream stream) {
  tensors.arguments.layer = layer.inClass;
  if (layers.policy()) {
    launchUnderPolicy(layers, layer, action, tensors, scores, stream);
  } else {
    layers.classOf(layer).launch(action, tensors.arguments, stream);
  }
}

void launchAttention(const Layers& layers, const Layer& layer, StepTensors tensors,
                     kvx_stream stream) {
  tensors.arguments.layer = layer.inClass;
  tensors.arguments.flags |= KVX_ABI_ONLY_ATTENDS;
  layers.classOf(layer).launch(Action::Step, tensors.arguments, stream);
}

void launchReads(const CacheResources& cache, const Layer& layer, const PageOwner& pages,
                 std::uint32_t signal, kvx_abi_read_args arguments, kvx_stream stream) {
  const LayerClass& layerClass = cache.layers.classOf(layer);
  const ClassLayout& layout = layerClass.layout();
  // A sequence that holds no memory yet reads as a zeroed record, which also serves as its table.
  Allocation empty;
  if (!pages.holdsMemory()) {
    empty = cache.heap.take(Use::Bookkeeping, layout.recordBytes());
    Edits edits(cache.staging);
    edits.zero(empty.address(), sizeof(kvx_abi_header));
    edits.submit(stream);
    arguments.record = arguments.table = empty.address();
    arguments.ledger_positions = arguments.ledger_signal = empty.address();
  }
  const auto nextHead = [&](Address& address, std::uint64_t columns) {
    if (address) address += columns * arguments.rows * sizeof(float);
  };
  for (std::uint32_t head = 0; head < layout.kvHeads; ++head) {
    if (!empty) pages.locate(layer, head, signal, arguments);
    layerClass.launchRead(arguments, stream);
    nextHead(arguments.keys, layout.abi.tensors[KVX_ABI_KEYS].dim);
    nextHead(arguments.values, layout.abi.tensors[KVX_ABI_VALUES].dim);
    nextHead(arguments.positions, 1);
    nextHead(arguments.scores, 1);
  }
}

}  // namespace kvx::runtime
