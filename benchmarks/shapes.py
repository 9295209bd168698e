#!/usr/bin/env python3
"""Times presets in bf16 on the head shapes of current models, as kvx-gen makes them.

Each step stands beside PyTorch's fastest attention over a bf16 cache, and beside kvx's own `fp8`
preset. kvx's figures are whole steps: attend, store and flush. PyTorch's are attention alone. With
--tune, each library is then tuned and timed again.
"""

import argparse
import itertools
import re
import sys
import tempfile
from pathlib import Path

import torch
from kvx_commands import (
    SHAPES,
    CommandError,
    Heads,
    Libraries,
    add_flags,
    geometry,
    markdown_row,
    markdown_table,
)
from script_flags import Parser, positive, workloads
from torch_attention import fastest_bf16, use_device, versions

BITS = ("2", "4")


def shapes(text: str) -> list[Heads]:
    """Such as 32/8x128,16/2x256."""
    return [Heads(*map(positive, re.split("[/x]", item))) for item in text.split(",")]


def rows_of(libraries: Libraries, heads: Heads, flags: argparse.Namespace) -> list[list[str]]:
    workload = ("--workload", ",".join(f"{batch}x{context}" for batch, context in flags.workload))
    plain = [fastest_bf16(batch, context, heads) for batch, context in flags.workload]
    torch.cuda.empty_cache()
    fp8 = libraries.bench(name_of(heads, "fp8"), *workload)
    rows = []
    for preset, bits in itertools.product(flags.presets, BITS):
        name = name_of(heads, preset + bits)
        steps = libraries.bench(name, *workload)
        libraries.tune(name, *workload)
        tuned = libraries.bench(name, *workload) if flags.tune else None
        for index, step in enumerate(steps):
            time, (baseline, form) = step["step_us"], plain[index]
            rows.append(
                [
                    str(heads),
                    f"{step['batch']}x{step['context']}",
                    preset,
                    bits,
                    f"{time:.1f}",
                    f"{step['share']:.0%}",
                    f"{baseline / time:.2f}x ({form})",
                    f"{fp8[index]['step_us'] / time:.2f}x",
                    *([f"{time / tuned[index]['step_us']:.2f}"] if tuned else []),
                ]
            )
    return rows


def name_of(heads: Heads, cache: str) -> str:
    return "-".join(map(str, (*heads, cache)))


def main() -> None:
    parser = Parser(description=__doc__)
    add_flags(parser)
    parser.add_argument(
        "--shapes", type=shapes, default=",".join(map(str, SHAPES)), help="default: %(default)s"
    )
    parser.add_argument(
        "--workload", type=workloads, default="32x8192,1x32768", help="default: %(default)s"
    )
    parser.add_argument(
        "--presets",
        type=lambda text: text.split(","),
        default="kivi,kvx",
        help="default: %(default)s",
    )
    flags = parser.parse_args()
    use_device(parser, flags.device)

    caches = {"fp8": ["--preset", "fp8"]}
    for preset, bits in itertools.product(flags.presets, BITS):
        caches[preset + bits] = ["--preset", preset, "--bits", bits]
    specs = {
        name_of(heads, cache): [*layout, "--dtype", "bf16", *geometry(*heads)]
        for heads in flags.shapes
        for cache, layout in caches.items()
    }
    print(f"{torch.cuda.get_device_name()}, {versions()}\n")
    header = ["Heads", "Workload", "Preset", "Bits", "Step, us", "Share", "bf16 / kvx", "FP8 / kvx"]
    print(markdown_table(header + ["Default / tuned"] * bool(flags.tune), []))
    with tempfile.TemporaryDirectory() as folder:
        libraries = Libraries(Path(folder), flags)
        for error in libraries.generate(specs).values():
            raise error
        for heads in flags.shapes:
            for row in rows_of(libraries, heads, flags):
                print(markdown_row(row), flush=True)


if __name__ == "__main__":
    try:
        main()
    except CommandError as failure:
        sys.exit(f"error: {failure}")
