"""The compiler is a real compiler: its stages stand alone, and any format gets the fast path."""

import re
import sys

import pytest
from kvx_gen import (
    KIVI,
    POLICIES,
    PRESETS,
    ROOT,
    SMALL,
    STANDARD,
    contents,
    manifest,
    run,
    steps,
    succeed,
    write,
    write_trace,
)

# No preset has these programs, this clipping, or these groups.
NEW_FORMAT = """
kvx.format @trimmed levels uniform bits 4 {
  kvx.parameters (%min, %max, %peak, %top) -> (f16, f16) {
    %keep = arith.constant 0.9375 : f32
    %low = arith.mulf %min, %keep : f32
    %high = arith.mulf %max, %keep : f32
    %range = arith.subf %high, %low : f32
    %scale = arith.divf %range, %top : f32
    kvx.yield %scale, %low
  }
  kvx.encode (%x, %scale, %offset, %top) {
    %height = arith.subf %x, %offset : f32
    %level = arith.divf %height, %scale : f32
    %code = math.round %level : f32
    kvx.yield %code
  }
}
kvx.cache @trimmed {
  kvx.keys   @trimmed group 64x1 residual block<64>
  kvx.values @trimmed group 1x64 residual sliding<32>
}
"""


def assert_no_local_memory(folder):
    """Except for the few bytes that docs/kvx-gen.md allows a kernel that decodes pages."""
    for kernel in manifest(folder)["kernels"]:
        assert kernel["registers"] > 0
        if "method=" in (kernel.get("schedule") or ""):
            assert kernel["local_bytes"] <= 64, kernel
        else:
            assert (kernel["spill_bytes"], kernel["local_bytes"]) == (0, 0), kernel


def default_ptx(folder, target):
    source = next(kernel["source"] for kernel in steps(folder) if kernel["target"] == target)
    return (folder / source).with_suffix(".ptx").read_text()


@pytest.mark.parametrize(("target", "stage"), [("sm_90", "cuda"), ("vulkan-portable", "spirv")])
@pytest.mark.parametrize(
    "flags",
    [
        "--preset kivi --sliding-window 64 --softcap 30 --sinks",
        "--preset exl2-q6 --head-dim 64 --dtype bf16",
        "--preset nf4",
        "--preset kvcachex",
    ],
)
def test_lane_ir_printed_and_parsed_again_gives_the_same_code(flags, target, stage, tmp_path):
    spec = (*SMALL, *flags.split(), "--target", target)
    printed = succeed(*spec, "--emit", "ir")
    again = write(tmp_path / "lane.mlir", succeed(input=printed, program="kvx-opt"))
    code = succeed(*spec, "--emit", stage)
    assert "kvx_step" in code
    assert succeed("--ir", again, "--target", target, "--emit", stage) == code


def test_a_new_format_gets_tensor_cores_and_bulk_copies_without_spills(tmp_path):
    folder = tmp_path / "library"
    spec = write(tmp_path / "trimmed.mlir", NEW_FORMAT)
    succeed(spec, *STANDARD, "--target", "sm_90", "-o", folder)
    ptx = default_ptx(folder, "sm_90")
    assert "mma.sync.aligned.m16n8k16" in ptx
    assert "cp.async.bulk" in ptx
    assert_no_local_memory(folder)


def test_two_blocks_of_the_evict_kernel_fit_a_compute_unit(tmp_path):
    """With one, a batch of 32 takes two waves at every step."""
    folder = tmp_path / "library"
    succeed("--preset", "kivi", "--policy", "h2o", *STANDARD, "--target", "sm_90", "-o", folder)
    (evict,) = (kernel for kernel in manifest(folder)["kernels"] if kernel["role"] == "evict")
    assert 2 * evict["threads"] * evict["registers"] <= 65536
    assert_no_local_memory(folder)


@pytest.mark.parametrize(
    ("target", "dtype"), [("sm_80", "bf16"), ("sm_89", "f16"), ("sm_121", "f16")]
)
def test_other_gpus_get_tensor_cores_and_asynchronous_copies(target, dtype, tmp_path):
    schedule = ("--schedule", "warps=4,stages=2,queries=4,blocks=2")
    flags = ("--preset", "kivi", *SMALL, "--dtype", dtype, *schedule)
    succeed(*flags, "--target", target, "-o", tmp_path)
    ptx = default_ptx(tmp_path, target)
    assert f".target {target}" in ptx
    assert re.search(rf"mma\.sync\S+\.{dtype}\.", ptx)
    assert "cp.async.cg" in ptx


@pytest.mark.parametrize(
    "flags",
    [
        "--preset kivi --bits 2",
        "--preset kivi --bits 4",
        *(
            pytest.param(flags, marks=pytest.mark.full)
            for flags in (
                *(f"--preset {name}" for name in PRESETS if name != "kivi"),
                *(f"--preset kivi --policy {name}" for name in POLICIES),
                "--preset kivi --dtype bf16",
                "--preset kivi --bits 3",
                "--preset kivi --head-dim 256",
                "--preset kivi --head-dim 100",
                "--preset kivi --head-dim 192 --value-dim 128",
                "--preset kivi --q-heads 71 --kv-heads 1 --head-dim 64",
                "--preset q8_0 --head-dim 256 --sliding-window 4096 --softcap 50",
            )
        ),
    ],
)
def test_default_kernels_use_tensor_cores_and_no_local_memory(flags, tmp_path):
    succeed(*STANDARD, *flags.split(), "--target", "sm_90", "-o", tmp_path)
    assert re.search(r"mma\.sync|wgmma\.mma_async", default_ptx(tmp_path, "sm_90"))
    assert_no_local_memory(tmp_path)


def test_a_library_holds_no_path(tmp_path):
    env = {"LD_RUN_PATH": tmp_path, "TMPDIR": tmp_path}
    succeed(*KIVI, "--target", "vulkan-portable", "-o", tmp_path / "out", env=env)
    dynamic = succeed("--dynamic", tmp_path / "out/libkvx_kivi.so", program="readelf")
    assert not re.search("RPATH|RUNPATH|NEEDED", dynamic)
    for name, data in contents(tmp_path / "out").items():
        assert not any(str(path).encode() in data for path in (ROOT, sys.prefix, tmp_path)), name


def test_a_library_with_any_page_zeroed_is_refused_by_name(library, tmp_path):
    def message(data):
        file.write_bytes(data)
        done = run(library, "--input", trace, program="kvx-run")
        assert done.returncode == 1
        (line,) = done.stderr.splitlines()
        return line

    file, trace = library / "libkvx_kivi.so", write_trace(tmp_path / "trace", [4, 1, 32])
    whole = file.read_bytes()
    succeed("--strip-all", "--remove-section=.comment", file, program="strip")
    assert "the library expects 2" in message(file.read_bytes()), "a stripped library loads"
    segments = succeed("--segments", "--wide", file, program="readelf")
    offset, size = re.findall(r"LOAD +(\w+) \w+ \w+ (\w+)", segments)[-1]
    for start in range(0, int(offset, 16) + int(size, 16), 4096):
        page = whole[start : start + 4096]
        damaged = whole[:start] + bytes(len(page)) + whole[start + 4096 :]
        assert damaged == whole or re.search(f"{file}.* is damaged", message(damaged)), start
