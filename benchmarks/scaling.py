#!/usr/bin/env python3
"""Prints how a step's time, a cache's memory and the host's work grow with context and batch."""

import sys
import tempfile
from pathlib import Path

from kvx_commands import CommandError, Libraries, add_flags, markdown_table
from script_flags import Parser

CONTEXTS = ",".join(f"1x{1024 * 4**power}" for power in range(6))
BATCHES = ",".join(f"{4**power}x4096" for power in range(1, 6))
HEADER = [
    *("Workload", "Step, us", "Read only, us", "Share"),
    *("In use, MB", "Reserved, MB", "Host's plan, us", "Host's step, us"),
]


def main() -> None:
    parser = Parser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--preset", default="kivi", help="default: %(default)s")
    parser.add_argument("--workload", default=f"{CONTEXTS},{BATCHES}", help="default: %(default)s")
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        libraries = Libraries(Path(folder), flags)
        for error in libraries.generate({"cache": ["--preset", flags.preset]}).values():
            raise error
        workloads = ("--workload", flags.workload)
        libraries.tune("cache", *workloads)
        steps = libraries.bench("cache", *workloads, "--replays", 3)
        hosts = libraries.bench("cache", *workloads, "--host")
    rows = [
        [
            f"{step['batch']}x{step['context']}",
            *(f"{step[key]:.1f}" for key in ("step_us", "read_only_us")),
            f"{step['share']:.1%}",
            *(f"{host[key] / 1e6:.1f}" for key in ("used_bytes", "reserved_bytes")),
            *(f"{host[key]:.1f}" for key in ("plan_host_us", "step_host_us")),
        ]
        for step, host in zip(steps, hosts, strict=True)
    ]
    print(f"{markdown_table(HEADER, rows)}\n\nMeasured on {steps[0]['device_name']}.")


if __name__ == "__main__":
    try:
        main()
    except CommandError as failure:
        sys.exit(f"error: {failure}")
