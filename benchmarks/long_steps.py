#!/usr/bin/env python3
"""Times steps of several tokens, such as drafts and a prompt's chunks, in bf16.

Each stands beside PyTorch's fastest attention over a bf16 cache. kvx's figures are whole steps,
which also attend to their own tokens and store them. PyTorch only attends to the context, except
for a first prompt, which has none.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from kvx_commands import (
    HEAD_DIM,
    KV_HEADS,
    Q_HEADS,
    CommandError,
    Heads,
    Libraries,
    add_flags,
    markdown_table,
)
from script_flags import Parser
from torch_attention import causal_bf16, fastest_bf16, use_device, versions

HEADS = Heads(Q_HEADS, KV_HEADS, HEAD_DIM)
# Sequences, the tokens that each has, and those that it gets in a step.
STEPS = [(32, 8192, 4), (32, 8192, 8), (32, 8192, 16), (1, 32768, 2048), (1, 0, 4096)]
# A replay adds this many tokens, after which `kivi`'s flushes repeat.
PERIOD = 128


def row_of(libraries: Libraries, batch: int, context: int, tokens: int) -> list[str]:
    workload = ("--workload", f"{batch}x{max(context, 1)}", "--tokens", tokens)
    libraries.tune("kivi", *workload)
    (step,) = libraries.bench("kivi", *workload, "--steps", max(1, PERIOD // tokens))
    if context:
        baseline, form = fastest_bf16(batch, context, HEADS, tokens)
    else:
        baseline, form = causal_bf16(batch, tokens, HEADS)
    torch.cuda.empty_cache()
    return [
        f"{batch}x{context}",
        str(tokens),
        f"`{step['schedule']}`",
        f"{step['step_us']:.0f}",
        f"{baseline:.0f} ({form})",
        f"{baseline / step['step_us']:.2f}x",
    ]


def main() -> None:
    parser = Parser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--bits", type=int, default=4, help="of kivi; default: %(default)s")
    flags: argparse.Namespace = parser.parse_args()
    use_device(parser, flags.device)
    with tempfile.TemporaryDirectory() as folder:
        libraries = Libraries(Path(folder), flags)
        spec = ["--preset", "kivi", "--bits", str(flags.bits), "--dtype", "bf16"]
        for error in libraries.generate({"kivi": spec}).values():
            raise error
        rows = [row_of(libraries, *step) for step in STEPS]
    print(f"{torch.cuda.get_device_name()}, {versions()}\n")
    header = ["Workload", "Tokens", "Schedule", "Step, us", "bf16, us", "bf16 / kvx"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    try:
        main()
    except CommandError as failure:
        sys.exit(f"error: {failure}")
