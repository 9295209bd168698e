"""The commands and the benchmark script on libraries with a policy."""

import re
import shutil
import sys

import numpy as np
import pytest
from commands import DIM, KV_HEADS, Q_HEADS, QUICKLY, ROOT, entries, succeed
from safetensors.numpy import load_file, save_file

TOKENS = 200


@pytest.fixture(scope="module")
def h2o(generate):
    return generate("--preset", "kivi", "--policy", "h2o")


@pytest.fixture(scope="module")
def minikv(generate):
    return generate("--preset", "minikv", "--layers", 2)


@pytest.fixture
def trace():
    random = np.random.default_rng(2)
    return {
        name: random.standard_normal((TOKENS, heads, DIM)).astype(np.float16)
        for name, heads in {"q": Q_HEADS, "k": KV_HEADS, "v": KV_HEADS}.items()
    }


def replay(library, trace, folder, *flags):
    source, result = folder / "in.safetensors", folder / "out.safetensors"
    save_file(trace, source)
    report = library.json("kvx-run", "--input", source, "--output", result, *flags)
    return report, load_file(result)


def test_run_gives_survivors_by_position_and_chunks_are_prompts(minikv, trace, tmp_path):
    assert replay(minikv, trace, tmp_path, "--prefill", 190)[0]["kept"] == 128 + 10
    report, result = replay(minikv, trace, tmp_path, "--prefill", 160, "--chunk", 8)
    kept = result["kept"].astype(bool)
    assert (report["policy"], report["kept"]) == ("minikv", 128)
    assert (kept[:, :-64].sum(axis=1) == 64).all() and kept[:, -64:].all()
    assert not np.array_equal(kept[0], kept[1])
    for name, given in ("keys", trace["k"]), ("values", trace["v"]):
        assert np.array_equal(result[name].any(axis=-1), kept)
        # The newest survivors are still in the residual.
        assert np.array_equal(result[name][:, -8:], given[-8:].swapaxes(0, 1))
    assert report["prefill"]["error"] < 2e-3 < report["decode"]["error"]
    assert 0 < report["ledger_bytes"] < report["bytes"]
    text = succeed("kvx-run", minikv.folder, "--input", tmp_path / "in.safetensors")
    assert "minikv keeps 128 of 200 tokens" in text


def test_run_passes_hints_to_a_policy_that_reads_them(generate, kivi, trace, tmp_path):
    budget = ("--pin-first", 0, "--heavy-tokens", 10, "--recent-tokens", 4, "--slack", 0)
    library = generate("--preset", "f16", "--policy", "kvcachex", *budget)
    trace["hints"] = np.zeros(TOKENS, np.float32)
    trace["hints"][50:150:10] = 100
    kept = replay(library, trace, tmp_path)[1]["kept"]
    assert list(np.flatnonzero(kept[0])) == [*range(50, 150, 10), *range(196, 200)]
    assert replay(kivi, trace, tmp_path)[0]["policy"] is None

    save_file(trace | {"hints": trace["hints"][:5]}, tmp_path / "short")
    assert "hints needs the shape" in library.refusal("kvx-run", "--input", tmp_path / "short")


@pytest.mark.graphs
def test_bench_keeps_the_workloads_tokens_unless_they_are_a_prompt(h2o):
    (kept,) = h2o.json("kvx-bench", "--workload", "2x400", *QUICKLY)
    (prompt,) = h2o.json("kvx-bench", "--workload", "2x400", "--prompt", *QUICKLY)
    assert (kept["kept"], prompt["kept"]) == (400, 200)
    assert 0 < prompt["bytes"] < kept["bytes"]


def test_bench_lets_staggered_sequences_join_one_by_one(minikv, kivi):
    # This policy never evicts while decoding, so what is kept tells how many steps each has taken.
    (row,) = minikv.json("kvx-bench", "--workload", "2x256", "--staggered", *QUICKLY)
    assert row["staggered"] and row["kept"] == 256 + (8 + 4) / 2
    assert "--staggered: the library has no policy" in kivi.refusal("kvx-bench", "--staggered")


@pytest.mark.full
def test_bench_appends_with_queries_and_takes_ragged_batches(minikv, kivi):
    flags = ("--replays", 1, "--rotate-mb", 0)
    assert minikv.json("kvx-bench", "--workload", "2x200", "--append", *flags)[0]["append_us"] > 0
    assert minikv.json("kvx-bench", "--workload", "3x111", "--ragged", *flags)[0]["kept"] == 111
    assert "--prompt" in kivi.refusal("kvx-bench", "--prompt")


@pytest.mark.full
def test_a_tuned_entry_is_found_by_the_tokens_kept(h2o, tmp_path):
    library = h2o._replace(folder=shutil.copytree(h2o.folder, tmp_path / "library"))
    last = library.candidates()[-1]
    library.json("kvx-tune", "--workload", "2x200", "--schedule", last, *QUICKLY)
    assert [entry["context"] for entry in entries(library.folder / "tuning.json")] == [200]
    (row,) = library.json("kvx-bench", "--workload", "2x400", "--prompt", *QUICKLY)
    assert (row["schedule"], row["tuning"]) == (last, "exact")


@pytest.mark.full
def test_the_benchmark_script_prints_every_row(kivi):
    flags = ("--device", kivi.device, "--target", kivi.target, "--workload", "1x16")
    flags += ("--kept", 256, "--steps", 8, "--prompt", 64)
    text = succeed(sys.executable, ROOT / "benchmarks/eviction.py", *flags)
    results = [line.split(" | ")[1] for line in text.splitlines() if line.startswith("| ")][1:]
    assert [re.sub(r"[\d.]+", "", result) for result in results] == [
        *["x"] * 6,
        *["needs CUDA", "%", "x", "x", "needs CUDA"],
    ]
    pages, error = (float(result[:-1]) for result in results[:2])
    assert pages >= 1 and error == pytest.approx(1, abs=0.2)  # eight steps repack nothing
