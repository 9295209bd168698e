"""A tiny random model of each family, and a way to compare two caches under `generate`."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 32
PAD = 0
_SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
# Every expert is used, so that a rounding error cannot change the routing.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": _SHAPE,
    "mistral": {**_SHAPE, "sliding_window": 8},
    "mixtral": {**_SHAPE, **_EXPERTS},
    "qwen2": {**_SHAPE, "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "qwen3": _SHAPE,
    "gemma2": {**_SHAPE, **_MIXED, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    "gemma3_text": {**_SHAPE, **_MIXED, "query_pre_attn_scalar": 20},
    "phi3": {**_SHAPE, "sliding_window": 8},
    "gpt2": {"n_layer": 2, "n_embd": 64, "n_head": 2},
    "opt": {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4, "ffn_dim": 64}
    | {"word_embed_proj_dim": 128, "init_std": 0.1},
    "gpt_oss": {**_SHAPE, **_MIXED, **_EXPERTS},
}
# PyTorch's fused attention has no soft cap and no sinks.
_EAGER = ("gemma2", "gpt_oss")
# Of each forward pass's logits, relative: a few roundings to the cache's or the model's 16 bits.
BOUNDS = {torch.float32: 4e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def tiny(family, device="cpu", dtype=torch.float32, attention=None, seed=0, **changes):
    tokens = {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": None}
    # Weights this large make attention uneven, and its result matter.
    settings = {"vocab_size": VOCABULARY, "initializer_range": 0.1, **tokens}
    config = AutoConfig.for_model(family, **{**settings, **FAMILIES[family], **changes})
    torch.manual_seed(seed)
    attention = attention or ("eager" if family in _EAGER else "sdpa")
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, mean=1)
    return model.to(device, dtype)


def prompt(model, *lengths, seed=0):
    """A batch, padded on the left."""
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, VOCABULARY, (len(lengths), max(lengths)), generator=random)
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(model.device), "attention_mask": mask.to(model.device)}


def difference(model, scenario, cache, standard=None):
    """The worst relative error of any row's logits in `scenario(model, cache)`.

    The second run is handed the standard cache's logits, so a near tie cannot part the two.
    """
    wanted, errors = [], []

    def record(module, arguments, output):
        wanted.append(output.logits.detach().clone())

    def compare(module, arguments, output):
        right = wanted[len(errors)]
        distance = (output.logits.float() - right.float()).flatten(1).norm(dim=1)
        errors.append((distance / right.float().flatten(1).norm(dim=1)).max())
        output.logits = right.clone()

    reference = transformers.DynamicCache() if standard is None else standard
    for hook, past in ((record, reference), (compare, cache)):
        with model.register_forward_hook(hook), torch.no_grad():
            torch.manual_seed(0)
            scenario(model, past)
        assert past.get_seq_length() > 0
    assert len(errors) == len(wanted) > 1
    return torch.stack(errors).max().item()


def generate(model, cache, inputs, tokens=6, **options):
    return model.generate(**inputs, past_key_values=cache, max_new_tokens=tokens, **options)


def greedy(model, cache):
    generate(model, cache, prompt(model, 12))


def sampling(model, cache):
    generate(model, cache, prompt(model, 12), do_sample=True, num_return_sequences=2)


def beam_search(model, cache):
    generate(model, cache, prompt(model, 12, 5), num_beams=3)


def left_padding(model, cache):
    generate(model, cache, prompt(model, 1, 20, 7))


def second_turn(model, cache):
    first = prompt(model, 12, 4)
    answer = generate(model, cache, first, tokens=3)
    ids = torch.cat([answer, prompt(model, 11, 11, seed=1)["input_ids"]], dim=1)
    mask = torch.nn.functional.pad(first["attention_mask"], (0, 14), value=1)
    generate(model, cache, {"input_ids": ids, "attention_mask": mask}, tokens=3)


def assisted(model, cache):
    assistant = tiny("llama", model.device, seed=1, num_hidden_layers=1)
    assistant.generation_config.assistant_confidence_threshold = 0
    generate(model, cache, prompt(model, 12), assistant_model=assistant)


MODES = [greedy, sampling, beam_search, left_padding, second_turn, assisted]
