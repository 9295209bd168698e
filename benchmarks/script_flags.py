"""The scripts' command lines, whose numbers are read as kvx's commands read theirs."""

import argparse
import math
import re
from typing import Any, TypeVar

Number = TypeVar("Number", int, float)


def refuse_comma(text: str) -> None:
    if "," in text:
        raise argparse.ArgumentTypeError(
            f"'{text}' has a comma; write decimals with a point, and no separator of thousands"
        )


def number(kind: type[Number], text: str) -> Number:
    refuse_comma(text)
    value = kind(text)
    if not math.isfinite(value):
        raise ValueError(text)
    return value


def positive(text: str) -> int:
    if (value := number(int, text)) < 1:
        raise ValueError(text)
    return value


def workloads(text: str) -> list[tuple[int, int]]:
    """Such as 32x8192,1x128k."""
    pairs = []
    for item in filter(None, text.lower().split(",")):
        if "x" not in item:  # the rest of a number, as in 1x32,768
            refuse_comma(text)
        batch, context = item.split("x")
        unit = {"k": 2**10, "m": 2**20}.get(context[-1:], 1)
        pairs.append((positive(batch), positive(re.sub("[km]$", "", context)) * unit))
    return pairs


class Parser(argparse.ArgumentParser):
    """Reads every flag of type int or float with `number`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("type", int, lambda text: number(int, text))
        self.register("type", float, lambda text: number(float, text))
