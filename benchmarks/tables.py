#!/usr/bin/env python3
"""Prints Markdown tables: every preset's time, bytes and share, and what serving costs.

A row that fails is reported on standard error; the others are still measured.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kvx_commands import CommandError, Libraries, Measurement, add_flags, markdown_table, presets
from script_flags import Parser

SERVING = "kivi-4bit"
VARIANTS = {
    SERVING: ["--preset", "kivi", "--bits", "4"],
    "kivi-8bit": ["--preset", "kivi", "--bits", "8"],
    "kivi-3bit": ["--preset", "kivi", "--bits", "3"],
    "kivi-bf16": ["--preset", "kivi", "--dtype", "bf16"],
    "kivi-4bit-bf16": ["--preset", "kivi", "--bits", "4", "--dtype", "bf16"],
}


def all_specs() -> dict[str, list[str]]:
    specs = {name: ["--preset", name, "--policy", "none"] for name in presets()}
    return dict(sorted((specs | VARIANTS).items()))


class Tables:
    def __init__(self, libraries: Libraries, workload: str) -> None:
        self.libraries = libraries
        self.workload = ["--workload", workload]
        self.steps: dict[str, Measurement] = {}
        self.failed = False

    def measure(self, name: str, *flags: object) -> Measurement:
        return self.libraries.bench(name, *self.workload, *flags)[0]

    def preset_row(self, name: str) -> list[str]:
        self.libraries.tune(name, *self.workload)
        step = self.steps[name] = self.measure(name)
        return [
            f"{step['step_us']:.1f}",
            f"{step['bytes'] / 1e6:.1f}",
            f"{step['read_only_us']:.1f}",
            f"{step['share']:.1%}",
            f"`{step['schedule']}` ({step['tuning']})",
        ]

    def ragged_row(self) -> list[str]:
        return ratio(self.measure(SERVING, "--ragged")["step_us"], self.steps[SERVING]["step_us"])

    def append_row(self) -> list[str]:
        prompts = self.measure(SERVING, "--append")
        return ratio(prompts["append_us"], prompts["copy_us"])

    def report(self, label: str, error: CommandError) -> None:
        print(f"error: {label}: {error}", file=sys.stderr)
        self.failed = True

    def print_table(self, header: list[str], rows: dict[str, Callable[[], list[str]]]) -> None:
        """Prints each row as it comes, so that a run that is cut short keeps what it measured."""
        print(markdown_table(header, []))
        for label, measure in rows.items():
            try:
                print(f"| {label} | {' | '.join(measure())} |", flush=True)
            except CommandError as error:
                self.report(label, error)
        print()


def ratio(microseconds: float, baseline: float) -> list[str]:
    return [f"{microseconds:.1f}", f"{baseline:.1f}", f"{microseconds / baseline:.2f}x"]


def main() -> int:
    parser = Parser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--workload", default="32x8192", help="one; default: %(default)s")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="measure just these rows")
    flags = parser.parse_args()

    specs = all_specs()
    if unknown := set(flags.only or []) - specs.keys():
        parser.error(f"--only: no row {', '.join(sorted(unknown))}; there are {', '.join(specs)}")
    if "," in flags.workload:
        parser.error("--workload: give one workload")
    specs = {name: specs[name] for name in flags.only or specs}

    with tempfile.TemporaryDirectory() as folder:
        tables = Tables(Libraries(Path(folder), flags), flags.workload)
        for name, error in tables.libraries.generate(specs).items():
            tables.report(name, error)
            del specs[name]
        tables.print_table(
            ["Preset", "Step, us", "MB read", "Read only, us", "Share", "Schedule"],
            {f"`{name}`": partial(tables.preset_row, name) for name in specs},
        )
        if SERVING in tables.steps:
            tables.print_table(
                [f"`{SERVING}`", "Time, us", "Baseline, us", "Ratio"],
                {
                    "Lengths that differ a hundredfold, against even ones": tables.ragged_row,
                    "Storing the prompts, against copying them in fp16": tables.append_row,
                },
            )
    for device in {step["device_name"] for step in tables.steps.values()}:
        print(f"Measured at {flags.workload} on {device}.")
    return int(tables.failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CommandError as failure:
        sys.exit(f"error: {failure}")
