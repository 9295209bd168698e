"""Takes a library's folder or a spec, and prints what program.c does."""

import sys

import numpy as np

import kvx

PROMPT, DIM, LAST_LAYER = 200, 16, 2


def noise(tokens, heads, seed):
    index = np.arange(tokens * heads * DIM, dtype=np.uint32) + np.uint32(seed)
    bits = 0x3800 | (index * index * np.uint32(2654435761) >> 16 & 0x83FF)
    return bits.astype(np.uint16).view(np.float16).reshape(tokens, heads, DIM)


def step(cache, sequence, tokens):
    start = sequence.length
    cache.plan([sequence], tokens, append_only=tokens == PROMPT)
    hints = (np.arange(start, start + tokens) * 37 % 211).astype(np.float32)
    for layer in cache.cached_layers:
        seed = 10000 * layer + DIM * start
        k, v = noise(tokens, 1, seed + 2000), noise(tokens, 1, seed + 6000)
        if tokens == PROMPT:
            cache.append(layer, k, v, hints=hints)
            continue
        heads = cache.library.layer(layer).q_heads
        q, lse = noise(tokens, heads, seed + 1), np.empty((tokens, heads), np.float32)
        out = cache.attend(layer, q, k, v)
        cache.step(layer, q, k, v, lse=lse, hints=hints)
        print("step", out[0, 0, 0], lse[0, 0])


def print_positions(sequence):
    print("positions", *(p for p in sequence.read(layer=LAST_LAYER).positions[0] if p >= 0))


path = sys.argv[1]
library = (
    kvx.compile(path, target="vulkan-portable") if path.endswith(".mlir") else kvx.Library(path)
)
print(library.name, library.policy, library.layers, library.key_dim, end=" ")
print(library.layer(LAST_LAYER).scale, library.budget.heavy_tokens)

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
    print_positions(child)

    packed = child.export()
    child.release()
    child = cache.import_sequence(packed)
    print("budget", child.budget.heavy_tokens, child.budget.threshold)
    child.rewind(10)
    child.set_hints(LAST_LAYER, np.arange(child.length, dtype=np.float32))
    child.evict()
    step(cache, child, 1)
    print_positions(child)
    stats = cache.stats()
    print("sequences", stats.sequences, "length", child.length)
    print("untuned" if stats.tuning == "default" else "tuned")
