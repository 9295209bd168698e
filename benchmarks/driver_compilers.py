"""Compiles libraries' kernels with a Mesa driver, and prints their registers, spills and scratch.

Nothing is run, so the driver may be one that only pretends to have its GPU.
"""

import ctypes
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from ctypes import c_char_p, c_float, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from kvx_commands import CommandError, markdown_row, markdown_table, run
from script_flags import Parser

# The drivers' names for each column. RADV counts the registers allocated, those spilled, and a
# subgroup's scratch. ANV counts the most registers live at once, and the instructions that spill.
COLUMNS = {
    "Registers": ("VGPRs", "Max live registers"),
    "Spills": ("Spilled VGPRs", "Spills", "Spill Count"),
    "Scalar spills": ("Spilled SGPRs",),
    "Scratch, bytes": ("Scratch size", "Scratch Memory Size"),
    "Instructions": ("Instructions", "Instruction Count"),
}

VULKAN_1_3 = 1 << 22 | 3 << 12
COMPUTE_STAGE, FULL_SUBGROUPS, CAPTURE_STATISTICS = 0x20, 0x2, 0x40
PUSH_CONSTANT_BYTES = 256
WARP = 32

Kernel = dict[str, Any]
Struct = ctypes.Structure


class Type(IntEnum):
    """Vulkan's VkStructureType."""

    APPLICATION = 0
    INSTANCE = 1
    QUEUE = 2
    DEVICE = 3
    MODULE = 16
    STAGE = 18
    PIPELINE = 29
    LAYOUT = 30
    FEATURES_1_1 = 49
    FEATURES_1_2 = 51
    FEATURES_1_3 = 53
    FEATURES = 1000059000
    PROPERTIES = 1000059001
    SUBGROUPS = 1000094000
    SIZE_CONTROL = 1000225000
    REQUIRED_SIZE = 1000225001
    STATISTICS_FEATURES = 1000269000
    EXECUTABLE = 1000269003
    STATISTIC = 1000269004
    MATRIX_FEATURES = 1000506000


class DriverError(Exception):
    """The driver is missing, or refuses something."""


def struct(kind: Type, *fields: Any, chain: Struct | None = None) -> Any:
    """A Vulkan struct. Its fields after pNext are f0, f1 and so on, and an int is 32 bits wide."""
    values = [c_uint32(field) if isinstance(field, int) else field for field in fields]
    members = [(f"f{index}", type(value)) for index, value in enumerate(values)]
    layout = type(
        kind.name, (Struct,), {"_fields_": [("kind", c_uint32), ("next", c_void_p), *members]}
    )
    made = layout(kind, ctypes.addressof(chain) if chain else None, *values)
    made.chain = chain  # which must live as long
    return made


def words(count: int) -> ctypes.Array[c_uint32]:
    return (c_uint32 * count)()


class Compiled(NamedTuple):
    lanes: int
    statistics: dict[str, int]


class Device:
    """The driver's first device."""

    def __init__(self) -> None:
        try:
            self.vulkan = ctypes.CDLL("libvulkan.so.1")
        except OSError as error:
            raise DriverError(error) from None
        application = struct(Type.APPLICATION, c_char_p(), 0, c_char_p(), 0, VULKAN_1_3)
        info = struct(Type.INSTANCE, 0, ctypes.pointer(application), 0, c_void_p(), 0, c_void_p())
        instance = self.create("vkCreateInstance", ctypes.byref(info))
        physical = c_void_p()
        self.vulkan.vkEnumeratePhysicalDevices(
            instance, ctypes.byref(c_uint32(1)), ctypes.byref(physical)
        )
        if not physical:
            raise DriverError("the driver has no device")

        control = struct(Type.SIZE_CONTROL, words(4))
        subgroups = struct(Type.SUBGROUPS, words(4), chain=control)
        properties = struct(Type.PROPERTIES, words(5), words(256), chain=subgroups)
        self.vulkan.vkGetPhysicalDeviceProperties2(physical, ctypes.byref(properties))
        self.name = ctypes.string_at(properties.f1).decode()
        self.usual_lanes: int = subgroups.f0[0]
        self.least_lanes: int = control.f0[0]
        self.most_lanes: int = control.f0[1]
        self.most_subgroups: int = control.f0[2]

        self.handle = self.open(physical)
        constants = (c_uint32 * 3)(COMPUTE_STAGE, 0, PUSH_CONSTANT_BYTES)
        info = struct(Type.LAYOUT, 0, 0, c_void_p(), 1, ctypes.pointer(constants))
        self.layout = self.create("vkCreatePipelineLayout", self.handle, ctypes.byref(info))

    def call(self, function: str, *arguments: object) -> None:
        if (result := getattr(self.vulkan, function)(*arguments)) < 0:
            raise DriverError(f"{function} returns {result}")

    def create(self, function: str, *arguments: object) -> c_void_p:
        made = c_void_p()
        self.call(function, *arguments, None, ctypes.byref(made))
        return made

    def open(self, physical: c_void_p) -> c_void_p:
        """Enables what the device has, except for the checks of bounds that kvx leaves off."""
        chain = None
        for kind in (kind for kind in Type if "FEATURES" in kind.name and kind != Type.FEATURES):
            chain = struct(kind, words(64), chain=chain)
        features = struct(Type.FEATURES, words(64), chain=chain)
        self.vulkan.vkGetPhysicalDeviceFeatures2(physical, ctypes.byref(features))
        features.f0[0] = False  # robustBufferAccess
        names = [b"VK_KHR_pipeline_executable_properties"]
        if features.chain.f0[0]:  # the last of Type's features, cooperativeMatrix
            names.append(b"VK_KHR_cooperative_matrix")
        queue = ctypes.pointer(struct(Type.QUEUE, 0, 0, 1, ctypes.pointer(c_float(1))))
        extensions = len(names), ctypes.pointer((c_char_p * len(names))(*names))
        info = struct(
            Type.DEVICE, 0, 1, queue, 0, c_void_p(), *extensions, c_void_p(), chain=features
        )
        return self.create("vkCreateDevice", physical, ctypes.byref(info))

    def subgroups_of(self, kernel: Kernel, usual: int | None) -> tuple[int, bool]:
        """The size to pin, or 0, and whether they must be full. Follows Pipelines::load."""
        target, threads = kernel["target"], kernel["threads"]
        own = WARP if target in ("vulkan-subgroup", "vulkan-matrix") else 0
        if target.startswith("vulkan-cooperative-"):
            own = int(target.rpartition("-")[2])
        if own == WARP or (own and kernel["role"] == "step" and threads % own == 0):
            if not self.least_lanes <= own <= self.most_lanes:
                raise DriverError(f"the device has no subgroups of {own}")
            if threads > own * self.most_subgroups:
                raise DriverError(f"a workgroup has at most {self.most_subgroups} subgroups")
            return own, True
        usual = usual or (self.least_lanes if self.least_lanes < WARP else self.usual_lanes)
        lanes = min(threads & -threads, usual, self.most_lanes)
        lanes = max(lanes, self.least_lanes)
        return lanes if threads <= lanes * self.most_subgroups else 0, False

    def compile(self, kernel: Kernel, code: bytes, usual_lanes: int | None) -> Compiled:
        info = struct(Type.MODULE, 0, c_size_t(len(code)), c_char_p(code))
        module = self.create("vkCreateShaderModule", self.handle, ctypes.byref(info))
        lanes, full = self.subgroups_of(kernel, usual_lanes)
        size = struct(Type.REQUIRED_SIZE, lanes) if lanes else None
        entry = c_char_p(kernel["entry"].encode())
        stage = struct(
            Type.STAGE, FULL_SUBGROUPS * full, COMPUTE_STAGE, module, entry, c_void_p(), chain=size
        )
        info = struct(Type.PIPELINE, CAPTURE_STATISTICS, stage, self.layout, c_void_p(), 0)
        pipeline = self.create("vkCreateComputePipelines", self.handle, None, 1, ctypes.byref(info))
        return Compiled(lanes, self.statistics(pipeline))

    def statistics(self, pipeline: c_void_p) -> dict[str, int]:
        find = self.vulkan.vkGetDeviceProcAddr
        find.restype = ctypes.CFUNCTYPE(ctypes.c_int, *[c_void_p] * 4)
        query = find(self.handle, b"vkGetPipelineExecutableStatisticsKHR")
        executable = ctypes.byref(struct(Type.EXECUTABLE, pipeline, 0))
        count = c_uint32()
        query(self.handle, executable, ctypes.byref(count), None)
        blank = struct(Type.STATISTIC, words(64), words(64), 0, c_uint64())
        found = (type(blank) * count.value)(*[blank] * count.value)
        query(self.handle, executable, ctypes.byref(count), found)
        return {ctypes.string_at(each.f0).decode(): each.f3 for each in found}


def device_name() -> str:
    return Device().name


def compile_kernel(folder: Path, kernel: Kernel, usual_lanes: int | None) -> Compiled:
    with tempfile.NamedTemporaryFile() as module:
        run("spirv-as", "--target-env", "vulkan1.2", folder / kernel["source"], "-o", module.name)
        code = module.read()
    return Device().compile(kernel, code, usual_lanes)


def apart(function: Any, *arguments: object) -> Any:
    """Calls it in a process of its own, since a driver's compiler may crash."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise DriverError("the driver crashes") from None


def cells_of(compiled: Compiled) -> list[str]:
    found = dict(compiled.statistics)
    if not found.get("Scratch Memory Size", 1) and found.get("Spills"):
        del found["Scratch Memory Size"]  # ANV 26.1 says 0 whatever it spills
    return [str(compiled.lanes or "any")] + [
        next((str(found[name]) for name in names if name in found), "")
        for names in COLUMNS.values()
    ]


def kernels_of(folder: Path, roles: Sequence[str] | None) -> list[Kernel]:
    try:
        kernels = json.loads((folder / "manifest.json").read_text())["kernels"]
    except (OSError, ValueError, KeyError):
        sys.exit(f"error: {folder} has no library's manifest.json")
    kernels = [kernel for kernel in kernels if kernel["target"].startswith("vulkan-")]
    if not kernels:
        sys.exit(f"error: {folder} has no Vulkan kernels")
    return [kernel for kernel in kernels if not roles or kernel["role"] in roles]


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("libraries", nargs="+", type=Path, help="folders that kvx-gen wrote")
    parser.add_argument("--driver", type=Path, required=True, help="such as radeon_icd.json")
    parser.add_argument("--kernel", action="append", help="only this role, such as step")
    parser.add_argument(
        "--lanes",
        type=int,
        choices=(8, 16, 32, 64),
        help="for kernels that run with any subgroup size; default: the driver's usual size",
    )
    flags = parser.parse_args()
    if not flags.driver.is_file():
        parser.error(f"{flags.driver} is not a file")
    work = [(each, kernel) for each in flags.libraries for kernel in kernels_of(each, flags.kernel)]
    os.environ["VK_DRIVER_FILES"] = str(flags.driver.resolve())
    os.environ["MESA_SHADER_CACHE_DISABLE"] = "true"

    print(f"{apart(device_name)}\n")
    print(markdown_table(["Library", "Target", "Kernel", "Schedule", "Lanes", *COLUMNS], []))
    failures = 0
    for folder, kernel in work:
        try:
            cells = cells_of(apart(compile_kernel, folder, kernel, flags.lanes))
        except DriverError as error:
            cells = [f"**Fails:** {error}", *[""] * len(COLUMNS)]
            failures += 1
        names = [folder.resolve().name, kernel["target"], kernel["role"], kernel["schedule"] or ""]
        print(markdown_row(names + cells), flush=True)
    if failures:
        sys.exit(f"error: {failures} of {len(work)} kernels do not compile")


if __name__ == "__main__":
    try:
        main()
    except (CommandError, DriverError) as failure:
        sys.exit(f"error: {failure}")
