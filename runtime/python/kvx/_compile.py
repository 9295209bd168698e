"""kvx-gen, behind a cache on disk."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Union

from kvx import _commands, _cuda, _dlpack
from kvx._device import Device
from kvx._errors import CommandError, Error, IncompatibleError, InvalidArgumentError, NotFoundError
from kvx._library import Library
from kvx._paths import COMMANDS

_DeviceName = Union[Device, str, os.PathLike[str]]

_FOLDER_VERSION = "v1"
_NOT_OVERRIDES = (
    *("preset", "output", "emit", "ir", "kernel", "plan", "memory", "json", "list"),
    *("devices", "describe_device"),
)


def compile(
    spec: str | os.PathLike[str],
    *,
    model: Any = None,
    target: str | Iterable[str] | None = None,
    for_device: _DeviceName | Iterable[_DeviceName] | None = None,
    db: str | os.PathLike[str] | None = None,
    schedule: str | Iterable[str] | None = None,
    **overrides: object,
) -> Library:
    """Compiles a spec, or loads what the same inputs compiled to before.

    `spec` is a preset's name, a .mlir file or a spec's text. `model` is a config.json or a GGUF
    file, a folder with a config.json, or a config as a dict or an object of transformers. The
    other arguments are kvx-gen's flags, such as `bits=4` or `q_heads=32`.
    """
    if overrides.get("dtype") is not None:
        overrides["dtype"] = _dlpack.type_name(overrides["dtype"], "dtype")
    targets, devices = _targets_and_devices(target, for_device)
    schedules = [schedule] if isinstance(schedule, str) else list(schedule or [])
    with tempfile.TemporaryDirectory(prefix="kvx-") as name:
        scratch = Path(name)
        arguments = [_spec_argument(spec, scratch)]
        arguments += _commands.flags({"model": _model_file(model, scratch)})
        arguments += _commands.flags(overrides, reserved=_NOT_OVERRIDES)
        resolved = _commands.run("kvx-gen", *arguments, "--emit=spec", scratch=scratch)

        folder = _cache_folder() / _key(resolved, targets, devices, schedules, db)
        if library := _load_if_whole(folder, schedules):
            return library
        with _taking_turns(folder):
            if library := _load_if_whole(folder, schedules):
                return library
            shutil.rmtree(folder, ignore_errors=True)  # what is left of a damaged one
            (scratch / "resolved.mlir").write_text(resolved, encoding="utf-8")
            files = [scratch / f"device.{index}.json" for index in range(len(devices))]
            for file, description in zip(files, devices):
                file.write_text(description, encoding="utf-8")
            kernels = {"target": targets, "for_device": files, "db": db, "schedule": schedules}
            kernels["output"] = folder
            _commands.run("kvx-gen", f"{scratch}/resolved.mlir", *_commands.flags(kernels))
            return _load(folder, _identity(folder / "manifest.json"))


@contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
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
        yield


def best_targets(devices: Iterable[Device]) -> list[str]:
    targets = {device.target for device in devices}
    if "vulkan-matrix" in targets:  # A device may lack it for bf16.
        targets.add("vulkan-packed")
    return sorted(targets)


def _targets_and_devices(
    target: str | Iterable[str] | None, for_device: _DeviceName | Iterable[_DeviceName] | None
) -> tuple[list[str], list[str]]:
    """The devices are Vulkan's, as descriptions. With no targets, kvx-gen goes by them."""
    devices = [for_device] if isinstance(for_device, (Device, str, os.PathLike)) else for_device
    names = {each.id if isinstance(each, Device) else os.fspath(each) for each in devices or []}
    targets = []
    if target is not None:
        targets = sorted(set(target.split(",") if isinstance(target, str) else target))
        if not targets:
            raise InvalidArgumentError("target is empty")
    elif not names and not (targets := _cuda.present_targets()):
        present = list(_vulkan_devices())
        targets, names = best_targets(present) or ["vulkan"], {device.id for device in present}
    described = (_commands.flags({"describe_device": name}) for name in names)
    return targets, sorted({_commands.run("kvx-gen", *flag) for flag in described})


def _vulkan_devices() -> Iterator[Device]:
    for index in itertools.count():
        try:
            yield Device(f"vulkan:{index}")
        except NotFoundError:
            return
        except IncompatibleError:
            continue


def _spec_argument(spec: str | os.PathLike[str], scratch: Path) -> str:
    if isinstance(spec, str) and "{" in spec and not spec.endswith(".mlir"):
        (scratch / "spec").write_text(spec, encoding="utf-8")
        return str(scratch / "spec")
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.endswith(".mlir")):
        return str(Path(spec).absolute())
    if not isinstance(spec, str):
        raise InvalidArgumentError(f"spec is a {type(spec).__name__}, not a preset, a file or text")
    return _commands.flags({"preset": spec})[0]


def _model_file(model: Any, scratch: Path) -> Path | None:
    if model is None:
        return None
    if isinstance(model, (str, os.PathLike)):
        path = Path(model)
        return path / "config.json" if path.is_dir() else path
    config = model.to_dict() if hasattr(model, "to_dict") else model
    if not isinstance(config, Mapping):
        raise InvalidArgumentError(
            f"model is an object of type {type(model).__name__}, not a path or a config"
        )
    (scratch / "config").write_text(json.dumps(dict(config), default=str), encoding="utf-8")
    return scratch / "config"


def _cache_folder() -> Path:
    chosen = os.environ.get("KVX_CACHE_DIR")
    root = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvx")
    return Path(root, _FOLDER_VERSION).expanduser().absolute()


def _key(
    resolved: str,
    targets: list[str],
    devices: list[str],
    schedules: list[str],
    db: str | os.PathLike[str] | None,
) -> str:
    """A hash of all that decides a library's bytes."""
    nvrtc = _cuda.find_nvrtc() if any(name.startswith("sm_") for name in targets) else None
    inputs = [
        resolved,
        targets,
        devices,
        schedules,
        db and _digest_of(Path(db)),
        _digest_of(COMMANDS / "kvx-gen"),
        # Too large to hash. A missing one is kvx-gen's to report.
        Path(nvrtc).stat().st_size if nvrtc and Path(nvrtc).is_file() else nvrtc,
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]


def _identity(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _digest_of(path: Path) -> str:
    try:
        if path.is_file():
            return _digest(path, _identity(path))
    except OSError as error:
        raise InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    raise InvalidArgumentError(f"{path} is not a file")


@functools.lru_cache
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


def _load_if_whole(folder: Path, schedules: list[str]) -> Library | None:
    """Needs no lock, as kvx-gen and kvx-tune replace a folder atomically."""
    try:
        # Tuning puts its winners in the place of forced schedules.
        if (
            schedules
            and not json.loads((folder / "manifest.json").read_bytes())["forced_schedules"]
        ):
            return None
        return _load(folder, _identity(folder / "manifest.json"))
    except (OSError, ValueError, KeyError, Error):
        return None
