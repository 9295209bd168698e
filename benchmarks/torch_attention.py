"""Times PyTorch's attention over a 16-bit cache, on the current CUDA device."""

import argparse
import math
import statistics
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from kvx_commands import HEAD_DIM, KV_HEADS, Q_HEADS, Heads
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

ROTATE_BYTES = 512_000_000
LAUNCHES = 128
REPLAYS = 7
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def versions() -> str:
    return f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def use_device(parser: argparse.ArgumentParser, device: str) -> None:
    if not device.startswith("cuda:") or not torch.cuda.is_available():
        parser.error(f"--device: PyTorch finds no CUDA GPU {device}")
    torch.cuda.set_device(device)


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
    """A few queries a sequence, from a graph that rotates among more caches than L2 holds."""

    def __init__(
        self, batch: int, context: int, heads: Heads, dtype: torch.dtype, tokens: int = 1
    ) -> None:
        self.launches = max(4, LAUNCHES // tokens)
        shape = (batch, heads.kv, context, heads.dim)
        copies = min(
            max(2, 1 + ROTATE_BYTES // (2 * math.prod(shape) * dtype.itemsize)), self.launches
        )
        self.caches = [[normal(*shape, dtype=dtype) for _ in "kv"] for _ in range(copies)]
        self.query = normal(batch, heads.q, tokens, heads.dim, dtype=dtype)
        # A KV head's query heads can also pass for tokens of one head.
        self.folded = self.query.view(batch, heads.kv, -1, heads.dim)

    def microseconds(
        self, backend: SDPBackend, folds: bool = False, *, causal: bool = False
    ) -> float:
        def attend(launch: int) -> None:
            keys, values = self.caches[launch % len(self.caches)]
            query = self.folded if folds else self.query
            scaled_dot_product_attention(
                query, keys, values, enable_gqa=not folds, is_causal=causal
            )

        graph = torch.cuda.CUDAGraph()
        with sdpa_kernel(backend):
            attend(0)  # cuDNN builds its plan, which it cannot do under capture
            with torch.cuda.graph(graph):
                for launch in range(self.launches):
                    attend(launch)
        return median_microseconds(graph.replay) / self.launches


def cudnn_microseconds(batch: int, context: int) -> float:
    """On the standard model."""
    decoding = Decoding(batch, context, Heads(Q_HEADS, KV_HEADS, HEAD_DIM), torch.float16)
    return decoding.microseconds(SDPBackend.CUDNN_ATTENTION)


def flash_microseconds(tokens: int) -> float:
    """For one prompt that attends to itself, on the standard model."""
    prompt = Decoding(1, tokens, Heads(Q_HEADS, KV_HEADS, HEAD_DIM), torch.float16, tokens)
    return prompt.microseconds(SDPBackend.FLASH_ATTENTION, causal=True)


def fastest(forms: dict[str, Callable[[], float]]) -> tuple[float, str]:
    timed = []
    for name, microseconds in forms.items():
        try:
            timed.append((microseconds(), name))
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
    return min(timed)


def fastest_bf16(batch: int, context: int, heads: Heads, tokens: int = 1) -> tuple[float, str]:
    """The microseconds and the name of the best of four forms, which can differ severalfold."""
    decoding = Decoding(batch, context, heads, torch.bfloat16, tokens)
    return fastest(
        {
            name + ", folded" * folds: partial(decoding.microseconds, backend, folds)
            for (name, backend), folds in product(BACKENDS.items(), (False, True))
        }
    )


def causal_bf16(batch: int, tokens: int, heads: Heads) -> tuple[float, str]:
    """The same for prompts that attend to themselves."""
    prompts = Decoding(batch, tokens, heads, torch.bfloat16, tokens)
    return fastest(
        {
            name: partial(prompts.microseconds, backend, causal=True)
            for name, backend in BACKENDS.items()
        }
    )
