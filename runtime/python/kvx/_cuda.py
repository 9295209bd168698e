"""What this machine has of CUDA. Nothing here creates a context, which would take GPU memory."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from pathlib import Path

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76
_NVRTC_FOLDERS_IN_WHEELS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _query(function: str, *arguments: int) -> int:
    """0 without a driver, or if the call fails."""
    driver, result = _driver(), ctypes.c_int()
    succeeded = driver and getattr(driver, function)(ctypes.byref(result), *arguments) == 0
    return result.value if succeeded else 0


def present_targets() -> list[str]:
    """Such as ["sm_90"]. GPUs before 8.0 are left to Vulkan."""
    driver = _driver()
    if driver is None or driver.cuInit(0) != 0:
        return []
    targets = set()
    for index in range(_query("cuDeviceGetCount")):
        device = _query("cuDeviceGet", index)
        major = _query("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MAJOR, device)
        minor = _query("cuDeviceGetAttribute", _COMPUTE_CAPABILITY_MINOR, device)
        if major >= 8:
            targets.add(f"sm_{major}{minor}")
    return sorted(targets)


def find_nvrtc() -> str | None:
    """KVX_NVRTC, or a copy from a wheel or a toolkit. None leaves the search to the loader."""
    if chosen := os.environ.get("KVX_NVRTC"):
        return chosen
    toolkits = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.getenv(name)]
    toolkits += [Path(sys.prefix), Path("/usr/local/cuda")]
    wheels = _NVRTC_FOLDERS_IN_WHEELS.items()
    places = [(major, Path(entry, name)) for entry in sys.path if entry for major, name in wheels]
    for toolkit in toolkits:
        places += [(major, toolkit / name) for major, _ in wheels for name in ("lib64", "lib")]
    # A driver cannot load what a later major version compiles, so those come last.
    driver_major = _query("cuDriverGetVersion") // 1000
    for major, folder in sorted(places, key=lambda place: 0 < driver_major < place[0]):
        path = folder / f"libnvrtc.so.{major}"
        if os.access(path, os.R_OK):
            return str(path.absolute())
    return None
