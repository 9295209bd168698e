"""Kinds of attention, and ways to divide a model, on tiny random models."""

import random

import pytest
import tiny_models
import torch
from serving import BOUND, ON_GPU, RING, gpu, started

TEXT = random.Random(0).choices(range(1, 256), k=600)


def check_chunks_and_a_prefix_hit(scheme, model, bound=BOUND, **options):
    with started(scheme, model, skip_tokenizer_init=True, **options) as engine:
        assert engine.error(engine.generate([TEXT[:381], TEXT[500:520]], 6)) < bound
        for suffix in (400, 450):
            (later,) = engine.generate([TEXT[:270] + TEXT[suffix : suffix + 9]], 3)
            assert engine.error([later]) < bound
        return later.num_cached_tokens


def test_windows_and_sinks(tmp_path):
    assert check_chunks_and_a_prefix_hit(RING, tiny_models.save("granite_swa", tmp_path)) == 256


def test_windows_and_soft_caps(tmp_path):
    """vLLM runs Gemma 2 only in bf16, which rounds eight times as coarsely."""
    model = tiny_models.save("gemma2", tmp_path)
    assert check_chunks_and_a_prefix_hit(RING, model, 2 * BOUND, dtype="bfloat16") == 256


# vLLM has no code for Qwen3.5's linear attention that its CUDA build can run on a CPU.
@pytest.mark.parametrize("family", ["lfm2", pytest.param("qwen3_5_text", marks=gpu)])
def test_a_hybrid(family, tmp_path):
    check_chunks_and_a_prefix_hit(RING, tiny_models.save(family, tmp_path))


def test_unlike_heads_and_shared_caches(tmp_path):
    assert check_chunks_and_a_prefix_hit(RING, tiny_models.save("gemma4_text", tmp_path)) == 256


def test_attention_within_chunks(tmp_path):
    assert check_chunks_and_a_prefix_hit(RING, tiny_models.save("llama4_text", tmp_path)) == 256


def test_a_spec_whose_layers_differ(tmp_path):
    spec = tmp_path / "my spec.mlir"
    spec.write_text("""kvx.cache @mixed {
      kvx.keys @min_max bits 8 group 32x1 residual block<128>
      kvx.values @min_max bits 8 group 1x32 residual block<128>
      kvx.layers 1 { kvx.keys none  kvx.values none }
    }""")
    model = tiny_models.save("llama", tmp_path)
    assert check_chunks_and_a_prefix_hit({"spec": str(spec)}, model) == 256


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
@pytest.mark.parametrize("way", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_share_one_compile(way, tmp_path, monkeypatch, capfd):
    """With one KV head, each of two ranks has half the usual query heads for it."""
    monkeypatch.setenv("KVX_CACHE_DIR", str(tmp_path / "libraries"))
    model = tiny_models.save("llama", tmp_path, num_key_value_heads=1)
    assert check_chunks_and_a_prefix_hit(RING, model, **{way: 2}) == 256
    assert "".join(capfd.readouterr()).count("kvx: compiling") == 1
