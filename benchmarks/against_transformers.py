#!/usr/bin/env python3
"""Times generate() with kvx.hf.Cache beside transformers' own caches, and prints Markdown.

The model has Llama-3-8B's shape and random weights. Unless --real-prompts is given, both caches
are filled with random keys and values, and only a prompt's last chunk goes through the model: that
is where its memory peaks.
"""

import argparse
import contextlib
import gc
import re
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from script_flags import Parser, positive, workloads
from torch.nn.attention import SDPBackend, sdpa_kernel

import kvx

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
WARM_UP_TOKENS = 8  # by which kvx has captured its graph
SHORT_PROMPT = 128
FILL_TOKENS = 256  # a row gets this many random tokens at a time
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

MakeCache = Callable[[], Any]


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def largest(fits: Callable[[int], bool], bound: int) -> int:
    """The largest batch that was seen to fit, within 1% of one that does not."""
    low, high = 0, bound + 1
    probe = max(1, bound * 9 // 10)
    while high - low > max(1, low // 100):
        low, high = (probe, high) if fits(probe) else (low, probe)
        probe = (low + high) // 2 if low else max(1, high * 9 // 10)
    return low


class Benchmark:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags = flags
        self.device = torch.device(flags.device)
        self.renew_model()
        self.library = self.as_a_user_would().library

    def renew_model(self) -> None:
        """One that kvx has not seen."""
        self.model: Any = None
        config = transformers.LlamaConfig(**LLAMA_3_8B)
        if self.flags.config:
            config = transformers.AutoConfig.from_pretrained(self.flags.config)
        with self.device:
            dtype = getattr(torch, self.flags.dtype)
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self.model.generation_config.eos_token_id = None
        self.model.generation_config.pad_token_id = 0

    def as_a_user_would(self) -> kvx.hf.Cache:
        return kvx.hf.Cache(self.model, self.flags.preset, bits=self.flags.bits)

    def standard(self) -> Any:
        return transformers.DynamicCache(config=self.model.config)

    def compressed(self) -> Any:
        return kvx.hf.Cache(self.model, self.library, cuda_graphs=not self.flags.no_graphs)

    def fill(self, cache: Any, batch: int, tokens: int) -> None:
        def states(count: int) -> torch.Tensor:
            shape = (batch, count, self.library.kv_heads, self.library.key_dim)
            return torch.randn(shape, dtype=self.model.dtype, device=self.device).transpose(1, 2)

        if isinstance(cache, kvx.hf.Cache):
            for start in range(0, tokens, FILL_TOKENS):
                count = min(FILL_TOKENS, tokens - start)
                cache.append([(states(count), states(count))] * self.library.layers)
        elif tokens:
            for layer in range(self.library.layers):
                cache.update(states(tokens), states(tokens), layer)

    def prompted(self, make: MakeCache, batch: int, context: int) -> tuple[Any, torch.Tensor]:
        """A cache that has seen `context` tokens, and a text of one more."""
        self.tidy()
        cache, chunk = make(), self.flags.chunk
        text = torch.randint(self.model.config.vocab_size, (batch, context + 1), device=self.device)
        filled = 0 if self.flags.real_prompts else max(0, context - chunk)
        self.fill(cache, batch, filled)
        for ids in text[:, filled:context].split(chunk, dim=1):
            self.model(ids, past_key_values=cache, logits_to_keep=1)
        return cache, text

    def generate(self, cache: Any, text: torch.Tensor, tokens: int) -> torch.Tensor:
        longer: torch.Tensor = self.model.generate(
            text,
            attention_mask=torch.ones_like(text),
            past_key_values=cache,
            max_new_tokens=tokens,
            do_sample=False,
        )
        if cache.get_seq_length() != text.shape[1] + tokens - 1:
            raise RuntimeError("generate() did not keep to the cache that it was given")
        return longer.cpu().to(self.device)  # waits for the device

    def tokens_a_second(self, make: MakeCache, batch: int, context: int) -> float:
        cache, text = self.prompted(make, batch, context)
        text = self.generate(cache, text, WARM_UP_TOKENS)
        start = time.perf_counter()
        self.generate(cache, text, self.flags.tokens)
        seconds = time.perf_counter() - start
        if isinstance(cache, kvx.hf.Cache) and (reason := cache.stats()[0].eager_reason):
            log(f"kvx replayed no CUDA graph, since {reason}")
        return float(batch * self.flags.tokens / seconds)

    def seconds_to(self, make: MakeCache, tokens: int) -> float:
        """From before the cache is made, for a model that has run but has had no kvx cache."""
        self.renew_model()
        text = torch.zeros((1, SHORT_PROMPT), dtype=torch.long, device=self.device)
        self.generate(self.standard(), text, tokens)
        start = time.perf_counter()
        self.generate(make(), text, tokens)
        return time.perf_counter() - start

    def static_tokens_a_second(self, batch: int, context: int) -> float:
        """On a GPU, generate() compiles the step for such a cache by itself."""
        length = context + WARM_UP_TOKENS + self.flags.tokens
        return self.tokens_a_second(
            lambda: transformers.StaticCache(self.model.config, max_cache_len=length),
            batch,
            context,
        )

    def decode_row(self, batch: int, context: int) -> tuple[float, float]:
        ours = self.tokens_a_second(self.compressed, batch, context)
        log(f"{batch}x{context}, kvx: {ours:.1f} tokens/s")
        # cuDNN, which PyTorch may prefer, plans anew for every length. The faster way counts.
        theirs = []
        for backends in (WITHOUT_CUDNN, None):
            with sdpa_kernel(backends) if backends else contextlib.nullcontext():
                theirs.append(self.tokens_a_second(self.standard, batch, context))
            way = "without cuDNN" if backends else "as PyTorch chooses"
            log(f"{batch}x{context}, standard, {way}: {theirs[-1]:.1f} tokens/s")
        return max(theirs), ours

    def fits(self, make: MakeCache, batch: int, context: int) -> bool:
        try:
            self.generate(*self.prompted(make, batch, context), 2)
            fitted = True
        except (RuntimeError, kvx.OutOfMemoryError) as error:
            # The driver and cuBLAS have no exception of their own for it.
            known = re.search("out of memory|ALLOC_FAILED", str(error))
            if not known and not isinstance(error, kvx.OutOfMemoryError):
                raise
            fitted = False
        log(f"{batch}x{context}, {make.__name__}: {'fits' if fitted else 'out of memory'}")
        return fitted

    def row_bytes(self, make: MakeCache, context: int) -> int:
        cache = make()
        self.fill(cache, 1, context)
        if isinstance(cache, kvx.hf.Cache):
            return cache.nbytes
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)

    def largest_batch(self, make: MakeCache, context: int) -> int:
        row_bytes = self.row_bytes(make, context)
        self.tidy()
        bound = torch.cuda.mem_get_info(self.device)[0] // row_bytes
        return largest(lambda batch: self.fits(make, batch, context), bound)

    def tidy(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()


def parse_flags(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = Parser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--preset", default="kvx", help="of the compressed cache")
    add("--bits", type=int, help="in place of the preset's")
    add("--decode", type=workloads, default="1x32768,32x8192,1x128", help="BATCHxCONTEXT to time")
    add("--tokens", type=positive, default=128, help="to generate in each timing")
    add("--largest", type=int, default=8192, help="the largest batch's context; 0 skips it")
    add("--no-static", action="store_true", help="skip the static cache, which compiles slowly")
    add("--no-graphs", action="store_true", help="decode with eager steps")
    add("--chunk", type=positive, default=64, help="tokens of each prompt in a forward pass")
    add("--real-prompts", action="store_true", help="feed whole prompts, which takes minutes")
    add("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="of the model")
    add("--config", help="a config.json in place of Llama-3-8B's shape")
    add("--device", default="cuda:0", help="as PyTorch names it")
    flags = parser.parse_args(arguments)
    if flags.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA GPU")
    if flags.largest and not flags.device.startswith("cuda"):
        parser.error("--largest needs a CUDA GPU")
    return flags


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    flags = parse_flags(arguments)
    benchmark = Benchmark(flags)

    def row(name: str, standard: float, ours: float) -> None:
        ratio = f"{ours / standard:.2f}x" if standard else "-"
        print(f"| {name} | {standard:.5g} | {ours:.5g} | {ratio} |", flush=True)

    on_gpu = benchmark.device.type == "cuda"
    card = torch.cuda.get_device_name(benchmark.device) if on_gpu else "CPU"
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{card}, {flags.dtype}, {versions}\n")
    print(f"| | transformers' cache | `{flags.preset}` | Ratio |\n|---|---|---|---|")
    speeds = {}
    for batch, context in flags.decode:
        standard, speeds[batch, context] = benchmark.decode_row(batch, context)
        row(f"Tokens a second, {batch}x{context}", standard, speeds[batch, context])
    for tokens in (1, WARM_UP_TOKENS):
        makers: tuple[MakeCache, ...] = (benchmark.standard, benchmark.as_a_user_would)
        row(f"Seconds to token {tokens}", *(benchmark.seconds_to(make, tokens) for make in makers))
    if flags.largest:
        makers = (benchmark.standard, benchmark.compressed)
        batches = [benchmark.largest_batch(make, flags.largest) for make in makers]
        row(f"Largest batch at {flags.largest} tokens", *batches)
    # Last, since PyTorch keeps the memory of what it has compiled.
    for (batch, context), ours in () if flags.no_static else speeds.items():
        static = benchmark.static_tokens_a_second(batch, context)
        row(f"Tokens a second, {batch}x{context}, against the static cache", static, ours)


if __name__ == "__main__":
    main()
