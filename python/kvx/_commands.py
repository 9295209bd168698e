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

from kvx import _hub
from kvx._errors import CommandError, Error, InvalidArgumentError
from kvx._paths import COMMANDS

_NVRTC_FOLDERS_IN_WHEELS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")


def environment() -> dict[str, str]:
    """Lets a command find the NVRTC and the Vulkan loader that this Python has."""
    variables = dict(os.environ)
    folders = [variables.get("KVX_NVRTC_PATH"), *map(str, _nvrtc_folders())]
    variables["KVX_NVRTC_PATH"] = ":".join(filter(None, folders))
    # A conda environment's Python finds its libraries even where nobody has activated it.
    for prefix in filter(None, (variables.get("CONDA_PREFIX"), sys.base_prefix)):
        if os.access(Path(prefix, "lib/libvulkan.so.1"), os.R_OK):
            variables["CONDA_PREFIX"] = prefix
            break
    return variables


def _nvrtc_folders() -> list[Path]:
    toolkits = [os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH"), sys.prefix, "/usr/local/cuda"]
    folders = [Path(site, name) for site in sys.path if site for name in _NVRTC_FOLDERS_IN_WHEELS]
    folders += [Path(each, name) for each in toolkits if each for name in ("lib64", "lib")]
    return [folder.absolute() for folder in folders if os.access(folder, os.R_OK)]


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
            env=environment(),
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


def _become(command: str, arguments: list[str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    os.execve(COMMANDS / command, [command, *arguments], environment())


def _with_models_downloaded(arguments: list[str]) -> list[str]:
    def replaced(before: str, argument: str) -> str:
        flag, equals, value = argument.partition("=")
        if flag == "--model" and equals:
            return f"--model={_hub.config_of(value)}"
        return _hub.config_of(argument) if before == "--model" else argument

    return [replaced(*pair) for pair in zip(["", *arguments], arguments)]


def bench() -> NoReturn:
    _become("kvx-bench", sys.argv[1:])


def check() -> NoReturn:
    _become("kvx-check", sys.argv[1:])


def gen() -> NoReturn:
    try:
        arguments = _with_models_downloaded(sys.argv[1:])
    except Error as error:
        sys.exit(f"kvx-gen: error: {error}")
    _become("kvx-gen", arguments)


def opt() -> NoReturn:
    _become("kvx-opt", sys.argv[1:])


def replay() -> NoReturn:
    _become("kvx-run", sys.argv[1:])


def tune() -> NoReturn:
    _become("kvx-tune", sys.argv[1:])
