"""Tiny models with recurrent layers, unlike heads, latents, shared caches or chunks."""

import pytest
import transformers
from tiny_models import tiny_model

_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_SHARING = {"num_hidden_layers": 5, "num_kv_shared_layers": 3}
_SHARING |= {"layer_types": [*_SLIDING_THEN_FULL, "sliding_attention", *_SLIDING_THEN_FULL]}
HYBRIDS = {
    "qwen3_5_text": {},
    "qwen3_next": {},
    "nemotron_h": {},
    "lfm2": {"num_hidden_layers": 3},
    "granitemoehybrid": {},
    "falcon_h1": {},
    "kimi_linear": {},
}
LATENT = {"deepseek_v2": {}, "deepseek_v3": {"kv_lora_rank": 48}}
TODAYS = {
    **HYBRIDS,
    **LATENT,
    "gemma4_text": _SHARING,
    "gemma3n_text": _SHARING,
    "mimo_v2_flash": {"head_dim": 48},
    "llama4_text": {},
}


def todays(family, device="cpu", **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    if family in HYBRIDS and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 gives each hybrid a cache of its own kind")
    if family in LATENT and transformers.__version__.startswith("4."):
        pytest.skip("transformers 4 caches a latent expanded")
    model = tiny_model(family, **{**TODAYS.get(family, {}), **changes}).to(device)
    model.generation_config.eos_token_id = None
    return model
