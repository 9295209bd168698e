"""The error of 4-bit keys that have a large constant under RoPE, or one wide channel."""

from __future__ import annotations

from typing import Any

import numpy as np
from kvx_commands import markdown_row, markdown_table
from script_flags import Parser, positive

import kvx

CONSTANT, ROPE_BASE, DIM = 300, 1e6, 128
WIDE_CHANNEL = 10
NEVER_EVICTS = {"policy": "streaming", "recent_tokens": 1 << 20}
NEWEST = 256  # tokens that are left out, since some of them are exact


def error(keys: Any, device: kvx.Device, spec: str, **overrides: Any) -> str:
    """The root mean square of what storing changes."""
    tokens, dim = keys.shape
    rows = keys.astype(np.float16)[:, None]
    library = kvx.compile(spec, bits=4, q_heads=1, head_dim=dim, target=device.target, **overrides)
    with kvx.Cache(library, device) as cache:
        sequence = cache.sequence()
        cache.plan([sequence], tokens, append_only=True)
        cache.append(0, rows, np.zeros_like(rows))
        changes = sequence.read(0).keys[0] - rows[:, 0]
    return f"{np.sqrt(np.mean(changes[:-NEWEST] ** 2)):.2f}"


def noise(tokens: int, dim: int) -> Any:
    return np.random.default_rng(0).normal(size=(tokens, dim))


def with_constant(tokens: int, pair: int) -> Any:
    """In one of RoPE's pairs of channels. The later the pair, the slower it turns."""
    keys = noise(tokens, DIM)
    angles = np.arange(tokens) * ROPE_BASE ** (-2 * pair / DIM)
    keys[:, pair] += CONSTANT * np.cos(angles)
    keys[:, pair + DIM // 2] += CONSTANT * np.sin(angles)
    return keys


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--tokens", type=positive, default=16384)
    flags = parser.parse_args()
    if flags.tokens <= NEWEST:
        parser.error(f"--tokens must be over {NEWEST}")
    device = kvx.Device(flags.device)
    cases = {"Noise": noise(flags.tokens, DIM)}
    for pair in 63, 50:
        cases[f"A constant in pair {pair}"] = with_constant(flags.tokens, pair)
    for dim in 128, 80, 100:
        keys = cases[f"A wide channel among {dim}"] = noise(flags.tokens, dim)
        keys[:, 0] *= WIDE_CHANNEL
    header = ["Keys", "`kvx`", "`kvx` under a policy", "`kivi`"]
    print(f"{device.name}\n\n{markdown_table(header, [])}")
    for name, keys in cases.items():
        errors = [error(keys, device, "kvx", **policy) for policy in ({}, NEVER_EVICTS)]
        print(markdown_row([name, *errors, error(keys, device, "kivi")]), flush=True)


if __name__ == "__main__":
    try:
        main()
    except kvx.Error as failure:
        raise SystemExit(f"error: {failure}") from None
