"""kvx-gen, behind a cache on disk."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Union

from kvx import _commands, _dlpack, _hub, _overrides, _progress, _store, _store_folder
from kvx._device import Device
from kvx._errors import InvalidArgumentError
from kvx._library import Library
from kvx._paths import COMMANDS

_DeviceName = Union[Device, str, os.PathLike[str]]


class _Machine(NamedTuple):
    """What a library is compiled for, and with."""

    targets: list[str]
    devices: list[str]  # Vulkan's, as descriptions
    nvrtc: tuple[str, int] | None  # its version and its size, as it is too large to hash


def compile(
    spec: str | os.PathLike[str],
    *,
    model: Any = None,
    target: str | Iterable[str] | None = None,
    for_device: _DeviceName | Iterable[_DeviceName] | None = None,
    db: str | os.PathLike[str] | None = None,
    schedule: str | Iterable[str] | None = None,
    paged: bool = False,
    **overrides: object,
) -> Library:
    """Compiles a spec, or loads what the same inputs compiled to before.

    `spec` is a preset's name, a .mlir file or a spec's text. `model` is a config.json or a GGUF
    file, a folder with a config.json, a name on Hugging Face's hub, or a config as a dict or an
    object of transformers. The other arguments are kvx-gen's flags, such as `bits=4`.

    Only kvx-gen looks at the devices, so the caller opens no driver and may still fork.
    """
    if overrides.get("dtype") is not None:
        overrides["dtype"] = _dlpack.type_name(overrides["dtype"], "dtype")
    amendments = _overrides.as_flags(overrides)
    machine = _machine_for(target, for_device)
    schedules = [schedule] if isinstance(schedule, str) else list(schedule or [])
    with tempfile.TemporaryDirectory(prefix="kvx-") as name:
        scratch = Path(name)
        arguments = [_spec_argument(spec, scratch)]
        arguments += _commands.flags({"model": _model_file(model, scratch)})
        arguments += ["--paged"] if paged else []
        resolved = _commands.run("kvx-gen", *arguments, *amendments, "--emit=spec", scratch=scratch)

        folder = _store_folder.root() / _key([resolved, machine, schedules, bool(paged)], db)
        if library := _store.load_if_whole(folder, bool(schedules)):
            return library
        with _store_folder.taking_turns(folder):
            if library := _store.load_if_whole(folder, bool(schedules)):
                return library
            cache_name = re.findall(r'^kvx\.cache @"?([\w-]+)', resolved, re.MULTILINE)[0]
            _progress.say(f"compiling {cache_name} for {', '.join(machine.targets)}")
            (scratch / "resolved.mlir").write_text(resolved, encoding="utf-8")
            files = [scratch / f"device.{index}.json" for index in range(len(machine.devices))]
            for file, description in zip(files, machine.devices):
                file.write_text(description, encoding="utf-8")
            kernels = {"target": machine.targets, "for_device": files, "schedule": schedules}
            is_new = not folder.exists()
            if is_new:
                _store.inherit_tuning(folder, resolved, machine.targets)
            tuned = _store.clear(folder)
            # A `db` wins over inherited entries, but not over what was tuned after it was given.
            databases = db and [db, None if is_new else tuned]
            flags = _commands.flags({**kernels, "db": databases, "output": folder})
            _commands.run("kvx-gen", f"{scratch}/resolved.mlir", *flags, *["--paged"] * paged)
            library = _store.load(folder)
            library._is_newly_compiled = True
            return library


def best_targets(devices: Iterable[Device]) -> list[str]:
    return _with_bf16_path({device.target for device in devices})


def _with_bf16_path(targets: set[str]) -> list[str]:
    """A device may lack the matrix path for bf16."""
    return sorted(targets | {"vulkan-packed"} if "vulkan-matrix" in targets else targets)


def _machine_for(
    target: str | Iterable[str] | None, for_device: _DeviceName | Iterable[_DeviceName] | None
) -> _Machine:
    devices = [for_device] if isinstance(for_device, (Device, str, os.PathLike)) else for_device
    names = {each.id if isinstance(each, Device) else os.fspath(each) for each in devices or []}
    asked = sorted(set(target.split(",") if isinstance(target, str) else target or []))
    if target is not None and not asked:
        raise InvalidArgumentError("target is empty")
    flags = _commands.flags({"target": asked, "for_device": sorted(names)})
    # A description's file may have changed since the last call.
    ask = _ask_kvx_gen.__wrapped__ if names else _ask_kvx_gen
    found = ask(tuple(flags), frozenset(_commands.environment().items()))

    targets = list(dict.fromkeys(found["targets"]))
    if not flags:
        targets = _with_bf16_path(set(targets)) or ["vulkan"]
    nvrtc = found["nvrtc"] and (
        found["nvrtc"]["version"],
        Path(found["nvrtc"]["file"]).stat().st_size,
    )
    return _Machine(targets, sorted({json.dumps(each) for each in found["devices"]}), nvrtc)


# Starting a driver can take a second.
@functools.lru_cache(maxsize=16)
def _ask_kvx_gen(flags: tuple[str, ...], _environment: object) -> Any:
    return json.loads(_commands.run("kvx-gen", "--print-targets", *flags))


def names_a_file(spec: object) -> bool:
    return isinstance(spec, os.PathLike) or (isinstance(spec, str) and spec.endswith(".mlir"))


def _spec_argument(spec: str | os.PathLike[str], scratch: Path) -> str:
    if isinstance(spec, str) and "{" in spec and not spec.endswith(".mlir"):
        (scratch / "spec").write_text(spec, encoding="utf-8")
        return str(scratch / "spec")
    if names_a_file(spec):
        return str(Path(spec).absolute())
    if not isinstance(spec, str):
        raise InvalidArgumentError(f"spec is a {type(spec).__name__}, not a preset, a file or text")
    return _commands.flags({"preset": spec})[0]


def _model_file(model: Any, scratch: Path) -> Path | None:
    if model is None:
        return None
    if isinstance(model, (str, os.PathLike)):
        path = Path(_hub.config_of(model) if isinstance(model, str) else model)
        return path / "config.json" if path.is_dir() else path
    config = model.to_dict() if hasattr(model, "to_dict") else model
    if not isinstance(config, Mapping):
        raise InvalidArgumentError(
            f"model is an object of type {type(model).__name__}, not a path or a config"
        )
    (scratch / "config").write_text(json.dumps(dict(config), default=str), encoding="utf-8")
    return scratch / "config"


def _key(inputs: list[object], db: str | os.PathLike[str] | None) -> str:
    """Hashes of all that decides a library's bytes: the inputs, and then the compiler."""
    compiler = _store.digest_of(COMMANDS / "kvx-gen")
    inputs = [*inputs, db and _store.digest_of(Path(db))]
    return f"{hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:32]}-{compiler[:16]}"
