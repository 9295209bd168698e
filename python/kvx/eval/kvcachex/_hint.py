"""The learned hint: a logistic regression that tells the tokens that will be attended to.

Its terms for age and attention change as a token waits in the cache, so they are worked on the
device, in the policy's program. A token's hint is only the terms that are fixed when it is stored.
"""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvx.eval.kvcachex import _json_file
from kvx.eval.kvcachex._config import HINT

VERSION = 1
FEATURES = ("age", "attention", "last_attention", "embedding_norm", "inverse_count")
SIGNALS = FEATURES[:3]  # the policy's, each normalized
_LARGEST_WEIGHT = 1e12
_READS_HINT = "  %hint = kvx.signal hint\n"

# A policy has no exp. e^z is (e^(z/16))^16, with a Padé approximant for the inner one.
_SIGMOID = """
  %one = arith.constant 1.0 : f32
  %minus_one = arith.constant -1.0 : f32
  %half = arith.constant 0.5 : f32
  %twelfth = arith.constant 0.083333333 : f32
  %sixteenth = arith.constant 0.0625 : f32
  %small = arith.mulf %logit_last_attention, %sixteenth : f32
  %capped = arith.minnumf %small, %one : f32
  %u = arith.maxnumf %capped, %minus_one : f32
  %u_squared = arith.mulf %u, %u : f32
  %even = math.fma %u_squared, %twelfth, %one : f32
  %odd = arith.mulf %u, %half : f32
  %above = arith.addf %even, %odd : f32
  %below = arith.subf %even, %odd : f32
  %exp_1 = arith.divf %below, %above : f32
  %exp_2 = arith.mulf %exp_1, %exp_1 : f32
  %exp_4 = arith.mulf %exp_2, %exp_2 : f32
  %exp_8 = arith.mulf %exp_4, %exp_4 : f32
  %divisor = math.fma %exp_8, %exp_8, %one : f32
  %probability = arith.divf %one, %divisor : f32
  %no_terms = arith.cmpf uno, %terms, %terms : f32
  %hint = arith.select %no_terms, %terms, %probability : f32
"""


class TokenFeatures:
    """The last two FEATURES, for the tokens of one sequence as they come."""

    def __init__(self, norms: np.ndarray) -> None:
        self._norms = norms
        self._counts: Counter[int] = Counter()

    def of_next(self, ids: list[int]) -> np.ndarray:
        self._counts.update(ids)
        return np.stack([self._norms[ids], [1 / self._counts[token] for token in ids]], axis=1)


def embedding_norms(model: Any) -> np.ndarray:
    """Of each token id, over the largest."""
    weight = model.get_input_embeddings().weight.detach()
    norms = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
    return np.asarray((norms / norms.max()).cpu())


@dataclass(frozen=True)
class Hint:
    model: str  # that it was trained on
    bias: float
    weights: dict[str, float]  # of FEATURES

    def terms(self, token_features: np.ndarray) -> np.ndarray:
        fixed = np.array([self.weights[name] for name in FEATURES[len(SIGNALS) :]])
        return np.asarray(token_features @ fixed + self.bias)

    def into_policy(self, spec: str) -> str:
        """The spec with the regression where its policy reads the hint, which now gives `terms`."""
        assert spec.count(_READS_HINT) == 1
        program, total = "  %terms = kvx.signal hint\n", "%terms"
        for name in SIGNALS:
            program += (
                f"  %signal_{name} = kvx.signal {name}\n"
                f"  %feature_{name} = kvx.normalize %signal_{name}\n"
                f"  %weight_{name} = arith.constant {self.weights[name]:.9e} : f32\n"
                f"  %logit_{name} = math.fma %weight_{name}, %feature_{name}, {total} : f32\n"
            )
            total = f"%logit_{name}"
        return spec.replace(_READS_HINT, program + _SIGMOID)

    def to_json(self) -> str:
        return json.dumps({"version": VERSION, **vars(self)}, indent=2) + "\n"


def load(path: Path) -> Hint:
    saved = _json_file.read(path, HINT)
    if not isinstance(saved, dict) or saved.get("version") != VERSION:
        raise _json_file.refusal(path, HINT, f"is not a hint of version {VERSION}")
    weights = saved["weights"] if isinstance(saved.get("weights"), dict) else {}
    numbers: dict[str, Any] = {"bias": saved.get("bias"), **{x: weights.get(x) for x in FEATURES}}
    for name, number in numbers.items():
        if type(number) not in (int, float) or not abs(number) <= _LARGEST_WEIGHT:
            raise _json_file.refusal(path, HINT, f"has no number up to 1e12 for {name}")
    return Hint(str(saved.get("model")), numbers.pop("bias"), numbers)


def labels_of(attention: np.ndarray, keep_ratio: float) -> np.ndarray:
    return np.asarray(attention >= np.quantile(attention, 1 - keep_ratio))


def fit(model: str, features: np.ndarray, labels: np.ndarray) -> Hint:
    """By Newton's method on standardized features, with a unit ridge. Classes weigh alike."""
    mean, spread = features.mean(axis=0), features.std(axis=0)
    spread[spread < 1e-9] = 1
    rows = np.column_stack([(features - mean) / spread, np.ones(len(features))])
    importance = 0.5 / np.where(labels, labels.mean(), 1 - labels.mean())
    ridge = np.diag([1.0] * len(FEATURES) + [0.0])

    def loss(at: np.ndarray) -> float:
        margins = np.where(labels, 1, -1) * (rows @ at)
        return float(importance @ np.logaddexp(0, -margins) + at @ ridge @ at / 2)

    found = np.zeros(rows.shape[1])
    for _ in range(100):
        chance = 0.5 + 0.5 * np.tanh(rows @ found / 2)
        gradient = rows.T @ (importance * (chance - labels)) + ridge @ found
        curvature = (rows.T * (importance * chance * (1 - chance))) @ rows + ridge
        step = np.linalg.solve(curvature, gradient)
        while loss(found - step) > loss(found):
            step /= 2
        found -= step
        if np.abs(step).max() < 1e-9:
            break
    weights = found[:-1] / spread
    return Hint(model, float(found[-1] - weights @ mean), dict(zip(FEATURES, weights.tolist())))
