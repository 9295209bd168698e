"""Takes a library's folder or a spec, and prints what program.c does."""

import sys

import numpy as np

import kvx

PROMPT, DIM, Q_HEADS = 200, 16, 2


def noise(tokens, heads, seed):
    index = np.arange(tokens * heads * DIM, dtype=np.uint32) + np.uint32(seed)
    bits = 0x3800 | (index * index * np.uint32(2654435761) >> 16 & 0x83FF)
    return bits.astype(np.uint16).view(np.float16).reshape(tokens, heads, DIM)


def step(cache, sequence, tokens):
    start = sequence.length
    cache.plan([sequence], tokens, append_only=tokens == PROMPT)
    hints = (np.arange(start, start + tokens) * 37 % 211).astype(np.float32)
    for layer in cache.layers:
        seed = 10000 * layer + DIM * start
        k, v = noise(tokens, 1, seed + 2000), noise(tokens, 1, seed + 6000)
        if tokens == PROMPT:
            cache.append(layer, k, v, hints=hints)
            continue
        lse = np.empty((tokens, Q_HEADS), np.float32)
        out = cache.step(layer, noise(tokens, Q_HEADS, seed + 1), k, v, lse=lse, hints=hints)
        print("step", out[0, 0, 0], lse[0, 0])


path = sys.argv[1]
library = (
    kvx.compile(path, target="vulkan-portable") if path.endswith(".mlir") else kvx.Library(path)
)
print(library.name, library.policy, library.layers, library.key_dim, end=" ")
print(library.layer(1).scale, library.budget.heavy_tokens)

with kvx.Cache(library, max_drop=4) as cache:
    parent = cache.sequence()
    parent.set_budget(heavy_tokens=40)
    parent.set_prompt_length(PROMPT)
    step(cache, parent, PROMPT)
    step(cache, parent, 3)
    child = parent.fork()
    parent.release()
    child.drop(2)
    step(cache, child, 1)
    print("positions", *(p for p in child.read(layer=1).positions[0] if p >= 0))
    stats = cache.stats()
    print("sequences", stats.sequences, "length", child.length)
    print("untuned" if stats.tuning == "default" else "tuned")
