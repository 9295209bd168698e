#!/usr/bin/env python3
"""Tunes specs on the GPUs of a Ray cluster, a workload to a task, and merges the results.

Every node needs kvx's commands on PATH; none needs to share a file system. A task whose worker or
node dies is run again, and each result is in the database as soon as it is known.
"""

import argparse
import json
import math
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import ray

__all__ = ["CommandError", "Job", "Outcome", "tune"]

RETRIES = 3
NO_ENTRIES = '{"version": 1, "entries": []}'


class CommandError(Exception):
    """A command is missing, or failed."""


@dataclass(frozen=True)
class Job:
    label: str
    spec: str  # resolved, so that a node needs none of the files that it came from
    workload: str
    target: str | None = None
    tune_flags: Sequence[str] = field(default_factory=tuple)
    may_skip: bool = False  # if the workload does not fit a node's GPU; otherwise that fails


@dataclass(frozen=True)
class Outcome:
    job: Job
    failed: str | None = None  # why
    skipped: str | None = None

    def __str__(self) -> str:
        result = self.failed or (f"skipped: {self.skipped}" if self.skipped else "tuned")
        return f"{self.job.label} at {self.job.workload}: {result}"


def run(*command: object) -> str:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise CommandError(f"{words[0]} is not on PATH") from None
    if done.returncode:
        raise CommandError(done.stderr.strip().rpartition("\n")[2] or f"{words[0]} died")
    return done.stdout


def default_workloads() -> list[str]:
    return run("kvx-tune", "--default-workloads").split()


def tune_on_node(job: Job, known: str) -> tuple[str, str | None]:
    """Starts from a database's text. Returns one of the job's results alone, and why it skipped."""
    with tempfile.TemporaryDirectory() as folder:
        spec, start, result, library = (
            Path(folder, name) for name in ("spec.mlir", "known.json", "result.json", "library")
        )
        spec.write_text(job.spec)
        start.write_text(known)
        target = ["--target", job.target] if job.target else []
        run("kvx-gen", spec, *target, "--db", start, "-o", library)
        result.write_text(NO_ENTRIES)
        flags = ["--workload", job.workload, "--db", result, "--no-emit", "--json", *job.tune_flags]
        if job.may_skip:
            flags.append("--skip-oversized")
        searches = json.loads(run("kvx-tune", library, *flags))
        return result.read_text(), next((s["skipped"] for s in searches if s["skipped"]), None)


def tune(jobs: Sequence[Job], database: Path, gpus: float = 1) -> Iterator[Outcome]:
    """Yields each job's outcome as it ends. Ray must be initialized."""
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        # A database that cannot be kept should fail now, not after the first job.
        result.write_text(NO_ENTRIES)
        run("kvx-tune", "merge", result, "--output", database)
        known = ray.put(database.read_text())
        task = ray.remote(num_gpus=gpus, max_retries=RETRIES)(tune_on_node)
        running = {task.remote(job, known): job for job in jobs}
        while running:
            (ended,), _ = ray.wait(list(running))
            job = running.pop(ended)
            try:
                entries, skipped = ray.get(ended)
            except ray.exceptions.RayError as error:
                yield Outcome(job, failed=str(getattr(error, "cause", error)))
            else:
                result.write_text(entries)
                run("kvx-tune", "merge", result, "--output", database)
                yield Outcome(job, skipped=skipped)


def gpu_count(text: str) -> float:
    if "," in text:
        raise argparse.ArgumentTypeError(f"'{text}' has a comma; write decimals with a point")
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--spec",
        action="append",
        required=True,
        help="kvx-gen's flags for a cache, as in --spec='--preset kivi --model config.json'; "
        "may be repeated",
    )
    parser.add_argument("--db", type=Path, required=True, help="the database to add to")
    parser.add_argument("--workload", help="default: those of kvx-tune's that fit")
    parser.add_argument("--target", help="as for kvx-gen; default: each node's devices")
    parser.add_argument("--tune-flags", default="", help="as in --tune-flags='--budget 30'")
    parser.add_argument("--address", default="auto", help="of the cluster, as for ray.init")
    parser.add_argument(
        "--gpus", type=gpu_count, default=1, help="for a task; default: %(default)s"
    )
    flags = parser.parse_args()

    try:
        tune_flags = shlex.split(flags.tune_flags)
        specs = {text: run("kvx-gen", *shlex.split(text), "--emit", "spec") for text in flags.spec}
    except ValueError as error:
        parser.error(f"--spec or --tune-flags: {error}")
    named = flags.workload is not None
    jobs = [
        Job(label, spec, workload, flags.target, tune_flags, may_skip=not named)
        for label, spec in specs.items()
        for workload in (dict.fromkeys(flags.workload.split(",")) if named else default_workloads())
    ]
    ray.init(address=flags.address, logging_level="error", log_to_driver=False)
    # Ray would wait for ever.
    if ray.cluster_resources().get("GPU", 0) < flags.gpus:
        parser.error(f"--gpus: the cluster has fewer than {flags.gpus:g}")

    failed = False
    for outcome in tune(jobs, flags.db, flags.gpus):
        print(outcome, flush=True)
        failed |= outcome.failed is not None
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (CommandError, ConnectionError) as failure:
        sys.exit(f"error: {failure}")
