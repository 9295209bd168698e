"""Times PyTorch's attention over a 16-bit cache, on the current CUDA device."""

import math
import statistics
from collections.abc import Callable
from itertools import product

import torch
from kvx_commands import HEAD_DIM, KV_HEADS, Q_HEADS, Heads
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

ROTATE_BYTES = 512_000_000
LAUNCHES = 128
REPLAYS = 7


def versions() -> str:
    return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def normal(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.randn(*shape, dtype=dtype, device="cuda")


def median_microseconds(work: Callable[[], object]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:  # the work before the first mark warms up
        work()
        mark.record()
    torch.cuda.synchronize()
    milliseconds: list[float] = [marks[i].elapsed_time(marks[i + 1]) for i in range(REPLAYS)]
    return 1000 * statistics.median(milliseconds)


class Decoding:
    """One query a sequence, from a graph that rotates among more caches than L2 holds."""

    def __init__(self, batch: int, context: int, heads: Heads, dtype: torch.dtype) -> None:
        shape = (batch, heads.kv, context, heads.dim)
        copies = min(max(2, 1 + ROTATE_BYTES // (2 * math.prod(shape) * dtype.itemsize)), LAUNCHES)
        self.caches = [[normal(*shape, dtype=dtype) for _ in "kv"] for _ in range(copies)]
        self.query = normal(batch, heads.q, 1, heads.dim, dtype=dtype)
        # A KV head's query heads can also pass for tokens of one head.
        self.folded = self.query.view(batch, heads.kv, heads.q // heads.kv, heads.dim)

    def microseconds(self, backend: SDPBackend, folds: bool) -> float:
        def attend(launch: int) -> None:
            keys, values = self.caches[launch % len(self.caches)]
            query = self.folded if folds else self.query
            scaled_dot_product_attention(query, keys, values, enable_gqa=not folds)

        graph = torch.cuda.CUDAGraph()
        with sdpa_kernel(backend):
            attend(0)  # cuDNN builds its plan, which it cannot do under capture
            with torch.cuda.graph(graph):
                for launch in range(LAUNCHES):
                    attend(launch)
        return median_microseconds(graph.replay) / LAUNCHES


def cudnn_microseconds(batch: int, context: int) -> float:
    """On the standard model."""
    decoding = Decoding(batch, context, Heads(Q_HEADS, KV_HEADS, HEAD_DIM), torch.float16)
    return decoding.microseconds(SDPBackend.CUDNN_ATTENTION, folds=False)


def fastest_bf16(batch: int, context: int, heads: Heads) -> tuple[float, str]:
    """The microseconds and the name of the best of four forms, which can differ severalfold."""
    decoding = Decoding(batch, context, heads, torch.bfloat16)
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
    timed = []
    for (name, backend), folds in product(backends.items(), (False, True)):
        try:
            timed.append((decoding.microseconds(backend, folds), name + ", folded" * folds))
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
    return min(timed)


def flash_microseconds(tokens: int) -> float:
    """Causal attention over one prompt. It takes milliseconds, so it needs no graph."""
    q, k, v = (normal(1, heads, tokens, HEAD_DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return median_microseconds(
            lambda: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        )
