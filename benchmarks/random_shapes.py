#!/usr/bin/env python3
"""Looks for a head shape and a batch on which compression makes a decode step slower.

It draws shapes and batches from a seed, and times each preset on each, in bf16 and with no tuning,
beside PyTorch's fastest attention over a bf16 cache. It fails if any step is the slower.
"""

import argparse
import math
import os
import random
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from kvx_commands import (
    CommandError,
    Heads,
    Libraries,
    add_flags,
    geometry,
    markdown_row,
    markdown_table,
)
from script_flags import Parser, positive
from torch_attention import fastest_bf16, use_device, versions

# Those of 2 or 4 bits whose levels are evenly spaced.
PRESETS = {
    "kvx-2": ["--preset", "kvx", "--bits", "2"],
    "kvx-4": ["--preset", "kvx", "--bits", "4"],
    "kivi-2": ["--preset", "kivi", "--bits", "2"],
    "kivi-4": ["--preset", "kivi", "--bits", "4"],
    "minikv": ["--preset", "minikv", "--policy", "none"],
    "q4_0": ["--preset", "q4_0"],
    "q4_1": ["--preset", "q4_1"],
    "exl2-q4": ["--preset", "exl2-q4"],
    "exl3-2": ["--preset", "exl3", "--bits", "2"],
    "exl3-4": ["--preset", "exl3", "--bits", "4"],
}
# kvx-gen uses several cores itself.
CORES_FOR_EACH = 2
SHORT_REPLAYS = ("--steps", 32, "--replays", 3)


class Case(NamedTuple):
    heads: Heads
    batch: int
    context: int


def draw(generator: random.Random) -> Case:
    """From 16,384 tokens in all to 16 times as many."""
    kv_heads = generator.choice((1, 2, 4, 8, 16))
    ratio = generator.choice([r for r in (1, 2, 3, 4, 5, 6, 7, 8, 12, 16) if r * kv_heads <= 128])
    batch = generator.choice((1, 2, 3, 4, 8, 12, 16, 32))
    tokens = 16384 * 2 ** generator.uniform(0, 4)
    heads = Heads(ratio * kv_heads, kv_heads, generator.choice((64, 96, 128, 128, 256)))
    return Case(heads, batch, int(tokens / batch) + 1)


def speed_ups(libraries: Libraries, cases: list[Case], presets: list[str]) -> Iterator[list[float]]:
    def generate(job: tuple[int, str]) -> str:
        index, preset = job
        name = f"{index}-{preset}"
        spec = [*PRESETS[preset], "--dtype", "bf16", *geometry(*cases[index].heads)]
        for error in libraries.generate({name: spec}).values():
            raise error
        return name

    jobs = [(index, preset) for index in range(len(cases)) for preset in presets]
    with ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // CORES_FOR_EACH)) as pool:
        names = pool.map(generate, jobs)
        for heads, batch, context in cases:
            baseline, _ = fastest_bf16(batch, context, heads)
            torch.cuda.empty_cache()
            workload = ("--workload", f"{batch}x{context}")
            steps = [libraries.bench(next(names), *workload, *SHORT_REPLAYS)[0] for _ in presets]
            yield [baseline / step["step_us"] for step in steps]


def main() -> int:
    parser = Parser(description=__doc__)
    add_flags(parser, tunes=False)
    parser.add_argument("--count", type=positive, default=30, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--first", type=positive, default=1, help="the case to start from")
    parser.add_argument("--presets", nargs="+", choices=PRESETS, default=list(PRESETS))
    flags: argparse.Namespace = parser.parse_args()
    if flags.first > flags.count:
        parser.error("--first is past --count")
    use_device(parser, flags.device)
    generator = random.Random(flags.seed)
    cases = [draw(generator) for _ in range(flags.count)][flags.first - 1 :]
    print(f"{torch.cuda.get_device_name()}, {versions()}; bf16 / kvx\n")
    print(markdown_table(["Heads", "Workload", *flags.presets], []))
    worst = math.inf
    with tempfile.TemporaryDirectory() as folder:
        table = speed_ups(Libraries(Path(folder), flags), cases, flags.presets)
        for (heads, batch, context), gains in zip(cases, table, strict=True):
            cells = [str(heads), f"{batch}x{context}", *(f"{gain:.2f}x" for gain in gains)]
            print(markdown_row(cells), flush=True)
            worst = min(worst, *gains)
    return int(worst < 1)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CommandError as failure:
        sys.exit(f"error: {failure}")
