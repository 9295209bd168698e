"""Real models from Hugging Face's hub."""

import numpy as np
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
HARBOUR = (
    "Across the bay lay a harbour of thirty houses, a chapel and a yard where boats were tarred. "
    "Its people fished for herring in summer and cut reeds when the marsh froze, and few of them "
    "had ever walked out along the sand. They set their clocks by the lamp, and complained of it "
    "when it swept their bedroom walls. On market days a cart came down from the hills with "
    "cheese and wool, and went back with salt, rope and whatever news the sailors had brought. "
)
SURVEY = (
    "The surveyor stayed for a week. He measured the tower, counted the steps, and filled two "
    "notebooks with drawings of gears. On the last morning he packed his instruments, paid for his "
    "meals, and promised to write. The letter took a year to come, and by then the storms had "
    "moved the channel so far north that the whole plan had to be drawn again from the beginning. "
)
FACTS = [
    ("The keeper's dog is named Biscuit.", "What is the name of the keeper's dog?", "Biscuit"),
    ("The mayor's boat is painted purple.", "What colour is the mayor's boat?", "purple"),
    ("The baker was born in Lisbon.", "Where was the baker born?", "Lisbon"),
    ("The chapel has 47 windows.", "How many windows does the chapel have?", "47"),
]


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


@pytest.mark.parametrize("policy", ["h2o", "snapkv"])
@pytest.mark.full
def test_smollm2_treats_a_document_alike_in_a_first_and_a_second_turn(policy, device, torch_device):
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct", torch_device)
    cache = kvx.hf.Cache(model, "f16", policy=policy, device=device)

    def say(chat, text, tokens):
        chat.append({"role": "user", "content": text})
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        chat.append(
            {"role": "assistant", "content": answer(model, tokenizer, inputs, tokens, cache)}
        )
        return inputs.input_ids.shape[1]

    def outcome(greeting):
        """How many of the document's tokens an average head keeps, and the right answers."""
        kept, right = [], 0
        for fact, question, wanted in FACTS:
            cache.reset()
            chat, text = [], f"{STORY}{HARBOUR}{fact} {SURVEY}\n{question}"
            if greeting:
                say(chat, greeting, 4)
            end = say(chat, text, 16)
            start = end - len(tokenizer(text).input_ids)
            kept += [(cache.read(layer).positions >= start).sum(-1) for layer in range(0, 30, 5)]
            right += wanted in chat[-1]["content"]
        return np.mean(kept), right

    (first, right_in_first), (second, right_in_second) = outcome(None), outcome("Hello!")
    print(f"kept {first} and {second}; right {right_in_first} and {right_in_second}")
    assert second == pytest.approx(first, rel=0.1)
    assert right_in_second >= right_in_first >= len(FACTS) // 2
