"""Where compiled libraries are kept, and changing one of them in place."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvx import _commands, _progress
from kvx._errors import CommandError

_FOLDER_VERSION = "v1"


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


def upgrade_if_stored(path: Path) -> bool:
    """Builds a library again if it is in the store. Any other folder is its owner's to change."""
    folder = (path if path.is_dir() else path.parent).resolve()
    if folder.parent != root().resolve():
        return False
    _progress.say(f"upgrading {folder}")
    _commands.run("kvx-gen", f"--upgrade={folder}")  # which replaces the folder atomically
    return True
