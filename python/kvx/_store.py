"""The compiled libraries that are kept: loading them, repairing them, and keeping their tuning."""

from __future__ import annotations

import functools
import hashlib
import json
import shutil
import warnings
from collections.abc import Collection
from pathlib import Path

from kvx import _commands
from kvx._errors import CommandError, Error, InvalidArgumentError
from kvx._library import Library

_MANIFEST, _SPEC, _TUNING, _JOURNAL = "manifest.json", "spec.mlir", "tuning.json", "tuning.jsonl"


def load(folder: Path) -> Library:
    return _load(folder, _identity(folder / _MANIFEST))


def load_if_whole(folder: Path, has_forced_schedules: bool) -> Library | None:
    """Needs no lock, as kvx-gen and kvx-tune replace a folder atomically."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        # Tuning puts its winners in the place of forced schedules.
        if has_forced_schedules and not manifest["forced_schedules"]:
            return None
        digests = manifest["digests"].items()
        is_whole = all(digest_of(folder / name) == digest for name, digest in digests)
        return load(folder) if is_whole and not _is_damaged_json(folder / _TUNING) else None
    # TypeError and AttributeError are from JSON of another shape.
    except (OSError, ValueError, KeyError, TypeError, AttributeError, Error):
        return None


def clear(folder: Path) -> Path | None:
    """Readies what is left of a library for kvx-gen. Returns its tuning database, which stays."""
    if not folder.exists():
        return None
    tuning = folder / _TUNING
    try:
        shutil.rmtree(folder / "sources", ignore_errors=True)
        for file in (*folder.glob("libkvx_*.so"), folder / _SPEC):
            file.unlink(missing_ok=True)
        # kvx-gen writes only where a manifest says that the folder is its own.
        (folder / _MANIFEST).write_text(json.dumps({"version": 1, "generator": "kvx-gen"}))
        if _is_damaged_json(tuning):
            kept = tuning.replace(folder / "tuning.damaged.json")
            warnings.warn(f"{kept} is set aside; tune the library again", RuntimeWarning, 3)
    except OSError as error:
        raise CommandError(f"cannot write in {folder}: {error.strerror}") from None
    return tuning if tuning.exists() else None


def inherit_tuning(folder: Path, spec: str, targets: Collection[str]) -> None:
    """Starts a new folder with what tuning last found for this spec under another version of kvx.

    A folder's name ends with its compiler. That version's folder stays as it is, since another
    environment may still be using it.
    """
    compiler = folder.name.rpartition("-")[2]

    def time_of_tuning(other: Path) -> float:
        try:
            manifest = json.loads((other / _MANIFEST).read_bytes())
            if set(targets).isdisjoint(manifest["targets"]) or _is_damaged_json(other / _TUNING):
                return 0
            # Versions may print the same spec differently.
            if _commands.run("kvx-gen", str(other / _SPEC), "--emit=spec") != spec:
                return 0
            return (other / _TUNING).stat().st_mtime
        except (OSError, ValueError, KeyError, TypeError, CommandError):
            return 0

    tuned = (journal.parent for journal in folder.parent.glob(f"*/{_JOURNAL}"))
    times = {other: time_of_tuning(other) for other in tuned if not other.name.endswith(compiler)}
    latest = max(filter(times.get, times), key=times.__getitem__, default=None)
    if latest is None:
        return
    try:
        folder.mkdir()
        clear(folder)
        for name in (_JOURNAL, _TUNING):
            shutil.copy2(latest / name, folder / name)
    except OSError as error:
        raise CommandError(f"cannot write in {folder}: {error.strerror}") from None


def digest_of(path: Path) -> str:
    """SHA-256. A file that has not changed is read only once."""
    try:
        if path.is_file():
            return _digest(path, _identity(path))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    raise InvalidArgumentError(f"{path} is not a file")


def _is_damaged_json(path: Path) -> bool:
    try:
        json.loads(path.read_bytes())
    except FileNotFoundError:
        return False
    except ValueError:
        return True
    return False


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@functools.lru_cache(maxsize=1024)
def _digest(path: Path, _identity: object) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


# A device keeps a library's kernels loaded while that lives, which makes the next cache cheap.
@functools.lru_cache(maxsize=16)
def _load(folder: Path, _identity: object) -> Library:
    return Library(folder)
