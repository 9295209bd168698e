#!/usr/bin/env python3
"""Captures one layer's queries, keys and values, after RoPE, as a trace for kvx-run.

Needs torch, transformers and safetensors. With no arguments it remakes the trace beside it.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModel, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

HERE = Path(__file__).parent


def capture(model_name: str, text: str, layer: int, tokens: int) -> dict[str, torch.Tensor]:
    """Returns q, k and v as [tokens, heads, dim], as the layer's attention receives them."""
    trace: dict[str, torch.Tensor] = {}

    def attend(module: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        if module.layer_idx == layer:
            for name, tensor in {"q": q, "k": k, "v": v}.items():
                trace[name] = tensor[0].transpose(0, 1).to(torch.float16).contiguous()
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("capture", attend)
    model = AutoModel.from_pretrained(
        model_name, dtype=torch.float32, attn_implementation="capture"
    )
    ids = AutoTokenizer.from_pretrained(model_name)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        model(ids[:, :tokens], use_cache=False)
    return trace


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=HERE / "text.txt")
    parser.add_argument("--layer", type=int, default=15)
    parser.add_argument("--tokens", type=int, default=768, help="at most this many")
    parser.add_argument("--output", type=Path, default=HERE / "smollm2.safetensors")
    args = parser.parse_args()

    trace = capture(args.model, args.text.read_text("utf-8-sig"), args.layer, args.tokens)
    if not trace:
        parser.error(f"--layer: {args.model} has no attention layer {args.layer}")
    save_file(trace, args.output, metadata={"source": f"{args.model}, layer {args.layer}"})
    print(args.output, {name: list(tensor.shape) for name, tensor in trace.items()})


if __name__ == "__main__":
    main()
