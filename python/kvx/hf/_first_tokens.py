"""Keeps the pinned first tokens next to the window, once a stream passes the model's context.

Under RoPE, attention depends only on how far a key is from its query. The window's tokens are near
enough, but the first ones would be further than the model has ever seen. Their keys depend on
nothing but those tokens and their positions. So the model itself computes them again at later
positions, which suits every kind of RoPE.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
import transformers

import kvx
from kvx.hf import _model, _states
from kvx.hf._batch import Batch, FirstTokens
from kvx.hf._trial import Decoder

# The first tokens are put this far into the window, so that they need to move only this seldom.
_LONGEST_LEAD = 64


class Mover:
    def __init__(self, library: kvx.Library, decoder: Decoder, config: Any) -> None:
        self._library, self._decoder, self._config = library, decoder, config
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        infos = {number: library.layer(number) for number in library.cached_layers}
        # A sliding window does not see the first tokens for long.
        self._layers = [n for n, info in infos.items() if not (info.sliding_window or info.chunk)]
        self._exact = infos[self._layers[0]].exact_first if self._layers else 0

    def budget_of(self, batch: Batch) -> kvx.Budget | None:
        """None unless the policy keeps only first and newest tokens."""
        if not (self.context and self._exact and self._library.evicts_always):
            return None
        budget = kvx.Budget(**batch.budget) if batch.budget else self._library.budget
        assert budget is not None
        heavy = budget.heavy_ratio if budget.heavy_tokens is None else budget.heavy_tokens
        return budget if budget.pin_first and not heavy else None

    def lead(self, budget: kvx.Budget) -> int:
        return min(_LONGEST_LEAD, self._window(budget) // 8)

    def longest_chunk(self, budget: kvx.Budget) -> int:
        """Of a prompt past the context, whose last token must still be near enough."""
        assert self.context
        return max(self.context - self._window(budget) - budget.pin_first - budget.slack, 16)

    def _window(self, budget: kvx.Budget) -> int:
        assert self.context
        return self.context // 2 if budget.recent_tokens is None else budget.recent_tokens

    def before_pass(
        self, model: Any, batch: Batch, inputs: dict[str, Any], real: torch.Tensor | None
    ) -> None:
        if not (self.context and self._exact and self._library.evicts_always):
            return
        budget, lengths = self.budget_of(batch), batch.lengths()
        if budget is None and min(lengths) >= self._exact:
            return
        given = _model.tokens_of(inputs)
        real = torch.ones(given.shape[:2], dtype=torch.bool, device="cpu") if real is None else real
        positions = positions_of(inputs, batch.slots)
        wanted = {}
        for index, (length, own) in enumerate(zip(lengths, real)):
            if not own.any():
                continue
            start, last = positions[index, own][[0, -1]].tolist()
            if length < self._exact:
                self._remember(model, batch, index, given[index, own.to(given.device)], start)
            if budget is not None and length > 0:
                wanted[index] = self._place(batch, index, budget, start, last)
        if any(place is not None and is_due for place, is_due in wanted.values()):
            places = {index: place for index, (place, _) in wanted.items() if place is not None}
            assert budget is not None
            self._move(model, batch, places, budget.pin_first)

    def _remember(
        self, model: Any, batch: Batch, index: int, more: torch.Tensor, start: int
    ) -> None:
        row, length = batch.rows[index], batch.lengths()[index]
        more = more[: self._exact - length].detach().to("cpu", copy=True)
        if length == 0:
            batch.rows[index] = row._replace(first=FirstTokens(more, start, start))
        elif row.first is not None and len(row.first.inputs) >= length:
            parts = [row.first.inputs[:length], more]
            if parts[0].ndim != more.ndim:  # ids beside embeddings
                embed, home = model.get_input_embeddings(), _model.device_of(model)
                parts = [x if x.ndim == 2 else embed(x.to(home)).detach().cpu() for x in parts]
            batch.rows[index] = row._replace(first=row.first._replace(inputs=torch.cat(parts)))

    def _place(
        self, batch: Batch, index: int, budget: kvx.Budget, start: int, last: int
    ) -> tuple[int | None, bool]:
        """The position to give a row's first token, and whether it must move by now."""
        assert self.context
        row, layer = batch.rows[index], self._layers[0]
        if row.first is None or len(row.first.inputs) < min(self._exact, batch.lengths()[index]):
            if last < self.context:
                return None, False
            raise kvx.UnsupportedError(
                f"past the model's context of {self.context} tokens, kvx must compute the first "
                "tokens' keys again, but these came through append; give them to the model"
            )
        origin, at = row.first.origin, row.first.position
        if last - origin < self.context:
            return (None, False) if at == origin else (origin, True)
        live = row.holder_of(layer).rows(layer)
        nearest, lead = max(origin, start - live), min(self.lead(budget), live // 8)
        return nearest + lead, not nearest <= at <= nearest + lead

    @torch.no_grad()
    def _move(self, model: Any, batch: Batch, places: dict[int, int], pinned: int) -> None:
        lengths = batch.lengths()

        def inputs_of(index: int) -> torch.Tensor:
            first = batch.rows[index].first
            assert first is not None
            return first.inputs[: min(pinned, lengths[index])]

        def shape_of(index: int) -> tuple[int, ...]:
            return tuple(inputs_of(index).shape)

        dtype = torch.bfloat16 if self._library.dtype == "bf16" else torch.float16
        for _, group in itertools.groupby(sorted(places, key=shape_of), key=shape_of):
            indices = list(group)
            given = torch.stack([inputs_of(index) for index in indices])
            keys = self._keys(model, given, [places[index] for index in indices])
            for member, index in enumerate(indices):
                row = batch.rows[index]
                for layer in self._layers:
                    rows = keys[layer][member].transpose(0, 1).to(dtype).contiguous()
                    row.holder_of(layer).set_first_keys(layer, rows)
                assert row.first is not None
                batch.rows[index] = row._replace(first=row.first._replace(position=places[index]))

    def _keys(self, model: Any, given: torch.Tensor, places: list[int]) -> dict[int, torch.Tensor]:
        decoder = _model.containers(model, self._decoder.first_module)[-1]
        home, count = _model.device_of(decoder), given.shape[1]
        standard = transformers.DynamicCache(config=self._config)
        decoder(
            **{"input_ids" if given.ndim == 2 else "inputs_embeds": given.to(home)},
            **{_model.cache_keyword(decoder): standard},
            position_ids=(torch.tensor(places)[:, None] + torch.arange(count)).to(home),
            use_cache=True,
        )
        pairs, _ = _states.pairs_and_tokens(standard, self._decoder, count)
        return {layer: keys for layer, (keys, _) in pairs.items()}


def positions_of(inputs: dict[str, Any], slots: int) -> torch.Tensor:
    """A pass's positions as [batch, tokens], on the host."""
    size, tokens = _model.tokens_of(inputs).shape[:2]
    given = inputs.get("position_ids")
    if given is None:
        return torch.arange(slots, slots + tokens, device="cpu").expand(size, -1)
    # A vision-language model has several positions for a token, and they agree for text.
    return (given[-1] if given.ndim == 3 else given).cpu().expand(size, -1)
