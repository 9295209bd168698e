"""Which schedules a library gets: the defaults, tuned ones, and none that spills unannounced."""

import json
import re
import shutil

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


def tiles(folder):
    """Each step kernel's queries and method."""
    fields = [dict(field.split("=") for field in each.split(",")) for each in schedules(folder)]
    return [(int(each["queries"]), each.get("method", "codes")) for each in fields]


def test_the_default_is_the_likeliest_and_wider_ones_serve_long_steps(generate, folder):
    assert generate() == ""
    assert schedules(folder)[0] == succeed(*CUDA, "--emit", "schedules").split()[0]
    assert tiles(folder) == [
        *[(4, "codes")] * 2,
        (16, "registers"),
        (32, "registers"),
        (64, "wgmma"),
        (128, "wgmma"),
    ]
    assert manifest(folder)["rejected"] == []


def test_other_gpus_take_prompts_without_wgmma(generate, folder):
    generate("--target", "sm_80")
    of_sm80 = [kernel["schedule"] for kernel in steps(folder) if kernel["target"] == "sm_80"]
    assert re.search("queries=128,.*method=shared", of_sm80[-1])
    assert "wgmma" not in "".join(of_sm80)


def test_sixteen_query_heads_decode_each_page_once(generate, folder):
    generate("--q-heads", 16, "--kv-heads", 1, "--dtype", "bf16")
    assert tiles(folder)[0] == (16, "registers")


def test_small_batches_get_one_large_thread_block(generate, folder):
    generate("--q-heads", 8, "--kv-heads", 1, "--head-dim", 256)
    assert schedules(folder)[:2] == [
        "warps=4,stages=2,queries=8,blocks=2",
        "warps=8,stages=2,queries=8,blocks=1",
    ]


@pytest.mark.parametrize(
    ("target", "fields", "cause"),
    [
        ("sm_90", "queries=32", "needs another method"),
        ("sm_90", "queries=8,method=registers", "needs 16 or 32 queries"),
        ("sm_90", "queries=128,method=wgmma", "8 warps for 64 queries, or 12 for 128"),
        ("sm_90", "queries=48,method=shared", "one more for every 16"),
        ("sm_90", "queries=64,method=shared,stages=1", "2 stages or more"),
        ("sm_90", "queries=32,method=channels", "needs 16 queries"),
        ("sm_90", "warps=3,queries=16,method=channels", "warps that divide the values'"),
        ("sm_90", "queries=64,method=fast", "must be codes, registers, shared, wgmma, channels,"),
        ("sm_100", "queries=64,method=wgmma", "method that sm_100 lacks"),
        ("vulkan-matrix", "queries=64,method=shared", "method that vulkan-matrix lacks"),
        ("vulkan-packed", "queries=16,method=registers", "method that vulkan-packed lacks"),
    ],
)
def test_a_method_says_what_it_needs(target, fields, cause):
    schedule = f"warps=8,stages=2,blocks=1,{fields}"
    done = run(*KIVI, "--target", target, "--schedule", schedule, "--emit", "ir")
    assert done.returncode != 0
    assert cause in done.stderr


def test_a_latent_is_named_as_the_reason_against_a_method():
    latent = ("--preset", "kvx", "--latent", "--q-heads", 16, "--kv-heads", 1, "--head-dim", 64)
    schedule = ("--schedule", "warps=4,stages=2,blocks=1,queries=16,method=registers")
    done = run(*latent, "--value-dim", 512, "--target", "sm_90", *schedule, "--emit", "ir")
    assert "a method that cannot attend to a latent" in done.stderr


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


def test_a_library_for_hopper_has_a_step_for_later_gpus(generate, folder):
    generate("--q-heads", 48, "--kv-heads", 1)
    methods = [method for _, method in tiles(folder)]
    assert methods[0] == "wgmma"
    assert set(methods) != {"wgmma"}


def test_entries_carry_over_to_similar_shapes(generate, folder, tmp_path):
    def has_entry(*flags):
        shutil.rmtree(folder)
        generate(*flags, "--kv-heads", 1, "--db", tuned)
        return ROOMY in schedules(folder)

    generate("--q-heads", 4, "--kv-heads", 1)
    tuned = database(tmp_path / "db.json", steps(folder)[0]["shape"], ROOMY)
    assert has_entry("--q-heads", 4, "--dtype", "bf16")
    assert has_entry("--q-heads", 3, "--sliding-window", 512)
    assert not has_entry("--q-heads", 5)
    assert not has_entry("--q-heads", 4, "--bits", 4)

    # A shape's own entries come first.
    assert has_entry("--q-heads", 3)
    generate(
        "--q-heads", 3, "--kv-heads", 1, "--db", database(tuned, steps(folder)[0]["shape"], CROWDED)
    )
    assert (CROWDED in schedules(folder), ROOMY in schedules(folder)) == (True, False)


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
