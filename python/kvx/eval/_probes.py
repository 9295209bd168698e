"""What is measured beside the passages: retrieving facts, and cost at several lengths."""

from __future__ import annotations

import itertools
import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from kvx.eval._measure import progress, timed
from kvx.eval._models import Subject
from kvx.eval._records import Row, Sample
from kvx.eval._sessions import Session

_FILLER = " The road goes on. The hills are low. A cart goes by. The day is long."
_OWNERS = (
    *("baker", "sailor", "doctor", "farmer", "painter", "teacher", "miner", "pilot"),
    *("tailor", "judge", "singer", "hunter", "banker", "dancer", "driver", "priest"),
)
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


class Haystack(NamedTuple):
    ids: list[int]
    questions: list[Passkey]  # each has only the question and its answer


def haystack(subject: Subject, text: list[int], context: int, count: int) -> Haystack | None:
    """Facts of one form, which only their owners tell apart, in the first two thirds of a text.

    The text and all the questions take `context` tokens. There is none if they would not fit.
    """
    encode, digits = subject.encode, random.Random(1)
    facts, answers = [], []
    for owner in _OWNERS[:count]:
        number = f" {digits.randrange(10_000, 100_000)}"
        facts.append(encode(f"\nThe secret number of the {owner} is{number}.\n"))
        question = encode(f"\nThe secret number of the {owner} is")
        answers.append((question, encode(f"is{number}")[len(encode("is")) :]))
    ids = list(subject.opening)
    room = context - len(ids) - sum(map(len, itertools.chain(facts, *answers)))
    if not count or room < context // 4:
        return None
    hay, questions = itertools.cycle(text), []
    gap = 2 * room // (3 * count)
    for fact, (question, answer) in zip(facts, answers):
        ids += itertools.islice(hay, gap)
        questions.append(Passkey(len(ids), question + answer, len(answer)))
        ids += fact
    ids += itertools.islice(hay, room - gap * count)
    digits.shuffle(questions)  # so that the next fact in the text is no help
    return Haystack(ids, questions)


def _answers(session: Session, text: Passkey) -> Iterator[bool]:
    """Feeds a text, and yields whether each token of its answer was the likeliest."""
    ids, asked = torch.tensor([text.ids]), len(text.ids) - text.answer - 1
    session.feed(ids[:, :asked])
    for at in range(asked, asked + text.answer):
        yield session.feed(ids[:, at : at + 1]).argmax().item() == text.ids[at + 1]


@torch.no_grad()
def recall(row: Row, start: Callable[[], Session], text: Haystack | None) -> None:
    """The questions follow one another in one session, each after the last one's true answer."""
    if not text:
        return
    session, found = start(), []
    with progress(f"{row.scheme}, needles", len(text.questions)) as bar:
        session.feed(torch.tensor([text.ids]))
        for question in text.questions:
            rights = list(_answers(session, question))
            found.append(all(rights))
            session.feed(torch.tensor([question.ids[-1:]]))
            bar.update()
    row.needle_recall = statistics.fmean(found)
    row.details["needles"] = [
        {"position": question.position, "found": was_found}
        for question, was_found in zip(text.questions, found)
    ]


@torch.no_grad()
def retrieve(row: Row, start: Callable[[], Session], texts: Sequence[Passkey]) -> None:
    """A key is found if greedy decoding would give all of it, each token from the cache."""
    if not texts:
        return
    found = []
    with progress(f"{row.scheme}, passkeys", len(texts)) as bar:
        for text in texts:
            found.append(all(_answers(start(), text)))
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
