"""Turns the arrays of a call into DLTensors: in place on a device, through a copy from the host."""

from __future__ import annotations

import ctypes
import math
from typing import Any

from kvx import _dlpack
from kvx._device import Device, DeviceArray
from kvx._dlpack import View
from kvx._errors import InvalidArgumentError


def view_of(array: Any, name: str, stream: int | None) -> View:
    if isinstance(array, DeviceArray):
        return array._view()
    return _dlpack.view_of(array, name, stream)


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

    def bind(self, array: Any, stream: int | None, held: list[tuple[Argument, View]]) -> int | None:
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


def _layout_of(tensor: Any) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
