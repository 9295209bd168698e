"""A compiled cache under test."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvx
import kvx.hf
from kvx.eval import _sizes
from kvx.eval._models import Subject
from kvx.eval._sessions import KvxSession, MeteredCache


@dataclass(frozen=True)
class Scheme:
    name: str
    subject: Subject
    library: kvx.Library
    device: str | None  # kvx's; by default, where the model is

    @classmethod
    def compile(
        cls, name: str, subject: Subject, spec: str | Path, device: str | None, **overrides: Any
    ) -> Scheme:
        try:
            cache = kvx.hf.Cache(subject.model, spec, device=device, **overrides)
        except kvx.CommandError as error:
            raise kvx.CommandError(f"{name}: {error}") from None
        return cls(name, subject, cache.library, device)

    def start(self) -> KvxSession:
        # Nothing is dropped here, so the rings need no room for that.
        cache = MeteredCache(self.subject.model, self.library, device=self.device, max_drop=0)
        return KvxSession(self.subject.model, cache)

    @property
    def bits_per_value(self) -> float:
        """Of the pages that the kernels really use, averaged over the layers."""
        layers = _sizes.token_bits(self.library.path / "spec.mlir")
        return float(_sizes.bits_per_value(self.library, layers))
