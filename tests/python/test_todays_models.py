"""Hybrids, unlike layers, latents, shared caches and chunks give the standard cache's logits."""

import copy
import functools
import json

import pytest
import torch
import transformers
from families import (
    BOUNDS,
    beam_search,
    difference,
    generate,
    greedy,
    left_padding,
    prompt,
    second_turn,
)
from todays_models import HYBRIDS, LATENT, TODAYS, todays

import kvx
from kvx import _commands

BOUND = BOUNDS[torch.float32]
QUICK = ("qwen3_5_text", "falcon_h1", "gemma4_text", "llama4_text", "deepseek_v3")
shared = functools.cache(todays)


def each_of(families, quick=QUICK):
    marked = [x if x in quick else pytest.param(x, marks=pytest.mark.full) for x in families]
    return pytest.mark.parametrize("family", marked)


def error_of(model, scenario, cache):
    return difference(model, scenario, cache, transformers.DynamicCache(config=model.config))


@each_of(TODAYS)
def test_logits_match_in_each_mode_after_a_reset(family, device, torch_device):
    model = shared(family, torch_device)
    cache = kvx.hf.Cache(model, "f16", device=device)
    for mode in (greedy, beam_search, left_padding, second_turn):
        assert error_of(model, mode, cache) < BOUND, mode.__name__
        cache.reset()


@each_of(TODAYS)
def test_a_fork_goes_its_own_way(family, device, torch_device):
    def scenario(model, past):
        first, other = (prompt(model, 14, seed=seed)["input_ids"] for seed in (0, 1))
        model(first[:, :9], past_key_values=past)
        fork = copy.deepcopy(past)
        for cache, ids in ((fork, other), (past, first)):
            for piece in ids[:, 9:].split([1, 3, 1], dim=1):
                model(piece, past_key_values=cache)

    model = shared(family, torch_device)
    assert error_of(model, scenario, kvx.hf.Cache(model, "f16", device=device)) < BOUND


@each_of(TODAYS)
def test_a_standard_cache_can_be_appended(family, device, torch_device):
    def scenario(model, past):
        inputs = prompt(model, 23, 23)
        standard = transformers.DynamicCache(config=model.config) if past is cache else past
        model(inputs["input_ids"][:, :20], past_key_values=standard)
        if past is cache:
            cache.append(standard)
        generate(model, past, inputs)

    model = shared(family, torch_device)
    cache = kvx.hf.Cache(model, "f16", device=device)
    assert error_of(model, scenario, cache) < BOUND


@each_of(TODAYS, quick=())
@torch.no_grad()
def test_the_house_preset_holds_the_bytes_of_the_plan(family, device, torch_device, tmp_path):
    # With a window shorter than the residual buffer, a prompt skips a page that decoding takes.
    reach = {"attention_chunk_size": 256} if family == "llama4_text" else {"sliding_window": 160}
    model = todays(family, torch_device, **({} if family in HYBRIDS | LATENT else reach))
    model.config.save_pretrained(tmp_path)
    flags = ["--preset=kvx", f"--model={tmp_path}", "--plan=2x440", "--json"]
    plan = json.loads(_commands.run("kvx-gen", *flags))
    cache = kvx.hf.Cache(model, device=device, max_drop=16)
    model(**prompt(model, 440, 440), past_key_values=cache)
    cache._batch.caches[0].wait()
    assert cache.nbytes == plan["bytes"]
    assert (plan["layers"], plan["model_layers"]) == (
        len(cache.library.cached_layers),
        model.config.num_hidden_layers,
    )


@each_of(TODAYS, quick=())
@pytest.mark.parametrize("policy", ["h2o", "kvcachex", "streaming"])
def test_a_policy_is_exact_until_it_evicts(family, policy, device, torch_device):
    model = shared(family, torch_device)
    budget = {"heavy_tokens": 30, "recent_tokens": 10, "pin_first": 0, "slack": 0, "min_length": 0}
    if policy == "streaming":
        budget |= {"heavy_tokens": 0, "recent_tokens": 40}
    elif getattr(model.config, "kv_lora_rank", None):
        with pytest.raises(kvx.CommandError, match=f"{policy} reads attention.*latent"):
            kvx.hf.Cache(model, "f16", device=device, policy=policy)
        return
    cache = kvx.hf.Cache(model, "f16", device=device, policy=policy, **budget)
    assert error_of(model, second_turn, cache) < BOUND
    cache.reset()
    generate(model, cache, prompt(model, 100))
    held = [(cache.read(layer).positions[0] >= 0).sum() for layer in cache.library.cached_layers]
    assert max(held) == 40


@torch.no_grad()
def test_layers_go_by_the_models_numbers(device, torch_device):
    model = shared("qwen3_5_text", torch_device)
    cache = kvx.hf.Cache(model, "f16", device=device)
    standard = transformers.DynamicCache(config=model.config)
    for past in (cache, standard):
        model(**prompt(model, 5), past_key_values=past)
    assert (cache.library.layers, cache.library.cached_layers) == (4, (3,))
    torch.testing.assert_close(
        torch.from_numpy(cache.read(3).keys), standard.layers[3].keys[0].cpu(), atol=4e-3, rtol=0
    )
    with pytest.raises(kvx.InvalidArgumentError, match="layer 0 has no KV cache"):
        cache.read(0)
    with pytest.raises(kvx.UnsupportedError, match="layer 0 has a recurrent state"):
        cache.crop(-1)
    with pytest.raises(kvx.UnsupportedError, match="only while this cache is empty"):
        cache.append(standard)
    assert cache.get_seq_length() == 5


def test_a_shared_cache_is_held_once_and_takes_drafts(device, torch_device):
    def scenario(model, past):
        generate(model, past, prompt(model, 12), prompt_lookup_num_tokens=3, tokens=12)

    model = shared("gemma4_text", torch_device)
    cache = kvx.hf.Cache(model, "f16", device=device)
    assert (cache.library.layers, cache.library.cached_layers) == (5, (0, 1))
    assert [cache.library.layer(layer).key_dim for layer in (0, 1)] == [32, 64]
    assert error_of(model, scenario, cache) < BOUND


@torch.no_grad()
def test_a_latent_is_held_once_and_absorbed_whatever_wraps_its_projection(device, torch_device):
    class Doubled(torch.nn.Linear):
        def forward(self, latent):
            return 2 * super().forward(latent)

    model = todays("deepseek_v3", torch_device)
    model.model.layers[1].self_attn.kv_b_proj.__class__ = Doubled
    cache, standard = kvx.hf.Cache(model, "f16", device=device), transformers.DynamicCache()
    assert difference(model, second_turn, cache, standard) < BOUND
    held, length = cache.read(0), standard.get_seq_length()
    assert (held.values.shape, held.keys.shape) == ((1, length, 48), (1, length, 16))

    model = todays("deepseek_v3", torch_device)
    project = model.model.layers[1].self_attn.kv_b_proj
    project.bias = torch.nn.Parameter(torch.ones_like(project.weight[:, 0]))
    with pytest.raises(kvx.UnsupportedError, match=r"latent attention .* cannot absorb"):
        kvx.hf.Cache(model, "f16", device=device)


@each_of(HYBRIDS, quick=())
def test_a_hybrid_takes_drafts_if_its_standard_cache_does(family, device, torch_device):
    def scenario(model, past):
        ids = prompt(model, 4)["input_ids"].repeat(1, 4)
        generate(model, past, {"input_ids": ids}, prompt_lookup_num_tokens=3, tokens=12)

    model = shared(family, torch_device)
    try:
        scenario(model, transformers.DynamicCache(config=model.config))
    except ValueError as error:
        pytest.skip(str(error))
    assert error_of(model, scenario, kvx.hf.Cache(model, "f16", device=device)) < BOUND


@pytest.mark.full
def test_heads_of_512(device, torch_device):
    model = todays("gemma4_text", torch_device, global_head_dim=512)
    assert error_of(model, second_turn, kvx.hf.Cache(model, "f16", device=device)) < BOUND
