#!/usr/bin/env python3
"""Times kvx beside PyTorch's fp16 attention on cuDNN, in one run on one CUDA GPU.

kvx's figure is a whole step: attend, store and flush. cuDNN's is attention alone. Both are
replayed from a CUDA graph that rotates among more copies of the cache than L2 holds.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from kvx_commands import (
    HEAD_DIM,
    KV_HEADS,
    Q_HEADS,
    CommandError,
    Libraries,
    Measurement,
    add_flags,
    markdown_table,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

ROTATE_BYTES = 512_000_000
LAUNCHES = 128
REPLAYS = 7


def cudnn_microseconds(batch: int, context: int) -> float:
    def normal(heads: int, tokens: int) -> torch.Tensor:
        return torch.randn(batch, heads, tokens, HEAD_DIM, dtype=torch.float16, device="cuda")

    cache_bytes = 2 * batch * KV_HEADS * context * HEAD_DIM * torch.float16.itemsize
    copies = min(max(2, 1 + ROTATE_BYTES // cache_bytes), LAUNCHES)
    caches = [(normal(KV_HEADS, context), normal(KV_HEADS, context)) for _ in range(copies)]
    query = normal(Q_HEADS, 1)

    def attend(launch: int) -> None:
        scaled_dot_product_attention(query, *caches[launch % copies], enable_gqa=True)

    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        attend(0)  # cuDNN builds its plan, which it cannot do under capture
        with torch.cuda.graph(graph):
            for launch in range(LAUNCHES):
                attend(launch)

    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:  # the replay before the first mark warms up
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    milliseconds: list[float] = [marks[i].elapsed_time(marks[i + 1]) for i in range(REPLAYS)]
    return 1000 * statistics.median(milliseconds) / LAUNCHES


def time_kvx(flags: argparse.Namespace) -> dict[str, list[Measurement]]:
    specs = {f"{bits}-bit": ["--preset", flags.preset, "--bits", str(bits)] for bits in flags.bits}
    with tempfile.TemporaryDirectory() as folder:
        libraries = Libraries(Path(folder), flags)
        for error in libraries.generate(specs).values():
            raise error
        for name in specs:
            libraries.tune(name, "--workload", flags.workload)
        return {name: libraries.bench(name, "--workload", flags.workload) for name in specs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--preset", default="kivi", help="default: %(default)s")
    parser.add_argument("--bits", type=int, nargs="+", default=[2, 4], help="default: 2 4")
    parser.add_argument("--workload", default="1x32768,32x8192", help="default: %(default)s")
    flags = parser.parse_args()
    if not flags.device.startswith("cuda:") or not torch.cuda.is_available():
        parser.error(f"--device: PyTorch finds no CUDA GPU {flags.device}")

    results = time_kvx(flags)
    torch.cuda.set_device(flags.device)
    rows = []
    for measurements in zip(*results.values(), strict=True):
        batch, context = measurements[0]["batch"], measurements[0]["context"]
        cudnn = cudnn_microseconds(batch, context)
        for name, step in zip(results, measurements, strict=True):
            rows.append(
                [
                    f"{batch}x{context}",
                    f"{name} `{flags.preset}`",
                    f"{step['step_us']:.1f}",
                    f"{step['read_only_us']:.1f}",
                    f"{step['share']:.1%}",
                    f"{cudnn:.1f}",
                    f"{cudnn / step['step_us']:.2f}x",
                    step["tuning"],
                ]
            )
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
        f"cuDNN {torch.backends.cudnn.version()}\n"
    )
    header = ["Workload", "Cache", "Step, us", "Read only, us", "Share", "cuDNN fp16, us"]
    print(markdown_table([*header, "cuDNN / kvx", "Tuning"], rows))


if __name__ == "__main__":
    try:
        main()
    except CommandError as failure:
        sys.exit(f"error: {failure}")
