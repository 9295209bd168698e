"""--plan, against arithmetic and against what the runtime then holds."""

import json

import pytest
from kvx_gen import STANDARD, plan, succeed, write, write_trace

MIB = 1 << 20
LLAMA_2_7B = ("--layers", 32, "--q-heads", 32, "--head-dim", 128)


def test_two_bits_take_three_sixteenths_and_a_residual():
    described = plan("--preset", "kivi", *LLAMA_2_7B)
    geometry = [described[key] for key in ("layers", "q_heads", "kv_heads", "head_dim")]
    assert geometry == [32, 32, 32, 128]
    assert (described["page_bytes"], described["bytes_f16"]) == (384 * MIB, 2048 * MIB)
    assert described["bytes"] == described["page_bytes"] + described["ring_bytes"]
    assert 64 * MIB <= described["ring_bytes"] < 80 * MIB


@pytest.mark.parametrize("bits", range(1, 9))
def test_each_bit_costs_one_bit(bits):
    described = plan("--preset", "q4_0", *STANDARD, "--bits", bits)
    assert described["page_bytes"] / described["bytes_f16"] * 16 == bits + 0.5


def test_only_layers_with_a_cache_count_and_windows_bound_them(tmp_path):
    config = {
        "num_hidden_layers": 3,
        "num_attention_heads": 1,
        "head_dim": 64,
        "sliding_window": 100,
        "layer_types": ["sliding_attention", "linear_attention", "full_attention"],
    }
    flags = ("--preset", "f16", "--model", write(tmp_path / "config.json", config))
    described = plan(*flags, workload="3x10000")
    assert described["layers"] == 2
    assert described["bytes_f16"] == 3 * (100 + 10000) * 64 * 2 * 2


def test_a_latent_is_counted_once(tmp_path):
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 3, "num_attention_heads": 128}
    flags = ("--preset", "kvx", "--model", write(tmp_path / "config.json", config))
    described = plan(*flags, workload="2x8192")
    assert described["latent"] and described["bytes_f16"] == 2 * 8192 * 3 * (512 + 64) * 2
    assert described["bytes"] < 0.3 * described["bytes_f16"]
    assert "head dim 64, and a latent of 512" in succeed(*flags, "--plan", "1x1")


def test_memory_gives_a_verdict():
    flags = ("--preset", "kivi", *LLAMA_2_7B, "--memory", "1GiB")
    assert (plan(*flags)["fits"], plan(*flags)["fits_f16"]) == (True, False)
    *_, compressed, plain = succeed(*flags, "--plan", "1x4096").splitlines()
    assert compressed.endswith("; fits in 1.00 GiB")
    assert plain.endswith("2.00 GiB; does not fit in 1.00 GiB")


def held_and_planned(flags, tmp_path):
    heads, dim, folder = 2, 20, tmp_path / "library"
    spec = (*flags.split(), "--q-heads", heads, "--head-dim", dim)
    succeed(*spec, "--target", "vulkan-portable", "-o", folder)
    for tokens in 1, 150, 400:
        trace = write_trace(tmp_path / "trace.safetensors", [tokens, heads, dim])
        replay = ("--input", trace, "--prefill", max(tokens - 20, 1), "--chunk", 7, "--json")
        held = json.loads(succeed(folder, *replay, program="kvx-run"))
        yield held["bytes"], plan(*spec, workload=f"1x{tokens}")["bytes"]


@pytest.mark.parametrize(
    "flags",
    [
        "--preset kivi --bits 3 --sliding-window 200",
        "--preset q5_1 --sliding-window 70",
        "--preset kvcachex --policy none",
    ],
)
def test_the_runtime_holds_what_was_planned(flags, tmp_path):
    for held, planned in held_and_planned(flags, tmp_path):
        assert held == planned


def test_a_window_shorter_than_the_residual_holds_no_more_than_planned(tmp_path):
    """Pages that the window has left before their flush are never written."""
    for held, planned in held_and_planned("--preset kivi --sliding-window 50", tmp_path):
        assert held <= planned


@pytest.mark.parametrize("policy", ["minikv", "h2o --heavy-tokens 40 --recent-tokens 24"])
def test_under_a_policy_the_runtime_holds_no_more_pages_than_planned(policy, tmp_path):
    spec = ("--preset", "q4_0", "--q-heads", 2, "--head-dim", 20, "--policy", *policy.split())
    succeed(*spec, "--target", "vulkan-portable", "-o", tmp_path / "library")
    trace = write_trace(tmp_path / "trace.safetensors", [400, 2, 20])
    held = json.loads(succeed(tmp_path / "library", "--input", trace, "--json", program="kvx-run"))
    planned = plan(*spec, workload="1x400")
    assert held["kept"] == planned["kept"]
    assert held["page_bytes"] <= planned["page_bytes"]
