#!/usr/bin/env python3
"""Evicts half of a prompt by two scores that no built-in signal gives, and quantizes the rest.

KeyDiff keeps the keys that are least like the others. Expected Attention keeps the tokens that
future queries are likely to attend to, taking those queries to be distributed as the prompt's are.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvx
from kvx.hf import Tokens


def keydiff(tokens: Tokens) -> torch.Tensor:
    directions = torch.nn.functional.normalize(tokens.keys.float(), dim=-1)
    usual = directions.mean(dim=1, keepdim=True)
    return -torch.cosine_similarity(directions, usual, dim=-1)


def expected_attention(
    model: Any, future: int = 512, sinks: int = 4
) -> Callable[[Tokens], torch.Tensor]:
    """For a model with Llama's RoPE, which turns channel i together with channel i + dim / 2."""

    def turns(like: torch.Tensor, begin: int, end: int) -> torch.Tensor:
        """RoPE at these positions, as complex numbers: [tokens, dim / 2]."""
        cos, sin = model.model.rotary_emb(like, torch.arange(begin, end, device=like.device)[None])
        return torch.complex(cos[0], sin[0]).chunk(2, dim=-1)[0]

    def score(tokens: Tokens) -> torch.Tensor:
        heads, count, dim = tokens.keys.shape
        scores = torch.full((heads, count), torch.inf, device=tokens.keys.device)
        if count <= sinks:
            return scores
        # The first tokens are attention sinks, which are always kept and would skew the statistics.
        q, k, v = (x[:, sinks:].float() for x in (tokens.queries, tokens.keys, tokens.values))
        end = tokens.start + count
        # Each query is turned back to position 0, and then by the mean turn of those to come.
        ahead = turns(q, end, end + future).mean(dim=0) / turns(q, tokens.start + sinks, end)
        turned = torch.complex(*q.chunk(2, dim=-1)) * ahead
        q = torch.cat([turned.real, turned.imag], dim=-1).unflatten(0, (heads, -1)) / dim**0.5

        mean = q.mean(dim=2, keepdim=True)
        covariance = (q - mean).mT @ (q - mean) / q.shape[2]
        # For a normal query, log E[exp(q·k)] is mean·k + k·covariance·k / 2.
        logits = ((mean + k[:, None] @ covariance / 2) * k[:, None]).sum(dim=-1)
        scores[:, sinks:] = logits.softmax(dim=-1).mean(dim=1) * v.norm(dim=-1)
        return scores

    return score


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args(arguments).model
    model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
    tokenizer = AutoTokenizer.from_pretrained(name)
    days = " ".join(f"On day {day} the tide came in and went out again." for day in range(1, 21))
    question = f"{days} The keeper's dog is named Biscuit. {days} What is the dog's name?"
    turn = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(
        turn, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(model.device)
    prompt = inputs["input_ids"].shape[1]

    for title, score in (("KeyDiff", keydiff), ("Expected Attention", expected_attention(model))):
        cache = kvx.hf.Cache(model, score=score, heavy_ratio=0.5)
        text = model.generate(**inputs, past_key_values=cache, max_new_tokens=12, do_sample=False)
        positions = cache.read(0).positions[0]
        kept = ((positions >= 0) & (positions < prompt)).sum()
        answer = tokenizer.decode(text[0, prompt:], skip_special_tokens=True)
        print(f"{title} kept {kept} of {prompt} tokens, in {cache.nbytes >> 10} KiB: {answer}")


if __name__ == "__main__":
    main()
