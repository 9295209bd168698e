"""The scheme that vLLM's `--additional-config '{"kvx": {...}}'` asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import kvx
from kvx import _overrides

_HOUSE = "kvx"
_LAYOUT = (
    *("bits", "k_bits", "v_bits", "group_size"),
    *("residual", "residual_length", "exact_first", "rotate"),
)
_EVICTION = (
    *("policy", "heavy_ratio", "recent_ratio", "heavy_tokens", "recent_tokens"),
    *("pin_first", "slack", "eviction_strategy", "use_snap"),
)
_SETTING = '--additional-config\'s "kvx"'


@dataclass(frozen=True)
class Scheme:
    spec: str | Path  # a preset's name, or a file
    overrides: tuple[tuple[str, Any], ...]

    @classmethod
    def asked_for(cls, additional_config: object) -> Scheme:
        settings = additional_config.get("kvx") if isinstance(additional_config, Mapping) else None
        if isinstance(settings, str):
            settings = {"spec" if settings.endswith(".mlir") else "preset": settings}
        if not isinstance(settings, (Mapping, type(None))):
            raise kvx.InvalidArgumentError(f"{_SETTING} is {settings!r}, not an object or a preset")
        given = {name: value for name, value in (settings or {}).items() if value is not None}
        for name, value in given.items():
            _check_setting(name, value)
        preset, file = given.pop("preset", None), given.pop("spec", None)
        if preset is not None and file is not None:
            raise kvx.InvalidArgumentError(f"{_SETTING} has both a preset and a spec")
        if file is not None:
            return cls(Path(str(file)), tuple(given.items()))
        if preset in (None, _HOUSE):
            # A sliding residual costs prefix hits, and each exact token a row in every block.
            if given.get("residual_length") != 0:
                given.setdefault("residual", "block")
            given.setdefault("exact_first", 1)
        return cls(_HOUSE if preset is None else str(preset), tuple(given.items()))

    def __str__(self) -> str:
        """As `kvx-eval --preset` takes it."""
        return ":".join([str(self.spec), *(f"{name}={value}" for name, value in self.overrides)])


def _check_setting(name: str, value: object) -> None:
    known = ("preset", "spec", *_LAYOUT)
    if name in _EVICTION:
        raise kvx.UnsupportedError(
            f"{_SETTING} has {name}, but eviction does not work in vLLM, whose scheduler owns the "
            "blocks"
        )
    if name not in known:
        advice = _overrides.advice_on(name, value, known)
        raise kvx.InvalidArgumentError(f"{_SETTING} has '{name}', which is no setting; {advice}")
    if not isinstance(value, (str, int)):
        raise kvx.InvalidArgumentError(
            f"{_SETTING} has {name}={value!r}, not a word or a whole number"
        )
