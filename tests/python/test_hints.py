"""Eviction by the caller's own scores."""

import importlib.util
from pathlib import Path

import pytest
import torch
from families import generate, prompt, tiny

import kvx


@pytest.fixture(scope="module")
def model(torch_device):
    return tiny("llama", torch_device)


def live(cache, layer, row=0):
    return [head[head >= 0].tolist() for head in cache.read(layer, row).positions]


def best(scores, count):
    return scores.topk(count).indices.sort().values.tolist()


def hints_for(rows, tokens):
    random = torch.Generator().manual_seed(0)
    return {layer: torch.randn((rows, 2, tokens), generator=random) for layer in range(2)}


@torch.no_grad()
def test_hints_differ_by_layer_and_head(model, device):
    cache, hints = kvx.hf.Cache(model, "f16", device=device, policy="scored"), hints_for(2, 60)
    cache.set_budget(heavy_tokens=20)
    cache.set_hints(hints)
    model(**prompt(model, 60, 45), past_key_values=cache)
    for layer in range(2):
        assert live(cache, layer, 0) == best(hints[layer][0], 20)
        assert live(cache, layer, 1) == best(hints[layer][1, :, 15:], 20)
    with pytest.raises(kvx.InvalidArgumentError, match="2 KV heads"):
        cache.set_hints(torch.zeros(2, 4, 1))


@torch.no_grad()
def test_hints_come_after_the_prompt_and_free_its_memory(model, device):
    cache, hints = kvx.hf.Cache(model, "f16", device=device, policy="marked"), hints_for(2, 500)
    model(**prompt(model, 500, 400), past_key_values=cache)
    before = cache.nbytes
    cache.replace_hints(hints)
    cache.set_budget(threshold=1.0)
    cache.evict()
    kept = [(head[100:] >= 1).nonzero().flatten().tolist() for head in hints[1][1]]
    assert live(cache, 1, 1) == kept
    assert cache.nbytes < 0.6 * before
    with pytest.raises(kvx.InvalidArgumentError, match=r"shape \(2, 9\), not \(2, 500\)"):
        cache.replace_hints(torch.zeros(2, 9))


def test_a_function_scores_each_prompt_without_its_padding(model, device):
    seen = {}

    def score(tokens):
        assert tokens.queries.shape == (4, *tokens.keys.shape[1:])
        scores = tokens.values[..., 0].float()
        seen[tokens.layer, tokens.start, scores.shape[1]] = scores
        return scores

    cache = kvx.hf.Cache(model, "f16", device=device, score=score, heavy_tokens=20)
    generate(model, cache, prompt(model, 60, 45), 3)
    assert sorted(seen) == [(0, 0, 45), (0, 0, 60), (1, 0, 45), (1, 0, 60)]
    assert live(cache, 1, 1) == [[*kept, 45, 46] for kept in best(seen[1, 0, 45], 20)]


@torch.no_grad()
def test_a_reply_does_not_crowd_out_the_scored_tokens(model, device):
    cache = kvx.hf.Cache(
        model, "f16", device=device, score=lambda x: x.values[..., 0], heavy_tokens=20
    )
    generate(model, cache, prompt(model, 60), 31)
    cache.crop(-5)
    model(prompt(model, 40)["input_ids"], past_key_values=cache)
    for kept in live(cache, 0):
        assert len(kept) == 20 + 25
        assert set(range(60, 85)) < set(kept)


@torch.no_grad()
def test_a_reply_adds_only_itself_to_the_smallest_budget(model, device):
    cache = kvx.hf.Cache(
        model, "f16", device=device, score=lambda x: x.values[..., 0], heavy_tokens=20
    )
    cache.set_budget(heavy_ratio=0.125, recent_ratio=0.125)
    generate(model, cache, prompt(model, 120), 11)
    model(prompt(model, 80)["input_ids"], past_key_values=cache)
    assert [len(kept) for kept in live(cache, 0)] == [128 + 10] * 2


def test_a_file_of_any_name_keeps_its_policy_and_a_comment_is_none(model, device, tmp_path):
    file, formats = tmp_path / "spec.txt", "kvx.keys none\nkvx.values none"
    file.write_text(f"kvx.cache @mine {{\n{formats}\nkvx.evict @h2o\n}}")
    with pytest.raises(kvx.InvalidArgumentError, match="needs a policy that reads hints"):
        kvx.hf.Cache(model, file, device=device, score=len)
    file.write_text(f"kvx.cache @mine {{\n{formats}\n// kvx.evict @h2o\n}}")
    cache = kvx.hf.Cache(model, file, device=device, score=len, heavy_tokens=20)
    assert cache.library.policy == "scored"


def test_a_wrong_function_or_policy_is_named(model, device):
    cache = kvx.hf.Cache(
        model, "f16", device=device, score=lambda tokens: tokens.keys, heavy_tokens=20
    )
    with pytest.raises(kvx.InvalidArgumentError, match=r"not a tensor of \[2, 9\]"):
        generate(model, cache, prompt(model, 9))
    with pytest.raises(kvx.InvalidArgumentError, match="needs a policy that reads hints"):
        kvx.hf.Cache(model, "f16", device=device, score=len, policy="h2o")
    with pytest.raises(kvx.InvalidArgumentError, match="not a press of kvpress"):
        kvx.hf.Cache(model, press=len)


@pytest.mark.full
def test_the_example_keeps_half_of_a_prompt(capsys):
    path = Path(__file__).parents[2] / "examples/eviction_scores.py"
    spec = importlib.util.spec_from_file_location("eviction_scores", path)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    example.main([])
    for line in capsys.readouterr().out.splitlines()[:2]:
        kept, _, whole = line.split("kept ")[1].split()[:3]
        assert int(kept) == int(whole) // 2
