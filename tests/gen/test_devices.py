"""Devices that are present or only described, and the drivers and targets that they get."""

import json
import re
import shutil
import sys

import pytest
from kvx_gen import (
    KIVI,
    POLICIES,
    PRESETS,
    ROOT,
    STANDARD,
    manifest,
    refusal,
    run,
    succeed,
    write,
    write_trace,
)

LEAST = {"version": 1, "maxComputeSharedMemorySize": 16384, "maxComputeWorkGroupInvocations": 128}


def imposing(path, described):
    return {"KVX_VULKAN_DEVICE_FILE": write(path, described)}


def paths_of(listing):
    section = listing.split("vulkan:0")[-1].split("vulkan:1")[0]
    return dict(re.findall(r"^  (vulkan-[\w-]+) +(.*)", section, re.MULTILINE))


def test_the_listing_says_which_path_is_taken_and_why(tmp_path):
    env = imposing(tmp_path / "device.json", {"version": 1, "shaderFloat16": False})
    paths = paths_of(succeed("--devices", env=env))
    assert paths.pop("vulkan-portable") == "taken"
    assert list(paths.values()) == ["no: the device lacks shaderFloat16"] * 4
    env = imposing(tmp_path / "device.json", {"version": 1, "shaderInt64": False})
    assert re.search("vulkan:0  unusable: .* lacks shaderInt64", succeed("--devices", env=env))


def test_a_device_can_be_described_for_another_machine(tmp_path):
    text = succeed("--describe-device", "vulkan:0")
    assert json.loads(text)["maxComputeSharedMemorySize"] >= 16384
    file = write(tmp_path / "device.json", text)
    assert succeed("--describe-device", file) == text
    present = paths_of(succeed("--devices"))
    for path, verdict in paths_of(succeed("--devices", "--for-device", file)).items():
        assert verdict.startswith("not ruled out") or verdict == present[path]


def test_the_listing_says_where_matrices_take_no_bf16(tmp_path):
    file = write(tmp_path / "device.json", {"version": 1, "matrix16x16x16BFloat16": False})
    verdict = paths_of(succeed("--devices", "--for-device", file))["vulkan-matrix"]
    assert verdict == "not ruled out; not for bf16: the device lacks matrix16x16x16BFloat16"


def assert_valid(source, tmp_path):
    module = tmp_path / "module.spv"
    succeed("--target-env", "vulkan1.2", source, "-o", module, program="spirv-as")
    succeed("--target-env", "vulkan1.2", module, program="spirv-val")


def test_a_kernel_that_cannot_fit_the_device_is_refused(tmp_path):
    file = write(tmp_path / "device.json", {"version": 1, "maxComputeSharedMemorySize": 16384})
    spec = ("--preset", "kivi", "--policy", "h2o", "--q-heads", 1, "--head-dim", 320)
    message = refusal(*spec, "--for-device", file, "-o", tmp_path / "library")
    assert re.search(r"evict.* needs \d+ bytes of shared memory, and the device has 16384", message)
    assert not (tmp_path / "library").exists()


@pytest.mark.parametrize(
    ("device", "target"),
    [
        ("radeon-8060s", "vulkan-cooperative-16x16x16-32"),
        pytest.param("arc-a770", "vulkan-cooperative-8x8x16-8", marks=pytest.mark.full),
        pytest.param("arc-b580", "vulkan-cooperative-8x16x16-16", marks=pytest.mark.full),
    ],
)
def test_a_shipped_device_gets_valid_modules_for_its_matrices(device, target, tmp_path):
    folder = tmp_path / "library"
    absent = {"VK_LOADER_DRIVERS_DISABLE": "*"}
    succeed(*KIVI, "--policy", "h2o", "--for-device", device, "-o", folder, env=absent)
    described = manifest(folder)
    assert described["targets"] == ["vulkan-portable", "vulkan-packed", target]
    multiplying = set()
    for kernel in described["kernels"]:
        source = folder / kernel["source"]
        assert_valid(source, tmp_path)
        text = source.read_text()
        assert kernel["shared_bytes"] <= 32768
        assert set(re.findall(r"OpCapability (\w+)", text)) <= MATRIX_CAPABILITIES
        if kernel["target"] != target:
            assert not re.search("GroupNonUniform|Subgroup", text), "any subgroup size will do"
        if "OpCooperativeMatrixMulAddKHR" in text:
            multiplying.add((kernel["target"], kernel["role"]))
    assert multiplying == {(target, "step")}


# What the runtime has enabled before it takes the matrix path, and its bf16 kernels.
MATRIX_CAPABILITIES = {
    *("Shader", "Int64", "Int16", "Float16", "StorageBuffer16BitAccess"),
    *("PhysicalStorageBufferAddresses", "SignedZeroInfNanPreserve", "CooperativeMatrixKHR"),
    *("VulkanMemoryModel", "VulkanMemoryModelDeviceScope", "GroupNonUniform"),
    *("GroupNonUniformVote", "GroupNonUniformShuffle", "GroupNonUniformBallot"),
}
BFLOAT16_CAPABILITIES = {"BFloat16TypeKHR", "BFloat16CooperativeMatrixKHR"}


@pytest.mark.parametrize(
    "flags",
    [
        "--preset kivi --head-dim 32 --dtype bf16",
        *(
            pytest.param(flags, marks=pytest.mark.full)
            for flags in (
                *(f"--preset {name} --head-dim 128" for name in PRESETS),
                *(f"--preset kivi --head-dim 64 --policy {name}" for name in POLICIES),
            )
        ),
    ],
)
def test_matrix_modules_validate_and_need_only_what_is_enabled(flags, tmp_path):
    folder, heads = tmp_path / "library", ("--q-heads", 8, "--kv-heads", 2)
    succeed(*flags.split(), *heads, "--target", "vulkan-matrix", "-o", folder)
    enabled = MATRIX_CAPABILITIES | (BFLOAT16_CAPABILITIES if "bf16" in flags else set())
    for kernel in manifest(folder)["kernels"]:
        source = folder / kernel["source"]
        assert_valid(source, tmp_path)
        text = source.read_text()
        assert set(re.findall(r"OpCapability (\w+)", text)) <= enabled
        assert kernel["threads"] % 32 == 0, "the runtime asks for full subgroups"
        assert kernel["role"] != "step" or "OpCooperativeMatrixMulAddKHR" in text


@pytest.mark.parametrize(
    "target",
    ["vulkan-portable", "vulkan-subgroup", "vulkan-cooperative-16x16x16-64", "vulkan-matrix"],
)
def test_kernels_keep_within_vulkans_least_limits(target, tmp_path):
    file, folder = write(tmp_path / "least.json", LEAST), tmp_path / "library"
    flags = ("--preset", "minikv", *STANDARD, "--target", target, "--for-device", file)
    succeed(*flags, "-o", folder)
    kernels = manifest(folder)["kernels"]
    assert max(kernel["shared_bytes"] for kernel in kernels) <= 16384
    assert max(kernel["threads"] for kernel in kernels) <= 128


def test_a_library_for_the_devices_present_runs_within_their_limits(tmp_path):
    env = imposing(tmp_path / "least.json", LEAST | {"shaderFloat16": False})
    env["CUDA_VISIBLE_DEVICES"] = ""
    succeed("--preset", "q8_0", "--q-heads", 1, "--head-dim", 32, "-o", tmp_path / "out", env=env)
    trace = write_trace(tmp_path / "trace.safetensors", [80, 1, 32])
    replay = (tmp_path / "out", "--input", trace, "--prefill", 76, "--json")
    radeon = {"KVX_VULKAN_DEVICE_FILE": ROOT / "abi/vulkan/devices/radeon-8060s.json"}
    for limits in env, radeon:
        report = json.loads(succeed(*replay, program="kvx-run", env=limits))
        assert report["decode"]["error"] < 0.02
        assert report["target"] == "vulkan-portable"
        assert "not vulkan-packed: the" in report["target_reason"]


def test_a_bad_description_is_named(tmp_path):
    flags = (*KIVI, "-o", tmp_path / "out", "--for-device")
    assert "not one of vulkan:N, arc-a770, arc-b580, radeon-8060s" in refusal(*flags, "radeon")
    assert "Vulkan has" in refusal(*flags, "vulkan:99")
    assert str(tmp_path) in refusal(*flags, tmp_path)
    file = write(tmp_path / "device.json", {"version": 1, "maxBufferSize": "2GiB"})
    assert f"{file}: maxBufferSize must be" in refusal(*flags, file)
    assert (
        f"{file}: maxBufferSize must be"
        in run("--devices", env=imposing(file, file.read_text())).stderr
    )
    assert "larger than 1 MiB" in refusal(*flags, write(file, " " * (2 << 20)))
    assert "lacks shaderInt64" in refusal(*flags, write(file, {"version": 1, "shaderInt64": False}))
    assert not (tmp_path / "out").exists()


def test_with_no_driver_the_error_says_how_to_get_one(library, tmp_path):
    (route,) = re.findall("^conda create .*", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    env = {"VK_LOADER_DRIVERS_DISABLE": "*", "CUDA_VISIBLE_DEVICES": "", "CONDA_PREFIX": sys.prefix}
    assert route in succeed("--devices", env=env)
    assert route in refusal(*KIVI, "-o", tmp_path / "out", env=env)
    assert route in run(library, program="kvx-bench", env=env).stderr


def test_the_lavapipe_of_an_active_conda_environment_is_found(tmp_path):
    """On a desktop, which sets XDG_DATA_DIRS, the loader would not find it."""
    env = {"VK_ADD_DRIVER_FILES": "", "XDG_DATA_DIRS": tmp_path, "CUDA_VISIBLE_DEVICES": ""}
    assert "llvmpipe" not in succeed("--devices", env=env | {"CONDA_PREFIX": tmp_path})
    assert succeed("--devices", env=env | {"CONDA_PREFIX": sys.prefix}).count("  llvmpipe") == 1


def test_a_lavapipe_that_cannot_be_loaded_is_named(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libvulkan.so.1").symlink_to(f"{sys.prefix}/lib/libvulkan.so.1")
    driver = write(tmp_path / "lib/libvulkan_lvp.so", "")
    env = {"VK_ADD_DRIVER_FILES": "", "CONDA_PREFIX": tmp_path}
    env |= {"XDG_DATA_DIRS": tmp_path, "CUDA_VISIBLE_DEVICES": ""}
    listing = succeed("--devices", env=env)
    if listing.startswith("vulkan:0"):
        pytest.skip("this machine has a Vulkan driver in /etc")
    assert f"lavapipe cannot be loaded: {driver}" in listing


@pytest.fixture
def emulated(request, tmp_path):
    """The environment of an emulated GPU and driver, with these major versions of NVRTC."""
    emulator = request.config.getoption("emulator")

    def environment(*, gpu=90, driver=13, nvrtc=(13, 12)):
        for major in nvrtc:
            (tmp_path / str(major)).mkdir(exist_ok=True)
            shutil.copy(f"{emulator}/libnvrtc.so", tmp_path / f"{major}/libnvrtc.so.{major}")
        return {
            "LD_LIBRARY_PATH": emulator,
            "KVX_EMULATOR_SM": gpu,
            "KVX_EMULATOR_CUDA": driver,
            "KVX_NVRTC": "",
            "KVX_NVRTC_PATH": ":".join(str(tmp_path / str(major)) for major in nvrtc),
            "VK_LOADER_DRIVERS_DISABLE": "*",
        }

    return environment


@pytest.mark.parametrize(
    ("gpu", "nvrtc", "target"),
    [
        (121, 13, "sm_121"),
        (121, 12, "sm_120"),
        (103, 12, "sm_100"),
        (110, 12, "sm_100"),
        (101, 12, "sm_100"),
        (88, 13, "sm_86"),  # sm_87 has more shared memory
        (130, 13, "sm_121"),
        (130, 12, "sm_120"),
    ],
)
def test_a_gpu_gets_the_nearest_target_that_runs_on_it(gpu, nvrtc, target, emulated):
    env = emulated(gpu=gpu, nvrtc=[nvrtc])
    for flags in [], ["--target", f"sm_{gpu}"]:
        assert json.loads(succeed("--print-targets", *flags, env=env))["targets"] == [target]
    assert re.search(f"{target} +taken", succeed("--devices", env=env))


def test_an_upgrade_does_not_settle_for_the_nearest_target(library, emulated):
    described = json.dumps(manifest(library) | {"targets": ["sm_110"]})
    (library / "manifest.json").write_text(described)
    assert "is for sm_110" in refusal("--upgrade", library, env=emulated(nvrtc=[12]))
    assert (library / "manifest.json").read_text() == described


def replayed(env, tmp_path):
    """kvx-run, on a library for the devices present."""
    succeed("--preset", "q8_0", "--q-heads", 1, "--head-dim", 32, "-o", tmp_path / "out", env=env)
    trace = write_trace(tmp_path / "trace.safetensors", [40, 1, 32])
    flags = ("--input", trace, "--prefill", 38, "--json")
    return run(tmp_path / "out", *flags, program="kvx-run", env=env)


@pytest.mark.parametrize(("gpu", "driver", "target"), [(121, 12, "sm_120"), (130, 13, "sm_121")])
def test_the_nearest_target_runs_and_is_named(gpu, driver, target, emulated, tmp_path):
    report = json.loads(replayed(emulated(gpu=gpu, driver=driver), tmp_path).stdout)
    assert manifest(tmp_path / "out")["nvrtc"].startswith(f"{driver}.")
    assert report["decode"]["error"] < 0.02
    assert report["target"] == target
    assert report["target_reason"] == f"the nearest that the library has to sm_{gpu}"


def test_an_nvrtc_that_is_too_new_for_the_driver_is_named(emulated, tmp_path):
    message = replayed(emulated(driver=12, nvrtc=[13]), tmp_path).stderr
    assert re.search(r"driver of CUDA 12.*no newer than the driver.*kvx\[cuda12\]", message)
