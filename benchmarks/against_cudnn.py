#!/usr/bin/env python3
"""Times kvx beside PyTorch's fp16 attention on cuDNN, in one run on one CUDA GPU.

kvx's figure is a whole step: attend, store and flush. cuDNN's is attention alone. Both are
replayed from a CUDA graph that rotates among more copies of the cache than L2 holds.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from kvx_commands import CommandError, Libraries, Measurement, add_flags, markdown_table
from script_flags import Parser
from torch_attention import cudnn_microseconds, use_device, versions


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
    parser = Parser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--preset", default="kivi", help="default: %(default)s")
    parser.add_argument("--bits", type=int, nargs="+", default=[2, 4], help="default: 2 4")
    parser.add_argument(
        "--workload", default="32x32768,32x8192,1x131072,1x32768", help="default: %(default)s"
    )
    flags = parser.parse_args()
    use_device(parser, flags.device)

    results = time_kvx(flags)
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
    print(f"{torch.cuda.get_device_name()}, {versions()}\n")
    header = ["Workload", "Cache", "Step, us", "Read only, us", "Share", "cuDNN fp16, us"]
    print(markdown_table([*header, "cuDNN / kvx", "Tuning"], rows))


if __name__ == "__main__":
    try:
        main()
    except CommandError as failure:
        sys.exit(f"error: {failure}")
