"""What the backend cannot serve stops the engine as it starts, with the reason."""

import pytest
import tiny_models
from serving import started

OFFLOADING = {"kv_offloading_size": 1}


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
    model = tiny_models.save(family, tmp_path)
    with (
        pytest.raises(RuntimeError, match="initialization failed"),
        started(scheme, model, skip_tokenizer_init=True, **options),
    ):
        pass
    log = "".join(capfd.readouterr()).splitlines()
    assert cause in [line for line in log if "Error: " in line][-1], "\n".join(log[-60:])
