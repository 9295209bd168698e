#!/usr/bin/env python3
"""Prints how quickly kvx-tune nears the exhaustive search's best, and how well its entries travel.

Both searches start with no database. A schedule's time is always the exhaustive search's. Each
stage's results are printed and saved when it ends, and the last stage stops in time for --seconds.
"""

import argparse
import json
import shutil
import tempfile
import time
from pathlib import Path

from kvx_commands import (
    CommandError,
    Measurement,
    add_search_flags,
    empty_database,
    geometry,
    markdown_table,
    run,
)
from script_flags import Parser

NEAR = 1.03


def label(search: Measurement) -> str:
    return f"{search['batch']}x{search['context']}"


def times_of(trials: list[Measurement]) -> dict[str, float]:
    return {trial["schedule"]: trial["step_us"] for trial in trials if "step_us" in trial}


def slowdowns(exhaustive: Measurement) -> dict[str, float]:
    times = times_of(exhaustive["trials"])
    return {schedule: each / min(times.values()) for schedule, each in times.items()}


def leaders(search: Measurement) -> list[Measurement]:
    """The trials that took the lead, and last the final one that won."""
    found: list[Measurement] = []
    for trial in search["trials"]:
        if "step_us" in trial and (not found or trial["step_us"] < found[-1]["step_us"]):
            found.append(trial)
    return found + [trial for trial in search["finals"] if trial["schedule"] == search["schedule"]]


def seconds_to_near(search: Measurement, slowdown: dict[str, float]) -> str:
    """From when on the search's leader was near the best."""
    since = None
    for trial in leaders(search):
        near = slowdown.get(trial["schedule"], float("inf")) <= NEAR
        since = (since or trial["seconds"]) if near else None
    return f"{since:.1f} s" if since else "never"


def comparison(results: list[Measurement], everything: list[Measurement]) -> str:
    exhaustive = {label(search): search for search in everything}
    rows = []
    for result in results:
        own = slowdowns(exhaustive[label(result)])
        found = seconds_to_near(result, own) if "trials" in result else result["tuning"]
        schedule = result["schedule"]
        behind = f"{own[schedule] - 1:.1%}" if schedule in own else "not timed"
        rows.append([label(result), f"`{schedule}`", behind, str(len(own)), found])
    header = ["Workload", "Schedule", "Behind the best", "Of schedules", "Within 3% after"]
    return markdown_table(header, rows)


def measure(flags: argparse.Namespace, folder: Path) -> None:
    start = time.monotonic()
    output: Path = flags.output or folder
    output.mkdir(parents=True, exist_ok=True)

    def stage(name: str, command: str, library: Path, *more: object) -> list[Measurement]:
        began = time.monotonic()
        text = run(command, library, "--device", flags.device, "--json", *more)
        (output / f"{name}.json").write_text(text)
        results: list[Measurement] = json.loads(text)
        print(f"{name}: {time.monotonic() - began:.1f} s", flush=True)
        for result in results:
            print(f"  {label(result)}: {result['schedule']}", flush=True)
        return results

    def budget() -> tuple[str, float]:
        if (left := flags.seconds - (time.monotonic() - start)) < 1:
            raise CommandError(f"--seconds: {flags.seconds:g} s is too short for both searches")
        return "--budget", left

    tuned, untouched = folder / "tuned", folder / "untouched"
    target = ["--target", flags.target] if flags.target else []
    spec = ("--preset", flags.preset, *geometry(), *target, "--db", empty_database(folder))
    run("kvx-gen", *spec, "-o", tuned)
    shutil.copytree(tuned, untouched)

    tune_flags = flags.tune_flags
    quick = stage("search", "kvx-tune", tuned, "--workload", flags.workload, *budget(), *tune_flags)
    # Only the choice of schedule is wanted of this.
    briefly = ("--rotate-mb", 0, "--steps", 1, "--replays", 1)
    nearest = stage("nearest", "kvx-bench", tuned, "--workload", flags.untuned, *briefly)
    everything = stage(
        "exhaustive",
        "kvx-tune",
        untouched,
        *("--workload", f"{flags.workload},{flags.untuned}", "--exhaustive", *tune_flags),
        *budget(),
        *("--no-emit", "--db", output / "exhaustive-best.json"),
    )
    print(f"\n{comparison([*quick, *nearest], everything)}\n", flush=True)
    listed = run("kvx-gen", *spec, "--emit", "schedules").split()
    tried = min(len(search["trials"]) for search in everything)
    print(f"On {nearest[0]['device_name']}; {tried} of {len(listed)} schedules were tried in full.")


def main() -> None:
    parser = Parser(description=__doc__)
    add_search_flags(parser, seconds=300)
    parser.add_argument("--preset", default="kivi", help="default: %(default)s")
    parser.add_argument("--workload", default="1x32768,1x131072,8x8192,32x8192", help="to tune")
    parser.add_argument("--untuned", default="4x49152,24x4096", help="to look up")
    parser.add_argument("--output", type=Path, help="a folder for every trial, as JSON")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure(flags, Path(folder))


if __name__ == "__main__":
    try:
        main()
    except CommandError as failure:
        raise SystemExit(f"error: {failure}") from None
