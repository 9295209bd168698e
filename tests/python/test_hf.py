"""kvx.hf.Cache beyond the modes of generation: its life, and mistakes in using it."""

import copy
import gc
import subprocess
import sys
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from families import BOUNDS, difference, generate, greedy, left_padding, prompt, second_turn, tiny

import kvx
from kvx.hf._model import cache_keyword

BOUND = BOUNDS[torch.float32]


@pytest.fixture
def model(torch_device):
    return tiny("llama", torch_device)


@pytest.fixture
def cache(model, device):
    return kvx.hf.Cache(model, "f16", device=device)


def logits(model, inputs, **keywords):
    with torch.no_grad():
        return model(**inputs, **keywords).logits


def test_the_model_is_as_before_without_the_cache(model, device):
    inputs = prompt(model, 9, 4)
    before, text = logits(model, inputs), generate(model, None, inputs)
    config = model.config.to_dict()
    greedy(model, kvx.hf.Cache(model, "f16", device=device))
    assert torch.equal(logits(model, inputs), before)
    assert torch.equal(generate(model, None, inputs), text)
    assert (model.config._attn_implementation, model.config.to_dict()) == ("sdpa", config)
    kvx.hf.Cache(model, "f16", device=device)
    assert len(model._forward_pre_hooks) == 1


def test_only_a_first_prompt_uses_the_models_attention(model, device, monkeypatch):
    calls = []

    def own(module, q, k, v, mask, **keywords):
        calls.append((module.config._attn_implementation, q.shape[2], k.shape[2]))
        return transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **keywords)

    transformers.AttentionInterface.register("watched", own)
    masks = transformers.AttentionMaskInterface
    masks.register("watched", masks()["sdpa"])
    model.set_attn_implementation("watched")
    monkeypatch.delattr(kvx.Sequence, "read")  # nothing is decoded
    second_turn(model, kvx.hf.Cache(model, "f16", device=device))
    assert calls == [("watched", 12, 12)] * 2


def test_other_threads_use_the_model_meanwhile(model, cache, device):
    inputs = prompt(model, 9, 4)
    wanted, results = logits(model, inputs), []

    def meanwhile():
        results.append(logits(model, inputs))
        results.append(logits(model, inputs, past_key_values=other))

    def interrupt(module, arguments, keywords):
        if any(value is cache for value in keywords.values()):
            thread = threading.Thread(target=meanwhile)
            other.reset()
            thread.start()
            thread.join()

    other = kvx.hf.Cache(model, "f16", device=device)
    text = generate(model, None, inputs)
    model.model.layers[1].register_forward_pre_hook(interrupt, with_kwargs=True)
    assert torch.equal(generate(model, cache, inputs), text)
    assert len(results) == 12
    assert all(torch.equal(result, wanted) for result in results)


def test_forward_by_hand_with_any_padding(model, cache):
    def scenario(model, past):
        ids = prompt(model, 30, 30)["input_ids"]
        mask = torch.ones_like(ids)
        mask[:, :4] = mask[0, 6:9] = mask[1, 10:14] = mask[1, 20] = 0
        model.model(ids[:, :4], mask[:, :4], past_key_values=past)  # nothing but padding
        model.forward(ids[:, 4:10], mask[:, :10], past_key_values=past)
        model(ids[:, 10:19], mask[:, :19], past_key_values=past, logits_to_keep=1)
        past.crop(-7)
        assert past.get_seq_length() == 12
        embedded = model.model.embed_tokens(ids[:, 12:20])
        model(None, mask[:, :20], inputs_embeds=embedded, past_key_values=past, logits_to_keep=1)
        model.model(ids[:, 20:21], mask[:, :21], past_key_values=past)
        past.batch_repeat_interleave(2)
        past.batch_select_indices(torch.tensor([3, 0, 1]))
        model(ids[[1, 0, 0], 21:], mask[[1, 0, 0]], past_key_values=past)

    assert difference(model, scenario, cache) < BOUND
    assert cache.read(layer=1, row=0).positions.shape == (2, 30 - 9)


def test_padding_that_moves_is_refused(model, cache):
    ids = prompt(model, 7)["input_ids"]
    mask = torch.tensor([[0, 1, 1, 1, 1, 1, 1]], device=model.device)
    logits(model, {"input_ids": ids[:, :6], "attention_mask": mask[:, :6]}, past_key_values=cache)
    for shift in (3, 6):
        with pytest.raises(kvx.UnsupportedError, match="attention_mask has changed"):
            model(ids[:, 6:], mask.roll(shift), past_key_values=cache)


def test_threads_that_make_first_caches_leave_pytorch_as_it_was(device, torch_device):
    model, inside, most = tiny("llama", torch_device).train(), [], []

    def linger(*arguments):
        inside.append(None)
        time.sleep(0.2)
        most.append(len(inside))
        inside.pop()

    model.register_forward_pre_hook(linger)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: kvx.hf.Cache(model, "f16", device=device), range(3)))
    assert most == [1]
    assert len(model._forward_pre_hooks) == 2
    assert all(module.training for module in model.modules())


def test_settings_of_the_model_that_kvx_cannot_follow(device, torch_device):
    model = tiny("llama", torch_device, attention="eager")
    cache = kvx.hf.Cache(model, "f16", device=device)
    model.gradient_checkpointing_enable()
    with pytest.raises(kvx.UnsupportedError, match="gradient checkpointing"):
        model.train()(**prompt(model, 4), past_key_values=cache)
    model.eval().config.output_attentions = True
    with pytest.raises(kvx.UnsupportedError, match="output_attentions"):
        model(**prompt(model, 4), past_key_values=cache)
    tuned = torch.nn.Sequential(model)
    tuned.active_peft_config = types.SimpleNamespace(peft_type="PREFIX_TUNING")
    with pytest.raises(kvx.UnsupportedError, match="prefix tuning"):
        kvx.hf.Cache(tuned)


def test_a_prompt_in_chunks(model, cache):
    def scenario(model, past):
        generate(model, past, prompt(model, 23, 23), prefill_chunk_size=8)

    assert difference(model, scenario, cache) < BOUND


def test_accepted_and_rejected_drafts_on_a_quantized_cache(model, device):
    """Drops cross flushes, and the cache ends as if the kept tokens had come alone."""
    assistant = copy.deepcopy(model)
    with torch.no_grad():
        assistant.lm_head.weight.add_(0.03 * torch.randn_like(assistant.lm_head.weight))
    assistant.generation_config.assistant_confidence_threshold = 0
    drafted, plain = (kvx.hf.Cache(model, residual_length=32, device=device) for _ in range(2))
    text = generate(model, drafted, prompt(model, 50), tokens=24, assistant_model=assistant)
    logits(model, {"input_ids": text[:, :-1]}, past_key_values=plain)
    assert drafted.get_seq_length() == plain.get_seq_length() == 73
    got, wanted = (torch.from_numpy(cache.read(0).values) for cache in (drafted, plain))
    assert (got - wanted).norm() < 0.02 * wanted.norm()  # 2-bit codes are 0.4 from their inputs


def test_a_deep_copy_shares_a_prefix(model, cache):
    inputs = prompt(model, 200)
    logits(model, {"input_ids": inputs["input_ids"][:, :-5]}, past_key_values=cache)
    pages = cache.stats()[0].pages
    fork = copy.deepcopy(cache)
    assert fork.stats()[0].pages == pages
    first = generate(model, fork, inputs)
    assert (cache.get_seq_length(), fork.get_seq_length()) == (195, 205)
    assert torch.equal(generate(model, cache, inputs), first)


def test_reset_and_del_free_the_memory(model, device):
    gc.disable()
    try:
        cache = kvx.hf.Cache(model, "f16", device=device)
        greedy(model, cache)
        assert cache.nbytes > 0
        cache.reset()
        assert (cache.nbytes, cache.get_seq_length()) == (0, 0)
        left_padding(model, cache)
        watcher = weakref.ref(cache._batch.caches[0])
        del cache
        assert watcher() is None
    finally:
        gc.enable()


def test_a_full_pool_leaves_the_cache_usable(model, device):
    def scenario(model, past):
        logits(model, prompt(model, 5), past_key_values=past)
        if past is cache:
            with pytest.raises(kvx.OutOfMemoryError, match="max_bytes"):
                model(prompt(model, 5000)["input_ids"], past_key_values=past)
        model(prompt(model, 3)["input_ids"], past_key_values=past)

    cache = kvx.hf.Cache(model, "f16", device=device, max_bytes=1 << 20)
    assert difference(model, scenario, cache) < BOUND


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_pass_that_stops_partway_asks_for_a_reset(model, cache, failure):
    def fail(*arguments):
        raise failure

    inputs = prompt(model, 9, 4)
    before = logits(model, inputs)
    with model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(failure):
        logits(model, inputs, past_key_values=cache)
    assert torch.equal(logits(model, inputs), before)
    assert model.config._attn_implementation == "sdpa"
    with pytest.raises(kvx.InvalidStateError, match="reset"):
        greedy(model, cache)
    cache.reset()
    assert difference(model, greedy, cache) < BOUND


def test_misuse_is_named_and_changes_nothing(model, cache, device):
    ids = prompt(model, 40, 40)["input_ids"]
    logits(model, {"input_ids": ids}, past_key_values=cache)
    other = tiny("llama", model.device)
    kvx.hf.Cache(other, cache.library, device=device)
    changed = torch.ones((2, 41), device=model.device)
    changed[0, 3] = 0

    def step(model=model, rows=2, **keywords):
        return lambda: model(ids[:rows, :1], past_key_values=cache, **keywords)

    for call, message in [
        (step(rows=1), "batch has 1 rows, but the cache has 2"),
        (step(attention_mask=changed[:, :5]), r"shape \(2, 5\), not \(2, 41\)"),
        (step(attention_mask=changed), "attention_mask has changed"),
        (step(attention_mask=changed[:, None, None]), "2-D attention_mask"),
        (step(output_attentions=True), "output_attentions"),
        (step(other), "another model"),
        (step(tiny("llama", model.device)), "the model that it was made for"),
        (lambda: cache.read(0, row=2), "row 2"),
        (lambda: kvx.hf.Cache(model, cache.library, device=device, bits=4), "takes no bits"),
        (lambda: kvx.hf.Cache(model, "f16", device=[device]), "1 devices for 2 layers"),
        (lambda: kvx.hf.Cache("gpt2"), "not a transformers model"),
    ]:
        with pytest.raises(kvx.Error, match=message):
            call()
    step()()
    assert cache.get_seq_length() == 41


def test_phi3_keeps_the_cache_on_a_long_prompt(device, torch_device):
    rope = {"type": "longrope", "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    lengths = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
    model = tiny("phi3", torch_device, rope_scaling=rope, **lengths)
    inputs = prompt(model, 20)
    cache = kvx.hf.Cache(model, "f16", device=device)
    options = {"return_dict_in_generate": True, "output_logits": True}
    result = generate(model, cache, inputs, **options)
    wanted = logits(model, {"input_ids": result.sequences[:, :-1]})[:, -1]
    assert cache.get_seq_length() == 25
    assert (result.logits[-1] - wanted).norm() < BOUND * wanted.norm()
    cache.reset()
    with pytest.raises(kvx.UnsupportedError, match=r"past 16 tokens.*LongRoPE"):
        generate(model, cache, prompt(model, 14))


def test_either_spelling_of_the_argument(model, cache):
    inputs = prompt(model, 9, 4)
    wanted = generate(model, None, inputs)
    for name in {"past_key_values", cache_keyword(model)}:
        cache.reset()
        assert torch.equal(model.generate(**inputs, **{name: cache}, max_new_tokens=6), wanted)
        assert cache.get_seq_length() == 14


def test_a_cache_given_by_position(model, cache):
    def scenario(model, past):
        for ids in prompt(model, 9)["input_ids"].split([8, 1], dim=1):
            model(ids, None, None, past)

    assert difference(model, scenario, cache) < BOUND


def test_crop_to_zero_does_what_the_standard_cache_does(model, cache):
    def scenario(model, past):
        ids = prompt(model, 50)["input_ids"]
        model(ids, past_key_values=past)
        past.crop(0)
        lengths.append(past.get_seq_length())
        model(ids[:, :5], past_key_values=past)

    lengths = []
    assert difference(model, scenario, cache) < BOUND
    assert lengths[0] == lengths[1]
    assert lengths[0] == 0 or not transformers.__version__.startswith("4.")


def test_a_pickled_model_loads_without_kvx(model, cache, tmp_path):
    greedy(model, cache)
    inputs = prompt(model, 9)
    torch.save((model, inputs, logits(model, inputs)), tmp_path / "model.pt")
    script = """
import sys, torch
sys.modules["kvx"] = None
model, inputs, wanted = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(**inputs).logits, wanted)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.pt"], check=True)


def test_a_copy_of_the_model_keeps_its_other_hooks_and_takes_its_own_cache(model, cache, device):
    model.register_forward_hook(print)
    twin = copy.deepcopy(model)
    assert (list(twin._forward_hooks.values()), twin._forward_pre_hooks) == ([print], {})
    twin._forward_hooks.clear()
    assert difference(twin, greedy, kvx.hf.Cache(twin, "f16", device=device)) < BOUND


def test_a_model_is_freed_with_its_caches(device, torch_device):
    model = tiny("llama", torch_device)
    greedy(model, kvx.hf.Cache(model, "f16", device=device))
    watchers = [weakref.ref(module) for module in model.modules()]
    del model
    gc.collect()
    assert not any(watcher() for watcher in watchers)


def test_slips_get_their_cause_and_their_likely_meaning(model, cache, device):
    inputs = prompt(model, 5)
    for call, message in [
        (
            lambda: generate(model, cache, inputs, use_cache=False),
            "use_cache=False.*use_cache=True",
        ),
        (lambda: kvx.hf.Cache(model, device=device, nbits=2), r"nbits.*\bbits"),
        (lambda: kvx.hf.Cache(model, device=device, sinks=4), "sinks.*pin_first"),
        (lambda: cache.layers[1].keys, r"packs its keys.*cache.read\(1\).keys"),
        (lambda: setattr(cache.layers[0], "values", torch.ones(1)), "cannot be replaced"),
    ]:
        with pytest.raises(kvx.Error, match=message):
            call()
    assert not hasattr(cache.layers[0], "keys")
