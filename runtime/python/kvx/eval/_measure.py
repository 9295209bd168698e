"""Decodes a workload through a cache, and holds the result against the standard cache's."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from kvx.eval._models import Subject
from kvx.eval._records import STANDARD, LayerError, Row, Sample
from kvx.eval._sessions import CacheSession, Session


class Turn(NamedTuple):
    given: torch.Tensor  # [batch, tokens], fed as one step
    scored: torch.Tensor  # [batch, tokens], perhaps none: each is predicted, and then fed alone


@dataclass(frozen=True)
class Workload:
    name: str
    turns: Sequence[Turn]
    # Generated freely after the last turn's `given`, in a session of their own.
    greedy_tokens: int = 0


class Bench:
    """One workload on one model. Making it measures the `standard` row."""

    def __init__(self, subject: Subject, workload: Workload) -> None:
        self.subject, self.workload = subject, workload
        self._batch = workload.turns[0].given.shape[0]
        self._steps = sum(turn.scored.shape[1] for turn in workload.turns)
        self._context = self._steps + sum(turn.given.shape[1] for turn in workload.turns)
        self._log_probs: np.ndarray | None = None  # the standard cache's, [steps, batch, vocab]
        self._greedy: torch.Tensor | None = None
        self._states: list[tuple[np.ndarray, np.ndarray]] = []  # its first sequence's, by layer
        self._bytes_f16: int | None = None
        self.standard = self._measure(STANDARD, lambda: CacheSession(subject.model), True)

    def measure(self, scheme: str, start: Callable[[], Session]) -> Row:
        """`start` makes an empty session: first one to score, then perhaps one to generate."""
        return self._measure(scheme, start, False)

    @torch.no_grad()
    def _measure(self, scheme: str, start: Callable[[], Session], is_standard: bool) -> Row:
        workload = self.workload
        row = Row(scheme, workload.name, self._batch, self._context, self._steps * self._batch)
        steps = self._steps + workload.greedy_tokens
        label = f"{scheme}, {workload.name}"
        with tqdm(desc=label, total=steps, unit="step", leave=False, disable=None) as progress:
            session = start()
            self._score(row, session, is_standard, progress)
            if is_standard:
                self._keep_states(session)
            else:
                self._inspect(row, session)
            del session
            if workload.greedy_tokens:
                self._generate(row, start(), is_standard, progress)
        row.bytes_f16 = self._bytes_f16
        return row

    def _score(self, row: Row, session: Session, is_standard: bool, progress: tqdm) -> None:
        nlls, divergences, matches = [], [], []
        for step, (logits, wanted) in enumerate(self._decode(row, session)):
            ours = logits.double().log_softmax(-1)
            if is_standard:
                self._keep_log_probs(step, ours)
            assert self._log_probs is not None
            kept = torch.from_numpy(self._log_probs[step]).to(ours.device)
            theirs = ours if is_standard else kept.double().log_softmax(-1)
            nlls.append(-ours.gather(1, wanted.to(ours.device))[:, 0])
            divergences.append(kl_divergence(theirs, ours))
            matches.append(ours.argmax(-1) == theirs.argmax(-1))
            progress.update()
        if not nlls:
            return
        row.nll = torch.stack(nlls).mean().item()
        row.perplexity = torch.stack(nlls).mean().exp().item()
        row.top1_agreement = torch.stack(matches).double().mean().item()
        by_sequence = torch.stack(divergences).mean(dim=0)
        row.kl_divergence = by_sequence.mean().item()
        if self._batch > 1:  # a passage's tokens are not independent, but passages are
            row.kl_standard_error = by_sequence.std().item() / math.sqrt(self._batch)
        latencies = [sample.latency_ms for sample in row.samples]
        row.latency_ms_mean = float(np.mean(latencies))
        row.latency_ms_p95 = float(np.percentile(latencies, 95))
        row.tokens_per_second = self._batch * 1000 / row.latency_ms_mean

    def _decode(self, row: Row, session: Session) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields logits and the tokens that follow them, and notes times and bytes in `row`."""
        seen, row.prefill_ms = 0, 0.0

        def feed(ids: torch.Tensor) -> tuple[torch.Tensor, Sample]:
            nonlocal seen
            began = time.perf_counter()
            logits = session.feed(ids)
            if logits.is_cuda:
                torch.cuda.synchronize(logits.device)
            elapsed = (time.perf_counter() - began) * 1000
            seen += ids.shape[1]
            row.final_cache_bytes = session.nbytes // self._batch
            row.peak_cache_bytes = max(row.peak_cache_bytes or 0, row.final_cache_bytes)
            return logits, Sample(seen, row.final_cache_bytes, elapsed)

        for turn in self.workload.turns:
            logits, sample = feed(turn.given)
            row.prefill_ms += sample.latency_ms
            for index in range(turn.scored.shape[1]):
                token = turn.scored[:, index : index + 1]
                yield logits, token
                logits, sample = feed(token)
                row.samples.append(sample)

    def _generate(self, row: Row, session: Session, is_standard: bool, progress: tqdm) -> None:
        *earlier, last = self.workload.turns
        for turn in earlier:
            session.feed(turn.given)
            for index in range(turn.scored.shape[1]):
                session.feed(turn.scored[:, index : index + 1])
        text = generate(session, last.given, self.workload.greedy_tokens, progress.update)
        if is_standard:
            self._greedy = text
        row.greedy_agreement = (text == self._greedy).double().mean().item()
        row.greedy_text = self.subject.tokenizer.decode(text[0])

    def _keep_log_probs(self, step: int, log_probs: torch.Tensor) -> None:
        if self._log_probs is None:
            # In a file, since a large vocabulary makes gigabytes of these.
            with tempfile.TemporaryFile(prefix="kvx-eval-") as file:
                self._log_probs = np.memmap(file, np.float32, shape=(self._steps, *log_probs.shape))
        self._log_probs[step] = log_probs.float().cpu().numpy()

    def _keep_states(self, session: Session) -> None:
        assert isinstance(session, CacheSession)
        pairs = [(layer.keys[0], layer.values[0]) for layer in session.cache.layers]
        self._bytes_f16 = sum(2 * (keys.numel() + values.numel()) for keys, values in pairs)
        self._states = [
            (k.float().cpu().numpy().copy(), v.float().cpu().numpy().copy()) for k, v in pairs
        ]

    def _inspect(self, row: Row, session: Session) -> None:
        """Which tokens are held, and how well.

        Only the first prompt has the same keys and values under every cache, so errors are of it.
        """
        prompt = self.workload.turns[0].given.shape[1]
        for layer, (keys, values) in enumerate(self._states):
            if (held := session.read(layer)) is None:
                return
            positions = np.asarray(held.positions)
            holders = np.bincount(positions[positions >= 0], minlength=self._context)
            row.kept.append((holders / len(positions)).round(3).tolist())
            first = self._context - keys.shape[1]  # a sliding window has dropped the rest
            heads, rows = np.nonzero((positions >= first) & (positions < prompt))
            at = positions[heads, rows] - first
            row.layer_errors.append(
                LayerError(
                    _relative_error(held.keys[heads, rows], keys[heads, at]),
                    _relative_error(held.values[heads, rows], values[heads, at]),
                )
            )


def kl_divergence(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """KL(reference ‖ other) in nats, of log-probabilities along the last axis."""
    weights = reference.exp()
    return torch.where(weights > 0, weights * (reference - other), 0).sum(-1)


def generate(
    session: Session, prompt: torch.Tensor, tokens: int, on_step: Callable[[], object]
) -> torch.Tensor:
    """Greedy, and past any end of text."""
    text = [prompt]
    for _ in range(tokens):
        text.append(session.feed(text[-1]).argmax(-1, keepdim=True).cpu())
        on_step()
    return torch.cat(text[1:], dim=1)


def _relative_error(held: np.ndarray, exact: np.ndarray) -> float:
    norm = np.linalg.norm(exact)
    return float(np.linalg.norm(held - exact) / norm) if norm else 0.0
