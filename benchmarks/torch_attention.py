"""Times PyTorch's fp16 attention on the standard model, on the current CUDA device."""

import statistics
from collections.abc import Callable

import torch
from kvx_commands import HEAD_DIM, KV_HEADS, Q_HEADS
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

ROTATE_BYTES = 512_000_000
LAUNCHES = 128
REPLAYS = 7


def versions() -> str:
    return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def normal(batch: int, heads: int, tokens: int) -> torch.Tensor:
    return torch.randn(batch, heads, tokens, HEAD_DIM, dtype=torch.float16, device="cuda")


def median_microseconds(work: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:  # the work before the first mark warms up
        work()
        mark.record()
    torch.cuda.synchronize()
    milliseconds: list[float] = [marks[i].elapsed_time(marks[i + 1]) for i in range(REPLAYS)]
    return 1000 * statistics.median(milliseconds)


def cudnn_microseconds(batch: int, context: int) -> float:
    """One query a sequence, from a graph that rotates among more caches than L2 holds."""
    cache_bytes = 2 * batch * KV_HEADS * context * HEAD_DIM * torch.float16.itemsize
    copies = min(max(2, 1 + ROTATE_BYTES // cache_bytes), LAUNCHES)
    shape = (batch, KV_HEADS, context)
    caches = [(normal(*shape), normal(*shape)) for _ in range(copies)]
    query = normal(batch, Q_HEADS, 1)

    def attend(launch: int) -> None:
        keys, values = caches[launch % copies]
        scaled_dot_product_attention(query, keys, values, enable_gqa=True)

    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend(0)  # cuDNN builds its plan, which it cannot do under capture
        with torch.cuda.graph(graph):
            for launch in range(LAUNCHES):
                attend(launch)
    return median_microseconds(graph.replay) / LAUNCHES


def flash_microseconds(tokens: int) -> float:
    """Causal attention over one prompt. It takes milliseconds, so it needs no graph."""
    q, k, v = (normal(1, heads, tokens) for heads in (Q_HEADS, KV_HEADS, KV_HEADS))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return median_microseconds(
            lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        )
