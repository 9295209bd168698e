"""What the backend cannot serve stops the engine as it starts, with the reason."""

import pytest
import tiny_models
import torch
from serving import ON_GPU, started

OFFLOADING = {"kv_offloading_size": 1}


def log_of_failed_start(scheme, model, capfd, **options):
    with (
        pytest.raises(RuntimeError, match="initialization failed"),
        started(scheme, model, skip_tokenizer_init=True, **options),
    ):
        pass
    return "".join(capfd.readouterr()).splitlines()


@pytest.mark.parametrize(
    ("family", "scheme", "options", "cause"),
    [
        ("llama", {"policy": "h2o"}, {}, "eviction does not work in vLLM"),
        ("llama", "minikv", {}, "evict"),
        ("llama", None, OFFLOADING, "KV connector"),
        ("llama", None, {"block_size": 16}, "--block-size 16"),
        ("llama", None, {"kv_cache_dtype": "fp8"}, "--kv-cache-dtype float16"),
        ("deepseek_v2", None, {}, "MLA"),
    ],
    ids=["policy", "evicting preset", "connector", "block size", "fp8", "latent attention"],
)
def test_it_is_refused_by_name(family, scheme, options, cause, tmp_path, capfd):
    log = log_of_failed_start(scheme, tiny_models.save(family, tmp_path), capfd, **options)
    assert cause in [line for line in log if "Error: " in line][-1], "\n".join(log[-60:])


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="needs two GPUs, or none")
def test_context_parallelism_is_refused_by_name(tmp_path, capfd):
    """vLLM splits a context only between ranks that share a KV head."""
    model = tiny_models.save("llama", tmp_path, num_key_value_heads=1)
    ranks = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    log = log_of_failed_start(None, model, capfd, **ranks)
    # The engine's own error comes last, and only says that a rank failed.
    assert any("DCP not supported" in line for line in log), "\n".join(log[-60:])
