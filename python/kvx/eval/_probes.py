"""What is measured beside the passages: retrieving a passkey, and cost at several lengths."""

from __future__ import annotations

import itertools
import random
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kvx.eval._measure import progress, timed
from kvx.eval._models import Subject
from kvx.eval._records import Row, Sample
from kvx.eval._sessions import Session

_FILLER = " The road goes on. The hills are low. A cart goes by. The day is long."
_SWEEP_STEPS = 5


class Passkey(NamedTuple):
    position: int  # of the sentence that gives it
    ids: list[int]  # the whole text, which ends with the answer
    answer: int  # its tokens


def passkeys(subject: Subject, context: int, count: int) -> list[Passkey]:
    """Texts of `context` tokens, with keys spread over their first two thirds.

    There are none if they would not fit.
    """
    encode, digits, texts = subject.encode, random.Random(0), []
    opening = subject.opening + encode("A pass key is hidden in this text. Remember it.")
    question, filler = encode(" What is the pass key? The pass key is"), encode(_FILLER)
    for index in range(count):
        key = f" {digits.randrange(10_000, 100_000)}"
        needle = encode(f" The pass key is{key}. Remember it. The pass key is{key}.")
        # A tokenizer may treat a space at the start of a text differently.
        answer = encode(f"is{key}")[len(encode("is")) :]
        room = context - len(opening) - len(needle) - len(question) - len(answer)
        if room < len(filler):
            return []
        hay = list(itertools.islice(itertools.cycle(filler), room))
        depth = 2 * room * index // (3 * count) // len(filler) * len(filler)
        ids = opening + hay[:depth] + needle + hay[depth:] + question + answer
        texts.append(Passkey(len(opening) + depth, ids, len(answer)))
    return texts


@torch.no_grad()
def retrieve(row: Row, start: Callable[[], Session], texts: Sequence[Passkey]) -> None:
    """A key is found if greedy decoding would give all of it, each token from the cache."""
    if not texts:
        return
    found = []
    with progress(f"{row.scheme}, passkeys", len(texts)) as bar:
        for text in texts:
            session, ids = start(), torch.tensor([text.ids])
            asked = len(text.ids) - text.answer - 1
            session.feed(ids[:, :asked])
            found.append(
                all(
                    session.feed(ids[:, at : at + 1]).argmax().item() == text.ids[at + 1]
                    for at in range(asked, asked + text.answer)
                )
            )
            bar.update()
    row.passkey_accuracy = statistics.fmean(found)
    row.details["passkeys"] = [
        {"position": text.position, "found": was_found} for text, was_found in zip(texts, found)
    ]


@torch.no_grad()
def sweep(row: Row, start: Callable[[], Session], ids: list[int], lengths: Sequence[int]) -> None:
    """One sequence's bytes and median step, after a prompt that brings it to each length."""
    with progress(f"{row.scheme}, lengths", len(lengths)) as bar:
        for length in lengths:
            session = start()
            text = torch.tensor([list(itertools.islice(itertools.cycle(ids), length))])
            session.feed(text[:, :-_SWEEP_STEPS])
            times = [timed(session, token)[1] for token in text[:, -_SWEEP_STEPS:].split(1, dim=1)]
            row.sweep.append(Sample(length, session.nbytes, statistics.median(times)))
            bar.update()
