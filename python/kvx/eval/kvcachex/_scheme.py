"""Compiles a configuration's cache for a model, with its hint found or trained."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import kvx
import kvx.hf
from kvx.eval import _outputs
from kvx.eval._models import Subject
from kvx.eval._sessions import KvxSession
from kvx.eval.kvcachex import _hint, _low_rank
from kvx.eval.kvcachex._config import HINT, Config
from kvx.eval.kvcachex._sessions import Scheme

_TRAINING_PROMPTS = 2
_TRAINING_TOKENS = 512  # of each


def prepare(
    config: Config, subject: Subject, prompts: Sequence[torch.Tensor], hint_output: Path | None
) -> Scheme:
    """`prompts` are the workloads', each [1, tokens]. No `hint_output` means no use for a hint."""
    library = kvx.hf.Cache(subject.model, config.spec).library
    _check_windows(config, library, max(prompt.shape[1] for prompt in prompts))
    if config.uses(ratio := "compression.low_rank_ratio"):
        dim = library.key_dim
        if _low_rank.width_of(_low_rank.rank_of(config[ratio], dim, dim)) >= dim:
            config.notices.append(f"{ratio} saves nothing: a head of {dim} narrows in steps of 16")
    hint = _find_hint(config) if hint_output else None
    norms = _hint.embedding_norms(subject.model)
    if hint_output and not hint and config["eviction.train_if_missing"]:
        hint = _train(config, subject, library, prompts, norms)
        if hint:
            _outputs.replace(hint_output, hint.to_json())
            config.notices.append(f"{HINT}: the hint was trained, and is in {hint_output}")
    elif config.budget:
        config.notices.append("no effect, as no hint is trained: eviction.target_keep_ratio")
    if hint:
        library = kvx.hf.Cache(subject.model, hint.into_policy(config.spec)).library
    elif hint_output:
        config.notices.append(f"{HINT}: none was found or trained, so attention is the hint")
    return Scheme(config, library, hint, norms)


def _find_hint(config: Config) -> _hint.Hint | None:
    if config.hint_file != config[HINT] and (pickle := config.find(config[HINT])):
        config.notices.append(f"{HINT}: {pickle} is not opened, since a pickle can run code")
    if not (path := config.find(config.hint_file)):
        return None
    hint = _hint.load(path)
    config.notices.append(f"{HINT}: the hint is {path}, trained on {hint.model}")
    return hint


def _check_windows(config: Config, library: kvx.Library, prompt_tokens: int) -> None:
    """Low rank and clustering store tokens again, without the gaps that a window would count."""
    if not config.uses("scheduler.compression_interval"):
        return
    longest = prompt_tokens + config["model.max_new_tokens"]
    layers = [library.layer(number) for number in library.cached_layers]
    is_alike = len({(x.key_dim, x.value_dim) for x in layers}) == 1
    if len(layers) < library.layers or not is_alike or library.query_dim != library.key_dim:
        raise kvx.UnsupportedError(
            f"compression.method is {config['compression.method']}, which needs keys and values "
            "of one head dim in every layer"
        )
    for layer, info in enumerate(layers):
        if (window := info.sliding_window or info.chunk) and window < longest:
            raise kvx.UnsupportedError(
                f"compression.method is {config['compression.method']}, which needs full "
                f"attention, but layer {layer} sees {window} of a workload's {longest} tokens"
            )


def _train(
    config: Config,
    subject: Subject,
    library: kvx.Library,
    prompts: Sequence[torch.Tensor],
    norms: np.ndarray,
) -> _hint.Hint | None:
    """From the signals partway through a prompt, to the attention that its last queries pay."""
    features, labels = [], []
    for prompt in sorted(prompts, key=lambda ids: -ids.shape[1])[:_TRAINING_PROMPTS]:
        whole = prompt[:, :_TRAINING_TOKENS]
        later = min(config["eviction.prefill_observation_window"] or 64, whole.shape[1] // 2)
        if later == 0:
            continue
        earlier = whole[:, :-later]
        count = earlier.shape[1]
        signals = [np.arange(count)[::-1], *_attention_paid(subject, library, earlier)]
        fixed = _hint.TokenFeatures(norms).of_next(earlier[0].tolist())
        features.append(np.column_stack([*(x / (x.max() or 1) for x in signals), fixed]))
        paid = _attention_paid(subject, library, whole)[0][:count]
        labels.append(_hint.labels_of(paid, config["eviction.target_keep_ratio"]))
    if all(part.all() for part in labels):
        return None
    return _hint.fit(subject.name, np.concatenate(features), np.concatenate(labels))


def _attention_paid(subject: Subject, library: kvx.Library, ids: torch.Tensor) -> list[np.ndarray]:
    """Each token's `attention` and `last_attention` after a prompt, over all heads and layers."""
    cache = kvx.hf.Cache(subject.model, library, max_drop=0)
    cache.set_budget(min_length=ids.shape[1] + 1)
    KvxSession(subject.model, cache).feed(ids)
    totals = np.zeros((2, ids.shape[1]))
    for total, signal in zip(totals, _hint.SIGNALS[1:]):
        for layer in library.cached_layers:
            held = cache.read(layer, signal=signal)
            live = held.positions >= 0
            np.add.at(total, held.positions[live], held.scores[live])
    return list(totals)
