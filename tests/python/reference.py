"""Random tokens, and float64 attention to hold kvx against."""

import numpy as np

GEOMETRY = {"layers": 2, "q_heads": 4, "kv_heads": 2, "head_dim": 32}
BOUND = 2e-3


def tokens(count, seed=0):
    """q, k and v."""
    random = np.random.default_rng(seed)
    return tuple(random.standard_normal((count, h, 32)).astype(np.float16) for h in (4, 2, 2))


def attention(q, k, v, sinks=None):
    """The output and log-sum-exp of causal attention, the queries being the last tokens'."""
    q, k, v = (np.asarray(x, np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    logits = np.einsum("qhd,khd->qhk", q, k) / np.sqrt(q.shape[-1])
    visible = np.arange(len(k)) <= np.arange(len(k) - len(q), len(k))[:, None]
    weights = np.exp(logits) * visible[:, None]
    total = weights.sum(-1) + (0 if sinks is None else np.exp(sinks))
    return np.einsum("qhk,khd->qhd", weights / total[..., None], v), np.log(total)


def error(got, wanted):
    wanted = np.asarray(wanted, np.float64)
    assert got.shape == wanted.shape
    return np.linalg.norm(np.asarray(got, np.float64) - wanted) / np.linalg.norm(wanted)


def feed(cache, sequence, q, k, v):
    """One step in every layer. Returns the last one's output."""
    cache.plan([sequence], len(q))
    return [cache.step(layer, q, k, v) for layer in cache.layers][-1]
