"""How many tokens an eviction policy keeps."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

from kvx import _abi
from kvx._errors import InvalidArgumentError

_PARTS = ("heavy", "recent")


@dataclasses.dataclass(frozen=True)
class Budget:
    """The first `pin_first` tokens, the last `recent`, and the `heavy` best among the rest.

    Each of the two is a count of tokens, or where that is None a ratio of all prompts so far.
    """

    heavy_ratio: float
    recent_ratio: float
    heavy_tokens: int | None
    recent_tokens: int | None
    pin_first: int
    slack: int  # how far a stream may outgrow the budget before it is cut back
    min_length: int  # a stream with fewer live tokens is left alone
    threshold: float = 0.0  # if the spec has one, tokens of lower priority go too


_FIELDS = [field.name for field in dataclasses.fields(Budget)]


def changed(budget: Budget | None, changes: dict[str, Any]) -> Budget:
    """A ratio given alone takes the place of its count."""
    if budget is None:
        raise InvalidArgumentError("the library has no eviction policy, and so no budget")
    for name in changes:
        if name not in _FIELDS:
            raise InvalidArgumentError(f"a budget has no {name}, but {', '.join(_FIELDS)}")
    cleared: dict[str, Any] = {
        f"{part}_tokens": None for part in _PARTS if f"{part}_ratio" in changes
    }
    return dataclasses.replace(budget, **{**cleared, **changes})


def from_struct(struct: _abi.Budget) -> Budget:
    fields = {name: getattr(struct, name) for name in _FIELDS}
    for name in (f"{part}_tokens" for part in _PARTS):
        fields[name] = None if fields[name] < 0 else fields[name]
    return Budget(**fields)


def to_struct(budget: Budget) -> _abi.Budget:
    fields = dataclasses.asdict(budget)
    for name, value in fields.items():
        if name.endswith(("_ratio", "threshold")):
            if not isinstance(value, numbers.Real):
                raise InvalidArgumentError(f"{name} is {value!r}, not a number")
        elif name.endswith("_tokens") and value is None:
            fields[name] = -1
        else:
            fields[name] = _abi.unsigned(name, value)
    if budget.heavy_tokens == budget.recent_tokens == 0:  # meant, unlike in a zeroed struct
        fields.update(heavy_ratio=0, recent_ratio=0)
    return _abi.Budget(**fields)
