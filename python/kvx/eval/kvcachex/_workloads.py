"""The long-context, streaming and multi-turn prompts, as the steps in which they arrive."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch

import kvx
from kvx.eval import _text
from kvx.eval._models import Subject
from kvx.eval.kvcachex import _json_file
from kvx.eval.kvcachex._config import Config

CATEGORIES = ("long_context", "streaming", "conversation")
_PROMPTS = "workloads.benchmark_prompts_path"
_CHARACTERS_PER_TOKEN = 32  # more than any text needs, so that a large file is not all tokenized


class Prompt(NamedTuple):
    name: str
    steps: list[torch.Tensor]  # each [1, tokens]

    @property
    def ids(self) -> torch.Tensor:
        return torch.cat(self.steps, dim=1)


def read_passages(config: Config) -> dict[str, str]:
    """The text for each category: the prompts file's, or else a part of the built-in one."""
    passages: dict[str, str] = {}
    if path := config.find(config[_PROMPTS]):
        entries = _json_file.read(path, _PROMPTS)
        if not isinstance(entries, list):
            raise _json_file.refusal(path, _PROMPTS, "is not a list")
        texts: dict[str, list[str]] = {}
        for number, entry in enumerate(entries, 1):
            fields = entry if isinstance(entry, dict) else {}
            category, text = fields.get("category"), fields.get("text") or ""
            if entry is not None and not (isinstance(category, str) and isinstance(text, str)):
                raise _json_file.refusal(
                    path, _PROMPTS, f"has no category and text in item {number}"
                )
            if category and text.strip():
                texts.setdefault(category, []).append(
                    text.strip().encode(errors="replace").decode()
                )
        passages = {name: "\n\n".join(texts[name]) for name in CATEGORIES if name in texts}
        if missing := [name for name in CATEGORIES if name not in passages]:
            config.notices.append(
                f"{_PROMPTS}: {path} has no {' or '.join(missing)}, so built-in prompts stand in"
            )
    else:
        config.notices.append(
            f"{_PROMPTS}: there is no {config[_PROMPTS]}, so the built-in prompts are used"
        )
    prose = _text.builtin()
    for index, name in enumerate(CATEGORIES):
        start = prose.rfind("\n", 0, len(prose) * index // len(CATEGORIES)) + 1
        passages.setdefault(name, f"{prose[start:]}\n\n{prose[:start]}".strip())
    return passages


def build(config: Config, subject: Subject, passages: dict[str, str]) -> list[Prompt]:
    def fill(name: str, category: str, sizes: list[int], labels: Iterable[str]) -> Prompt:
        """Each step has its label, and then goes on with the passage, which repeats as needed."""
        passage = passages[category][: sum(sizes) * _CHARACTERS_PER_TOKEN]
        if not (ids := subject.encode(f"{passage}\n\n")):
            raise kvx.InvalidArgumentError(f"{_PROMPTS}: the {category} text makes no tokens")
        text = itertools.cycle(ids)
        steps: list[torch.Tensor] = []
        for size, label in zip(sizes, labels):
            opening = ([] if steps else subject.opening) + subject.encode(label)
            steps.append(
                torch.tensor([list(itertools.islice(itertools.chain(opening, text), size))])
            )
        return Prompt(f"{name}_{sum(sizes)}", steps)

    targets = _capped(
        config, subject, "long_context_targets", config["workloads.long_context_targets"]
    )
    prompts = [fill("long_context", "long_context", [size], [""]) for size in targets]

    key = "synthetic_prompt_tokens"
    (total,) = _capped(config, subject, key, [config[f"workloads.{key}"]])
    chunk = config["workloads.streaming_chunk_tokens"]
    chunks = min(config["workloads.streaming_steps"] - 1, (total - 1) // chunk)
    updates = (f"\n[update {number}] " for number in itertools.count(1))
    prompts.append(
        fill("streaming", "streaming", [total - chunks * chunk] + [chunk] * chunks, updates)
    )

    turns = min(config["workloads.multi_turn_turns"], total)
    sizes = [(total + turn) // turns for turn in range(turns)]
    speakers = itertools.cycle(["\nUser: ", "\nAssistant: "])
    return [*prompts, fill("multi_turn", "conversation", sizes, speakers)]


def _capped(config: Config, subject: Subject, key: str, lengths: list[int]) -> list[int]:
    """Lengths that leave room for the new tokens, each once."""
    new, limit = config["model.max_new_tokens"], subject.max_tokens
    if limit is not None and new >= limit:
        raise kvx.InvalidArgumentError(
            f"model.max_new_tokens is {new}, which leaves no prompt in the model's {limit} tokens"
        )
    if limit is not None and max(lengths, default=0) + new > limit:
        lengths = [min(length, limit - new) for length in lengths]
        config.notices.append(
            f"workloads.{key} is capped at {limit - new}: the model takes {limit} tokens in all"
        )
    return list(dict.fromkeys(lengths))
