"""Runs one forward pass as several, and joins their outputs.

A pass with `labels` is to score each token as decoding would, and a pass that takes a stream past
the model's context must come in chunks. In a *stepwise* piece the model sees all of the piece's
tokens at once, but each layer takes a decode step for one token after another.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

import kvx
from kvx.hf import _model, _press
from kvx.hf._batch import SMALLEST_RATIO_BUDGET
from kvx.hf._first_tokens import positions_of

if TYPE_CHECKING:
    from kvx.hf._passes import Passes

_IGNORED = -100  # a label
_LONGEST_STEPWISE = 256
_FOR_THE_LOSS = ("labels", "shift_labels", "num_items_in_batch", "ignore_index")
# Outputs with a row for each token.
_JOINED = ("logits", "last_hidden_state", "hidden_states")


class Piece(NamedTuple):
    begin: int
    end: int
    is_stepwise: bool = False


def in_decoding_order(cache: Passes, real: torch.Tensor, prompt: int) -> list[Piece]:
    """The first `prompt` columns at once, and the others as decode steps."""
    library, has_no_prompt = cache.library, cache._batch.slots == 0 and prompt <= 1
    if (
        library.policy
        and not library.evicts_always
        and has_no_prompt
        and real.shape[1] > SMALLEST_RATIO_BUDGET
    ):
        raise kvx.UnsupportedError(
            f"the policy {library.policy} evicts only from a prompt, and every token of this text "
            "is scored, so it would evict nothing; give a context, or label a prompt with -100"
        )
    longest = _LONGEST_STEPWISE
    if library.keeps_one_set or cache._decoder.readers:  # whose layers must take turns
        longest = 1
    elif (budget := cache._mover.budget_of(cache._batch)) is not None:
        longest = max(cache._mover.lead(budget), 1)
    # A plan gives the same rows a token in each of its steps.
    changes = (real[:, prompt + 1 :] != real[:, prompt:-1]).any(dim=0).nonzero().flatten()
    edges = [prompt, *(changes + prompt + 1).tolist(), real.shape[1]]
    return [Piece(0, prompt)] + [
        Piece(begin, min(begin + longest, end), True)
        for start, end in zip(edges, edges[1:])
        for begin in range(start, end, longest)
    ]


def minds_padding(cache: Passes) -> bool:
    """Whether padding before the next pass's tokens would change its results."""
    if cache._batch.slots:
        return bool(cache._states.layers)  # it would pass through the recurrent states
    return cache._own_press is not None or bool(_press.at_work(cache._decoder))


def note_failure(cache: Passes, slots: int) -> None:
    """For a pass that began at `slots`."""
    cache._forward.next_is_stepwise = False
    if cache._batch.slots != slots:
        cache._batch.fault = "a forward pass failed after some of its tokens had been stored"


def inputs_of(
    cache: Passes, inputs: dict[str, Any], pieces: list[Piece]
) -> Iterator[dict[str, Any]]:
    """Gives each piece's inputs, once the one before it has run."""
    shape = _model.tokens_of(inputs).shape[:2]
    forward, slots, hints = cache._forward, cache._batch.slots, cache._forward.hints
    for begin, end, is_stepwise in pieces:
        piece = {}
        for name, value in inputs.items():
            if (axis := _token_axis(name, value, shape)) is not None:
                piece[name] = value.narrow(axis, begin, end - begin)
            elif name == "attention_mask" and value is not None:
                piece[name] = value[:, : slots + end]
            elif begin == 0 or not torch.is_tensor(value):  # images belong to the prompt
                piece[name] = value
        forward.hints = {layer: each[..., begin:end] for layer, each in hints.items()}
        forward.next_is_stepwise = is_stepwise
        yield piece


def _token_axis(name: str, value: Any, shape: tuple[int, ...]) -> int | None:
    if not torch.is_tensor(value) or name == "attention_mask":
        return None
    if name in ("position_ids", "cache_position"):
        return -1
    is_by_token = name in ("input_ids", "inputs_embeds", "per_layer_inputs") or "token_type" in name
    return 1 if is_by_token and value.shape[:2] == shape else None


@dataclasses.dataclass
class Split:
    """A pass whose last piece is under way."""

    module: Any
    inputs: dict[str, Any]  # the caller's
    slots: int  # before it
    real: torch.Tensor
    shifts: torch.Tensor  # how far each row was moved to the right
    outputs: list[Any] = dataclasses.field(default_factory=list)

    def join(self, cache: Passes, last: Any) -> Any:
        keep = self.inputs.get("logits_to_keep", 0)
        is_shifted = bool(self.shifts.any())
        if is_shifted:
            cache._batch.relabel(self.slots, self.real)
        if is_shifted and cache._states.layers:
            cache._batch.fault = (
                "the rows of a pass with labels had prompts of unequal lengths, so padding has "
                "gone through the model's recurrent states"
            )
        outputs = [*self.outputs, last]
        fields = {
            name: self._joined([each[name] for each in outputs]) for name in _JOINED if name in last
        }
        if "logits" in fields:
            fields["logits"] = fields["logits"][
                :, slice(-keep, None) if isinstance(keep, int) else keep
            ]
        given = {name: self.inputs[name] for name in _FOR_THE_LOSS if name in self.inputs}
        if given.get("labels") is not None:
            logits = fields["logits"]
            fields["loss"] = self.module.loss_function(logits, vocab_size=logits.shape[-1], **given)
        output = type(last)(**{**last, **fields})
        as_dict = self.inputs.get("return_dict")
        wants_dict = self.module.config.return_dict if as_dict is None else as_dict
        return output if wants_dict else output.to_tuple()

    def _joined(self, parts: list[Any]) -> Any:
        if isinstance(parts[0], tuple):
            return tuple(self._joined(list(each)) for each in zip(*parts))
        whole = torch.cat(parts, dim=1)
        return _rolled(whole, 1, -self.shifts, self.real.shape[1]) if self.shifts.any() else whole


def divide(cache: Passes, module: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Runs all of a pass's pieces but the last, and returns that one's inputs."""
    size, tokens = _model.tokens_of(inputs).shape[:2]
    labels, batch = inputs.get("labels"), cache._batch
    has_labels = getattr(labels, "shape", None) == (size, tokens)
    if tokens == 1 or not (has_labels or cache._mover.budget_of(batch)):
        return inputs
    cache._forward.check_hints(size, tokens)
    batch.start(size)
    real = batch.real_tokens(inputs.get("attention_mask"), tokens)
    real = torch.ones((size, tokens), dtype=torch.bool, device="cpu") if real is None else real
    split = Split(
        module, inputs, batch.slots, real, torch.zeros(size, dtype=torch.long, device="cpu")
    )
    own = {name: value for name, value in inputs.items() if name not in _FOR_THE_LOSS}
    own["return_dict"] = True

    prompts = _prompt_lengths(labels, real) if has_labels else None
    if prompts is not None:
        split.shifts = prompts.max() - prompts
        _check_scored(cache, inputs, split.shifts)
        if split.shifts.any():
            own, real = _with_prompts_aligned(cache, own, real, split.shifts)
        pieces = in_decoding_order(cache, real, int(prompts.max()))
    else:
        pieces = _within_context(cache, inputs)
    if len(pieces) == 1:
        return inputs

    keep = own.pop("logits_to_keep", 0)
    try:
        for piece, arguments in zip(pieces, inputs_of(cache, own, pieces)):
            if isinstance(keep, int) and keep and not split.shifts.any():
                arguments["logits_to_keep"] = max(keep - (tokens - piece.end), 1)
            if piece is not pieces[-1]:
                split.outputs.append(module(**arguments))
    except BaseException:
        note_failure(cache, split.slots)
        raise
    cache._forward.split = split
    return arguments


def _check_scored(cache: Passes, inputs: dict[str, Any], shifts: torch.Tensor) -> None:
    if shifts.any() and minds_padding(cache):
        raise kvx.UnsupportedError(
            "with a press, or with recurrent states that already hold tokens, the labels of all "
            "rows must begin in one column; score one row at a time, or use log_likelihoods"
        )
    restarts = (positions_of(inputs, cache._batch.slots).diff(dim=1) < 0).any()
    if restarts and inputs.get("attention_mask") is None:
        raise kvx.UnsupportedError(
            "position_ids start again within a row, as for packed texts, but a row of a kvx cache "
            "is one text; give each text a row of its own"
        )


def _prompt_lengths(labels: Any, real: torch.Tensor) -> torch.Tensor | None:
    """The columns before each row's first scored token. None if no row has one."""
    scored = (labels.cpu() != _IGNORED) & real & (real.cumsum(dim=1) > 1)
    if not scored.any():
        return None
    return torch.where(scored.any(dim=1), scored.int().argmax(dim=1), real.shape[1])


def _with_prompts_aligned(
    cache: Passes, inputs: dict[str, Any], real: torch.Tensor, shifts: torch.Tensor
) -> tuple[dict[str, Any], torch.Tensor]:
    """Pads the rows on the left, so that their prompts end in one column."""
    given, batch = _model.tokens_of(inputs), cache._batch
    size, tokens = given.shape[:2]
    width = tokens + int(shifts.max())
    inputs = {name: value for name, value in inputs.items() if name != "cache_position"}
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = positions_of(inputs, batch.slots).to(given.device)
    positions = inputs.pop("position_ids")
    aligned = {
        name: value
        if _token_axis(name, value, (size, tokens)) is None
        else _rolled(value, 1, shifts, width)
        for name, value in inputs.items()
    }
    by_row = positions.expand(*positions.shape[:-2], size, tokens).movedim(-2, 0)
    aligned["position_ids"] = _rolled(by_row, by_row.ndim - 1, shifts, width).movedim(0, -2)
    columns = torch.arange(width, device="cpu") - shifts[:, None]
    real = _rolled(real, 1, shifts, width) & (columns >= 0) & (columns < tokens)
    aligned["attention_mask"] = torch.cat([batch.mask(), real], dim=1).to(given.device, torch.long)
    forward = cache._forward
    forward.hints = {
        layer: _rolled(each, 2, shifts, width) for layer, each in forward.hints.items()
    }
    return aligned, real


def _rolled(rows: torch.Tensor, axis: int, shifts: torch.Tensor, width: int) -> torch.Tensor:
    """Moves each row along its token axis, and repeats its ends to fill `width` columns."""
    columns = (torch.arange(width, device="cpu") - shifts[:, None]).clamp(0, rows.shape[axis] - 1)
    return torch.stack(
        [row.index_select(axis - 1, own) for row, own in zip(rows, columns.to(rows.device))]
    )


def _within_context(cache: Passes, inputs: dict[str, Any]) -> list[Piece]:
    """A first chunk that reaches to the context's end, and shorter ones after it."""
    mover, tokens = cache._mover, _model.tokens_of(inputs).shape[1]
    if (budget := mover.budget_of(cache._batch)) is None:
        return [Piece(0, tokens)]
    assert mover.context
    chunk = mover.longest_chunk(budget)
    inside = int((positions_of(inputs, cache._batch.slots) < mover.context).all(dim=0).sum())
    edges = [0, *range(max(inside, chunk), tokens, chunk), tokens]
    return [Piece(begin, end) for begin, end in zip(edges, edges[1:])]
