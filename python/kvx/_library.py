"""Generated libraries."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvx import _abi, _budget, _commands, _dlpack, _store_folder
from kvx._abi import check, runtime
from kvx._device import Device, first_device_for, on_collection
from kvx._errors import IncompatibleError, InvalidArgumentError

_UPGRADE_STEP = "kvx-gen --upgrade"  # the runtime names it for a library of an earlier version


@dataclass(frozen=True)
class LayerInfo:
    """How one layer attends."""

    sliding_window: int | None
    scale: float
    softcap: float | None
    has_sinks: bool


class Library:
    """The kernels of one spec: what `kvx.compile` returns, or a folder that kvx-gen wrote.

    `db` is a tuning database to use in place of the folder's own.
    """

    def __init__(
        self, path: str | os.PathLike[str], db: str | os.PathLike[str] | None = None
    ) -> None:
        self.path = Path(path).absolute()
        self._db = None if db is None else Path(db).absolute()
        self._is_newly_compiled = False  # by this process, so that no driver has its kernels
        self._uses: set[tuple[object, ...]] = set()
        try:
            info = self._load()
        except IncompatibleError as error:
            if _UPGRADE_STEP not in str(error) or not _store_folder.upgrade_if_stored(self.path):
                raise
            info = self._load()
        self.name: str = info.name.decode()
        self.targets: tuple[str, ...] = tuple(info.targets.decode().split(","))
        self.dtype = _dlpack.name_of(info.dtype, "the library")
        self.layers: int = info.layers
        self.q_heads: int = info.q_heads
        self.kv_heads: int = info.kv_heads
        self.key_dim: int = info.key_dim
        self.value_dim: int = info.value_dim
        self.policy: str | None = info.policy.decode() if info.policy else None
        self.signals: tuple[str, ...] = tuple(
            filter(None, (info.signals or b"").decode().split(","))
        )
        self.append_needs_q = bool(info.append_needs_q)
        self.evicts_always = bool(info.evicts_always)
        self.budget: _budget.Budget | None = None  # that every sequence starts with
        if self.policy:
            check(runtime.kvx_library_get_budget(self._handle, budget := _abi.Budget()))
            self.budget = _budget.from_struct(budget)

    def __repr__(self) -> str:
        return f"<kvx.Library {self.name} for {','.join(self.targets)} in {self.path}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, (self.path, self._db)

    def layer(self, index: int) -> LayerInfo:
        info = _abi.LayerInfo()
        check(runtime.kvx_library_get_layer_info(self._handle, _abi.unsigned("layer", index), info))
        return LayerInfo(
            info.sliding_window or None, info.scale, info.softcap or None, bool(info.has_sinks)
        )

    def tune(
        self,
        device: Device | str | None = None,
        *,
        workload: str | Iterable[str] | None = None,
        budget: float | None = None,
        **flags: object,
    ) -> list[dict[str, Any]]:
        """Runs kvx-tune, and returns its trials. Caches created afterwards use the winners.

        `workload` is such as "32x8192", `budget` is in seconds, and `flags` are kvx-tune's others.
        """
        if workload is not None and not isinstance(workload, str):
            workload = ",".join(workload)
        flags.update(device=device, workload=workload, budget=budget)
        folder = self.path if self.path.is_dir() else self.path.parent
        if self._db:
            flags.setdefault("db", self._db)
        arguments = _commands.flags(flags, reserved=("json", "verbose"))
        report = _commands.run("kvx-tune", str(folder), "--json", *arguments)
        self._load()
        self._uses.clear()
        trials: list[dict[str, Any]] = json.loads(report)
        return trials

    def _is_first_use(self, *use: object) -> bool:
        is_first = use not in self._uses
        self._uses.add(use)
        return is_first

    def _first_device(self) -> Device:
        return first_device_for(self._handle)

    def _load(self) -> _abi.LibraryInfo:
        if "\0" in f"{self.path}{self._db}":
            raise InvalidArgumentError("a path holds a null character")
        db = None if self._db is None else bytes(self._db)
        # An earlier handle is kept too, since another thread may be using it.
        self._handle = _abi.create(runtime.kvx_library_load, bytes(self.path), db)
        on_collection(self, runtime.kvx_library_release, self._handle)
        info = _abi.LibraryInfo()
        check(runtime.kvx_library_get_info(self._handle, info))
        if info.warning:
            warnings.warn(os.fsdecode(info.warning), RuntimeWarning, stacklevel=3)
        return info
