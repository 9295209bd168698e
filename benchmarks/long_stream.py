#!/usr/bin/env python3
"""Prints a model's perplexity along a stream of several times its context, under `streaming`.

Beside it stands the perplexity of the same tokens when each chunk is computed afresh with the
standard cache, after the first tokens and a window, at positions that start from 0.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from script_flags import Parser, positive
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvx

ROOT = Path(__file__).parents[1]
# Real text that every checkout has.
TEXTS = [ROOT / "python/kvx/eval/text.txt", ROOT / "LICENSE", *sorted(ROOT.glob("docs/*.md"))]


def losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(logits[0].float(), targets[0], reduction="none")


@torch.no_grad()
def perplexities(
    model: Any, cache: kvx.hf.Cache, ids: torch.Tensor, chunk: int, every: int
) -> list[tuple[float, float]]:
    """Through kvx and afresh, for each context's length. One chunk in `every` is scored."""
    budget, context = cache.library.budget, model.config.max_position_embeddings
    assert budget is not None
    assert budget.recent_tokens is not None
    scored: dict[int, list[torch.Tensor]] = {}
    for start in range(0, ids.shape[1] - chunk, chunk):
        end, is_scored = start + chunk, start // chunk % every == every - 1
        logits = model(
            ids[:, start:end], past_key_values=cache, logits_to_keep=0 if is_scored else 1
        ).logits
        if is_scored:
            window = ids[:, max(start - budget.recent_tokens, budget.pin_first) : end]
            fresh = model(torch.cat([ids[:, : budget.pin_first], window], 1), logits_to_keep=chunk)
            targets = ids[:, start + 1 : end + 1]
            both = torch.stack([losses(logits, targets), losses(fresh.logits, targets)])
            scored.setdefault(start // context, []).append(both)
    means = (torch.cat(parts, dim=1).mean(dim=1).exp() for parts in scored.values())
    return [(float(ours), float(fresh)) for ours, fresh in means]


def main(arguments: list[str] | None = None) -> None:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder")
    add("--preset", default="kvx", help="the layout")
    add("--recent-tokens", type=positive, default=2000, help="the window")
    add("--contexts", type=positive, default=3, help="the stream's length, in the model's contexts")
    add("--chunk", type=positive, default=128, help="tokens in a forward pass")
    add("--every", type=positive, default=4, help="one chunk in so many is scored")
    flags = parser.parse_args(arguments)

    model = AutoModelForCausalLM.from_pretrained(flags.model, device_map="auto", dtype="float32")
    length = flags.contexts * model.config.max_position_embeddings + 1
    text = "\n\n".join(path.read_text(encoding="utf-8") for path in TEXTS)
    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=length).input_ids
    if ids.shape[1] < length:
        parser.error(f"the text has only {ids.shape[1]} tokens, not {length}")
    cache = kvx.hf.Cache(model, flags.preset, policy="streaming", recent_tokens=flags.recent_tokens)
    print("| Context | `streaming` | Afresh | Ratio |\n|---|---|---|---|")
    rows = perplexities(model, cache, ids.to(model.device), flags.chunk, flags.every)
    for index, (ours, fresh) in enumerate(rows):
        print(f"| {index + 1} | {ours:.2f} | {fresh:.2f} | {ours / fresh:.3f} |")


if __name__ == "__main__":
    main()
