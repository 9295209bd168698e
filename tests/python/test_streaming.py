"""The policy `streaming` past the model's context."""

import pytest
import torch
import transformers
from families import generate, prompt, tiny
from todays_models import todays

import kvx

CONTEXT, PINNED, WINDOW = 64, 4, 24


@pytest.fixture(scope="module")
def model(torch_device):
    return tiny("llama", torch_device, max_position_embeddings=CONTEXT)


def streaming(model, device):
    return kvx.hf.Cache(model, "f16", device=device, policy="streaming", recent_tokens=WINDOW)


@torch.no_grad()
def distance_of_first(model, cache, ids, newest, row=0, layer=1):
    """How far behind the next token the first one's key says that it is."""
    held = torch.as_tensor(cache.read(layer, row).keys[:, :PINNED], device=ids.device)
    starts = torch.arange(max(newest - 2 * CONTEXT, 0), newest, device=ids.device)
    standard = transformers.DynamicCache(config=model.config)
    positions = starts[:, None] + torch.arange(PINNED, device=ids.device)
    model(ids[:PINNED].expand(len(starts), -1), position_ids=positions, past_key_values=standard)
    errors = (standard.layers[layer].keys - held).flatten(1).norm(dim=1)
    assert errors.min() < 2e-3 * held.norm()
    return newest - int(starts[errors.argmin()])


def test_the_first_tokens_move_only_past_the_context(model, device):
    cache, inputs = streaming(model, device), prompt(model, 30, 20)
    text = generate(model, cache, inputs, 30)
    assert distance_of_first(model, cache, text[0], 59) == 59
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 30), value=1)
    generate(model, cache, {"input_ids": text, "attention_mask": mask}, 50)
    for row, padding in enumerate((0, 10)):
        distance = distance_of_first(model, cache, text[row, padding:], 109 - padding, row)
        assert WINDOW < distance <= WINDOW + PINNED + 1


@torch.no_grad()
def test_a_jump_in_positions_changes_nothing_but_rounding(model, device):
    ids = prompt(model, 25)["input_ids"]
    logits = []
    for jump in (0, 3000):
        cache = streaming(model, device)
        model(ids[:, :PINNED], past_key_values=cache)
        positions = torch.arange(PINNED, 25, device=ids.device)[None] + jump
        logits.append(model(ids[:, PINNED:], position_ids=positions, past_key_values=cache).logits)
    assert (logits[1] - logits[0]).norm() < 5e-3 * logits[0].norm()


@torch.no_grad()
def test_a_prompt_past_the_context_comes_in_chunks(model, device):
    ids, lengths = prompt(model, 200)["input_ids"], []
    cache = streaming(model, device)
    with model.model.norm.register_forward_hook(lambda *call: lengths.append(call[2].shape[1])):
        logits = model(ids, past_key_values=cache).logits
    assert [n for n in lengths if n != PINNED] == [64, 36, 36, 36, 28]
    assert logits.shape[1] == cache.get_seq_length() == 200
    assert distance_of_first(model, cache, ids[0], 200) <= CONTEXT
    last = model(ids, past_key_values=streaming(model, device), logits_to_keep=30).logits
    assert torch.allclose(last, logits[:, -30:], atol=1e-4)


def test_a_saved_stream_goes_on_and_a_crop_moves_the_first_tokens_back(model, device, tmp_path):
    cache = streaming(model, device)
    text = generate(model, cache, prompt(model, 70), 2)
    cache.save(tmp_path / "cache")
    loaded = kvx.hf.Cache.load(model, tmp_path / "cache", device=device)
    inputs = {"input_ids": text, "attention_mask": torch.ones_like(text)}
    assert torch.equal(generate(model, loaded, inputs, 12), generate(model, cache, inputs, 12))
    cache.crop(10)
    generate(model, cache, {name: x[:, :11] for name, x in inputs.items()}, 1)
    assert distance_of_first(model, cache, text[0], 11) == 11


@torch.no_grad()
def test_appended_first_tokens_cannot_be_moved(model, device):
    ids, cache = prompt(model, 60)["input_ids"], streaming(model, device)
    cache.append(model(ids).past_key_values)
    model(ids[:, :4], past_key_values=cache)
    with pytest.raises(kvx.UnsupportedError, match="came through append"):
        model(ids[:, :1], past_key_values=cache)


@pytest.mark.full
def test_a_hybrid_with_partial_rope_moves_them_too(device, torch_device):
    model = todays("qwen3_5_text", torch_device, max_position_embeddings=CONTEXT)
    cache = streaming(model, device)
    text = generate(model, cache, prompt(model, 60), 20)
    layer = cache.library.cached_layers[0]
    assert distance_of_first(model, cache, text[0], 79, layer=layer) <= WINDOW + PINNED + 1
