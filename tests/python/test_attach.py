"""kvx.hf.attach, which gives every call of generate a cache."""

import functools
import gc
import sys
import threading
import weakref

import pytest
import torch
import transformers
from families import VOCABULARY, generate, prompt, tiny
from tokenizers import Tokenizer, models, pre_tokenizers

import kvx

COARSE = {"bits": 1, "residual_length": 32}


@pytest.fixture
def model(torch_device):
    return tiny("llama", torch_device)


def text_of(model, **options):
    return model.generate(**prompt(model, 50), max_new_tokens=8, **options)


def test_generate_uses_kvx_until_it_is_detached(model, device):
    standard = text_of(model)
    by_hand = text_of(model, past_key_values=kvx.hf.Cache(model, "kivi", device=device, **COARSE))
    assert not torch.equal(standard, by_hand)
    with kvx.hf.attach(model, "kivi", device=device, **COARSE) as attachment:
        assert torch.equal(text_of(model), by_hand)
        assert torch.equal(text_of(model), by_hand)
        assert attachment.stats()[0].pages > 0
        assert len(attachment._pools) == 1
        assert torch.equal(text_of(model, past_key_values=transformers.DynamicCache()), standard)
        with kvx.hf.attach(model, "f16", device=device):
            assert torch.equal(text_of(model), standard)
        assert torch.equal(text_of(model), by_hand)
    assert "generate" not in vars(model)

    first = kvx.hf.attach(model, "kivi", device=device, **COARSE)
    kvx.hf.attach(model, "f16", device=device)
    first.detach()
    assert torch.equal(text_of(model), standard)
    kvx.hf.detach(model)
    assert "generate" not in vars(model)


def test_it_detaches_from_under_the_callers_own_wrapper(model, device):
    options = {"max_new_tokens": 1, "return_dict_in_generate": True}
    ids = prompt(model, 5)["input_ids"]
    with kvx.hf.attach(model, "f16", device=device):
        model.generate = functools.partial(model.generate, **options)
        assert isinstance(model.generate(ids).past_key_values, kvx.hf.Cache)
        assert isinstance(model(ids, labels=ids).past_key_values, kvx.hf.Cache)
    assert not isinstance(model.generate(ids).past_key_values, kvx.hf.Cache)


def test_a_returned_cache_goes_on_while_other_calls_come(model, device):
    kvx.hf.attach(model, "kivi", device=device, **COARSE)
    first = text_of(model, return_dict_in_generate=True)
    assert isinstance(first.past_key_values, kvx.hf.Cache)
    text_of(model, num_beams=2)
    inputs = {"input_ids": first.sequences, "attention_mask": torch.ones_like(first.sequences)}
    whole = model.generate(**prompt(model, 50), max_new_tokens=12)
    assert torch.equal(generate(model, first.past_key_values, inputs, 4), whole)


@pytest.mark.skipif(
    sys.version_info < (3, 10), reason="transformers 4.57.1 cannot import its pipelines there"
)
def test_a_pipeline_needs_no_argument(model, device):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    attachment = kvx.hf.attach(model, "kivi", device=device, **COARSE)
    pipeline = transformers.pipeline(
        "text-generation", model=model, tokenizer=tokenizer, device=model.device
    )
    assert pipeline(" ".join(["w3 w4"] * 30), max_new_tokens=3)[0]["generated_text"].count("w") > 60
    assert attachment.stats()[0].pages > 0


def test_a_checkpoints_own_cache_settings_give_way(model, device):
    model.generation_config.cache_implementation = "static"
    model.generation_config.use_cache = False
    attachment = kvx.hf.attach(model, "f16", device=device)
    text_of(model)
    assert attachment.stats()[0].sequences == 1


def test_threads_get_a_pool_each(model, device):
    kvx.hf.attach(model, "f16", device=device)
    wanted, texts = text_of(model), []
    threads = [threading.Thread(target=lambda: texts.append(text_of(model))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [torch.equal(text, wanted) for text in texts] == [True] * 3


def test_it_follows_a_model_that_is_converted(model, device):
    attachment = kvx.hf.attach(model, "f16", device=device)
    text_of(model.to(torch.bfloat16))
    assert attachment.library.dtype == "bf16"


def test_it_does_not_keep_the_model_alive(device, torch_device):
    model = tiny("llama", torch_device)
    kvx.hf.attach(model, "f16", device=device)
    text_of(model)
    gc.collect()
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_a_wrong_override_attaches_nothing(model, device):
    with pytest.raises(kvx.CommandError, match="did you mean bits=2"):
        kvx.hf.attach(model, nbits=2, device=device)
    assert "generate" not in vars(model)
