"""Turns the arrays of a call into DLTensors: in place on a device, through a copy from the host."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvx import _dlpack
from kvx._device import Device, DeviceArray
from kvx._dlpack import View
from kvx._errors import InvalidArgumentError
from kvx._library import Library

Held = list[tuple["Argument", View]]


def view_of(array: Any, name: str, stream: int | None) -> View:
    if isinstance(array, DeviceArray):
        return array._view()
    return _dlpack.view_of(array, name, stream)


def output_like(q: Any, library: Library, layer: int, device: Device, stream: int | None) -> Any:
    """An array of q's kind if that is PyTorch's or NumPy's; else of NumPy's or kvx's own."""
    channels = library.layer(layer).value_dim
    if _dlpack.is_torch(q):
        return q.new_empty((*q.shape[:2], channels))
    view = view_of(q, "q", stream)
    shape = (*view.shape[:2], channels)
    if view.place != _dlpack.HOST:
        return device.empty(shape, library.dtype)
    if isinstance(q, np.ndarray):
        return np.zeros(shape, q.dtype)
    return np.zeros(shape, np.float16 if library.dtype == "f16" else np.float32)


class Argument:
    """One parameter of a call. Its DLTensor is kept, as the next call's seldom differs much."""

    def __init__(self, name: str, device: Device, written: bool = False) -> None:
        self._name = name
        self._device = device
        self._written = written
        self._tensor = _dlpack.Tensor()
        self._address = ctypes.addressof(self._tensor)
        self._torch_type: Any = None
        self._torch_layout: object = None  # of the GPU tensor that _tensor describes
        self._staging: DeviceArray | None = None

    def bind(self, array: Any, stream: int | None, held: Held) -> int | None:
        """Returns a DLTensor's address. Adds to `held` what must then be given to `finish`."""
        if array is None:
            return None
        if type(array) is self._torch_type and _layout_of(array) == self._torch_layout:
            self._tensor.data = array.data_ptr()
            return self._address

        self._torch_type = None
        view = view_of(array, self._name, stream)
        if self._written and not view.writable:
            raise InvalidArgumentError(f"{self._name} is read-only")
        held.append((self, view))
        if view.place == _dlpack.HOST:
            self._describe(self._stage(view, stream))
        else:
            self._describe(view)
            if _dlpack.is_torch(array):
                self._torch_type, self._torch_layout = type(array), _layout_of(array)
        return self._address

    def finish(self, view: View, stream: int | None) -> None:
        if self._written and view.place == _dlpack.HOST:
            assert self._staging is not None
            self._staging._download(_dlpack.raw_array(view), stream)
        elif self._written and isinstance(view.owner, DeviceArray):
            view.owner._written_on = stream

    # An output is uploaded too, so that the rows that a call leaves alone come back as they were.
    def _stage(self, view: View, stream: int | None) -> View:
        size = math.prod(view.shape) * _dlpack.TYPES[view.dtype][1] // 8
        if self._staging is None or self._staging.nbytes < size:
            self._staging = None  # freed first
            self._staging = self._device.empty([size], "u8")
        self._staging._upload(view, stream)
        return view._replace(
            address=self._staging.address,
            place=self._device._place,
            strides=_dlpack.packed_strides(view.shape),
        )

    def _describe(self, view: View) -> None:
        tensor = self._tensor
        extents = ctypes.c_int64 * len(view.shape)
        tensor.data = view.address
        tensor.device = view.place
        tensor.ndim = len(view.shape)
        tensor.dtype = (*_dlpack.TYPES[view.dtype], 1)
        tensor.shape = extents(*view.shape)
        tensor.strides = extents(*view.strides)


class SharedArgument(Argument):
    """A written array whose memory another may also span, as an engine's caches do.

    From a copy on the device only the changes go back, which leaves the other's in place.
    """

    def __init__(self, name: str, device: Device) -> None:
        super().__init__(name, device, written=True)
        self._before: NDArray[Any] | None = None

    def finish(self, view: View, stream: int | None) -> None:
        if self._before is None or view.place != _dlpack.HOST:
            return super().finish(view, stream)
        assert self._staging is not None
        before, after, self._before = self._before, np.empty_like(self._before), None
        self._staging._download(after, stream)
        np.copyto(_dlpack.raw_array(view), after, where=after != before)

    def _stage(self, view: View, stream: int | None) -> View:
        self._before = _dlpack.raw_array(view).copy()
        return super()._stage(view, stream)


def _layout_of(tensor: Any) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
