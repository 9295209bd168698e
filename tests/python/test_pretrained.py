"""Real models from Hugging Face's hub."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvx

STORY = (
    "The old lighthouse stood at the end of a long spit of sand, and for forty years the same "
    "keeper had climbed its stairs each evening to light the lamp. He wrote down the weather, the "
    "ships that passed, and the birds that struck the glass in the autumn. In winter the road was "
    "often under water, and the boat that brought his bread and letters could not land for weeks. "
    "He mended nets, read the same six books, and painted the rails whenever the wind dropped. "
    "One spring a surveyor came from the city with a plan for a lamp that needed no keeper at all. "
    "They drank tea in the kitchen, and spoke of everything but the plan, until it grew dark and "
    "the keeper rose, as he always did, and went to the foot of the stairs. "
)


def load(name, device):
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return model.to(device), AutoTokenizer.from_pretrained(name)


def answer(model, tokenizer, inputs, tokens, cache=None):
    inputs = inputs.to(model.device)
    text = model.generate(**inputs, past_key_values=cache, max_new_tokens=tokens, do_sample=False)
    return tokenizer.decode(text[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_distilgpt2_at_8_bits_writes_the_same_text(device, torch_device):
    model, tokenizer = load("distilbert/distilgpt2", torch_device)
    inputs = tokenizer(STORY + "Then", return_tensors="pt")
    wanted = answer(model, tokenizer, inputs, 32)
    assert len(set(wanted.split())) > 10
    for preset, overrides in (("kivi", {"bits": 8}), ("q8_0", {})):
        cache = kvx.hf.Cache(model, preset, device=device, **overrides)
        assert answer(model, tokenizer, inputs, 32, cache) == wanted
        assert cache.stats()[0].pages > 0


@pytest.mark.parametrize(
    ("question", "wanted"),
    [
        ("What is the name of the keeper's dog?", "Biscuit"),
        ("What is the capital of France?", "Paris"),
    ],
)
def test_smollm2_at_4_bits_answers_from_quantized_tokens(question, wanted, device, torch_device):
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct", torch_device)
    chat = [{"role": "user", "content": f"The keeper's dog is named Biscuit. {STORY}\n{question}"}]
    inputs = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    cache = kvx.hf.Cache(model, "kivi", bits=4, residual_length=32, device=device)
    assert wanted in answer(model, tokenizer, inputs, 16, cache)
    assert cache.stats()[0].page_bytes > 0
