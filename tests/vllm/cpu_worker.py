"""vLLM's worker for a CPU, less what it wants from the CPU build's extension."""

import torch
from vllm.model_executor.layers import utils
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d
from vllm.v1.worker.cpu_worker import CPUWorker


def convolve_one_token(x, states, weight, bias, activation, indices, *_):
    state = states[indices]
    out = causal_conv1d.causal_conv1d_update_torch(x[..., None], state, weight, bias, activation)
    states[indices] = state
    return out[..., 0]


class Worker(CPUWorker):
    def __init__(self, *arguments, **options):
        torch.ops._C.init_cpu_memory_env = lambda _nodes: None
        utils.check_cpu_sgl_kernel = lambda *_: False
        causal_conv1d.causal_conv1d_update_cpu_vec = convolve_one_token
        super().__init__(*arguments, **options)
