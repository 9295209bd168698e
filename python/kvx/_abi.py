"""kvx.h and kvx_paged.h for ctypes, which ties the package to no version of Python."""

from __future__ import annotations

import ctypes
import operator
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar, SupportsIndex

from kvx import _errors
from kvx._dlpack import DataType, Place
from kvx._paths import RUNTIME

NO_DROP = 2**32 - 1
TUNINGS = ("default", "nearest", "exact", "forced")
_ERRORS = {
    1: _errors.InvalidArgumentError,
    2: _errors.NotFoundError,
    3: _errors.IncompatibleError,
    4: _errors.OutOfMemoryError,
    5: _errors.InvalidStateError,
    6: _errors.DeviceError,
    7: _errors.InternalError,
}


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Sized(ctypes.Structure):
    _fields_ = _fields(c_size_t, "struct_size")

    def __init__(self, **fields: Any) -> None:
        super().__init__(ctypes.sizeof(self), **fields)


class LibraryInfo(_Sized):
    _fields_: ClassVar = [
        *_fields(c_char_p, "name targets warning"),
        ("dtype", DataType),
        *_fields(c_uint32, "layers q_heads kv_heads key_dim value_dim query_dim"),
        *_fields(c_char_p, "policy signals"),
        *_fields(c_uint32, "append_needs_q evicts_always paged keeps_one_set"),
    ]


class LayerInfo(_Sized):
    _fields_: ClassVar = [
        *_fields(c_uint32, "sliding_window has_sinks"),
        *_fields(c_float, "scale softcap"),
        *_fields(c_uint32 * 2, "kept_tokens flush_tokens"),
        *_fields(c_uint32, "q_heads kv_heads key_dim value_dim chunk query_dim"),
        *_fields(c_uint32, "exact_first reserved"),
    ]


class DeviceInfo(_Sized):
    _fields_: ClassVar = [
        *_fields(c_char_p, "id name target"),
        ("tensors", Place),
        *_fields(c_uint32, "is_cpu reserved"),
    ]


Allocate = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t)
Free = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_size_t)


class Allocator(_Sized):
    _fields_: ClassVar = [("user", c_void_p), ("allocate", Allocate), ("free", Free)]


class CacheOptions(_Sized):
    _fields_: ClassVar = [
        *_fields(c_uint32, "first_layer layer_count kv_heads max_drop"),
        *_fields(c_uint64, "max_bytes slab_bytes"),
        ("allocator", POINTER(Allocator)),
        ("schedule", c_char_p),
        *_fields(c_uint32, "blocks splits"),
    ]


class Budget(_Sized):
    _fields_: ClassVar = [
        *_fields(ctypes.c_double, "heavy_ratio recent_ratio"),
        *_fields(ctypes.c_int64, "heavy_tokens recent_tokens"),
        *_fields(c_uint32, "pin_first slack min_length reserved"),
        ("threshold", ctypes.c_double),
    ]


class Plan(_Sized):
    _fields_: ClassVar = [
        ("count", c_size_t),
        ("sequences", POINTER(c_void_p)),
        ("tokens", POINTER(c_uint32)),
        *_fields(c_uint32, "steps append_only"),
    ]


class Step(_Sized):
    _fields_ = _fields(c_uint32, "layer") + _fields(c_void_p, "q k v out lse sinks hints")


class Read(_Sized):
    _fields_: ClassVar = [
        ("layer", c_uint32),
        *_fields(c_void_p, "keys values positions scores"),
        ("signal", c_char_p),
    ]


class Stats(_Sized):
    _fields_: ClassVar = [
        *_fields(c_uint64, "sequences pages page_bytes ring_bytes ledger_bytes scratch_bytes"),
        ("reserved_bytes", c_uint64),
        *_fields(c_char_p, "target target_reason"),
        ("step_bytes", c_uint64),
        ("tuning", c_int),
        *_fields(c_char_p, "schedule schedule_reason"),
        *_fields(c_int, "append_tuning score_tuning"),
        *_fields(c_char_p, "append_schedule score_schedule"),
    ]


class PagedLayout(_Sized):
    _fields_ = _fields(
        c_uint32, "layer_class unit_tokens unit_bytes tail_tokens tail_row_bytes tail_slides"
    )


class PagedOptions(_Sized):
    _fields_: ClassVar = [
        *_fields(
            c_uint32,
            "layer kv_heads max_requests max_rows max_draft blocks has_null_block reserved",
        ),
        ("schedule", c_char_p),
    ]


class PagedBatch(_Sized):
    _fields_: ClassVar = [
        *_fields(c_void_p, "query_start seq_lens workspace"),
        *_fields(c_uint32, "rows longest_step context reserved"),
    ]


class PagedWork(_Sized):
    _fields_: ClassVar = [
        *_fields(c_char_p, "schedule long_schedule"),
        ("tuning", c_int),
        ("reserved", c_uint32),
        ("internal", c_uint64 * 4),
    ]


class PagedPool(_Sized):
    _fields_ = _fields(c_void_p, "blocks block_table tail tail_table")


class PagedRange(_Sized):
    _fields_ = _fields(c_uint32, "request length first reserved") + _fields(c_void_p, "keys values")


_handle = _stream = c_void_p
_result = POINTER(c_void_p)
_status = c_int
_paged_step = (_status, _handle, POINTER(PagedWork), POINTER(PagedPool), POINTER(Step), _stream)
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "kvx_version": (c_char_p,),
    "kvx_last_error": (c_char_p,),
    "kvx_library_load": (_status, c_char_p, c_char_p, _result),
    "kvx_library_get_info": (_status, _handle, POINTER(LibraryInfo)),
    "kvx_library_get_layer_info": (_status, _handle, c_uint32, POINTER(LayerInfo)),
    "kvx_library_get_budget": (_status, _handle, POINTER(Budget)),
    "kvx_library_release": (None, _handle),
    "kvx_device_open": (_status, c_char_p, _result),
    "kvx_device_open_for": (_status, _handle, _result),
    "kvx_device_get_info": (_status, _handle, POINTER(DeviceInfo)),
    "kvx_device_wait": (_status, _handle, _stream),
    "kvx_device_release": (None, _handle),
    "kvx_device_allocate": (_status, _handle, c_size_t, _result),
    "kvx_device_free": (None, _handle, c_void_p),
    "kvx_device_upload": (_status, _handle, c_void_p, c_void_p, c_size_t, _stream),
    "kvx_device_download": (_status, _handle, c_void_p, c_void_p, c_size_t, _stream),
    "kvx_cache_create": (_status, _handle, _handle, POINTER(CacheOptions), _result),
    "kvx_cache_release": (None, _handle),
    "kvx_cache_clear": (None, _handle),
    "kvx_cache_plan": (_status, _handle, POINTER(Plan), _stream),
    "kvx_cache_plan_graph": (_status, _handle, POINTER(c_uint64)),
    "kvx_cache_step": (_status, _handle, POINTER(Step), _stream),
    "kvx_cache_attend": (_status, _handle, POINTER(Step), _stream),
    "kvx_cache_append": (_status, _handle, POINTER(Step), _stream),
    "kvx_cache_get_stats": (_status, _handle, c_uint32, POINTER(Stats)),
    "kvx_sequence_create": (_status, _handle, _result),
    "kvx_sequence_fork": (_status, _handle, _stream, _result),
    "kvx_sequence_drop": (_status, _handle, c_uint32, _stream),
    "kvx_sequence_rewind": (_status, _handle, c_uint32, _stream),
    "kvx_sequence_export": (_status, _handle, c_void_p, c_size_t, _stream, POINTER(c_size_t)),
    "kvx_sequence_import": (_status, _handle, c_void_p, c_size_t, _stream, _result),
    "kvx_sequence_length": (c_uint64, _handle),
    "kvx_sequence_set_budget": (_status, _handle, POINTER(Budget)),
    "kvx_sequence_set_prompt_length": (_status, _handle, c_uint32),
    "kvx_sequence_get_budget": (_status, _handle, POINTER(Budget)),
    "kvx_sequence_set_hints": (_status, _handle, c_uint32, c_void_p, _stream),
    "kvx_sequence_evict": (_status, _handle, _stream),
    "kvx_sequence_set_first_keys": (_status, _handle, c_uint32, c_void_p, _stream),
    "kvx_sequence_get_rows": (_status, _handle, c_uint32, POINTER(c_uint32)),
    "kvx_sequence_read": (_status, _handle, POINTER(Read), _stream),
    "kvx_sequence_release": (None, _handle),
    "kvx_paged_get_layout": (_status, _handle, c_uint32, POINTER(PagedLayout)),
    "kvx_paged_create": (_status, _handle, _handle, POINTER(PagedOptions), _result),
    "kvx_paged_release": (None, _handle),
    "kvx_paged_workspace_bytes": (c_size_t, _handle),
    "kvx_paged_plan": (_status, _handle, POINTER(PagedBatch), _stream, POINTER(PagedWork)),
    "kvx_paged_write": _paged_step,
    "kvx_paged_attend": _paged_step,
    "kvx_paged_attend_only": _paged_step,
    "kvx_paged_read": (_status, _handle, POINTER(PagedPool), POINTER(PagedRange), _stream),
}


def _load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(RUNTIME))
    except OSError as error:
        raise ImportError(f"kvx cannot load its runtime: {error}") from None
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


runtime = _load()


def check(status: int) -> None:
    if status:
        message = runtime.kvx_last_error().decode(errors="replace")
        raise _ERRORS.get(status, _errors.InternalError)(message)


def create(function: Any, *arguments: Any) -> int:
    """Calls a function whose last parameter receives a handle or an address."""
    handle = c_void_p()
    check(function(*arguments, handle))
    assert handle.value is not None
    return handle.value


def unsigned(name: str, value: SupportsIndex, least: int = 0, bits: int = 32) -> int:
    """Refuses what ctypes would silently wrap around."""
    try:
        number = operator.index(value)
    except TypeError:
        raise _errors.InvalidArgumentError(f"{name} is {value!r}, not an integer") from None
    if not least <= number < 1 << bits:
        raise _errors.InvalidArgumentError(f"{name} is {number}, not {least} to {2**bits - 1}")
    return number
