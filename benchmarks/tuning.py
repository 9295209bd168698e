#!/usr/bin/env python3
"""Prints how quickly kvx-tune nears the exhaustive search's best, and how well its entries travel.

Both searches start with no database. A schedule's time is always the exhaustive search's.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from kvx_commands import CommandError, Libraries, Measurement, add_flags, markdown_table

NEAR = 1.03


def label(search: Measurement) -> str:
    return f"{search['batch']}x{search['context']}"


def slowdowns(exhaustive: Measurement) -> dict[str, float]:
    times = {t["schedule"]: t["step_us"] for t in exhaustive["trials"] if "step_us" in t}
    return {schedule: each / min(times.values()) for schedule, each in times.items()}


def seconds_to_near(search: Measurement, slowdown: dict[str, float]) -> str:
    """From when on the search's leader was near the best."""
    since, fastest = None, float("inf")
    for stage in ("trials", "finals"):
        for trial in search[stage]:
            leads = trial.get("step_us", fastest) < fastest
            if leads if stage == "trials" else trial["schedule"] == search["schedule"]:
                fastest = trial["step_us"]
                since = (since or trial["seconds"]) if slowdown[trial["schedule"]] <= NEAR else None
    return f"{since:.1f} s" if since else "never"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--preset", default="kivi", help="default: %(default)s")
    parser.add_argument("--workload", default="1x32768,1x131072,8x8192,32x8192", help="to tune")
    parser.add_argument("--untuned", default="4x49152,24x4096", help="to look up")
    flags = parser.parse_args()
    if flags.db or flags.tune:
        parser.error("--db and --tune would change what is measured")

    with tempfile.TemporaryDirectory() as folder:
        flags.db = Path(folder, "empty.json")  # in place of the shipped ones
        flags.db.write_text('{"version": 1, "entries": []}')
        libraries = Libraries(Path(folder), flags)
        specs = {name: ["--preset", flags.preset] for name in ("quick", "exhaustive")}
        for error in libraries.generate(specs).values():
            raise error

        def tune(name: str, *more: object) -> list[Measurement]:
            text = libraries.on_device("kvx-tune", name, "--json", "--workload", *more)
            return list(json.loads(text))

        start = time.monotonic()
        quick = tune("quick", flags.workload)
        seconds = time.monotonic() - start
        # Only the choice of schedule is wanted of this.
        nearest = libraries.bench("quick", "--workload", flags.untuned, "--rotate-mb", 0)
        everything = tune("exhaustive", f"{flags.workload},{flags.untuned}", "--exhaustive")

    slowdown = {label(search): slowdowns(search) for search in everything}
    rows = []
    for result in (*quick, *nearest):
        own = slowdown[label(result)]
        found = seconds_to_near(result, own) if "trials" in result else result["tuning"]
        behind = own[result["schedule"]] - 1
        rows.append([label(result), f"`{result['schedule']}`", f"{behind:.1%}", found])
    print(markdown_table(["Workload", "Schedule", "Behind the best", "Within 3% after"], rows))
    print(f"\nThe whole search took {seconds:.1f} s on {nearest[0]['device_name']}.")


if __name__ == "__main__":
    try:
        main()
    except CommandError as failure:
        sys.exit(f"error: {failure}")
