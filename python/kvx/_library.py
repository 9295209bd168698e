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
    q_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    chunk: int | None  # a token sees only those of its own chunk of this many
    query_dim: int  # key_dim; under latent attention, value_dim and then key_dim
    exact_first: int = 0  # the first tokens, which stay in 16 bits


@dataclass(frozen=True)
class PagedLayout:
    """kvx_paged_layout: what one KV head of a layer needs of an engine's pool."""

    layer_class: int
    unit_tokens: int
    unit_bytes: int
    tail_tokens: int
    tail_row_bytes: int
    tail_slides: bool


def _described(info: _abi.LayerInfo) -> LayerInfo:
    return LayerInfo(
        info.sliding_window or None,
        info.scale,
        info.softcap or None,
        bool(info.has_sinks),
        info.q_heads,
        info.kv_heads,
        info.key_dim,
        info.value_dim,
        info.chunk or None,
        info.query_dim,
        info.exact_first,
    )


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
        self._cached = {
            index: layer
            for index in range(self.layers)
            if (layer := _described(self._layer_info(index))).kv_heads
        }
        self.cached_layers = tuple(self._cached)  # those with a KV cache of their own
        # These five are of the first such layer.
        self.q_heads: int = info.q_heads
        self.kv_heads: int = info.kv_heads
        self.key_dim: int = info.key_dim
        self.value_dim: int = info.value_dim
        self.query_dim: int = info.query_dim
        self.policy: str | None = info.policy.decode() if info.policy else None
        self.signals: tuple[str, ...] = tuple(
            filter(None, (info.signals or b"").decode().split(","))
        )
        self.append_needs_q = bool(info.append_needs_q)
        self.evicts_always = bool(info.evicts_always)
        self.keeps_one_set = bool(info.keeps_one_set)  # for all layers
        self.paged = bool(info.paged)
        self.budget: _budget.Budget | None = None  # that every sequence starts with
        if self.policy:
            check(runtime.kvx_library_get_budget(self._handle, budget := _abi.Budget()))
            self.budget = _budget.from_struct(budget)

    def __repr__(self) -> str:
        return f"<kvx.Library {self.name} for {','.join(self.targets)} in {self.path}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Library, (self.path, self._db)

    def layer(self, index: int) -> LayerInfo:
        if (number := _abi.unsigned("layer", index)) not in self._cached:
            self._layer_info(number)  # which refuses a number past the last
            raise InvalidArgumentError(f"layer {number} has no KV cache")
        return self._cached[number]

    def paged_layout(self, layer: int = 0) -> PagedLayout:
        found = _abi.PagedLayout()
        check(runtime.kvx_paged_get_layout(self._handle, _abi.unsigned("layer", layer), found))
        return PagedLayout(
            found.layer_class,
            found.unit_tokens,
            found.unit_bytes,
            found.tail_tokens,
            found.tail_row_bytes,
            bool(found.tail_slides),
        )

    def quantized_tokens(self, layer: int, length: Any) -> list[Any]:
        """How many keys, and how many values, of `length` tokens have left the residual buffer.

        No token may have been evicted. `length` is a number, or an array of them.
        """
        self.layer(layer)
        info = self._layer_info(layer)
        rules = zip(info.kept_tokens, info.flush_tokens)
        return [(length - kept) * (length > kept) // unit * unit for kept, unit in rules]

    def _layer_info(self, index: int) -> _abi.LayerInfo:
        info = _abi.LayerInfo()
        check(runtime.kvx_library_get_layer_info(self._handle, _abi.unsigned("layer", index), info))
        return info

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
        if self._db:
            flags.setdefault("db", self._db)
        arguments = _commands.flags(flags, reserved=("json", "verbose"))
        report = _commands.run("kvx-tune", str(self._folder), "--json", *arguments)
        self._load()
        self._uses.clear()
        trials: list[dict[str, Any]] = json.loads(report)
        return trials

    @property
    def _folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent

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
