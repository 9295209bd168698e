"""The text to measure on, and the passages that are cut from it."""

from __future__ import annotations

import codecs
import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch

import kvx
from kvx.eval._measure import Turn, Workload
from kvx.eval._models import Subject

# No more of a file is read. It is some four million tokens.
MAX_BYTES = 16 << 20
SHORTEST = 16
# Of each passage. It is a whole period of the presets' residuals.
_SCORED = 128


def builtin() -> str:
    """About 9,000 tokens of stories, explanations, code and notices, written by a model."""
    return Path(__file__).with_name("text.txt").read_text(encoding="utf-8")


def read(path: Path | None) -> str:
    """The start of a file in UTF-8, or in UTF-16 with a byte order mark."""
    if path is None:
        return builtin()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES)
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        decoder = codecs.getincrementaldecoder("utf-16" if wide else "utf-8-sig")()
        text = decoder.decode(data, final=len(data) < MAX_BYTES)
    except OSError as error:
        raise kvx.InvalidArgumentError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise kvx.InvalidArgumentError(f"{path} is not text in UTF-8 or UTF-16") from None
    text = text.replace("\0", "").replace("\r\n", "\n")
    if fields := _fields_of_json_lines(text):
        raise kvx.InvalidArgumentError(
            f"{path} is JSON Lines, not plain text. To measure on its text, put one of its fields "
            f"({', '.join(fields[:8])}) in a file of its own. To run a benchmark such as "
            "LongBench, use kvx-lm-eval"
        )
    return text


def _fields_of_json_lines(text: str) -> list[str]:
    """The first record's, if the first two lines are both JSON objects, or the only line is."""
    try:
        lines = filter(str.strip, text.lstrip().split("\n", 2)[:2])
        records = [json.loads(line) for line in lines]
    except (ValueError, RecursionError):
        return []
    return list(records[0]) if records and all(isinstance(x, dict) for x in records) else []


def tokenize(subject: Subject, text: str, tokens: int) -> list[int]:
    """The first `tokens`, or all if there are fewer, without working through a long text."""
    characters = 8 * tokens
    # A cut may fall inside a word, so the last tokens before it are not taken.
    while len(ids := subject.encode(text[:characters])) < tokens + 64 and characters < len(text):
        characters *= 2
    return ids[:tokens]


@dataclass(frozen=True)
class Passages:
    ids: torch.Tensor  # [passages, context]
    scored: int  # the last tokens of each

    @property
    def context(self) -> int:
        return int(self.ids.shape[1])

    @property
    def prompt(self) -> int:
        """A prompt's logits come from exact keys, so it ends a token before the first scored."""
        return self.context - self.scored - 1

    def workload(self, batch: int, greedy_tokens: int = 0, *, at_once: bool = False) -> Workload:
        prompt, last, scored = self.ids.split([self.prompt, 1, self.scored], dim=1)
        turns = [Turn(prompt, scored[:, :0]), Turn(last, scored)]
        return Workload("text", turns, min(greedy_tokens, self.scored), batch, at_once)


def span(context: int, tokens: int) -> int:
    """How much text gives `tokens` to score, in passages that do not overlap."""
    return context * math.ceil(tokens / _scored(context, tokens))


def cut(subject: Subject, ids: list[int], context: int, tokens: int) -> Passages:
    """Passages with `tokens` to score. In a short text they overlap, then are fewer, then shorter.

    No token is scored twice.
    """
    context = min(context, len(ids))
    scored = _scored(context, tokens)
    count = min(math.ceil(tokens / scored), (len(ids) - context) // scored + 1)
    stride = min(context, (len(ids) - context) // max(count - 1, 1))
    opening = subject.opening
    rows = [ids[i * stride + len(opening) : i * stride + context] for i in range(count)]
    return Passages(torch.tensor([opening + row for row in rows]), scored)


def _scored(context: int, tokens: int) -> int:
    return min(_SCORED, context // 2, tokens)
