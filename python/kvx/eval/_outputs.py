"""The five files of a run."""

from __future__ import annotations

import csv
import dataclasses
import io
import json
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvx
from kvx.eval import _dashboard, _reports
from kvx.eval._records import COLUMNS, Run

LOG_VERSION = 1


@dataclass(frozen=True)
class Paths:
    metrics: Path
    log: Path
    bottlenecks: Path
    failures: Path
    dashboard: Path

    @classmethod
    def under(cls, folder: Path) -> Paths:
        names = ("metrics.csv", "log.json", "bottlenecks.md", "failures.md", "dashboard.html")
        return cls(*(folder / name for name in names))


def write(run: Run, paths: Paths) -> None:
    """Replaces each file in one step. Call it after every row, so that a stopped run keeps them."""
    for path in dataclasses.astuple(paths):
        require_writable(path)
    replace(paths.metrics, _metrics(run))
    replace(paths.log, _log(run))
    replace(paths.bottlenecks, _reports.bottlenecks(run))
    replace(paths.failures, _reports.failures(run))
    replace(paths.dashboard, _dashboard.page(run))


def require_writable(path: Path) -> None:
    """For a file that is written only after long work, or together with others."""
    with _writing(path):
        if path.exists() and not path.is_file():  # a device or a pipe would be replaced
            raise kvx.InvalidArgumentError(f"cannot write {path}: it is not a regular file")
        tempfile.TemporaryFile(dir=path.parent).close()


def replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with _writing(path):
        try:
            partial.write_bytes(text.encode(errors="backslashreplace"))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise kvx.InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None


def _metrics(run: Run) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    writer.writerows([_cell(getattr(row, name)) for name in COLUMNS] for row in run.rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A spreadsheet would take such text for a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return value


def _log(run: Run) -> str:
    log = {"version": LOG_VERSION, "kvx": kvx.__version__, **dataclasses.asdict(run)}
    return json.dumps(_plain(log), default=str, allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    """With names for the fields of tuples, and null for the numbers that JSON lacks."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
