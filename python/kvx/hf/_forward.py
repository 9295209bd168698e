"""The forward pass under way, which a cache and its layers share."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.attention import flex_attention

import kvx
from kvx.hf import _hints, _look_ahead

_LARGEST_F16 = torch.finfo(torch.float16).max


class Forward:
    def __init__(self) -> None:
        self.owner: torch.nn.Module | None = None  # whose hook began it; None between passes
        self.tokens = 0
        self.device = torch.device("cpu")  # of its inputs
        self.is_first = False
        self.is_stepwise = False  # each layer takes a decode step for each of its tokens
        self.next_is_stepwise = False
        self.split: Any = None  # the caller's pass, if this is the last of its pieces
        self.is_compiled = False
        self.may_replay = False
        # Both None with no padding.
        self.real: torch.Tensor | None = None  # [batch, tokens], on the host
        self.real_rows: torch.Tensor | None = None  # its flat indices, beside the inputs
        self.layers_done = 0  # counting those that read another layer's cache
        self.hints: _hints.Hints = {}
        self.scorer: _hints.Scorer | None = None  # that gives this pass's hints
        self.is_pressed = False
        # A layer, its keys and its values, until a press has chosen among them.
        self.unstored: tuple[Any, torch.Tensor, torch.Tensor] | None = None
        self.press_hooks = ExitStack()
        # A layer, its latent and its positional keys, between `update` and attention.
        self.latent: tuple[Any, torch.Tensor, torch.Tensor] | None = None
        # What the device has yet to tell. Reading it at once would stall a GPU, or break a graph.
        self.peaks: list[torch.Tensor] = []
        self._looks_ahead: list[torch.Tensor] = []
        self._masks: list[tuple[Any, torch.Tensor | None]] = []  # with what pairs_ahead found

    def check_hints(self, size: int, tokens: int) -> None:
        hints, self.hints = self.hints, {}  # wrong ones are forgotten
        _hints.check_shape(hints, size, tokens)
        self.hints = hints

    def hint_rows(self, layer: int, device: torch.device) -> torch.Tensor | None:
        if layer not in self.hints:
            return None
        rows = _hints.as_rows(self.hints[layer].to(device))
        return rows if self.real_rows is None else rows[self.real_rows.to(device)]

    def prepare(self, tokens: int, real: torch.Tensor | None, device: torch.device) -> None:
        self.tokens, self.real, self.latent = tokens, real, None
        self.device, self.is_stepwise, self.scorer = device, False, None
        self.is_pressed, self.unstored = False, None
        self.real_rows = None if real is None else real.flatten().nonzero().flatten().to(device)
        self.peaks, self._looks_ahead, self._masks = [], [], []

    def watch_range(self, states: torch.Tensor) -> None:
        """For states that are about to be rounded to f16."""
        if states.numel():
            self.peaks.append(torch.linalg.vector_norm(states.detach(), torch.inf))

    def pairs_ahead(self, mask: Any, rows: int, device: torch.device) -> torch.Tensor | None:
        """Which of the step's tokens see which later ones; None if none does."""
        if mask is None or self.tokens == 1:
            return None
        for seen, pairs in self._masks:
            if mask is seen:
                return pairs
        dense, pairs = mask, None
        if isinstance(mask, flex_attention.BlockMask):
            shape = (rows, 1, self.tokens, self.tokens)
            dense = flex_attention.create_mask(mask.mask_mod, *shape, device=device)
        if dense.ndim == 4:  # Flash attention's has 2, and marks only padding.
            following = dense.diagonal(dense.shape[-1] - self.tokens + 1, -2, -1)
            looks_ahead = (following if dense.dtype == torch.bool else following == 0).any()
            if torch.compiler.is_compiling():
                self._looks_ahead.append(looks_ahead)
            elif looks_ahead:
                pairs = _look_ahead.pairs_beyond(dense, self.real, rows)
        self._masks.append((mask, pairs))
        return pairs

    def check(self) -> None:
        """Raises what the pass got wrong, after its last layer."""
        self._masks = []
        flags, self._looks_ahead = self._looks_ahead, []
        if any(flag.item() for flag in flags):
            raise both_directions("under torch.compile, the model's mask, as for an image,")
        peaks, self.peaks = self.peaks, []
        if peaks:
            gathered = torch.stack([peak.to(peaks[0].device).float() for peak in peaks])
            if (peak := gathered.nan_to_num(0, torch.inf).max().item()) > _LARGEST_F16:
                raise kvx.InvalidArgumentError(
                    f"a query, key or value of {peak:.6g} is past {_LARGEST_F16:.0f}, the most "
                    "that f16 holds; make the cache with dtype='bf16'"
                )


def both_directions(cause: str) -> kvx.UnsupportedError:
    return kvx.UnsupportedError(
        f"{cause} has tokens attend in both directions, which with kvx only a first prompt can"
    )
