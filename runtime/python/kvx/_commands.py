"""Runs the bundled commands, for the package and as the wheel's entry points."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NoReturn

from kvx._cuda import find_nvrtc
from kvx._errors import CommandError, InvalidArgumentError
from kvx._paths import COMMANDS


def environment(command: str, *arguments: str) -> dict[str, str]:
    """Lets a command find the NVRTC and the Vulkan loader that this Python has."""
    variables = dict(os.environ)
    if nvrtc := find_nvrtc():
        variables["KVX_NVRTC"] = nvrtc
    conda_libraries = Path(sys.prefix, "lib")
    # kvx-gen would hand these libraries on to the system's C compiler.
    compiles = command == "kvx-gen" and not any(a.startswith("--describe") for a in arguments)
    if not compiles and (conda_libraries / "libvulkan.so.1").exists():
        path = [variables.get("LD_LIBRARY_PATH"), str(conda_libraries)]
        variables["LD_LIBRARY_PATH"] = ":".join(filter(None, path))
    return variables


def flags(options: Mapping[str, object], reserved: Collection[str] = ()) -> list[str]:
    """Keyword arguments as flags. None is left out, and a list repeats its flag."""
    arguments = []
    for name, given in options.items():
        if not name.isidentifier() or name in (*reserved, "help", "version"):
            raise InvalidArgumentError(f"'{name}' is not an option here")
        for value in given if isinstance(given, (list, tuple)) else [given]:
            if value is None:
                continue
            text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
            if not text or "\0" in text:
                raise InvalidArgumentError(f"{name} is {text!r}")
            arguments.append(f"--{name.replace('_', '-')}={text}")
    return arguments


def run(command: str, *arguments: str, scratch: Path | None = None) -> str:
    """Returns what a command prints. Its messages name the files in `scratch` without that."""
    try:
        done = subprocess.run(
            [COMMANDS / command, *arguments],
            env=environment(command, *arguments),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            check=False,
        )
    except OSError as error:
        raise CommandError(f"cannot run {command}: {error}") from None
    messages = done.stderr.strip()
    if scratch:
        messages = messages.replace(f"{scratch}/", "")
    if done.returncode < 0:
        raise CommandError(f"{command} died: {signal.strsignal(-done.returncode)}\n{messages}")
    if done.returncode:
        raise CommandError(messages.rpartition(f"{command}: error: ")[2])
    for line in messages.splitlines():
        if line.startswith(f"{command}: warning: "):
            warnings.warn(line, RuntimeWarning, stacklevel=2)
    return done.stdout


def _become(command: str) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.execve(COMMANDS / command, [command, *sys.argv[1:]], environment(command, *sys.argv[1:]))


def bench() -> NoReturn:
    _become("kvx-bench")


def gen() -> NoReturn:
    _become("kvx-gen")


def opt() -> NoReturn:
    _become("kvx-opt")


def replay() -> NoReturn:
    _become("kvx-run")


def tune() -> NoReturn:
    _become("kvx-tune")
