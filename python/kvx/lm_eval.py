"""The model `kvx` for lm-evaluation-harness: its `hf` model, with every token through a kvx cache.

Importing this module registers it. `kvx-lm-eval` is `lm-eval` with that done.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

import kvx
import kvx.hf
from kvx import _overrides

# A request is a key for the harness's own cache of results, a context and a continuation.
_Request = tuple[Any, list[int], list[int]]
_CACHE_OPTIONS = ("max_bytes", "max_drop", "cuda_graphs", "score", "press")


@register_model("kvx")
class KvxLM(HFLM):
    """Takes `spec`, the overrides and options of `kvx.hf.Cache`, and the arguments of `hf`.

    `dtype` and `device` are the model's; `cache_dtype` and `cache_device` are the cache's.
    """

    def __init__(self, pretrained: Any, spec: Any = "kvx", **arguments: Any) -> None:
        names = {*_overrides.names(), *_CACHE_OPTIONS} - {*inspect.signature(HFLM).parameters}
        options = {name: arguments.pop(name) for name in names & arguments.keys()}
        for name in ("dtype", "device"):
            if f"cache_{name}" in arguments:
                options[name] = arguments.pop(f"cache_{name}")
        for name, value in arguments.items():
            _overrides.refuse_synonym(name, value)
        super().__init__(pretrained, **arguments)
        self.attachment = kvx.hf.attach(self.model, spec, **options)

    def get_model_info(self) -> dict[str, Any]:
        """The results then record the scheme that they were measured with."""
        spec = (self.attachment.library._folder / "spec.mlir").read_text(encoding="utf-8")
        return {**super().get_model_info(), "kvx_version": kvx.__version__, "kvx_spec": spec}

    def _loglikelihood_tokens(
        self, requests: list[_Request], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        # By length, so that a batch has little padding, and too large a one fails early.
        order = sorted(range(len(requests)), key=lambda i: -sum(map(len, requests[i][1:])))
        if not requests:
            return []
        size = self.batch_size
        if size == "auto":
            size = override_bs or self._detect_batch_size([requests[order[0]]])
        results: dict[int, tuple[float, bool]] = {}
        quiet = disable_tqdm or self.rank != 0
        with tqdm(total=len(order), disable=quiet, desc="Running loglikelihood requests") as bar:
            for first in range(0, len(order), size):
                chosen = order[first : first + size]
                pairs = [self._within_length(*requests[index][1:]) for index in chosen]
                # With the whole context as a prompt, an answer of one token would never meet the
                # compressed cache.
                scores = kvx.hf.log_likelihoods(self.model, pairs, decoded_context=1)
                for index, (log_probs, is_greedy) in zip(chosen, scores):
                    results[index] = float(log_probs.sum()), bool(is_greedy.all())
                    if (key := requests[index][0]) is not None:
                        self.cache_hook.add_partial("loglikelihood", key, results[index])
                bar.update(len(chosen))
        return [results[index] for index in range(len(requests))]

    def _within_length(
        self, context: list[int], continuation: list[int]
    ) -> tuple[list[int], list[int]]:
        """Cuts the context's start, as `hf` does."""
        room = self.max_length + 1 - len(continuation)
        if room < 1:
            raise kvx.InvalidArgumentError(
                f"a continuation of {len(continuation)} tokens passes max_length, {self.max_length}"
            )
        return context[-room:], continuation


def main() -> None:
    try:
        cli_evaluate()
    except kvx.Error as error:
        sys.exit(f"kvx-lm-eval: error: {error}")


if __name__ == "__main__":
    main()
