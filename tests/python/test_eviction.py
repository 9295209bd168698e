"""Eviction policies through kvx.Cache and kvx.hf.Cache."""

import copy

import numpy as np
import pytest
import torch
from families import BOUNDS, MODES, assisted, difference, generate, prompt, tiny
from reference import GEOMETRY, error, feed, tokens

import kvx


@pytest.fixture(scope="module")
def h2o(device):
    return kvx.compile("f16", policy="h2o", target=device.target, **GEOMETRY)


@pytest.fixture(scope="module")
def model(torch_device):
    return tiny("llama", torch_device)


def live(contents):
    return [head[head >= 0].tolist() for head in contents.positions]


def test_a_library_describes_its_policy(h2o):
    assert (h2o.policy, h2o.append_needs_q, h2o.evicts_always) == ("h2o", True, True)
    assert "attention" in h2o.signals
    assert (h2o.budget.heavy_ratio, h2o.budget.heavy_tokens) == (0.25, None)


@pytest.mark.parametrize("call", ["step", "append", "chunks"])
def test_the_heaviest_tokens_stay(h2o, device, call):
    cache = kvx.Cache(h2o, device, layers=range(1))
    sequence = cache.sequence()
    sequence.set_budget(heavy_tokens=10, recent_tokens=5, min_length=60)
    q, k, v = tokens(60)
    if call == "chunks":
        sequence.set_prompt_length(60)
        feed(cache, sequence, q[:25], k[:25], v[:25])
        feed(cache, sequence, q[25:], k[25:], v[25:])
    elif call == "step":
        feed(cache, sequence, q, k, v)
    else:
        cache.plan([sequence], 60, append_only=True)
        cache.append(0, k, v, q=q)

    logits = np.einsum("qhd,khd->hqk", q.astype(float), k.repeat(2, axis=1)) / np.sqrt(32)
    weights = np.tril(np.exp(logits))
    sums = (weights / weights.sum(-1, keepdims=True)).reshape(2, 120, 60).sum(1)
    held = sequence.read(signal="attention")
    for head, kept in enumerate(live(held)):
        assert kept == [*sorted(np.argsort(sums[head, :55])[-10:]), *range(55, 60)]
        assert error(held.scores[head, :15], sums[head, kept]) < 1e-3


def test_a_budget_is_changed_by_field_and_inherited(h2o, device):
    sequence = kvx.Cache(h2o, device).sequence()
    sequence.set_budget(heavy_tokens=7, recent_tokens=3)
    sequence.set_budget(recent_ratio=0.5)
    assert sequence.fork().budget == kvx.Budget(0.25, 0.5, 7, None, 0, 0, 0)
    for changes in ({"heavy_ratio": 1.5}, {"slack": -1}, {"recent_ratio": "half"}, {"light": 1}):
        with pytest.raises(kvx.InvalidArgumentError, match=next(iter(changes))):
            sequence.set_budget(**changes)
    assert sequence.budget.heavy_tokens == 7


@pytest.mark.parametrize("mode", [mode for mode in MODES if mode is not assisted])
def test_a_budget_that_keeps_everything_changes_nothing(h2o, model, device, mode):
    cache = kvx.hf.Cache(model, h2o, device=device)
    cache.set_budget(heavy_tokens=1000)
    assert difference(model, mode, cache) < BOUNDS[torch.float32]


@pytest.mark.parametrize("chunk", [None, 128])
def test_minikv_keeps_its_share_of_each_prompt(model, device, chunk):
    cache = kvx.hf.Cache(model, "minikv", heavy_ratio=0.125, device=device)
    inputs = prompt(model, 480, 400)
    if chunk:
        cache.expect_prompt(inputs["attention_mask"])
    generate(model, cache, inputs, tokens=4, num_beams=2, prefill_chunk_size=chunk)
    assert cache.get_seq_length() == 483
    for row, length in ((0, 480), (2, 400)):
        for kept in live(cache.read(1, row)):
            assert kept[length // 8 :] == list(range(length - length // 4, length + 3))


@pytest.mark.parametrize(
    "way", ["turn", "fork", "chunks", "declared chunks", "chunks after a declaration"]
)
@pytest.mark.parametrize("policy", ["h2o", "minikv"])
@torch.no_grad()
def test_a_document_after_a_greeting_keeps_half(h2o, model, device, policy, way):
    if policy == "h2o":
        cache = kvx.hf.Cache(model, h2o, device=device)
    else:
        cache = kvx.hf.Cache(model, "minikv", heavy_ratio=0.125, device=device)
        cache.set_budget(heavy_ratio=0.25)
    inputs = prompt(model, 420)
    if way == "chunks after a declaration":
        cache.expect_prompt(inputs["attention_mask"][:, :20])
    model(inputs["input_ids"][:, :20], past_key_values=cache)
    if way == "fork":
        cache = copy.deepcopy(cache)
    if way == "declared chunks":
        cache.expect_prompt(inputs["attention_mask"])
    for ids in inputs["input_ids"][:, 20:].split(25 if "chunks" in way else 400, dim=1):
        model(ids, past_key_values=cache)
    assert [len(kept) for kept in live(cache.read(1))] == [210, 210]


def test_a_short_prompt_is_kept_whole(model, device):
    cache = kvx.hf.Cache(model, "minikv", heavy_ratio=0.125, device=device)
    generate(model, cache, prompt(model, 128), tokens=1)
    assert live(cache.read(1)) == [list(range(128))] * 2


def test_minikvs_flags_are_keywords(model, device):
    flags = {"full_model": False, "use_snap": False, "use_eviction_flash": True, "simulate": False}
    flags.update(heavy_ratio=0.125, eviction_strategy="uniform", quant_bits=2, group_size=16)
    typed = kvx.hf.Cache(model, "minikv", device=device, **flags).library
    assert typed is kvx.hf.Cache(model, "minikv", heavy_ratio=0.125, device=device).library


def test_assisted_generation_is_refused_by_name(h2o, model, device):
    with pytest.raises(kvx.UnsupportedError, match=r"assisted generation.*policy h2o"):
        assisted(model, kvx.hf.Cache(model, h2o, device=device))


def test_a_scored_prompt_with_sinks_and_a_window(device, torch_device):
    model = tiny("gpt_oss", torch_device)
    cache = kvx.hf.Cache(model, "f16", policy="h2o", heavy_tokens=1000, device=device)
    assert difference(model, MODES[0], cache) < BOUNDS[torch.float32]
