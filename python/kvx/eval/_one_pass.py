"""Scores many tokens in one forward pass, with the results that decoding them would give.

Without eviction, what a token decodes to does not depend on when it is read. So a layer stores all
the tokens with the real kernels, and reads them back. Each query then sees the decoded form of the
tokens that would have been quantized by its turn, and the 16-bit form of the others.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

import kvx
from kvx.hf._layer import Layer
from kvx.hf._model import decoder_of, unwrap


def suits(model: Any, library: kvx.Library) -> bool:
    """A policy acts between steps, and a window or a chunk forgets what earlier queries see."""
    layers = map(library.layer, library.cached_layers)
    forgets = any(layer.sliding_window or layer.chunk for layer in layers)
    decoder = decoder_of(unwrap(model))
    return library.policy is None and not (forgets or decoder.readers or decoder.is_latent)


class OnePassLayer(Layer):
    """While `scores` is set, it takes rows of one length with no padding."""

    scores = False

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, asked: Mapping[str, Any]
    ) -> torch.Tensor | None:
        if not self.scores:
            return super().attend(q, k, v, asked)
        self._check(asked)
        seen, (batch, heads, tokens, _) = self.get_seq_length(), q.shape
        # Only the tokens that are still exact are needed from before, which saves memory.
        coded = self._cache.library.quantized_tokens(self.index, seen)
        before = [
            [side[:, first:seen].clone() for side, first in zip(self._read(row), coded)]
            for row in range(batch)
        ]
        self.store(k, v)
        queries = self.query_rows(q, asked.get("scaling")).float().view(batch, tokens, heads, -1)
        sinks, rows = asked.get("s_aux"), []
        for row, earlier in enumerate(before):
            decoded = [side[:, : seen + tokens].to(q.device) for side in self._read(row)]
            exact = [
                torch.cat([side[:, :first], old.to(q.device), new[row].to(self._dtype).float()], 1)
                for side, first, old, new in zip(decoded, coded, earlier, (k, v))
            ]
            rows.append(self._attend_row(queries[row], exact, decoded, sinks))
        return torch.stack(rows).to(q.dtype)

    def _read(self, row: int) -> list[torch.Tensor]:
        """Keys and values, as [kv_heads, tokens, dim]."""
        sequences = self._batch.rows[row].sequences
        held = next(each for each in sequences if each.cache is self._cache).read(self.index)
        return [torch.as_tensor(held.keys), torch.as_tensor(held.values)]

    def _attend_row(
        self,
        q: torch.Tensor,
        exact: list[torch.Tensor],
        decoded: list[torch.Tensor],
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """From [tokens, heads, dim] to the same."""
        library, (tokens, heads, _) = self._cache.library, q.shape
        info, (kv_heads, length, _) = library.layer(self.index), exact[0].shape
        token = torch.arange(length, device=q.device)
        query = token[-tokens:].repeat(heads // kv_heads)[:, None]
        coded_keys, coded_values = (token < n for n in library.quantized_tokens(self.index, query))

        q = q.transpose(0, 1).reshape(kv_heads, len(query), -1) * info.scale
        outputs = []
        for head, ours in enumerate(q):  # one at a time, since a long context's logits are large
            logits = torch.where(coded_keys, ours @ decoded[0][head].T, ours @ exact[0][head].T)
            if info.softcap:
                logits = info.softcap * torch.tanh(logits / info.softcap)
            logits = logits.masked_fill_(token > query, -torch.inf)
            if sinks is not None:
                column = sinks.float().view(kv_heads, -1)[head].repeat_interleave(tokens)
                logits = torch.cat([logits, column[:, None]], dim=-1)
            weights = logits.softmax(-1)[:, :length]
            on_coded = weights * coded_values
            outputs.append(on_coded @ decoded[1][head] + (weights - on_coded) @ exact[1][head])
        return torch.stack(outputs).view(heads, tokens, -1).transpose(0, 1)
