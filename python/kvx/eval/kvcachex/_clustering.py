"""Clustering: k-means over the older tokens, each cluster becoming one token."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

import kvx

MAX_TOKENS = 16384  # their inner products take 1 GiB
_MAX_ROUNDS = 50


def sizes(tokens: int, fraction: float, ratio: float) -> tuple[int, int]:
    """How many of the oldest tokens are clustered, and into how many."""
    prefix = int(tokens * fraction)
    return prefix, min(max(int(prefix * ratio), 1), prefix)


def assign(states: Iterable[torch.Tensor], prefix: int, clusters: int, seed: int) -> np.ndarray:
    """Each of the first tokens' cluster, numbered in the order of their oldest members.

    A token is all its rows in `states`, each [heads, tokens, dim]. Those are thousands of numbers,
    so the rounds work on the tokens' inner products. Equal tokens may make fewer clusters.
    """
    if prefix > MAX_TOKENS:
        raise kvx.UnsupportedError(f"cannot cluster {prefix} tokens; the limit is {MAX_TOKENS}")
    gram = torch.zeros(prefix, prefix)
    for part in states:
        rows = part[:, :prefix].transpose(0, 1).flatten(1)
        rows = rows - rows.mean(dim=0)
        gram.addmm_(rows, rows.T)
    labels = _in_order(_spread_out(gram.numpy(), clusters, seed))
    for _ in range(_MAX_ROUNDS):
        to_means = means(gram, labels)  # each mean's inner product with each token
        own = to_means[labels, np.arange(prefix)]
        distances = means(own, labels)[:, None] - 2 * to_means
        labels, before = _in_order(distances.argmin(dim=0).numpy()), labels
        if np.array_equal(labels, before):
            break
    return labels


def means(rows: torch.Tensor, labels: np.ndarray) -> torch.Tensor:
    """Of the rows with each label."""
    index = torch.from_numpy(labels)
    counts = index.bincount()
    sums = rows.new_zeros((len(counts), *rows.shape[1:])).index_add_(0, index, rows)
    return sums / counts.view(-1, *[1] * (rows.ndim - 1))


def _spread_out(gram: np.ndarray, clusters: int, seed: int) -> np.ndarray:
    """k-means++: each token's nearest among centres that are drawn far from the earlier ones."""
    random = np.random.default_rng(seed)
    norms = gram.diagonal().astype(np.float64)
    labels, nearest = np.zeros(len(gram), np.int64), np.full(len(gram), np.inf)
    centre = 0
    for label in range(clusters):
        distances = np.maximum(norms + norms[centre] - 2 * gram[centre], 0)
        labels[distances < nearest] = label
        nearest = np.minimum(nearest, distances)
        if not nearest.sum() > 0:
            break
        centre = random.choice(len(gram), p=nearest / nearest.sum())
    return labels


def _in_order(labels: np.ndarray) -> np.ndarray:
    _, oldest, compact = np.unique(labels, return_index=True, return_inverse=True)
    return oldest.argsort().argsort()[compact]
