"""Low rank: each head keeps its tokens' coordinates along their leading singular vectors."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

import kvx

_TILE = 16  # pages hold a head's channels in multiples of this


def rank_of(ratio: float, tokens: int, dim: int) -> int:
    return max(int(ratio * min(tokens, dim)), 1)


def width_of(rank: int) -> int:
    return -(-rank // _TILE) * _TILE


def basis_of(states: torch.Tensor, ratio: float) -> torch.Tensor:
    """From [heads, tokens, dim] to f16 [heads, dim, width]. Columns past the rank are zero."""
    rank = rank_of(ratio, *states.shape[1:])
    exact = states.double()
    # The right singular vectors, without the left ones, which are as long as the cache.
    vectors = torch.linalg.eigh(exact.mT @ exact).eigenvectors.flip(-1)[..., :rank]
    return torch.nn.functional.pad(vectors, (0, width_of(rank) - rank)).half()


@functools.lru_cache(maxsize=4)
def narrowed(folder: Path, targets: tuple[str, ...], key_dim: int, value_dim: int) -> kvx.Library:
    """The library in `folder`, for narrower heads."""
    return kvx.compile(folder / "spec.mlir", target=targets, head_dim=key_dim, value_dim=value_dim)


@dataclass(frozen=True)
class Projection:
    """One layer's bases. Its methods take and give [..., heads, tokens, channels], in f32."""

    keys: torch.Tensor
    values: torch.Tensor

    @property
    def nbytes(self) -> int:
        return int(self.keys.nbytes + self.values.nbytes)

    def of_keys(self, keys: torch.Tensor) -> torch.Tensor:
        """Of keys, or of the queries that meet them."""
        return _times(keys, self.keys)

    def of_values(self, values: torch.Tensor) -> torch.Tensor:
        return _times(values, self.values)

    def restore_keys(self, coordinates: torch.Tensor) -> torch.Tensor:
        return _times(coordinates, self.keys.mT)

    def restore_values(self, coordinates: torch.Tensor) -> torch.Tensor:
        return _times(coordinates, self.values.mT)


def _times(states: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    """Query heads use the basis of their KV head."""
    grouped = states.float().unflatten(-3, (len(basis), -1))
    return (grouped @ basis.to(grouped)[:, None]).flatten(-4, -3)
