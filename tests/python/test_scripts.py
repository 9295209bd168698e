"""The torch.distributed example, and the benchmarks' scripts."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from families import tiny
from reference import BOUND, attention, error

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script(monkeypatch):
    def load(folder, name):
        monkeypatch.syspath_prepend(ROOT / folder)
        return importlib.import_module(name)

    return load


def run_ranks(ranks, output, preset):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    command += [ROOT / "examples/context_parallel.py", "--preset", preset, "--output", output]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    text = subprocess.check_output([*command, "--context=600"], env=environment, text=True)
    return torch.load(output).numpy(), sorted(map(int, re.findall(r"holds (\d+) tokens", text)))


def test_two_ranks_give_what_one_does(tmp_path, script):
    one, whole = run_ranks(1, tmp_path / "one.pt", "q8_0")
    two, shares = run_ranks(2, tmp_path / "two.pt", "q8_0")
    assert (whole, shares) == ([608], [260, 348])
    assert error(two, one) < BOUND

    blocks = [(256, 0), (256, 256), (88, 512), *((1, 600 + step) for step in range(8))]
    random_tokens = script("examples", "context_parallel").random_tokens
    q, k, v = map(torch.cat, zip(*(random_tokens(*block, "cpu") for block in blocks)))
    assert error(two, attention(q[-8:], k, v)[0]) < 0.02  # what 8 bits lose


@pytest.mark.parametrize("way", [[], ["--real-prompts"]], ids=["filled", "fed"])
def test_the_benchmark_runs_on_a_tiny_model(way, tmp_path, script, capsys):
    benchmark = script("benchmarks", "against_transformers")
    tiny("llama").config.save_pretrained(tmp_path)
    flags = ["--config", str(tmp_path), "--device=cpu", "--dtype=float16", "--preset=f16", *way]
    flags += ["--largest=0", "--tokens=2", "--decode=2x300,1x5"]
    benchmark.main(flags)
    rows = re.findall(r"\| (\w.*?) \| [\d.]+ \| [\d.]+ \|", capsys.readouterr().out)
    decoding = [f"Tokens a second, {size}" for size in ("2x300", "1x5")]
    static = [f"{name}, against the static cache" for name in decoding]
    assert rows == [*decoding, "Seconds to token 1", "Seconds to token 8", *static]

    measured = benchmark.Benchmark(benchmark.parse_flags(flags))
    assert measured.row_bytes(measured.standard, 300) == 300 * 2 * 2 * 64 * 2
    assert measured.row_bytes(measured.compressed, 300) >= 300 * 2 * 2 * 64 * 2
    with torch.no_grad():
        assert measured.fits(measured.compressed, 2, 100)


@pytest.mark.full
def test_smollm2_keeps_its_perplexity_past_its_context(script, capsys):
    script("benchmarks", "long_stream").main(["--recent-tokens=128", "--contexts=2", "--every=8"])
    ratios = re.findall(r"\| ([\d.]+) \|$", capsys.readouterr().out, re.MULTILINE)
    assert len(ratios) == 2
    assert all(float(ratio) < 1.2 for ratio in ratios)


def test_the_performance_picture_shows_the_pages_figures(script):
    plot = script("benchmarks", "plot")
    assert plot.PICTURE.read_text() == plot.draw(plot.PAGE.read_text()), "run benchmarks/plot.py"


@pytest.mark.parametrize("limit", [0, 1, 17, 57, 280, 300])
def test_the_search_finds_the_largest_batch(limit, script):
    largest = script("benchmarks", "against_transformers").largest
    assert 0.99 * limit <= largest(lambda batch: batch <= limit, 300) <= limit


@pytest.mark.full
@pytest.mark.parametrize(
    ("spec", "policy", "most"),
    [
        ("kivi", "h2o_mean", 1.5),
        ("kivi", "tova", 1.5),
        ("kvcachex", "tova", 1.2),
        ("kvx", "tova", 1.05),
    ],
)
def test_repacks_add_little_to_the_error_of_survivors(spec, policy, most, device, script):
    """Of 512 tokens, the older half has always left the residual buffer."""
    measure = script("benchmarks", "survivors").measure
    assert 0.9 < measure(spec, policy, device, kept=512, steps=2400).error <= most


@pytest.mark.full
@pytest.mark.parametrize(("spec", "policy"), [("kivi", "streaming"), ("kvx", "h2o_mean")])
def test_survivors_hold_few_more_pages_than_they_need(spec, policy, device, script):
    decay = script("benchmarks", "survivors").measure(spec, policy, device, kept=1024, steps=2400)
    assert 1 <= decay.pages <= 1.25
