"""kvx.compile, its cache on disk, tuning, and the search for NVRTC."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from reference import BOUND, GEOMETRY, attention, error, feed, tokens

import kvx
from kvx import _commands, _cuda

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 128,
}
SPEC = "kvx.cache @mine {\n  kvx.keys none\n  kvx.values none\n}\n"


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KVX_CACHE_DIR", str(tmp_path / "a cache"))
    return tmp_path / "a cache"


def test_the_same_content_is_compiled_once(exact, device, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("\ufeff" + json.dumps(CONFIG))
    monkeypatch.setenv("PATH", "")  # so that compiling would fail
    for model in (CONFIG, tmp_path, str(tmp_path / "config.json")):
        assert kvx.compile("f16", model=model, target=device.target).path == exact.path
    assert pickle.loads(pickle.dumps(exact)).path == exact.path


def test_a_spec_is_known_by_its_content(device, tmp_path):
    file = tmp_path / "spec.mlir"
    file.write_text(SPEC)
    first = kvx.compile(file, target=device.target, **GEOMETRY)
    assert (first.name, first.targets, first.layers) == ("mine", (device.target,), 2)
    assert kvx.compile("// the same\n" + SPEC, target=device.target, **GEOMETRY).path == first.path
    file.write_text(SPEC.replace("mine", "changed"))
    assert kvx.compile(str(file), target=device.target, **GEOMETRY).name == "changed"


def test_processes_share_one_compilation(own_folder, tmp_path):
    counting = tmp_path / "bin/cc"
    counting.parent.mkdir()
    counting.write_text(f'#!/bin/sh\necho >> "{tmp_path}/runs"\nexec "{shutil.which("cc")}" "$@"\n')
    counting.chmod(0o755)
    environment = {**os.environ, "PATH": f"{counting.parent}:{os.environ['PATH']}"}
    script = f"import kvx; print(kvx.compile('f16', target='vulkan', **{GEOMETRY}).path)"
    children = [
        subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE)
        for _ in range(4)
    ]
    assert len({child.communicate()[0] for child in children}) == 1
    assert [child.returncode for child in children] == [0] * 4
    assert (tmp_path / "runs").read_text() == "\n"


def test_a_damaged_entry_is_compiled_again(exact, device, own_folder):
    folder = shutil.copytree(exact.path, own_folder / exact.path.parent.name / exact.path.name)
    os.truncate(folder / "libkvx_f16.so", 1000)
    (folder / "manifest.json").write_text("{")
    cache = kvx.Cache(kvx.compile("f16", target=device.target, **GEOMETRY), device)
    q, k, v = tokens(3)
    assert cache.library.path == folder
    assert error(feed(cache, cache.sequence(), q, k, v), attention(q, k, v)[0]) < BOUND


def test_a_library_is_kept_for_each_described_device(own_folder, tmp_path):
    def limits(shared_bytes):
        file = tmp_path / "device.json"
        file.write_text(json.dumps({"version": 1, "maxComputeSharedMemorySize": shared_bytes}))
        folder = kvx.compile("f16", target="vulkan-portable", for_device=file, **GEOMETRY).path
        (kept,) = json.loads((folder / "manifest.json").read_text())["devices"]
        return json.loads((folder / kept).read_text())["maxComputeSharedMemorySize"]

    assert [limits(16384), limits(20000)] == [16384, 20000]


def test_a_forced_schedule_comes_back_after_tuning(own_folder, device):
    schedule = "warps=1,stages=0,queries=1,blocks=3"
    arguments = {"target": device.target, "schedule": schedule, **GEOMETRY}
    other = schedule.replace("blocks=3", "blocks=8")
    if device.id.startswith("cuda"):
        arguments["schedule"] = schedule = "warps=2,stages=1,queries=4,blocks=3"
        other = schedule.replace("blocks=3", "blocks=2")
    kvx.compile("f16", **arguments).tune(device, workload="1x64", schedule=other, steps=2)
    cache = kvx.Cache(kvx.compile("f16", **arguments), device)
    assert cache.stats().schedule == schedule


def test_a_missing_c_compiler_is_named(own_folder, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(kvx.CommandError, match=r"C compiler.* no cc on PATH"):
        kvx.compile("f16", target="vulkan", **GEOMETRY)


def test_a_cache_folder_that_cannot_be_written(own_folder):
    own_folder.write_text("")
    with pytest.raises(kvx.CommandError, match=r"cannot write in .*a cache"):
        kvx.compile("f16", target="vulkan", **GEOMETRY)


@pytest.mark.parametrize(
    ("spec", "arguments", "message"),
    [
        ("kiwi", {}, "kiwi.*kivi"),
        ("kivi", {"bits": 9}, "--bits"),
        ("kivi", {"bitz": 2}, "--bitz"),
        ("kivi", {"bits": "2 --list"}, "--bits"),
        ("kivi", {"output": "there"}, "'output' is not an option"),
        ("kivi", {"dtype": "float32"}, "--dtype"),
        ("kivi", {"target": "sm_10"}, "sm_10"),
        ("kivi", {"model": "absent.json"}, "absent.json"),
        ("kivi", {"model": {"hidden_size": 64}}, "^config: .*num_hidden_layers"),
        ("kivi", {"model": 3}, "model is an object of type int"),
        ("kivi", {"db": "absent.json"}, "absent.json"),
        ("absent.mlir", {}, "absent.mlir"),
        ("kvx.cache @x {\n  kvx.keys ? }", {}, "^spec:2:"),
    ],
)
def test_bad_input_is_named(spec, arguments, message):
    with pytest.raises(kvx.Error, match=message):
        kvx.compile(spec, **{**GEOMETRY, "target": "vulkan", **arguments})


def test_tuning_reaches_later_caches_and_compiles(exact, device, own_folder):
    shutil.copytree(exact.path, own_folder / exact.path.parent.name / exact.path.name)
    library = kvx.compile("f16", target=device.target, **GEOMETRY)

    def tuning(library):
        cache = kvx.Cache(library, device)
        sequence = cache.sequence()
        feed(cache, sequence, *tokens(64))
        feed(cache, sequence, *tokens(1))
        return cache.stats()

    before = tuning(library)
    assert before.tuning != "exact"
    (result,) = library.tune(device, workload=["1x64"], schedule=before.schedule, rotate_mb=0)
    assert (result["context"], result["schedule"]) == (64, before.schedule)
    assert tuning(library).tuning == "exact"
    assert tuning(kvx.compile("f16", target=device.target, **GEOMETRY)).tuning == "exact"
    with pytest.raises(kvx.CommandError, match="--workload"):
        library.tune(device, workload="many")


def test_an_unreadable_tuning_database_is_a_warning(exact, tmp_path):
    (tmp_path / "tuning.json").write_text('{"version": 1, "entr')
    with pytest.warns(RuntimeWarning, match="default schedules"):
        kvx.Library(exact.path, tmp_path / "tuning.json")


@pytest.mark.cuda
def test_the_default_target_is_the_device_present(device):
    assert _cuda.present_targets() == ([device.target] if device.id.startswith("cuda") else [])


def test_nvrtc_is_found_in_wheels_and_toolkits(tmp_path, monkeypatch):
    def install(name):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
        return str(tmp_path / name)

    def found(driver):
        monkeypatch.setattr(_cuda, "_query", lambda function: driver)
        return _commands.environment("kvx-gen")["KVX_NVRTC"]

    monkeypatch.delenv("KVX_NVRTC", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    toolkit = install("toolkit/lib64/libnvrtc.so.13")
    assert found(driver=13000) == toolkit
    twelve = install("site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    assert found(driver=13000) == twelve
    thirteen = install("site/nvidia/cu13/lib/libnvrtc.so.13")
    assert [found(13000), found(0), found(12080)] == [thirteen, thirteen, twelve]
    monkeypatch.setenv("KVX_NVRTC", "mine.so")
    assert found(driver=13000) == "mine.so"
