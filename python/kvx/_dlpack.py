"""DLPack's structs, and what NumPy, PyTorch and other arrays look like in its terms."""

from __future__ import annotations

import ctypes
import sys
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvx._errors import InvalidArgumentError

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
HOST = (CPU, 0)
_LEGACY_DEFAULT_STREAM = 1
_READ_ONLY = 1
_IS_COPIED = 2  # so what is written to it would be lost

# The code and bits of the types that the C API takes.
TYPES = {"f16": (2, 16), "bf16": (4, 16), "f32": (2, 32), "i32": (0, 32), "u8": (1, 8)}
LONG_NAMES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "i32": "int32", "u8": "uint8"}
_SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}


class DataType(ctypes.Structure):
    _fields_: ClassVar = [("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)]


class Place(ctypes.Structure):
    _fields_: ClassVar = [("type", c_int32), ("index", c_int32)]


class Tensor(ctypes.Structure):
    _fields_: ClassVar = [
        ("data", c_void_p),
        ("device", Place),
        ("ndim", c_int32),
        ("dtype", DataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class _VersionedTensor(ctypes.Structure):
    _fields_: ClassVar = [
        ("version", c_int32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    """An array's memory. It is valid as long as `owner` lives."""

    address: int
    place: tuple[int, int]
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    writable: bool
    owner: object


class _Memory:
    def __init__(self, view: View) -> None:
        size = TYPES[view.dtype][1] // 8
        self.owner = view.owner
        self.__array_interface__ = {
            "version": 3,
            # NumPy refuses a null pointer, which an empty array may have.
            "data": (view.address or size, not view.writable),
            "shape": view.shape,
            "strides": tuple(stride * size for stride in view.strides),
            "typestr": f"=u{size}",
        }


def raw_array(view: View) -> NDArray[Any]:
    """The same memory as unsigned integers, since NumPy has no bf16."""
    return np.asarray(_Memory(view))


def export(view: View) -> object:
    """A DLPack capsule. NumPy makes it, never touching the data, so that no deleter is Python."""
    capsule = raw_array(view).__dlpack__()
    tensor = Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    tensor.device = Place(*view.place)
    tensor.dtype = DataType(*TYPES[view.dtype], 1)
    return capsule


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def type_name(dtype: Any, what: str) -> str:
    """kvx's name for a type of NumPy or PyTorch, or for its name in either."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    if name not in TYPES:
        raise InvalidArgumentError(f"{what} is {name}, which is not a type that kvx takes")
    return name


def name_of(dtype: DataType, what: str) -> str:
    for name, known in TYPES.items():
        if (dtype.code, dtype.bits, dtype.lanes) == (*known, 1):
            return name
    kind = {0: "int", 1: "uint", 2: "float"}.get(dtype.code, f"DLPack type {dtype.code}:")
    raise InvalidArgumentError(f"{what} is {kind}{dtype.bits}, which is not a type that kvx takes")


def is_torch(array: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def view_of(array: Any, name: str, stream: int | None) -> View:
    """Describes an array that is about to be used on a CUDA `stream`."""
    if isinstance(array, np.ndarray):
        return _view_of_numpy(array, name)
    if is_torch(array):
        return _view_of_torch(array, name)
    if not hasattr(array, "__dlpack__"):
        raise InvalidArgumentError(f"{name} is a {type(array).__name__}, not an array with DLPack")
    return _view_of_producer(array, name, stream)


def _view_of_numpy(array: NDArray[Any], name: str) -> View:
    dtype = type_name(array.dtype, name)
    if any(stride % array.itemsize for stride in array.strides):
        raise InvalidArgumentError(f"{name} has strides that are not whole elements")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return View(array.ctypes.data, HOST, dtype, array.shape, strides, array.flags.writeable, array)


def _view_of_torch(tensor: Any, name: str) -> View:
    device = tensor.device
    if device.type not in ("cpu", "cuda"):
        raise InvalidArgumentError(f"{name} is on {device}; kvx takes tensors on cpu and cuda")
    place = (CUDA, device.index) if device.type == "cuda" else HOST
    dtype = type_name(tensor.dtype, name)
    return View(tensor.data_ptr(), place, dtype, tuple(tensor.shape), tensor.stride(), True, tensor)


def _view_of_producer(array: Any, name: str, stream: int | None) -> View:
    on_cuda = array.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)
    consumer = (stream or _LEGACY_DEFAULT_STREAM) if on_cuda else None
    try:
        capsule = array.__dlpack__(stream=consumer, max_version=(1, 0))
    except TypeError:  # how a producer from before DLPack 1.0 answers
        capsule = array.__dlpack__(stream=consumer)
    # The capsule is not renamed, so it frees its tensor when the view lets go of it.
    kind = _capsule_name(capsule)
    address = _capsule_pointer(capsule, kind)
    if kind == b"dltensor_versioned":
        versioned = _VersionedTensor.from_address(address)
        if versioned.version[0] != 1:
            raise InvalidArgumentError(
                f"{name} has version {versioned.version[0]} of DLPack, not 1"
            )
        tensor, writable = versioned.tensor, not versioned.flags & (_READ_ONLY | _IS_COPIED)
    else:
        tensor, writable = Tensor.from_address(address), True
    shape = tuple(tensor.shape[: tensor.ndim])
    place = (tensor.device.type, tensor.device.index)
    return View(
        (tensor.data or 0) + tensor.byte_offset,
        HOST if place[0] in (CPU, CUDA_HOST) else place,
        name_of(tensor.dtype, name),
        shape,
        tuple(tensor.strides[: tensor.ndim]) if tensor.strides else packed_strides(shape),
        writable,
        capsule,
    )
