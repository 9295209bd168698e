"""Runs kvx's commands from PATH, on the standard model: 32 query heads, 8 KV heads of 128."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

Q_HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128

Measurement = dict[str, Any]


class Heads(NamedTuple):
    q: int
    kv: int
    dim: int

    def __str__(self) -> str:
        return f"{self.q}/{self.kv}x{self.dim}"


# Of current models.
SHAPES = [
    Heads(32, 8, 128),
    Heads(64, 8, 128),
    Heads(28, 4, 128),
    Heads(64, 4, 128),
    Heads(32, 32, 128),
    Heads(64, 8, 64),
    Heads(16, 2, 256),
    Heads(24, 4, 256),
]


class CommandError(Exception):
    """A command is missing, or failed."""


def run(*command: object) -> str:
    arguments = [str(part) for part in command]
    try:
        done = subprocess.run(arguments, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise CommandError(f"{arguments[0]} is not on PATH") from None
    if done.returncode:
        raise CommandError(f"{shlex.join(arguments)}: {done.stderr.strip() or done.returncode}")
    return done.stdout


def presets() -> list[str]:
    listed = (line.split() for line in run("kvx-gen", "--list").splitlines())
    return [name for name, kind, *_ in listed if kind == "preset"]


def status(text: str) -> None:
    if sys.stderr.isatty():
        print(text, file=sys.stderr)


def geometry(q_heads: int = Q_HEADS, kv_heads: int = KV_HEADS, dim: int = HEAD_DIM) -> list[str]:
    return f"--q-heads {q_heads} --kv-heads {kv_heads} --head-dim {dim}".split()


def empty_database(folder: Path) -> Path:
    """For kvx-gen's --db, in place of the shipped ones."""
    path = folder / "empty.json"
    path.write_text('{"version": 1, "entries": []}')
    return path


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda:0", help="default: %(default)s")
    parser.add_argument("--target", help="as for kvx-gen; default: the devices present")


def add_search_flags(parser: argparse.ArgumentParser, seconds: float) -> None:
    add_device_flags(parser)
    parser.add_argument("--seconds", type=float, default=seconds, help="default: %(default)s")
    parser.add_argument(
        "--tune-flags", type=shlex.split, default="", help="as in --tune-flags='--replays 5'"
    )


def add_flags(parser: argparse.ArgumentParser, *, tunes: bool = True) -> None:
    add_device_flags(parser)
    if tunes:
        parser.add_argument(
            "--tune", type=float, metavar="SECONDS", help="budget for each tuning run"
        )
    parser.add_argument("--db", type=Path, help="tuning database to compile in, and to add to")


class Libraries:
    """Libraries in one folder, generated, tuned and timed as the flags say."""

    def __init__(self, folder: Path, flags: argparse.Namespace) -> None:
        self.folder = folder
        self.flags = flags

    def generate(self, specs: Mapping[str, Sequence[str]]) -> dict[str, CommandError]:
        """Takes kvx-gen's flags for each name. Returns the errors of those that failed."""
        shared: list[object] = []
        if self.flags.target:
            shared += ["--target", self.flags.target]
        if self.flags.db and self.flags.db.exists():
            shared += ["--db", self.flags.db]
        status(f"generating {len(specs)} libraries")

        def write(name: str) -> None:
            heads = [] if "--q-heads" in specs[name] else geometry()
            run("kvx-gen", *specs[name], *heads, *shared, "-o", self.folder / name)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = {name: pool.submit(write, name) for name in specs}
        errors = {name: job.exception() for name, job in jobs.items()}
        return {name: CommandError(error) for name, error in errors.items() if error}

    def tune(self, name: str, *flags: object) -> None:
        """Does nothing without --tune."""
        if self.flags.tune:
            database = ["--db", self.flags.db] if self.flags.db else []
            self.on_device("kvx-tune", name, "--budget", self.flags.tune, *database, *flags)

    def bench(self, name: str, *flags: object) -> list[Measurement]:
        rows: list[Measurement] = json.loads(self.on_device("kvx-bench", name, "--json", *flags))
        return rows

    def on_device(self, command: str, name: str, *flags: object) -> str:
        status(" ".join(map(str, (command, name, *flags))))
        return run(command, self.folder / name, "--device", self.flags.device, *flags)


def markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [markdown_row(row) for row in (header, *rows)]
    lines.insert(1, "|" + "---|" * len(header))
    return "\n".join(lines)
