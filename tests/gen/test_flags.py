"""What each flag does to the spec, the stages that --emit prints, and what is refused."""

import re

import pytest
from kvx_gen import (
    KIVI,
    POLICIES,
    PRESETS,
    SMALL,
    contents,
    manifest,
    plan,
    refusal,
    run,
    succeed,
    write,
)

SPEC = "kvx.cache @mine {\n  kvx.keys @min_max bits 4 group 1x32\n  kvx.values none\n}\n"
CONFIG = {"num_hidden_layers": 3, "num_attention_heads": 4, "hidden_size": 256}


def cache_of(*flags):
    return succeed(*flags, "--emit", "spec").split("kvx.cache")[1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--policy none", "layers 1 q_heads 2 kv_heads 1 head_dim 32 dtype f16\n"),
        ("--layers 5", "layers 5 "),
        ("--q-heads 71", "q_heads 71 kv_heads 1 "),
        ("--kv-heads 2", "q_heads 2 kv_heads 2 "),
        ("--head-dim 100", "head_dim 100 dtype"),
        ("--value-dim 16", "head_dim 32 value_dim 16 "),
        ("--dtype bf16", "dtype bf16"),
        ("--sliding-window 77", "sliding_window 77"),
        ("--softcap 50", "softcap 50"),
        ("--scale 0.25", "scale 0.25"),
        ("--sinks", " sinks"),
        ("--bits 3", "keys @min_max bits 3 .*values @min_max bits 3 "),
        ("--quant-bits 4", "keys @min_max bits 4 .*values @min_max bits 4 "),
        ("--k-bits 8", "keys @min_max bits 8 .*values @min_max bits 2 "),
        ("--v-bits 1", "keys @min_max bits 2 .*values @min_max bits 1 "),
        ("--group-size 16", "group 16x1 .*group 1x16 "),
        ("--residual-length 64", "block<64>.*sliding<64>"),
        ("--residual block", "block<128>.*block<128>"),
    ],
)
def test_a_flag_changes_the_spec_with_hyphens_or_underscores(flags, expected):
    cache = cache_of(*KIVI, *flags.split())
    assert re.search(expected, cache, re.DOTALL)
    assert cache_of(*KIVI, *("--" + flags[2:].replace("-", "_")).split()) == cache


def test_a_model_file_gives_the_geometry_and_flags_amend_it(tmp_path):
    config = write(tmp_path / "config.json", CONFIG | {"torch_dtype": "bfloat16"})
    flags = (write(tmp_path / "mine.mlir", SPEC), "--model", config)
    assert "layers 3 q_heads 4 kv_heads 4 head_dim 64 dtype bf16" in cache_of(*flags)
    assert "kv_heads 2 head_dim 64 dtype f16" in cache_of(*flags, "--kv-heads=2", "--dtype=f16")


def test_list_describes_each_preset_and_policy_in_a_line():
    lines = [line.split(maxsplit=2) for line in succeed("--list").splitlines()]
    assert [name for name, kind, _ in lines if kind == "preset"] == PRESETS
    assert [name for name, kind, _ in lines if kind == "policy"] == POLICIES


def test_help_and_version():
    assert "--residual-length" in succeed("--help")
    assert re.fullmatch(r"kvx-gen \d+\.\d+\.\d+\n", succeed("--version"))


@pytest.mark.parametrize(
    ("stage", "mark"),
    [
        ("ir", "gpu.func @kvx_read("),
        ("cuda", ") kvx_read(u64 "),
        ("ptx", ".entry kvx_read("),
        ("spirv", "OpEntryPoint GLCompute %kvx_read"),
    ],
)
def test_emit_prints_a_stage_and_writes_nothing(stage, mark, tmp_path):
    text = succeed(*KIVI, "--emit", stage, "--kernel", "read", "-o", "unused", cwd=tmp_path)
    assert text.count(mark) == 1
    assert "kvx_step" not in text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "causes"),
    [
        ("--preset kiwi", ["'kiwi'", *PRESETS]),
        ("--policy lru", ["--policy", "'lru'", *POLICIES]),
        ("--target sm_75", ["--target", "'sm_75'", "sm_90"]),
        ("--target sm_900", ["--target", "'sm_900'", "sm_121"]),
        ("--target sm_080", ["--target", "'sm_080'", "sm_121"]),
        ("--bits 9", ["--bits", "1 to 8", "9"]),
        ("--k-bits two", ["--k-bits", "two"]),
        ("--group-size 24", ["--group-size", "multiple of 16"]),
        ("--residual-length 100", ["--residual-length", "multiple of its group size"]),
        ("--residual ring", ["--residual", "ring", "sliding"]),
        ("--paged --policy h2o", ["--paged", "evict"]),
        ("--head-dim 576", ["--head-dim", "512", "576"]),
        ("--value-dim 8", ["--value-dim", "16"]),
        ("--kv-heads 3", ["--kv-heads", "multiple"]),
        ("--layers 0", ["--layers"]),
        ("--dtype f32", ["--dtype", "bf16"]),
        ("--softcap nan", ["--softcap"]),
        ("--softcap 1e6", ["--softcap", "at most 1000"]),
        ("--sliding-window -1", ["--sliding-window"]),
        ("--plan 32", ["--plan", "BATCHxCONTEXT"]),
        ("--json", ["--json", "--plan"]),
        ("--emit sass", ["--emit", "ptx"]),
        ("--emit ptx", ["--emit", "vulkan-portable"]),
        ("--schedule warps=4", ["--schedule", "warps=1"]),
        ("--schedule speed=9", ["--schedule", "'speed'"]),
        ("--model absent.json", ["absent.json", "No such file"]),
        ("--db absent.json", ["absent.json", "No such file"]),
        ("--bitz=2", ["--bitz"]),
    ],
)
def test_a_bad_flag_is_named_and_changes_nothing(flags, causes, library, pristine):
    message = refusal(*KIVI, "--target", "vulkan-portable", "-o", library, *flags.split())
    assert all(cause in message for cause in causes), message
    assert contents(library) == contents(pristine)


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("", SPEC.replace("bits 4", "bits 12"), "input:2:3: bits must be from 1 to 8"),
        ("", SPEC.replace("min_max", "minmax"), "input:2:3: there is no format @minmax"),
        ("", SPEC[:-3], "input:3:"),
        ("", "", "needs a kvx.cache"),
        ("", "kvx.version 2\n" + SPEC, "version 2"),
        ("", "{" * 100_000, "nest deeper"),
        ("--model", {"num_hidden_layers": 2}, "'num_attention_heads' is missing"),
        ("--model", CONFIG | {"head_dim": 576}, "the head dim must be from 16 to 512, not 576"),
        ("--db", '{"version": 1, "entries": [{', "truncated"),
        ("--db", {"version": 99, "entries": []}, "version 99"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_named_and_changes_nothing(flag, text, cause, library, pristine, tmp_path):
    path = write(tmp_path / "input", text)
    flags = ("--preset", "kivi", flag, path) if flag else (path,)
    geometry = () if flag == "--model" else SMALL
    message = refusal(*flags, *geometry, "--target", "vulkan-portable", "-o", library)
    assert str(path) in message
    assert cause in message
    assert contents(library) == contents(pristine)


def test_what_is_missing_is_asked_for():
    assert "--preset" in refusal("--emit", "spec")
    assert "-o DIR" in refusal(*KIVI)
    assert "--model FILE" in refusal("--preset", "kivi", "--emit", "spec")


@pytest.mark.parametrize(
    ("variable", "target", "cause"),
    [("KVX_NVRTC", "sm_90", "KVX_NVRTC"), ("PATH", "vulkan-portable", "no cc on PATH")],
)
def test_a_missing_tool_is_named(variable, target, cause, library, pristine, tmp_path):
    env = {variable: tmp_path / "absent"}
    assert cause in refusal(*KIVI, "--target", target, "-o", library, env=env)
    assert contents(library) == contents(pristine)


def test_a_failing_c_compiler_is_quoted(library, pristine, tmp_path):
    write(tmp_path / "cc", "#!/bin/sh\necho no space left >&2\nexit 3\n").chmod(0o755)
    env = {"PATH": tmp_path}
    assert "no space left" in refusal(*KIVI, "--target", "vulkan-portable", "-o", library, env=env)
    assert contents(library) == contents(pristine)


def test_the_default_targets_are_the_devices_present(request, fake_nvrtc, tmp_path):
    folder = tmp_path / "library"
    no_cuda = {"CUDA_VISIBLE_DEVICES": ""}
    no_vulkan = {"VK_LOADER_DRIVERS_DISABLE": "*"}
    message = refusal(*KIVI, "-o", folder, env=no_cuda | no_vulkan)
    assert "no CUDA or Vulkan device" in message
    assert not folder.exists()

    emulator = fake_nvrtc | {"LD_LIBRARY_PATH": request.config.getoption("emulator")}
    # Whatever else the machine's Vulkan devices can do.
    no_halves = {"version": 1, "shaderFloat16": False}
    plain = {"KVX_VULKAN_DEVICE_FILE": write(tmp_path / "plain.json", no_halves)}
    for env, cuda in (no_cuda, []), (emulator, ["sm_90"]):
        assert run(*KIVI, "-o", folder, env=env | plain).returncode == 0
        assert manifest(folder)["targets"] == [*cuda, "vulkan-portable"]


def test_a_paged_library_is_still_one_when_it_is_upgraded(tmp_path):
    succeed(*KIVI, "--paged", "--target", "vulkan-portable", "-o", tmp_path)
    before = manifest(tmp_path)
    assert before["paged"] and "plan" in {kernel["role"] for kernel in before["kernels"]}
    succeed("--upgrade", tmp_path)
    assert manifest(tmp_path) == before


def test_a_plan_is_for_one_workload():
    assert "is a list; give one" in refusal(*KIVI, "--plan", "1x4096,2x4096")
    assert "has a comma" in refusal(*KIVI, "--plan", "1x4,096")


def test_a_plan_counts_each_kind_of_layer_and_the_peak_of_a_chunk(tmp_path):
    layers = [None, {"chunk": 1024}, {"kv_heads": 1, "head_dim": 512}, None, {"chunk": 1024}]
    model = {"kvx_model": 1, "layers": layers, "q_heads": 4, "kv_heads": 2, "head_dim": 64}
    flags = ("--preset", "f16", "--model", write(tmp_path / "model.json", model))
    described = plan(*flags, workload="1x1500")
    assert (described["layers"], described["model_layers"]) == (3, 5)
    kinds = [(kind["layers"], kind["head_dim"], kind["chunk"]) for kind in described["kinds"]]
    assert kinds == [(2, 64, 1024), (1, 512, 0)]
    assert [bits is None for bits in described["token_bits"]] == [x is None for x in layers]
    assert described["peak_bytes"] == described["bytes"]
    held = [plan(*flags, workload=f"1x{tokens}")["bytes"] for tokens in (1024, 1040, 1100)]
    assert plan(*flags, workload="1x1100")["peak_bytes"] == max(held) > held[-1]


def test_numbers_are_decimal():
    flags = ("--preset", "kivi", "--head-dim", "064", "--layers", "08")
    described = plan(*flags, "--q-heads", "010")
    assert [described[key] for key in ("q_heads", "head_dim", "layers")] == [10, 64, 8]
    assert "'0x10' is not a whole decimal" in refusal(*flags, "--q-heads", "0x10", "--plan", "1x1")
    assert "softcap 50 scale 0.125" in cache_of(*KIVI, "--scale", ".125", "--softcap", "+5e1")


@pytest.mark.parametrize(("text", "context"), [("128k", 131072), ("8K", 8192), ("1M", 1 << 20)])
def test_a_context_may_count_in_k_or_m(text, context):
    assert plan(*KIVI, workload=f"2x{text}")["context"] == context


@pytest.mark.parametrize(
    ("text", "shown"),
    [("1.5GiB", "1.50"), ("1.5 gi", "1.50"), ("80GB", "74.51"), ("80G", "74.51"), (2**31, "2.00")],
)
def test_memory_may_have_a_fraction_and_a_unit(text, shown):
    assert f"fits in {shown} GiB" in succeed(*KIVI, "--plan", "1x1", "--memory", text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("1,5GiB", "has a comma"), ("80gigs", "not a size"), ("-1GB", "range"), ("99EiB", "range")],
)
def test_a_bad_size_is_refused(text, cause):
    assert cause in refusal(*KIVI, "--plan", "1x1", f"--memory={text}")


@pytest.mark.parametrize("name", [r"a\22; int x; //", "../up", r"a\0Ab", "$(id)", "-o", "a" * 65])
def test_a_name_that_could_be_code_or_a_path_is_refused(name, tmp_path):
    cache = SPEC.replace("@mine", f'@"{name}"')
    own = f'kvx.format @"{name}" levels uniform {{ kvx.encode (%x, %top) {{ kvx.yield %x }} }}\n'
    for text in cache, own + SPEC:
        spec = write(tmp_path / "spec.mlir", text)
        assert "a name starts with a letter" in refusal(spec, *SMALL, "--emit", "cuda")


def test_no_text_of_a_spec_reaches_the_kernels(tmp_path):
    text = """// MARKER */
    kvx.format @MARKER levels uniform {
      kvx.encode (%MARKER, %top) {
        %y = arith.addf %MARKER, %top {note = "MARKER"} : f32 loc("MARKER")
        kvx.yield %y
      }
    }
    kvx.cache @mine { kvx.keys @MARKER bits 4  kvx.values none }"""
    folder = tmp_path / "a folder; $(MARKER) 'it'"
    folder.mkdir()
    spec = write(folder / "MARKER.mlir", text)
    assert "MARKER" not in succeed(spec, *SMALL, "--emit", "cuda")
    succeed(
        spec, *SMALL, "--target", "vulkan-portable", "-o", folder / "out", env={"TMPDIR": folder}
    )
    code = {name: data for name, data in contents(folder / "out").items() if ".mlir" not in name}
    assert "libkvx_mine.so" in code
    assert [name for name, data in code.items() if b"MARKER" in data] == []
