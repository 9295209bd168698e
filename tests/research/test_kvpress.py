"""kvpress's own presses, through kvx and by themselves."""

import importlib.util
from pathlib import Path

import kvpress
import pytest
import torch
import transformers
from families import generate, prompt, tiny

import kvx

TOKENS = 3000
PRESSES = {
    "knorm": lambda: kvpress.KnormPress(0.5),
    "keydiff": lambda: kvpress.KeyDiffPress(0.75),
    "snapkv": lambda: kvpress.SnapKVPress(0.5),
    "expected_attention": lambda: kvpress.ExpectedAttentionPress(0.5),
    "tova": lambda: kvpress.TOVAPress(0.5),
    "streaming_llm": lambda: kvpress.StreamingLLMPress(0.5),
    "pyramidkv": lambda: kvpress.PyramidKVPress(0.5),
    "observed_attention": lambda: kvpress.ObservedAttentionPress(0.5),
    "chunkkv": lambda: kvpress.ChunkKVPress(kvpress.KnormPress(0.5)),
    "composed": lambda: kvpress.ComposedPress([kvpress.KnormPress(0.3), kvpress.KeyDiffPress(0.3)]),
    "adakv": lambda: kvpress.AdaKVPress(kvpress.ExpectedAttentionPress(0.5)),
}


@torch.no_grad()
def kept_by_itself(model, press, ids):
    """For each layer and head, the positions that the press leaves in a standard cache."""
    whole, pressed = (transformers.DynamicCache() for _ in range(2))
    model(ids, past_key_values=whole)
    with press(model):
        model(ids, past_key_values=pressed)
    layers = []
    for before, after, layer in zip(whole.layers, pressed.layers, model.model.layers, strict=True):
        kept = (before.keys[0, :, :, None, :6] == after.keys[0, :, None, :, :6]).all(-1).any(-1)
        if (masked := vars(layer.self_attn).pop("masked_key_indices", None)) is not None:
            kept[masked[1], masked[2]] = False
        layers.append([head.nonzero().flatten().tolist() for head in kept])
    return layers


def kept_by(cache):
    return [[head[head >= 0].tolist() for head in cache.read(n).positions] for n in range(2)]


@pytest.mark.parametrize("name", PRESSES)
@torch.no_grad()
def test_a_press_keeps_the_same_tokens_and_their_memory_alone(name):
    model = tiny("llama", attention="eager" if name == "observed_attention" else None)
    ids = prompt(model, TOKENS)["input_ids"]
    wanted = kept_by_itself(model, PRESSES[name](), ids)
    cache, whole = kvx.hf.Cache(model, "f16", press=PRESSES[name]()), kvx.hf.Cache(model, "f16")
    for each in (cache, whole):
        model(ids, past_key_values=each)
    assert kept_by(cache) == wanted
    share = sum(len(head) for layer in wanted for head in layer) / (4 * TOKENS)
    assert share <= 0.5
    # Each of the four heads rounds up to whole pages, and holds two more for the tokens to come.
    assert cache.stats()[0].pages <= share * whole.stats()[0].pages + 3 * 4
    # A ledger takes 8 bytes a slot, beside a token's 128.
    assert cache.nbytes < (share + 0.15) * whole.nbytes


def test_the_presss_own_context_works_with_quantization_on_top():
    model, press = tiny("llama"), kvpress.KnormPress(0.5)
    inputs = prompt(model, TOKENS)
    wanted = kept_by_itself(model, press, inputs["input_ids"])
    cache = kvx.hf.Cache(model, policy="marked")
    with press(model):
        generate(model, cache, inputs, 3)
        with pytest.raises(kvx.InvalidArgumentError, match="policy='marked'"):
            generate(model, kvx.hf.Cache(model), inputs)
    assert kept_by(cache) == [[[*head, TOKENS, TOKENS + 1] for head in layer] for layer in wanted]


def test_an_attached_press_leaves_no_hook_behind():
    model = tiny("llama")
    with kvx.hf.attach(model, "f16", press=kvpress.KnormPress(0.5)):
        output = model.generate(
            **prompt(model, 40, 30), max_new_tokens=2, return_dict_in_generate=True
        )
    assert [len(head) for head in kept_by(output.past_key_values)[0]] == [21, 21]
    assert not model.model.layers[0].self_attn._forward_hooks


def test_a_likelihood_under_a_press_does_not_depend_on_the_batch():
    model = tiny("llama")
    texts = [prompt(model, n, seed=n)["input_ids"][0] for n in (90, 40)]
    requests = [(text[:-3], text[-3:]) for text in texts]
    with kvx.hf.attach(model, "f16", press=kvpress.KnormPress(0.5)):
        together = kvx.hf.log_likelihoods(model, requests)
        (alone,) = kvx.hf.log_likelihoods(model, requests[1:])
    assert torch.equal(together[1].log_probs, alone.log_probs)


def test_presses_that_do_more_than_choose_are_refused():
    model = tiny("llama")
    with pytest.raises(kvx.UnsupportedError, match="KVzipPress runs the model by itself"):
        kvx.hf.Cache(model, "f16", press=kvpress.KVzipPress(0.5))
    cache = kvx.hf.Cache(model, "f16", press=kvpress.ThinKPress(0.5))
    with pytest.raises(kvx.UnsupportedError, match="changes keys or values"):
        generate(model, cache, prompt(model, 60))


@pytest.mark.parametrize("name", ["keydiff", "expected_attention"])
@torch.no_grad()
def test_the_examples_scores_choose_as_kvpresss_do(name):
    path = Path(__file__).parents[2] / "examples/eviction_scores.py"
    spec = importlib.util.spec_from_file_location("eviction_scores", path)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    model, press = tiny("llama"), PRESSES[name]()
    ids = prompt(model, TOKENS)["input_ids"]
    score = example.keydiff if name == "keydiff" else example.expected_attention(model)
    cache = kvx.hf.Cache(model, "f16", score=score, heavy_ratio=1 - press.compression_ratio)
    model(ids, past_key_values=cache)
    for ours, theirs in zip(kept_by(cache), kept_by_itself(model, press, ids), strict=True):
        # Only a near tie may fall the other way.
        assert all(len(set(a) ^ set(b)) <= 2 for a, b in zip(ours, theirs, strict=True))
