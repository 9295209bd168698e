"""The rows of a transformers batch, as sequences in a kvx cache on each device.

transformers counts slots: every row has as many, and a mask says which hold padding. kvx stores
only the real tokens, so each row remembers where its padding was.
"""

from __future__ import annotations

import bisect
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import kvx
import kvx.torch

STOPPED = "a forward pass stopped partway, and left the cache's layers uneven"
_SAVED = (
    *("slots", "fewest_slots", "exact_slots", "decoded"),
    *("budget", "prompt_lengths", "_declared_slots"),
)
SMALLEST_RATIO_BUDGET = 128  # as in abi/budget.h


class FirstTokens(NamedTuple):
    """A row's pinned tokens, whose keys may have to be computed again at other positions."""

    inputs: torch.Tensor  # ids, or embeddings; on the host
    origin: int  # the first one's position when it came
    position: int  # and now


class Row(NamedTuple):
    sequences: tuple[kvx.Sequence, ...]  # one in each cache
    padding: tuple[int, ...]  # slots, in order
    first: FirstTokens | None = None

    def fork(self) -> Row:
        return self._replace(sequences=tuple(sequence.fork() for sequence in self.sequences))

    def holder_of(self, layer: int) -> kvx.Sequence:
        return next((s for s in self.sequences if layer in s.cache.layers), self.sequences[-1])


class Batch:
    def __init__(self, caches: Sequence[kvx.torch.Cache], max_drop: int) -> None:
        self.caches = caches
        self.max_drop = max_drop
        self.rows: list[Row] = []
        self.slots = 0
        self.fewest_slots = 0  # that a crop may leave
        self.exact_slots = 0  # that it can leave by dropping tokens
        self.decoded: list[list[int]] = []  # where each run of decode steps begins and ends
        self.fault: str | None = None  # why the rows can no longer be used
        self.budget: dict[str, Any] = {}  # the changes that new rows get
        self.prompt_lengths: list[int] = []  # of the rows to come, if declared
        self._declared_slots: int | None = None  # where the latest declared prompt ends
        # The rows' padding, and the same as indices into a mask.
        self._padding: tuple[object, torch.Tensor] = None, torch.empty(0)

    def lengths(self) -> list[int]:
        return [self.slots - len(row.padding) for row in self.rows]

    def mask(self) -> torch.Tensor:
        """Which slots are not padding, on the host."""
        mask = torch.ones((len(self.rows), self.slots), dtype=torch.bool, device="cpu")
        for own, row in zip(mask, self.rows):
            own[list(row.padding)] = False
        return mask

    def settings(self) -> dict[str, Any]:
        """All but the rows, for a file."""
        return {name.lstrip("_"): getattr(self, name) for name in _SAVED}

    def restore_settings(self, settings: dict[str, Any]) -> None:
        vars(self).update({name: settings[name.lstrip("_")] for name in _SAVED})
        if self.budget:
            self.set_budget({})  # which checks it

    def start(self, size: int) -> None:
        if self.slots == 0:
            # generate() repeats each row for its beams or samples.
            lengths = self.prompt_lengths or [0]
            repeats, left = divmod(size, len(lengths))
            if left:
                raise kvx.InvalidArgumentError(
                    f"the batch has {size} rows, but {len(lengths)} prompts were declared"
                )
            self.rows = [self._new_row(length) for length in lengths for _ in range(repeats)]
        if len(self.rows) != size:
            raise kvx.InvalidArgumentError(
                f"the batch has {size} rows, but the cache has {len(self.rows)}; "
                "call reset(), or batch_repeat_interleave() before beams or several samples"
            )

    def _new_row(self, prompt_length: int) -> Row:
        sequences = tuple(cache.sequence() for cache in self.caches)
        for sequence in sequences:
            if self.budget:
                sequence.set_budget(**self.budget)
            if prompt_length:
                sequence.set_prompt_length(prompt_length)
        return Row(sequences, ())

    def expect_prompt(self, mask: torch.Tensor) -> None:
        """`mask` is the attention mask as it will be when the prompt has ended."""
        totals = torch.count_nonzero(mask, dim=1).tolist()
        if self.slots == 0:
            self.prompt_lengths = totals
        else:
            self.start(len(totals))
            counts = [total - length for total, length in zip(totals, self.lengths())]
            if min(counts) < 0:
                raise kvx.InvalidArgumentError("attention_mask must cover the cached tokens too")
            self._declare(counts, least=1)
        self._declared_slots = mask.shape[1]

    def _declare(self, counts: list[int], least: int) -> None:
        for row, count in zip(self.rows, counts):
            for sequence in row.sequences if count >= least else ():
                sequence.set_prompt_length(count)

    def set_budget(self, changes: dict[str, float | None]) -> None:
        trial = self._new_row(0).sequences[0]
        trial.set_budget(**changes)
        assert trial.budget is not None
        self.budget = dataclasses.asdict(trial.budget)
        for row in self.rows:
            for sequence in row.sequences:
                sequence.set_budget(**self.budget)

    def spare_decoded(self, counts: int | list[int]) -> None:
        """Enlarges the budget by the decoded tokens, for a prompt that gives each row `counts`."""
        budget = kvx.Budget(**self.budget) if self.budget else self.caches[0].library.budget
        assert budget is not None
        counts = [counts] * len(self.rows) if isinstance(counts, int) else counts
        for row, real, count in zip(self.rows, self.mask(), counts):
            changes = dataclasses.asdict(budget)
            if decoded := sum(int(real[begin:end].sum()) for begin, end in self.decoded):
                heavy = _heavy_tokens(budget, int(real.sum()) + count - decoded)
                changes["heavy_tokens"] = min(heavy + decoded, 1 << 30)
            for sequence in row.sequences:
                sequence.set_budget(**changes)

    def real_tokens(self, mask: torch.Tensor | None, tokens: int) -> torch.Tensor | None:
        """Which of the new slots are not padding, on the host; None if all."""
        if mask is None:
            return None
        expected = (len(self.rows), self.slots + tokens)
        if mask.shape != expected:
            raise kvx.InvalidArgumentError(
                f"attention_mask has shape {tuple(mask.shape)}, not {expected}: "
                f"the cache has seen {self.slots} tokens, and {tokens} are new"
            )
        totals, uncovered = self._count(mask)
        counts = [total - length for total, length in zip(totals, self.lengths())]
        if not uncovered and all(count == tokens for count in counts):
            return None
        real = mask[:, self.slots :].to("cpu", torch.bool)
        if uncovered or real.sum(dim=1).tolist() != counts:
            raise kvx.UnsupportedError(
                "attention_mask has changed for tokens that are already in the cache"
            )
        return real

    def _count(self, mask: torch.Tensor) -> tuple[list[int], int]:
        """Each row's real tokens, and how much earlier padding is marked as real; in one wait."""
        totals = torch.count_nonzero(mask, dim=1)
        padding = [row.padding for row in self.rows]
        if not any(padding):
            return totals.tolist(), 0
        if self._padding[0] != (padding, mask.device):
            places = [(index, slot) for index, slots in enumerate(padding) for slot in slots]
            self._padding = (padding, mask.device), torch.tensor(places, device=mask.device).T
        uncovered = torch.count_nonzero(mask[tuple(self._padding[1])])
        *counts, last = torch.cat([totals, uncovered[None]]).tolist()
        return counts, last

    def plan(self, counts: int | list[int], append_only: bool, steps: int = 1) -> None:
        # After one declared prompt, the runtime would take a short turn for draft tokens.
        if self._declared_slots is not None and self.slots >= self._declared_slots:
            self._declare([counts] * len(self.rows) if isinstance(counts, int) else counts, least=2)
        try:
            for index, cache in enumerate(self.caches):
                sequences = [row.sequences[index] for row in self.rows]
                cache.plan(sequences, counts, steps=steps, append_only=append_only)
        except (kvx.OutOfMemoryError, kvx.InvalidArgumentError):
            self.cancel()
            raise

    def cancel(self) -> None:
        """Withdraws a plan that no layer has acted on."""
        for cache in self.caches:
            cache.plan([])
        # Once a graph holds a cache's steps, the runtime must take every plan as carried out.
        for row, length in zip(self.rows, self.lengths()):
            if any(sequence.length != length for sequence in row.sequences):
                self.fault = STOPPED

    def advance(self, tokens: int, real: torch.Tensor | None, is_decoding: bool = False) -> None:
        if is_decoding:
            goes_on = bool(self.decoded) and self.decoded[-1][1] == self.slots
            begin = self.decoded[-1][0] if goes_on else self.slots
            self.decoded = [*self.decoded[: -1 if goes_on else None], [begin, self.slots + tokens]]
        if real is not None:
            for index, row in enumerate(self.rows):
                padding = (~real[index]).nonzero().flatten() + self.slots
                self.rows[index] = row._replace(padding=(*row.padding, *padding.tolist()))
        self.slots += tokens
        self.exact_slots = max(self.exact_slots, self.slots - self.max_drop)

    def relabel(self, slots: int, real: torch.Tensor) -> None:
        """Has the tokens since `slots` count as if they had come with this padding."""
        for index, row in enumerate(self.rows):
            self.rows[index] = row._replace(
                padding=row.padding[: bisect.bisect_left(row.padding, slots)]
            )
        self.slots = slots
        self.advance(real.shape[1], real)
        self._clip_decoded()

    def _clip_decoded(self) -> None:
        self.decoded = [[a, min(b, self.slots)] for a, b in self.decoded if a < self.slots]

    def select(self, indices: list[int]) -> None:
        """Keeps these rows. One that is wanted again is forked."""
        selected, taken = [], set()
        for index in indices:
            selected.append(self.rows[index].fork() if index in taken else self.rows[index])
            taken.add(index)
        self.rows = selected

    def crop(self, slots: int) -> None:
        """Keeps the first `slots`."""
        library = self.caches[0].library
        infos = map(library.layer, library.cached_layers)
        # A sliding window may refuse a later row, and must then find the earlier ones as they were.
        may_fail = slots < self.exact_slots and any(x.sliding_window or x.chunk for x in infos)
        rows = [row.fork() for row in self.rows] if may_fail else self.rows
        for index, row in enumerate(rows):
            kept = bisect.bisect_left(row.padding, slots)
            for sequence in row.sequences:
                sequence.rewind(self.slots - slots - (len(row.padding) - kept))
            rows[index] = row._replace(padding=row.padding[:kept])
        self.rows, self.slots, self.exact_slots = rows, slots, min(self.exact_slots, slots)
        self._clip_decoded()
        if self._declared_slots is not None:
            self._declared_slots = min(self._declared_slots, slots)

    def fork(self) -> Batch:
        fork = copy.copy(self)
        fork.rows = [row.fork() for row in self.rows]
        return fork

    def clear(self) -> None:
        for row in self.rows:
            for sequence in row.sequences:
                sequence.release()
        self.rows, self.slots, self.fewest_slots, self.exact_slots = [], 0, 0, 0
        self.prompt_lengths, self.decoded, self._declared_slots, self.fault = [], [], None, None


def _heavy_tokens(budget: kvx.Budget, prompts: int) -> int:
    """For prompts of so many tokens in all."""
    if budget.heavy_tokens is not None:
        return budget.heavy_tokens
    recent = budget.recent_tokens or int((budget.recent_ratio or 0) * prompts)
    least = SMALLEST_RATIO_BUDGET - budget.pin_first - recent
    return max(int((budget.heavy_ratio or 0) * prompts), least)
