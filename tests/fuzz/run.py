"""Runs libFuzzer on one parser, from valid inputs made here, with a fixed seed.

Other flags go to libFuzzer: -runs=N, -max_total_time=SECONDS, -seed=N. An input that fails is saved
in the working directory, and the fuzzer that was printed runs it again.
"""

import argparse
import json
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
CAPS = ["-max_len=4096", "-rss_limit_mb=1024", "-malloc_limit_mb=64", "-timeout=60"]


def gguf_text(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def gguf_value(value: object) -> tuple[int, bytes]:
    if isinstance(value, list):
        kinds, items = zip(*map(gguf_value, value), strict=True)
        return 9, struct.pack("<IQ", kinds[0], len(items)) + b"".join(items)
    if isinstance(value, str):
        return 8, gguf_text(value)
    kind, code = {int: (4, "<I"), float: (6, "<f"), bool: (7, "?")}[type(value)]
    return kind, struct.pack(code, value)


def gguf() -> Iterator[bytes]:
    common = {"block_count": 2, "embedding_length": 256, "attention.head_count": 4}
    families: dict[str, dict[str, object]] = {
        "llama": {"attention.head_count_kv": [2, 0], "names": [["a"], ["b", "c"]]},
        "gemma3": {"attention.sliding_window": 9, "attention.sliding_window_pattern": [True] * 2},
        "gemma2": {"attn_logit_softcapping": 50.0, "attention.shared_kv_layers": 1},
        "deepseek2": {"attention.kv_lora_rank": 8, "rope.scaling.yarn_log_multiplier": 0.1}
        | {"rope.dimension_count": 16},
    }
    for family, own in families.items():
        keys = {f"{family}.{key}": value for key, value in (common | own).items()}
        keys |= {"general.architecture": family, "general.file_type": 32}
        data = b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys))
        for key, value in keys.items():
            kind, payload = gguf_value(value)
            data += gguf_text(key) + struct.pack("<I", kind) + payload
        yield data


def config() -> Iterator[bytes]:
    common = {"num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4}
    for own in (
        {"model_type": "llama", "num_key_value_heads": 2, "torch_dtype": "bfloat16"},
        {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
        {"text_config": common | {"model_type": "gemma2", "query_pre_attn_scalar": 144}},
        {"model_type": "kimi_linear", "linear_attn_config": {"full_attn_layers": [2]}},
        {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "limit": [0, float("inf")]},
        {"model_type": "mystery", "architectures": ["MysteryForCausalLM"]},
    ):
        yield json.dumps(common | own).encode()
    neo = {"model_type": "gpt_neo", "num_layers": 2, "num_heads": 4, "hidden_size": 256}
    yield json.dumps(neo | {"attention_types": [[["global", "local"], 1]]}).encode()
    stated = {"kvx_model": 1, "q_heads": 4, "head_dim": 32, "layers": [{"scale": 0.5}, {}]}
    yield json.dumps(stated).encode()


def safetensors() -> Iterator[bytes]:
    trace = {"q": [2, 2, 4], "k": [2, 1, 4], "v": [2, 1, 4]}
    for dtype, width, shapes in (
        ("F16", 2, trace),
        ("BF16", 2, trace | {"sinks": [2]}),
        ("F32", 4, trace | {"hints": [2]}),
    ):
        header: dict[str, object] = {"__metadata__": {"a": "b"}}
        end = 0
        for name, shape in shapes.items():
            start, end = end, end + width * (2 if len(shape) == 1 else 8 * shape[1])
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        yield struct.pack("<Q", len(text)) + text + bytes(end)


def database() -> Iterator[bytes]:
    shipped = json.loads((ROOT / "kernels_generated/tuning/sm_90.json").read_text())
    for count in range(3):
        yield json.dumps(shipped | {"entries": shipped["entries"][:count]}).encode()


def description() -> Iterator[bytes]:
    yield from (path.read_bytes() for path in sorted(ROOT.glob("abi/vulkan/devices/*.json")))


def export() -> Iterator[bytes]:
    """The fuzzer makes valid exports itself, and takes only changes to them."""
    yield from (struct.pack("<BHI", library, 400, 1) for library in range(5))


def workload() -> Iterator[bytes]:
    yield from (b"1x32768", b"32X8192", b"300x16777216")


# Each format's seeds, its fuzzer, and the sources whose strings are its dictionary.
FORMATS = {
    "config": (config, "model", "dsl/import/[cft]*.[cj]*"),
    "database": (database, "database", "abi/tuning_db.cpp"),
    "description": (description, "description", "abi/vulkan/description.cpp"),
    "export": (export, "export", "runtime/cache/export_check.cpp"),
    "gguf": (gguf, "model", "dsl/import/[gf]*.[cj]*"),
    "safetensors": (safetensors, "safetensors", "support/safetensors.cpp tools/run/trace.cpp"),
    "workload": (workload, "workload", "autotune/measure/workload.cpp"),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("format", choices=FORMATS)
    chosen, flags = parser.parse_known_args()
    seeds, fuzzer, sources = FORMATS[chosen.format]
    with tempfile.TemporaryDirectory() as scratch:
        corpus, dictionary = Path(scratch, "corpus"), Path(scratch, "dictionary")
        corpus.mkdir()
        for index, seed in enumerate(seeds()):
            (corpus / str(index)).write_bytes(seed)
        paths = sorted(path for pattern in sources.split() for path in ROOT.glob(pattern))
        text = "".join(path.read_text() for path in paths)
        dictionary.write_text("\n".join(re.findall(r'"[\w.]{1,60}"', text)) + "\n")
        command = [f"kvx-fuzz-{fuzzer}", "-seed=1", *CAPS, f"-dict={dictionary}", *flags]
        print(*command, flush=True)
        return subprocess.call([*command, str(corpus)])


if __name__ == "__main__":
    sys.exit(main())
