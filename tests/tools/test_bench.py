import sys

import pytest
from commands import DIM, KV_HEADS, QUICKLY, ROOT, entries, run, succeed


def kivi_bytes(length):
    """At 2 bits with 32 bits of parameters for 32 values, and the rest in 16 bits."""
    flushed = (length - length % 128) + max(0, length - 128)
    return KV_HEADS * DIM * (flushed * 3 / 8 + (2 * length - flushed) * 2)


@pytest.mark.graphs
def test_one_object_for_each_workload(kivi):
    rows = kivi.json("kvx-bench", "--workload", "1x300,3x40", *QUICKLY)
    assert [(row["batch"], row["context"]) for row in rows] == [(1, 300), (3, 40)]
    for row in rows:
        assert (row["device"], row["tuning"]) == (kivi.device, "default")
        assert row["step_us"] > 0 and row["read_only_us"] > 0
        assert row["share"] == pytest.approx(row["read_only_us"] / row["step_us"])


@pytest.mark.graphs
@pytest.mark.parametrize(("tokens", "replays"), [(1, 1), (4, 3)])
def test_bytes_are_those_of_the_timed_steps_across_a_flush(kivi, tokens, replays):
    flags = ("--steps", 4, "--tokens", tokens, "--replays", replays, "--rotate-mb", 0)
    (row,) = kivi.json("kvx-bench", "--workload", "2x254", *flags)
    mean = sum(2 * kivi_bytes(254 + step * tokens) for step in range(4)) / 4
    assert row["bytes"] == pytest.approx(mean, abs=1)


@pytest.mark.graphs
def test_copies_add_up_to_the_rotation(kivi):
    flags = ("--steps", 1, "--replays", 1, "--rotate-mb", 1)
    (row,) = kivi.json("kvx-bench", "--workload", "4x500", *flags)
    assert (row["copies"] - 1) * row["bytes"] <= 1e6 < row["copies"] * row["bytes"]


def test_a_ragged_batch_has_as_many_tokens_in_lengths_a_hundredfold_apart(kivi):
    flags = ("--steps", 1, "--replays", 1, "--rotate-mb", 0)
    (row,) = kivi.json("kvx-bench", "--workload", "2x505", "--ragged", *flags)
    assert row["ragged"]
    assert row["bytes"] == kivi_bytes(10) + kivi_bytes(1000)


def test_the_hosts_cost_comes_with_the_memory_of_the_whole_batch(kivi):
    one, three = kivi.json("kvx-bench", "--workload", "1x300,3x300", "--host", "--steps", 2)
    assert one["plan_host_us"] > 0 and one["step_host_us"] > 0
    assert kivi_bytes(302) <= one["used_bytes"] <= one["reserved_bytes"]
    assert three["used_bytes"] == 3 * one["used_bytes"]


@pytest.mark.graphs
def test_append_is_timed_beside_a_copy(kivi):
    flags = ("--append", "--replays", 2, "--rotate-mb", 0)
    (row,) = kivi.json("kvx-bench", "--workload", "2x200", *flags)
    assert row["bytes"] == 2 * 200 * KV_HEADS * 2 * DIM * 2
    assert row["append_us"] > 0 and row["copy_us"] > 0


def test_all_schedules(kivi):
    rows = kivi.json("kvx-bench", "--workload", "1x100", "--schedule", "all", *QUICKLY)
    assert [row["schedule"] for row in rows] == kivi.compiled_schedules()
    assert {row["tuning"] for row in rows} == {"forced"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((("--workload", text), "--workload") for text in ("8", "0x8", "8x", "1x2x3", "1x99e9")),
        (("--workload", "1x100", "--ragged"), "--ragged"),
        (("--workload", "2x16777216", "--ragged"), "--ragged"),
        (("--workload", "65536x16777216"), "needs about"),
        (("--tokens", 0), "--tokens"),
        (("--append", "--tokens", 2), "--append"),
        (("--workload", "1x100", "--schedule", "fastest"), "fastest"),
    ],
)
def test_a_bad_flag_is_named(kivi, flags, cause):
    assert cause in kivi.refusal("kvx-bench", *flags)


def test_the_shipped_tuning_script(kivi, tmp_path):
    flags = (
        "--device",
        kivi.device,
        "--target",
        kivi.target,
        "--jobs",
        2,
        "--only",
        "kivi-2bit-small",
    )
    flags += ("--workload", "1x20", "--prompts", "1x20", "--db", tmp_path / "shipped.json")
    script = (sys.executable, ROOT / "benchmarks/shipped_tuning.py", *flags)
    late = run(*script, "--seconds", 0, "--jobs", 1, "--more-workloads", "2x30")
    *missed, _ = late.stdout.splitlines()
    assert late.returncode == 1 and [
        line.partition("kivi-2bit-small's ")[2] for line in missed
    ] == [
        f"{search}: no time is left"
        for search in ("step at 1x20", "score at 1x20", "append at 1x20", "step at 2x30")
    ]
    for kernel, only in (("step", "stages=0,queries=1,blocks=8"), ("append", "append:blocks=8")):
        flags = ("--kernel", kernel, "--more-workloads", "", f"--tune-flags=--schedule {only}")
        assert f"kivi-2bit-small's {kernel}\n  1x20: " in succeed(*script, *flags)
    append, step = entries(tmp_path / "shipped.json")
    assert append["schedule"].startswith("append:") and step["schedule"].startswith("warps=")
    assert append["kv_heads"] == step["kv_heads"] == 2


def test_the_tables_script(kivi):
    flags = ("--device", kivi.device, "--target", kivi.target, "--workload", "2x60")
    text = succeed(sys.executable, ROOT / "benchmarks/tables.py", *flags, "--only", "kivi-4bit")
    rows = [line for line in text.splitlines() if line.startswith("| ")]
    assert rows[1].startswith("| `kivi-4bit` |") and "%" in rows[1]
    assert [row.endswith("x |") for row in rows[3:]] == [True] * 2
