"""What a new process meets: forks, unknown GPUs, no GPU at all, and first compiles."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from test_wheel import wheel  # noqa: F401

from kvx._paths import PREFIX

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
EMULATOR = PREFIX / "emulator"
PRELUDE = """
import os, sys
import kvx
from reference import BOUND, GEOMETRY, attention, error, feed, tokens

def attend(cache):
    q, k, v = tokens(3)
    assert error(feed(cache, cache.sequence(), q, k, v), attention(q, k, v)[0]) < BOUND
"""


def run(*command, env, **options):
    variables = {name: str(value) for name, value in env.items()}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def script(text, **variables):
    """In a process that has opened no device. The limit turns a hang into a failure."""
    source = PRELUDE + textwrap.dedent(text)
    return run(sys.executable, "-c", source, env={**os.environ, **variables}, cwd=HERE, timeout=600)


@pytest.mark.cuda
def test_a_worker_that_is_forked_after_compiling_makes_its_own_cache():
    script("""
        library = kvx.compile("f16", **GEOMETRY)
        with open("/proc/self/maps") as file:
            mapped = file.read()
        assert "libcuda" not in mapped and "libvulkan" not in mapped
        child = os.fork()
        cache = kvx.Cache(library)
        assert library.targets[0].startswith("vulkan") or library.targets == (cache.device.target,)
        attend(cache)
        sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)


@pytest.mark.cuda
def test_a_child_that_inherits_a_device_gets_errors_and_exits(exact, device):
    script(f"""
        import gc, pytest
        library = kvx.Library({str(exact.path)!r})
        cache = kvx.Cache(library, "{device}")
        sequence, array = cache.sequence(), cache.device.empty([4], "u8")
        attend(cache)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            attend(cache)
            sys.exit()
        for use in (
            lambda: kvx.Cache(library),
            lambda: kvx.Cache(library, "{device}"),
            lambda: cache.plan([sequence]),
            lambda: cache.step(0, *tokens(1)),
            lambda: sequence.drop(0),
            cache.sequence, cache.stats, cache.wait, sequence.fork, sequence.read, array.numpy,
        ):
            with pytest.raises(kvx.InvalidStateError, match="before this process was forked"):
                use()
        sequence.release()
        cache.release()
        del array, use
        gc.collect()
    """)


@pytest.mark.parametrize(("gpu", "cuda", "target"), [(121, 12, "sm_120"), (130, 13, "sm_121")])
def test_an_unknown_gpu_gets_the_nearest_target(gpu, cuda, target, tmp_path):
    source = """
        library = kvx.compile("f16", **GEOMETRY)
        cache = kvx.Cache(library)
        assert kvx.compile("f16", target=cache.device.target, **GEOMETRY).path == library.path
        attend(cache)
        print(cache.stats().target, cache.stats().target_reason)
    """
    nvrtc = shutil.copy(EMULATOR / "libnvrtc.so", tmp_path / f"libnvrtc.so.{cuda}")
    machine = {"KVX_EMULATOR_SM": gpu, "KVX_EMULATOR_CUDA": cuda, "KVX_NVRTC": nvrtc}
    printed = script(source, LD_LIBRARY_PATH=EMULATOR, **machine).stdout
    assert printed == f"{target} the nearest that the library has to sm_{gpu}\n"


def test_compiling_is_announced_and_a_cached_run_is_silent(device, tmp_path):
    if not device.is_cpu:
        pytest.skip("needs --device to be a CPU")
    source = f"""
        library = kvx.compile("f16", target="{device.target}", **GEOMETRY)
        attend(kvx.Cache(library, "{device}"))
        print("another cache", file=sys.stderr)
        attend(kvx.Cache(library, "{device}"))
    """
    folders = {"KVX_CACHE_DIR": tmp_path / "kvx", "MESA_SHADER_CACHE_DIR": tmp_path / "mesa"}
    impatient = "\n        kvx._progress.PATIENCE_SECONDS = 0.01"  # so that any CPU is slow enough
    lines = script(impatient + source, **folders).stderr.splitlines()
    assert lines[:2] == [
        f"kvx: compiling f16 for {device.target}",
        "kvx: compiling f16's step kernel of layer 0 for the CPU",
    ]
    assert lines[-1] == "another cache"
    assert script(source, **folders).stderr == "another cache\n"


@pytest.mark.full
def test_the_advice_for_no_driver_works_for_a_plain_venv(wheel, tmp_path):  # noqa: F811
    system_python, client = "/usr/bin/python3", shutil.which("micromamba")
    if not (Path(system_python).exists() and client):
        pytest.skip(f"needs {system_python} and micromamba")
    python = tmp_path / "venv/bin/python"
    run(system_python, "-m", "venv", "--without-pip", tmp_path / "venv", env={})
    user = {k: v for k, v in os.environ.items() if not k.startswith(("KVX_", "PYTHON", "VK_"))}
    run(sys.executable, "-m", "pip", "--python", python, "install", wheel, env=user)
    for name in ("quick_start.py", "reference.py"):
        shutil.copy(HERE / name, tmp_path)

    # As on a desktop. Only the environment has a C compiler.
    user.update(XDG_DATA_DIRS=tmp_path, CUDA_VISIBLE_DEVICES="", KVX_CACHE_DIR=tmp_path / "cache")
    hidden = {**user, "VK_LOADER_DRIVERS_DISABLE": "*"}
    advice = run(python.with_name("kvx-gen"), "--devices", env=hidden).stdout
    (packages,) = re.findall(r"`conda create -n kvx-cpu (.*?)`", advice)
    prefix = tmp_path / "kvx-cpu"
    run(client, "create", "--yes", "--prefix", prefix, *shlex.split(packages), env=user)
    activated = [client, "run", "--prefix", prefix, "env", f"PATH={prefix}/bin"]
    assert "ran on" in run(*activated, python, "quick_start.py", env=user, cwd=tmp_path).stdout
    shutil.rmtree(prefix)


@pytest.mark.full
def test_dev_serves_a_driver_for_cuda_12(tmp_path):
    """The demo's steps, but for tuning, which on the emulator would not keep its time."""

    def dev(*words, **variables):
        machine = {"KVX_EMULATOR_CUDA": 12, "KVX_NVRTC": "", "KVX_NVRTC_PATH": "", **variables}
        env = {**os.environ, "KVX_BUILD_DIR": PREFIX, "LD_LIBRARY_PATH": EMULATOR, **machine}
        return run(ROOT / "dev", *words, env=env).stdout

    library = tmp_path / "library"
    flags = shlex.split("--preset kivi --q-heads 9 --kv-heads 3 --head-dim 64")
    dev("build", "kvx-gen", "kvx-run")
    dev("run", "kvx-gen", *flags, "-o", library)
    assert json.loads((library / "manifest.json").read_text())["nvrtc"] == "12.9"

    # The emulator runs only what its own stand-in for NVRTC compiles.
    for major in (12, 13):
        shutil.copy(EMULATOR / "libnvrtc.so", tmp_path / f"libnvrtc.so.{major}")
    dev("run", "kvx-gen", *flags, "-o", library, KVX_NVRTC_PATH=tmp_path)
    trace = ["--input", ROOT / "examples/trace/smollm2.safetensors", "--prefill=764", "--json"]
    assert json.loads(dev("run", "kvx-run", library, *trace))["target"] == "sm_90"
