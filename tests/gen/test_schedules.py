"""Which schedules a library gets: the defaults, tuned ones, and none that spills unannounced."""

import json

import pytest
from kvx_gen import KIVI, manifest, run, schedules, steps, succeed, write, write_trace

CUDA = (*KIVI, "--target", "sm_90")
CROWDED = "warps=16,stages=2,queries=4,blocks=1"
ROOMY = "warps=2,stages=1,queries=4,blocks=1"


def resident_threads(schedule):
    fields = dict(field.split("=") for field in schedule.split(","))
    return 32 * int(fields["warps"]) * int(fields["blocks"])


@pytest.fixture
def generate(fake_nvrtc, tmp_path):
    """Writes tmp_path/library, in which kernels with more resident threads than `roomy` spill."""

    def warnings(*flags, roomy=1024):
        env = fake_nvrtc | {"KVX_FAKE_ROOMY_THREADS": roomy}
        done = run(*CUDA, *flags, "-o", tmp_path / "library", env=env)
        assert done.returncode == 0, done.stderr
        return done.stderr

    return warnings


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "library"


def database(path, shape, *winners):
    entry = {"device": "A GPU", "target": "sm_90", "shape": shape, "content": "0", "kv_heads": 1}
    entries = [
        entry | {"schedule": schedule, "batch": batch, "context": 1024}
        for batch, schedule in enumerate(winners, start=1)
    ]
    return write(path, {"version": 1, "entries": entries})


def test_the_default_is_the_likeliest_and_a_wider_one_serves_long_steps(generate, folder):
    assert generate() == ""
    default, wide = schedules(folder)
    assert default == succeed(*CUDA, "--emit", "schedules").split()[0]
    assert "queries=16" in wide
    assert manifest(folder)["rejected"] == []


def test_sixteen_query_heads_take_two_passes_of_eight(generate, folder):
    generate("--q-heads", 16, "--kv-heads", 1, "--dtype", "bf16")
    default, wide = schedules(folder)
    assert ("queries=8" in default, "queries=16" in wide) == (True, True)


def test_wide_heads_also_get_one_large_thread_block_for_small_batches(generate, folder):
    generate("--q-heads", 8, "--kv-heads", 1, "--head-dim", 256)
    assert schedules(folder) == [
        "warps=4,stages=2,queries=8,blocks=2",
        "warps=8,stages=2,queries=8,blocks=1",
    ]


def test_a_default_that_spills_gives_way_to_one_that_does_not(generate, folder):
    assert generate(roomy=256) == ""
    assert resident_threads(schedules(folder)[0]) == 256
    assert {kernel["local_bytes"] for kernel in manifest(folder)["kernels"]} == {0}
    rejected = manifest(folder)["rejected"]
    assert rejected[0]["schedule"] == succeed(*CUDA, "--emit", "schedules").split()[0]
    assert {kernel["role"] for kernel in rejected} == {"step", "append"}
    assert all(kernel["local_bytes"] > 0 for kernel in rejected)
    assert len(list(folder.glob("sources/step*.cu"))) == len(steps(folder))


def test_if_all_spill_the_least_bad_is_kept_with_a_warning(generate, folder):
    of_step, of_append = generate(roomy=0).splitlines()
    (kept,) = steps(folder)
    assert f"spills to {kept['local_bytes']} bytes" in of_step
    assert "append.0.sm_90 spills" in of_append
    assert kept["local_bytes"] <= min(
        other["local_bytes"] for other in manifest(folder)["rejected"]
    )


def test_forced_schedules_are_kept_in_order_even_if_they_spill(generate, folder):
    (warning,) = generate("--schedule", CROWDED, "--schedule", ROOMY, roomy=256).splitlines()
    assert schedules(folder) == [CROWDED, ROOMY]
    assert "warps16" in warning


def test_a_databases_schedules_are_compiled_in_unless_they_spill(generate, folder, tmp_path):
    generate()
    usual, shape = schedules(folder), steps(folder)[0]["shape"]
    assert "no entry" in generate("--db", database(tmp_path / "db.json", "another shape", ROOMY))
    assert "'speed'" in generate("--db", database(tmp_path / "db.json", shape, "speed=9"))
    assert schedules(folder) == usual

    generate("--db", database(tmp_path / "db.json", shape, CROWDED, ROOMY))
    assert schedules(folder) == [*usual, CROWDED, ROOMY]
    assert len(json.loads((folder / "tuning.json").read_text())["entries"]) == 2

    # The folder's own database counts from now on.
    (warning,) = generate(roomy=256).splitlines()
    assert "the tuned step.0.warps16" in warning
    assert ROOMY in schedules(folder)
    assert CROWDED not in schedules(folder)


def test_layers_that_differ_only_in_their_window_share_their_code(generate, folder, tmp_path):
    config = {"model_type": "gemma2", "num_hidden_layers": 2, "num_attention_heads": 2}
    generate("--model", write(tmp_path / "config.json", config))
    described = manifest(folder)
    assert [each["window"] for each in described["classes"]] == [4096, 0]
    windowed, full = (
        [k["source"] for k in described["kernels"] if k["class"] == c] for c in (0, 1)
    )
    assert windowed == full


def test_a_full_layer_that_shares_a_windowed_kernel_sees_every_token(folder, tmp_path):
    text = """kvx.cache @mixed {
      kvx.model layers 2 q_heads 1 head_dim 16
      kvx.keys none  kvx.values none
      kvx.layers 0 { kvx.attention sliding_window 20 }
    }"""
    succeed(write(tmp_path / "mixed.mlir", text), "--target", "vulkan-portable", "-o", folder)
    assert len({kernel["content"] for kernel in steps(folder)}) == 1
    trace = write_trace(tmp_path / "trace.safetensors", [300, 1, 16])
    replay = (folder, "--input", trace, "--prefill", 290, "--json")
    windowed, full = (
        json.loads(succeed(*replay, "--layer", layer, program="kvx-run")) for layer in (0, 1)
    )
    assert max(windowed["decode"]["error"], full["decode"]["error"]) < 2e-3
    assert windowed["page_bytes"] < full["page_bytes"]
