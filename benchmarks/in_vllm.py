"""kvx in vLLM, beside FlashAttention 3 on a bf16 cache and on an FP8 cache."""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from script_flags import Parser, positive

# Left to its defaults, vLLM reports usage and probes an outside address.
OFFLINE = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "VLLM_HOST_IP": "127.0.0.1",
}
LLAMA_3_8B = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "sliding_window": None,
    "dtype": "bfloat16",
}
FLASH = {"attention_backend": "FLASH_ATTN", "attention_config": {"flash_attn_version": 3}}
CACHES: dict[str, dict[str, Any]] = {
    "bf16": FLASH,
    "fp8": {**FLASH, "kv_cache_dtype": "fp8"},
    "kvx": {"attention_backend": "KVX"},
    "kvx:bits=2": {"attention_backend": "KVX", "additional_config": {"kvx": {"bits": 2}}},
}
LONGEST_OUTPUT = 512


class Figures(NamedTuple):
    batch_tokens_a_second: float
    tokens_that_fit: float
    prompt_seconds: float
    lone_tokens_a_second: float


class Driver:
    def __init__(self, llm: Any) -> None:
        self._llm, self._engine = llm, llm.llm_engine
        self._random = random.Random(0)

    def _request(self, length: int, output: int) -> tuple[Any, Any]:
        from vllm import SamplingParams

        prompt = {"prompt_token_ids": self._random.choices(range(10, 200), k=length)}
        return prompt, SamplingParams(
            temperature=0, max_tokens=output, ignore_eos=True, detokenize=False
        )

    def prompt_seconds(self, length: int) -> float:
        request = self._request(length, 1)
        began = time.perf_counter()
        self._llm.generate(*request, use_tqdm=False)
        return time.perf_counter() - began

    def decode(self, batch: int, context: int, steps: int) -> tuple[float, float]:
        """Tokens a second once every request decodes, and the tokens that would fill the pool."""
        names = [f"{batch}x{context}-{number}" for number in range(batch)]
        for name in names:
            self._engine.add_request(name, *self._request(context, LONGEST_OUTPUT))
        made = dict.fromkeys(names, 0)

        def run_until_each_has(tokens: int) -> tuple[int, float]:
            while min(made.values()) < tokens:
                for result in self._engine.step():
                    if result.finished:
                        raise RuntimeError(f"the pool cannot hold {batch}x{context} tokens at once")
                    made[result.request_id] = len(result.outputs[0].token_ids)
            return sum(made.values()), time.perf_counter()

        warm_up = steps // 8 + 1
        before, began = run_until_each_has(warm_up)
        after, ended = run_until_each_has(warm_up + steps)
        metrics = self._llm.get_metrics()
        (used,) = (each.value for each in metrics if each.name == "vllm:kv_cache_usage_perc")
        self._engine.abort_request(names)
        return (after - before) / (ended - began), (batch * context + after) / used


def measure(cache: str, model: str, flags: argparse.Namespace) -> Figures:
    from vllm import LLM

    options = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "disable_log_stats": False,
        "max_model_len": max(flags.prompt, flags.context, flags.lone) + LONGEST_OUTPUT,
        "max_num_seqs": flags.batch,
        **CACHES[cache],
        **flags.engine,
    }
    llm = LLM(model, **options)
    try:
        driver = Driver(llm)
        batch_speed, tokens_that_fit = driver.decode(flags.batch, flags.context, flags.steps)
        lone_speed, _ = driver.decode(1, flags.lone, flags.steps)
        prompt = min(driver.prompt_seconds(flags.prompt) for _ in range(2))
        return Figures(batch_speed, tokens_that_fit, prompt, lone_speed)
    finally:
        llm.llm_engine.engine_core.shutdown()


def print_table(results: dict[str, Figures], flags: argparse.Namespace) -> None:
    columns = (
        (f"Tokens a second at {flags.batch}x{flags.context}", ",.0f", "fp8"),
        ("Tokens that fit", ",.0f", "fp8"),
        (f"Seconds for a prompt of {flags.prompt:,}", ".2f", "bf16"),
        (f"Tokens a second at 1x{flags.lone}", ",.0f", "bf16"),
    )
    print("| Cache |", *(f"{title} | ÷ {baseline} |" for title, _, baseline in columns))
    print("|---" * (1 + 2 * len(columns)) + "|")
    for cache, figures in results.items():
        cells = [cache]
        for index, (_, style, baseline) in enumerate(columns):
            ratio = (
                f"{figures[index] / results[baseline][index]:.2f}" if baseline in results else ""
            )
            cells += [format(figures[index], style), ratio]
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--caches", nargs="+", choices=CACHES, default=list(CACHES))
    parser.add_argument("--model", help="a folder with a config.json; the weights are random")
    parser.add_argument("--batch", type=positive, default=32)
    parser.add_argument("--context", type=positive, default=8192)
    parser.add_argument("--lone", type=positive, default=512, help="a single request's context")
    parser.add_argument("--prompt", type=positive, default=32768)
    parser.add_argument("--steps", type=positive, default=128)
    parser.add_argument("--engine", type=json.loads, default={}, help="arguments of LLM(), in JSON")
    flags = parser.parse_args()
    if flags.steps > LONGEST_OUTPUT // 2:
        parser.error(f"--steps is at most {LONGEST_OUTPUT // 2}")
    os.environ.update(OFFLINE, VLLM_LOGGING_STREAM="ext://sys.stderr")

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_3_8B))
        for cache in flags.caches:  # Only a process that ends gives all its memory back.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                results[cache] = process.submit(
                    measure, cache, flags.model or folder, flags
                ).result()
    print_table(results, flags)


if __name__ == "__main__":
    main()
