"""Goes on from the sequence and the cache in a release's folder. --store makes them first."""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

import kvx

folder, stores = Path(sys.argv[1]), "--store" in sys.argv
transformers.logging.disable_progress_bar()


def rows(tokens, heads, seed):
    return (
        np.sin(seed + np.arange(tokens * heads * 16) ** 2).astype(np.float16).reshape(-1, heads, 16)
    )


def step(cache, sequence, tokens):
    start = sequence.length
    cache.plan([sequence], tokens)
    hints = (np.arange(start, start + tokens) * 37 % 211).astype(np.float32)
    return [
        cache.step(
            layer,
            rows(tokens, cache.library.layer(layer).q_heads, start),
            rows(tokens, 1, start + layer + 1),
            rows(tokens, 1, start + layer + 2),
            hints=hints,
        )[-1, 0]
        for layer in cache.cached_layers
    ]


with kvx.Cache(kvx.compile(folder / "spec.mlir", target="vulkan-portable"), max_drop=4) as cache:
    if stores:
        sequence = cache.sequence()
        step(cache, sequence, 200)
        sequence.export().tofile(folder / "sequence.bin")
    sequence = cache.import_sequence(np.fromfile(folder / "sequence.bin", np.uint8))
    # A second prompt makes the policy choose again, by the hints that were stored.
    for tokens in 1, 30, 1:
        print("step", *np.concatenate(step(cache, sequence, tokens)))
    print("positions", *(p for p in sequence.read(layer=0).positions[0] if p >= 0))

if stores:
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.15)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
text = (torch.arange(2 * 301) ** 2 % 31).view(2, -1)
mask = (torch.arange(301) >= torch.tensor([[0], [7]])).long()
with torch.no_grad():
    if stores:
        cache = kvx.hf.Cache(model)
        model(text[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
        cache.save(folder / "cache.safetensors")
    cache = kvx.hf.Cache.load(model, folder / "cache.safetensors")
    logits = model(text[:, -1:], attention_mask=mask, past_key_values=cache).logits
print("logits", *logits.flatten().numpy().round(6))
