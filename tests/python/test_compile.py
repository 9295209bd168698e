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
from kvx import _commands
from kvx._paths import PREFIX

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_size": 128,
}
EMULATOR = PREFIX / "emulator"
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


@pytest.mark.parametrize("manifest", ["{", "[]", '{"digests": []}'])
def test_a_damaged_entry_is_compiled_again(manifest, exact, device, own_folder):
    folder = shutil.copytree(exact.path, own_folder / exact.path.parent.name / exact.path.name)
    os.truncate(folder / "libkvx_f16.so", 1000)
    (folder / "manifest.json").write_text(manifest)
    cache = kvx.Cache(kvx.compile("f16", target=device.target, **GEOMETRY), device)
    q, k, v = tokens(3)
    assert cache.library.path == folder
    assert error(feed(cache, cache.sequence(), q, k, v), attention(q, k, v)[0]) < BOUND


@pytest.mark.parametrize(
    ("name", "page"),
    [
        *(("libkvx_f16.so", page) for page in (0, 1, 9, -2, -1)),
        *((name, 0) for name in ("manifest.json", "spec.mlir", "sources/library.c")),
    ],
)
def test_an_entry_with_a_page_zeroed_is_compiled_again(name, page, exact, device, own_folder):
    folder = shutil.copytree(exact.path, own_folder / exact.path.parent.name / exact.path.name)
    whole = (folder / name).read_bytes()
    start = range(0, len(whole), 4096)[page]
    with (folder / name).open("r+b") as file:
        file.seek(start)
        file.write(bytes(len(whole[start : start + 4096])))
    assert (folder / name).read_bytes() != whole
    assert kvx.compile("f16", target=device.target, **GEOMETRY).path == folder
    assert (folder / name).read_bytes() == whole


def test_a_damaged_tuning_database_is_set_aside(exact, device, own_folder):
    folder = shutil.copytree(exact.path, own_folder / exact.path.parent.name / exact.path.name)
    (folder / "tuning.json").write_bytes(bytes(4096))
    with pytest.warns(RuntimeWarning, match="tuning.damaged.json is set aside"):
        kvx.compile("f16", target=device.target, **GEOMETRY)
    assert (folder / "tuning.damaged.json").read_bytes() == bytes(4096)
    assert not (folder / "tuning.json").exists()


def test_a_model_is_taken_by_its_name_on_the_hub(device):
    library = kvx.compile("f16", model=HUB_MODEL, target=device.target)
    assert (library.layers, library.q_heads, library.kv_heads, library.key_dim) == (30, 9, 3, 64)
    command = [sys.executable, "-c", "from kvx._commands import gen; gen()", "--preset=f16"]
    for model in (["--model", HUB_MODEL], [f"--model={HUB_MODEL}"]):
        spec = subprocess.check_output([*command, *model, "--emit=spec"], text=True)
        assert spec == (library.path / "spec.mlir").read_text()

    offline = {**os.environ, "HF_HUB_OFFLINE": "1"}
    command += ["--model=no/such-model", "--emit=spec"]
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 1
    assert message.startswith("kvx-gen: error: the model no/such-model is not a file or a folder")


def test_a_folder_wins_over_a_name_on_the_hub(exact, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(kvx.NotFoundError, match=r"needs huggingface_hub.*kvx\[hf\]"):
        kvx.compile("f16", model=HUB_MODEL, target=device.target)
    (tmp_path / HUB_MODEL).mkdir(parents=True)
    (tmp_path / HUB_MODEL / "config.json").write_text(json.dumps(CONFIG))
    assert kvx.compile("f16", model=HUB_MODEL, target=device.target).path == exact.path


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
        ("kivi", {"bitz": 2}, "'bitz' is not an option here; did you mean bits=2"),
        ("kivi", {"nbits": 2}, "'nbits' is not an option here; did you mean bits=2"),
        ("kivi", {"q_group_size": 64}, "did you mean group_size=64"),
        ("kivi", {"residual_len": 64}, "did you mean residual_length=64"),
        ("kivi", {"num_sink_tokens": 4}, "did you mean pin_first=4"),
        ("kivi", {"start_size": 4}, "did you mean pin_first=4"),
        ("kivi", {"window_length": 256}, "did you mean recent_tokens=256"),
        ("kivi", {"backend": "hqq"}, "'backend' is not an option here; give a preset"),
        ("kivi", {"axis_key": 0}, "'axis_key' is not an option here; the groups"),
        ("kivi", {"use_flash": True}, "'use_flash' is not an option here; leave it out"),
        ("kivi", {"max_byte": 1}, "'max_byte' is not an option here; a cache takes max_bytes"),
        ("kivi", {"xyz": 1}, "'xyz' is not an option here; the overrides are .*bits, .*pin_first"),
        ("kivi", {"sinks": 4}, "sinks is 4, but it is True or False.*pin_first=4"),
        ("kivi", {"sinks": 1}, "sinks is 1, .*pin_first=1"),
        ("kivi", {"mean": 4}, "--mean"),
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


def test_tuning_reaches_later_caches_and_compiles_and_outlives_damage(exact, device, own_folder):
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
    for name in ("libkvx_f16.so", "manifest.json"):
        os.truncate(library.path / name, 100)
        assert tuning(kvx.compile("f16", target=device.target, **GEOMETRY)).tuning == "exact"
        assert (library.path / name).stat().st_size > 100
    with pytest.raises(kvx.CommandError, match="--workload"):
        library.tune(device, workload="many")


def test_an_unreadable_tuning_database_is_a_warning(exact, tmp_path):
    (tmp_path / "tuning.json").write_text('{"version": 1, "entr')
    with pytest.warns(RuntimeWarning, match="default schedules"):
        kvx.Library(exact.path, tmp_path / "tuning.json")


def test_nvrtc_is_found_in_wheels_and_toolkits(tmp_path, monkeypatch):
    def install(name):
        (tmp_path / name).parent.mkdir(parents=True)
        return str(shutil.copy(EMULATOR / "libnvrtc.so", tmp_path / name))

    def found(driver):
        monkeypatch.setenv("KVX_EMULATOR_CUDA", str(driver))
        printed = _commands.run("kvx-gen", "--print-targets", "--target=sm_90")
        return json.loads(printed)["nvrtc"]["file"]

    for name in ("KVX_NVRTC", "KVX_NVRTC_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(EMULATOR))
    toolkit = install("toolkit/lib64/libnvrtc.so.13")
    assert found(driver=13) == toolkit
    twelve = install("site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12")
    assert found(driver=13) == twelve
    thirteen = install("site/nvidia/cu13/lib/libnvrtc.so.13")
    assert [found(13), found(0), found(12)] == [thirteen, thirteen, twelve]
    monkeypatch.setenv("KVX_NVRTC", toolkit)
    assert found(driver=12) == toolkit


def test_a_preset_with_a_hyphen_in_its_name(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("KVX_CACHE_DIR", str(tmp_path))
    library = kvx.compile("exl2-q4", q_heads=1, head_dim=32, target="vulkan-portable")
    assert library.name == "exl2-q4"
    assert "compiling exl2-q4 for" in capfd.readouterr().err
