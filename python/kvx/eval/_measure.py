"""Decodes a workload through a cache, and holds the result against the standard cache's."""

from __future__ import annotations

import math
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from tqdm import tqdm

import kvx
from kvx.eval._models import Subject
from kvx.eval._records import STANDARD, LayerError, Row, Sample
from kvx.eval._sessions import CacheSession, KvxSession, Session
from kvx.hf._model import decoder_of, unwrap

_TIMED_STEPS = 16


class Turn(NamedTuple):
    given: torch.Tensor  # [batch, tokens], fed as one step
    scored: torch.Tensor  # [batch, tokens], perhaps none: each is predicted, and then fed alone


@dataclass(frozen=True)
class Workload:
    name: str
    turns: Sequence[Turn]
    # Generated freely after the last turn's `given`, in a session of their own, by the first batch.
    greedy_tokens: int = 0
    batch: int | None = None  # the sequences that are decoded together; by default, all
    # Whether a turn's scored tokens, past those that are timed, may be fed in one pass.
    at_once: bool = False

    def batches(self) -> list[list[Turn]]:
        count = self.turns[0].given.shape[0]
        size = self.batch or count
        return [
            [Turn(*(ids[first : first + size] for ids in turn)) for turn in self.turns]
            for first in range(0, count, size)
        ]


class Bench:
    """One workload on one model. Making it measures the `standard` row."""

    def __init__(self, subject: Subject, workload: Workload) -> None:
        self.subject, self.workload = subject, workload
        self._batches = workload.batches()
        self._steps = sum(turn.scored.shape[1] for turn in workload.turns)
        self._context = self._steps + sum(turn.given.shape[1] for turn in workload.turns)
        # What the standard cache gave.
        self._logits = _Tape()
        self._greedy: torch.Tensor | None = None
        self._states: dict[int, list[np.ndarray]] = {}  # the first sequence's keys and values
        self.standard = self._measure(STANDARD, lambda: CacheSession(subject.model), True)

    def measure(self, scheme: str, start: Callable[[], Session]) -> Row:
        """`start` makes an empty session: one to score each batch, then perhaps one to generate."""
        row: Row = self._measure(scheme, start, False)
        return row

    @torch.no_grad()
    def _measure(self, scheme: str, start: Callable[[], Session], is_standard: bool) -> Row:
        workload = self.workload
        row = Row(scheme, workload.name, len(self._batches[0][0].given), self._context)
        steps = self._steps * len(self._batches) + workload.greedy_tokens
        scores: list[list[torch.Tensor]] = []  # by batch and step
        self._logits.rewind()
        with progress(f"{scheme}, {workload.name}", steps) as bar:
            for turns in self._batches:
                session = start()
                # Times and bytes are those of the first batch, since the last may be smaller.
                noted = row if turns is self._batches[0] else Row(scheme, workload.name)
                scores.append([])
                for logits, wanted in _decode(session, turns, noted, workload.at_once):
                    scores[-1].append(self._score(logits, wanted, is_standard))
                    bar.update()
                if noted is row and is_standard:
                    self._keep_states(session)
                elif noted is row:
                    self._inspect(row, session)
                del session
            if workload.greedy_tokens:
                self._generate(row, start(), is_standard, bar.update)
        if self._steps:
            _summarize(row, torch.cat([torch.stack(batch) for batch in scores], dim=2))
        row.bytes_f16 = sum(2 * tensor.size for pair in self._states.values() for tensor in pair)
        return row

    def _score(self, logits: torch.Tensor, wanted: torch.Tensor, is_standard: bool) -> torch.Tensor:
        """Each sequence's negative log-likelihood, KL divergence and agreement."""
        ours = theirs = logits.double().log_softmax(-1)
        if is_standard:
            self._logits.write(logits)
        else:
            theirs = self._logits.read_like(logits).double().log_softmax(-1)
        nll = -ours.gather(1, wanted.to(ours.device))[:, 0]
        agrees = (ours.argmax(-1) == theirs.argmax(-1)) & ~(ours + theirs).isnan().any(-1)
        return torch.stack([nll, kl_divergence(theirs, ours), agrees.double()]).cpu()

    def _generate(
        self, row: Row, session: Session, is_standard: bool, on_step: Callable[[], object]
    ) -> None:
        *earlier, last = self._batches[0]
        for turn in earlier:
            session.feed(turn.given)
            for index in range(turn.scored.shape[1]):
                session.feed(turn.scored[:, index : index + 1])
        text = generate(session, last.given, self.workload.greedy_tokens, on_step)
        if is_standard:
            self._greedy = text
        row.greedy_agreement = (text == self._greedy).double().mean().item()
        row.greedy_text = self.subject.tokenizer.decode(text[0])

    def _keep_states(self, session: Session) -> None:
        assert isinstance(session, CacheSession)
        self._states = {
            layer: [tensor[0].float().cpu().numpy().copy() for tensor in pair]
            for layer, pair in session.tensors().items()
        }

    def _inspect(self, row: Row, session: Session) -> None:
        """Which tokens are held, and how well.

        Only the first prompt has the same keys and values under every cache, so errors are of it.
        """
        prompt = self.workload.turns[0].given.shape[1]
        for layer, (keys, values) in self._states.items():
            if (held := session.read(layer)) is None:
                return
            if decoder_of(unwrap(self.subject.model)).is_latent:  # the standard cache's keys
                keys, values = values, keys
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


class _Tape:
    """Tensors in a file, read in the order written. A large vocabulary's logits take gigabytes."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="kvx-eval-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def rewind(self) -> None:
        self._file.seek(0)

    def write(self, tensor: torch.Tensor) -> None:
        try:
            self._file.write(tensor.float().cpu().numpy().tobytes())
            self._file.flush()
        except OSError as error:
            raise kvx.OutOfMemoryError(
                f"cannot keep the standard cache's logits in {tempfile.gettempdir()}: "
                f"{error.strerror}; score fewer tokens, or set TMPDIR"
            ) from None

    def read_like(self, tensor: torch.Tensor) -> torch.Tensor:
        data = bytearray(self._file.read(4 * tensor.numel()))
        return torch.frombuffer(data, dtype=torch.float32).view(tensor.shape).to(tensor.device)


def progress(label: str, steps: int) -> tqdm:
    """A bar, on a terminal."""
    return tqdm(desc=label, total=steps, unit="step", leave=False, disable=None)


def timed(session: Session, ids: torch.Tensor) -> tuple[torch.Tensor, float]:
    """A step's logits, and its milliseconds."""
    began = time.perf_counter()
    logits = session.feed(ids)
    if logits.is_cuda:
        torch.cuda.synchronize(logits.device)
    return logits, (time.perf_counter() - began) * 1000


def _decode(
    session: Session, turns: Sequence[Turn], row: Row, at_once: bool
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields logits and the tokens that follow them, and notes times and bytes in `row`."""
    seen, row.prefill_ms = 0, 0.0

    def note(ids: torch.Tensor) -> int:
        """Gives the bytes that one sequence now holds."""
        nonlocal seen
        seen += ids.shape[1]
        row.final_cache_bytes = session.nbytes // len(ids)
        within = session.cache.peak_bytes // len(ids) if isinstance(session, KvxSession) else 0
        row.peak_cache_bytes = max(row.peak_cache_bytes or 0, row.final_cache_bytes, within)
        return row.final_cache_bytes

    def feed(ids: torch.Tensor) -> tuple[torch.Tensor, Sample]:
        logits, elapsed = timed(session, ids)
        held = note(ids)
        return logits, Sample(seen, held, elapsed)

    for turn in turns:
        logits, sample = feed(turn.given)
        row.prefill_ms += sample.latency_ms
        for index in range(turn.scored.shape[1]):
            token = turn.scored[:, index : index + 1]
            yield logits, token
            if at_once and index == _TIMED_STEPS and _scores_at_once(session):
                rest = turn.scored[:, index:]
                every = session.feed_at_once(rest)
                note(rest)
                yield from zip(every[:, :-1].unbind(1), rest[:, 1:, None].unbind(1))
                break
            logits, sample = feed(token)
            row.samples.append(sample)


def _scores_at_once(session: Session) -> TypeGuard[CacheSession]:
    return isinstance(session, CacheSession) and session.scores_at_once


def _summarize(row: Row, scores: torch.Tensor) -> None:
    nll, divergence, agreement = scores.mean(dim=0)
    row.scored_tokens = scores[:, 0].numel()
    row.nll, row.perplexity = nll.mean().item(), nll.mean().exp().item()
    row.top1_agreement = agreement.mean().item()
    row.kl_divergence = divergence.mean().item()
    if len(divergence) > 1:  # a sequence's tokens are not independent, but sequences are
        row.kl_standard_error = divergence.std().item() / math.sqrt(len(divergence))
    latencies = [sample.latency_ms for sample in row.samples]
    row.latency_ms_mean = float(np.mean(latencies))
    row.latency_ms_p95 = float(np.percentile(latencies, 95))
    row.tokens_per_second = row.batch * 1000 / row.latency_ms_mean


def kl_divergence(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """KL(reference ‖ other) in nats, of log-probabilities along the last axis."""
    weights = reference.exp()
    return torch.where(weights == 0, 0, weights * (reference - other)).sum(-1)  # NaN stays NaN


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
