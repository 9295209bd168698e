"""Devices, and arrays in their memory."""

from __future__ import annotations

import math
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvx import _abi, _dlpack
from kvx._abi import check, runtime
from kvx._errors import IncompatibleError, InvalidArgumentError, NotFoundError

# A Vulkan address means nothing to another opening of the same device, so each is opened once.
_opened: dict[str, int] = {}
_opening = threading.Lock()


def on_collection(owner: object, release: Callable[..., object], *arguments: Any) -> Any:
    """Calls `release` once `owner` is gone, but not at exit, when a driver may be gone too."""
    finalizer = weakref.finalize(owner, release, *arguments)
    finalizer.atexit = False  # type: ignore[misc]
    return finalizer


def _info(handle: int) -> _abi.DeviceInfo:
    info = _abi.DeviceInfo()
    check(runtime.kvx_device_get_info(handle, info))
    return info


def _open(function: Any, argument: object) -> str:
    handle = _abi.create(function, argument)
    name: str = _info(handle).id.decode()
    if _opened.setdefault(name, handle) != handle:
        runtime.kvx_device_release(handle)
    return name


def first_device_for(library_handle: int) -> Device:
    with _opening:
        name = _open(runtime.kvx_device_open_for, library_handle)
    return Device(name)


def first_vulkan_device() -> Device:
    """The first that kvx can use. If there is none, the error is that of the last one present."""
    refusal: IncompatibleError | None = None
    index = 0
    while True:
        try:
            return Device(f"vulkan:{index}")
        except IncompatibleError as error:
            refusal, index = error, index + 1
        except NotFoundError as error:
            raise refusal or error from None


class Device:
    """A device, named "cuda:N" or "vulkan:N". It stays open for the life of the process."""

    def __init__(self, id: str) -> None:
        with _opening:
            if id not in _opened:
                id = _open(runtime.kvx_device_open, id.encode())
        self._handle = _opened[id]
        info = _info(self._handle)
        self._place: tuple[int, int] = (info.tensors.type, info.tensors.index)
        self.id = id
        self.name: str = info.name.decode(errors="replace")
        self.target: str = info.target.decode()
        self.is_cpu = bool(info.is_cpu)

    def __repr__(self) -> str:
        return f"<kvx.Device {self.id}: {self.name}>"

    def __str__(self) -> str:
        return self.id

    def current_stream(self) -> int | None:
        """PyTorch's current CUDA stream on this device, or None for the default."""
        torch = sys.modules.get("torch")
        if self._place[0] != _dlpack.CUDA or torch is None or not torch.cuda.is_initialized():
            return None
        # What Triton calls: torch.cuda.current_stream builds an object, at many times the cost.
        return torch._C._cuda_getCurrentRawStream(self._place[1]) or None

    def wait(self, stream: int | None = None) -> None:
        """Waits for the work on a stream; by default, on the current one."""
        stream = self.current_stream() if stream is None else stream
        check(runtime.kvx_device_wait(self._handle, stream))

    def empty(self, shape: Iterable[int], dtype: Any) -> DeviceArray:
        """An array with undefined contents, of "f16", "bf16", "f32", "i32" or "u8"."""
        return DeviceArray(self, shape, dtype)

    def upload(self, array: Any) -> DeviceArray:
        """A copy of an array that is on the host."""
        view = _dlpack.view_of(array, "array", None)
        if view.place != _dlpack.HOST:
            raise InvalidArgumentError("array is not on the host")
        copy = DeviceArray(self, view.shape, view.dtype)
        copy._upload(view, self.current_stream())
        return copy


class DeviceArray:
    """A contiguous array on a device, for callers with none of their own. It exports DLPack."""

    def __init__(self, device: Device, shape: Iterable[int], dtype: Any) -> None:
        self.device = device
        self.shape = tuple(_abi.unsigned("an extent", extent, bits=63) for extent in shape)
        self.dtype = _dlpack.type_name(dtype, "dtype")
        size = math.prod(self.shape) * _dlpack.TYPES[self.dtype][1] // 8
        self.nbytes = _abi.unsigned("the array's size", size, bits=63)
        self.address = _abi.create(runtime.kvx_device_allocate, device._handle, size)
        self._written_on: int | None = None  # the stream of the latest step that wrote it
        on_collection(self, runtime.kvx_device_free, device._handle, self.address)

    def __repr__(self) -> str:
        return f"<kvx.DeviceArray {self.dtype}{list(self.shape)} on {self.device}>"

    def numpy(self) -> NDArray[Any]:
        """A copy on the host, after the current stream's work. bf16 is widened to float32."""
        self._wait_for_writer()
        return self._to_numpy(self.device.current_stream())

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device._place

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.device._place):
            raise BufferError("a DeviceArray is exported only in place; numpy() copies it")
        if stream != -1:
            self._wait_for_writer()
            self.device.wait()
        return _dlpack.export(self._view())

    def _wait_for_writer(self) -> None:
        if self._written_on is not None:
            self.device.wait(self._written_on)
            self._written_on = None

    def _view(self) -> _dlpack.View:
        strides = _dlpack.packed_strides(self.shape)
        place = self.device._place
        return _dlpack.View(self.address, place, self.dtype, self.shape, strides, True, self)

    def _to_numpy(self, stream: int | None) -> NDArray[Any]:
        is_bf16 = self.dtype == "bf16"
        host = np.empty(self.shape, np.uint16 if is_bf16 else _dlpack.LONG_NAMES[self.dtype])
        self._download(host, stream)
        return (host.astype(np.uint32) << 16).view(np.float32) if is_bf16 else host

    def _upload(self, view: _dlpack.View, stream: int | None) -> None:
        host = np.ascontiguousarray(_dlpack.raw_array(view))
        handle, source = self.device._handle, host.ctypes.data
        check(runtime.kvx_device_upload(handle, self.address, source, host.nbytes, stream))

    def _download(self, host: NDArray[Any], stream: int | None) -> None:
        packed = host if host.flags.c_contiguous else np.empty(host.shape, host.dtype)
        handle, destination = self.device._handle, packed.ctypes.data
        check(runtime.kvx_device_download(handle, destination, self.address, packed.nbytes, stream))
        if packed is not host:
            host[...] = packed
