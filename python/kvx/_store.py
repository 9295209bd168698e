"""The folders in which compiled libraries are kept, and their repair."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import json
import os
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvx._errors import CommandError, Error, InvalidArgumentError
from kvx._library import Library

_FOLDER_VERSION = "v1"
_MANIFEST, _TUNING = "manifest.json", "tuning.json"


def root() -> Path:
    chosen = os.environ.get("KVX_CACHE_DIR")
    folder = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvx")
    return Path(folder, _FOLDER_VERSION).expanduser().absolute()


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Keeps other threads and processes from compiling the same library meanwhile."""
    # Beside the folder, which is swapped for a new one. The system frees a dead process's lock.
    path = folder.with_name(f".{folder.name}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("a")
    except OSError as error:
        raise CommandError(f"cannot write in {path.parent}: {error.strerror}") from None
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child forked meanwhile has the file open too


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
        for file in (*folder.glob("libkvx_*.so"), folder / "spec.mlir"):
            file.unlink(missing_ok=True)
        # kvx-gen writes only where a manifest says that the folder is its own.
        (folder / _MANIFEST).write_text(json.dumps({"version": 1, "generator": "kvx-gen"}))
        if _is_damaged_json(tuning):
            kept = tuning.replace(folder / "tuning.damaged.json")
            warnings.warn(f"{kept} is set aside; tune the library again", RuntimeWarning, 3)
    except OSError as error:
        raise CommandError(f"cannot write in {folder}: {error.strerror}") from None
    return tuning if tuning.exists() else None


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
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


# A device keeps a library's kernels loaded while that lives, which makes the next cache cheap.
@functools.lru_cache(maxsize=16)
def _load(folder: Path, _identity: object) -> Library:
    return Library(folder)
