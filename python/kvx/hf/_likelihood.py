"""The log-likelihood of a continuation, as decoding on a kvx cache gives it."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

import kvx
from kvx.hf import _attach, _model, _pieces
from kvx.hf._cache import Cache


class Likelihood(NamedTuple):
    """Each has an element for each token of the continuation."""

    log_probs: torch.Tensor
    is_greedy: torch.Tensor  # whether the token was the likeliest


@torch.no_grad()
def log_likelihoods(
    model: Any,
    requests: Iterable[tuple[Sequence[int], Sequence[int]]],
    cache: Cache | None = None,
    *,
    decoded_context: int = 0,
) -> list[Likelihood]:
    """Scores pairs of a context and a continuation, given as token ids, in one batch.

    Each context is a prompt, but for its last `decoded_context` tokens, and the rest is decoded one
    token at a time. `cache` is left as it was; what it holds comes before the contexts. By default
    it is a new one, as `attach` makes them.
    """
    pairs = [(_ids(context), _ids(continuation)) for context, continuation in requests]
    if not all(len(context) and len(continuation) for context, continuation in pairs):
        raise kvx.InvalidArgumentError("every context and continuation needs at least one token")
    if decoded_context < 0:
        raise kvx.InvalidArgumentError(f"decoded_context is {decoded_context}, below 0")
    if not pairs:
        return []
    cache = _attach.attachment_of(model).cache() if cache is None else copy.deepcopy(cache)
    if len(cache._batch.rows) == 1:
        cache.batch_repeat_interleave(len(pairs))
    cache._batch.start(len(pairs))

    prompts = [max(len(context) - decoded_context, 1) for context, _ in pairs]
    if not _pieces.minds_padding(cache):
        return _in_one_batch(model, cache, pairs, prompts)
    results: dict[int, Likelihood] = {}
    for prompt in sorted(set(prompts)):
        rows = [row for row, own in enumerate(prompts) if own == prompt]
        fork = copy.deepcopy(cache)
        fork.batch_select_indices(torch.tensor(rows))
        alike = _in_one_batch(model, fork, [pairs[row] for row in rows], [prompt] * len(rows))
        results.update(zip(rows, alike))
    cache.reset()
    return [results[row] for row in range(len(pairs))]


def _in_one_batch(
    model: Any, cache: Cache, pairs: list[tuple[torch.Tensor, torch.Tensor]], prompts: list[int]
) -> list[Likelihood]:
    """The rows are padded at both ends, so that their prompts end in one column."""
    cache._batch.start(len(pairs))
    texts = [torch.cat(pair) for pair in pairs]
    starts = [max(prompts) - prompt for prompt in prompts]
    width = max(start + len(text) for start, text in zip(starts, texts)) - 1
    ids, targets = torch.zeros((2, len(pairs), width), dtype=torch.long, device="cpu")
    real, scored = torch.zeros((2, len(pairs), width), dtype=torch.bool, device="cpu")
    for row, (start, text, (_, continuation)) in enumerate(zip(starts, texts, pairs)):
        end = start + len(text) - 1
        ids[row, start:end], targets[row, start:end] = text[:-1], text[1:]
        real[row, start:end] = scored[row, end - len(continuation) : end] = True

    log_probs, is_greedy = torch.zeros(real.shape, device="cpu"), torch.zeros_like(real)
    pieces = _pieces.in_decoding_order(cache, real, max(prompts))
    inputs = _inputs(model, cache, ids, real)
    for piece, arguments in zip(pieces, _pieces.inputs_of(cache, inputs, pieces)):
        columns = slice(piece.begin if piece.is_stepwise else piece.end - 1, piece.end)
        count = columns.stop - columns.start
        if _model.takes(model, "logits_to_keep"):
            arguments["logits_to_keep"] = count
        logits = model(**arguments).logits[:, -count:].float()
        wanted = targets[:, columns].to(logits.device)
        log_probs[:, columns] = logits.log_softmax(-1).gather(-1, wanted[..., None])[..., 0].cpu()
        is_greedy[:, columns] = (logits.argmax(-1) == wanted).cpu()
    cache.reset()
    return [Likelihood(a[own], b[own]) for a, b, own in zip(log_probs, is_greedy, scored)]


def _ids(tokens: Sequence[int]) -> torch.Tensor:
    return torch.as_tensor(tokens, dtype=torch.long, device="cpu").flatten()


def _inputs(model: Any, cache: Cache, ids: torch.Tensor, real: torch.Tensor) -> dict[str, Any]:
    """As `generate` would give them."""
    device = _model.device_of(_model.unwrap(model))
    mask = torch.cat([cache._batch.mask(), real], dim=1).to(device, torch.long)
    inputs = {"input_ids": ids.to(device), "attention_mask": mask, "use_cache": True}
    if _model.takes(model, "position_ids"):
        inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
    return {**inputs, _model.cache_keyword(model): cache, "return_dict": True}
