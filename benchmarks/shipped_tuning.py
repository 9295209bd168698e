#!/usr/bin/env python3
"""Measures the shipped tuning database again.

It tunes every preset on the standard model, `h2o` on `kivi`, and `kivi` and `kvx` on other head
shapes: the step, the append and, under a policy that reads attention, the score kernel. Several
tuners run at once, so that some compile while one times. Entries are added to --db as they are
found, and those that they supersede are removed. A run cut short loses only the rest, so the order
is: every spec's step on --workload, then its score, its append, and its step on --more-workloads.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kvx_commands import (
    SHAPES,
    CommandError,
    add_search_flags,
    empty_database,
    geometry,
    presets,
    run,
)
from script_flags import Parser

SMALL_HEADS = (14, 2, 64)
KERNELS = ("step", "score", "append")
# Tuners that start together compile together, and leave the GPU idle together.
STAGGER_SECONDS = 2
# With less left, a tuner would only compile.
LEAST_SECONDS = 10


def all_specs() -> dict[str, list[str]]:
    """kvx-gen's flags for each name, the most used first."""
    specs = {}
    for preset, bits in itertools.product(("kvx", "kivi"), ("4", "2")):
        name, layout = f"{preset}-{bits}bit", ["--preset", preset, "--bits", bits]
        specs[name] = [*layout, *geometry()]
        specs[f"{name}-small"] = [*layout, *geometry(*SMALL_HEADS)]
        for heads in SHAPES:
            label = f"{name}-bf16-{heads.q}-{heads.kv}-{heads.dim}"
            specs[label] = [*layout, "--dtype", "bf16", *geometry(*heads)]
    specs["kivi-h2o"] = [*specs["kivi-2bit"], "--policy", "h2o"]
    others = [name for name in presets() if name not in ("kvx", "kivi")]
    return specs | {name: ["--preset", name, *geometry()] for name in others}


class Campaign:
    def __init__(self, folder: Path, flags: argparse.Namespace) -> None:
        self.folder, self.flags = folder, flags
        self.specs = all_specs()
        self.generating = {name: threading.Lock() for name in self.specs}
        self.no_entries = empty_database(folder)
        self.start = time.monotonic()

    def left(self) -> float:
        return float(self.flags.seconds) - (time.monotonic() - self.start)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.start:5.1f} s] {text}\n", end="", flush=True)

    def roles(self, name: str) -> set[str]:
        """Generates the library, unless that is done."""
        manifest = self.folder / name / "manifest.json"
        target = ["--target", self.flags.target] if self.flags.target else []
        with self.generating[name]:
            if not manifest.exists():
                flags = (*self.specs[name], *target, "--db", self.no_entries)
                # As the tuners' own compiles, it must not slow the one that has the device.
                run("nice", "kvx-gen", *flags, "-o", manifest.parent)
        return {kernel["role"] for kernel in json.loads(manifest.read_text())["kernels"]}

    def tune(self, name: str, kernel: str, workloads: str) -> bool:
        """False if it failed, or the time had run out."""
        flags, library = self.flags, self.folder / name
        try:
            if (self.left() > LEAST_SECONDS or library.exists()) and kernel not in self.roles(name):
                return True
            if (budget := self.left()) <= LEAST_SECONDS:
                raise CommandError("no time is left")
            summary = run(
                *("kvx-tune", library, "--device", flags.device, "--kernel", kernel),
                *("--workload", workloads, "--db", flags.db, "--no-emit", "--budget", budget),
                *("--lock", self.folder / "device.lock", *flags.tune_flags),
            )
            run("kvx-tune", "prune", flags.db, library)
        except CommandError as error:
            self.say(f"error: {name}'s {kernel} at {workloads}: {error}")
            return False
        results = summary.splitlines()[1:-1]  # between the device and the file's name
        self.say("\n  ".join((f"{name}'s {kernel}", *results)))
        return True


def main() -> int:
    names = list(all_specs())
    parser = Parser(description=__doc__)
    add_search_flags(parser, seconds=600)
    parser.add_argument("--db", type=Path, required=True, help="the database to add to")
    for flag, default, purpose in (
        ("--workload", "1x32768,32x8192", "for the step, first"),
        ("--prompts", "1x16384,4x1024,32x8192", "for score and append"),
        ("--more-workloads", "1x4096,8x8192,64x1024,1x131072,32x32768", "for the step, last"),
    ):
        parser.add_argument(flag, default=default, help=f"{purpose}; '': none; default: {default}")
    parser.add_argument("--kernel", nargs="+", choices=KERNELS, default=KERNELS)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME")
    jobs = max(1, len(os.sched_getaffinity(0)) // 2)
    parser.add_argument("--jobs", type=int, default=jobs, help="tuners; default: %(default)s")
    flags = parser.parse_args()
    if flags.jobs < 1:
        parser.error("--jobs must be at least 1")

    passes = [("step", flags.workload), ("score", flags.prompts), ("append", flags.prompts)]
    tasks = [
        (name, kernel, workloads)
        for kernel, workloads in (*passes, ("step", flags.more_workloads))
        for name in flags.only
        if kernel in flags.kernel and workloads
    ]
    with tempfile.TemporaryDirectory() as folder:
        campaign = Campaign(Path(folder), flags)
        pool = ThreadPoolExecutor(flags.jobs)
        try:
            outcomes = []
            for index, task in enumerate(tasks):
                time.sleep(STAGGER_SECONDS if 0 < index < flags.jobs else 0)
                outcomes.append(pool.submit(campaign.tune, *task))
            failures = sum(not outcome.result() for outcome in outcomes)
        finally:
            pool.shutdown(cancel_futures=True)
        campaign.say(f"done; searches that failed or had no time: {failures}")
    return int(failures > 0)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CommandError as failure:
        sys.exit(f"error: {failure}")
