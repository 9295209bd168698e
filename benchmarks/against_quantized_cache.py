"""The KL divergence of kvx and of transformers' QuantizedCache, at equal bytes.

Both quantize a prompt of 384 tokens and keep the next 127 exact, so they hold the same tokens in
the same way. QuantizedCache is stopped a token short of quantizing everything a second time. Its
scales and residual count as 16 bits even where they are fp32, and the layer that it dequantizes at
each step does not count. All that kvx holds does.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from script_flags import Parser

from kvx.eval import _models, _text
from kvx.eval._measure import Bench
from kvx.eval._records import Row
from kvx.eval._schemes import Scheme
from kvx.eval._sessions import CacheSession

PROMPT, RESIDUAL = 384, 128
# The defaults, and the axis that hqq's makers advise.
PEERS: dict[str, dict[str, Any]] = {
    "quanto": {"backend": "quanto"},
    "hqq": {"backend": "hqq"},
    "hqq, axes 1": {"backend": "hqq", "axis_key": 1, "axis_value": 1},
}
SPEC = """kvx.cache @equal_bytes {{
  kvx.keys   @min_max bits {bits} group 64x1 residual block<128>
  kvx.values @ggml_peak bits {bits} group 1x64 residual block<128> rotation hadamard<64>
}}"""


class PeerSession(CacheSession):
    def __init__(self, model: Any, **options: Any) -> None:
        super().__init__(model, transformers.QuantizedCache(config=model.config, **options))

    @property
    def nbytes(self) -> int:
        names = ("keys", "values", "_quantized_keys", "_quantized_values")
        return bytes_of([getattr(layer, name) for layer in self.cache.layers for name in names])


def bytes_of(held: Any) -> int:
    if hasattr(held, "__tensor_flatten__"):  # quanto's tensors are made of others
        return bytes_of([getattr(held, name) for name in held.__tensor_flatten__()[0]])
    if isinstance(held, torch.Tensor):
        return int(2 * held.numel() if held.is_floating_point() else held.nbytes)
    if isinstance(held, dict):
        return bytes_of(list(held.values()))
    return sum(map(bytes_of, held)) if isinstance(held, (list, tuple)) else 0


def show(bits: int, row: Row) -> None:
    divergence = f"{row.kl_divergence:.3g}"
    if row.kl_standard_error is not None:
        divergence += f" ± {row.kl_standard_error:.1g}"
    print(f"| {bits} | {row.scheme} | {row.peak_cache_bytes:,} | {divergence} |", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--passages", type=int, default=4)
    parser.add_argument("--device", default="auto", help="PyTorch's")
    flags = parser.parse_args(arguments)

    subject = _models.load(flags.model, flags.device)
    text, context = subject.encode(_text.builtin()), PROMPT + RESIDUAL - 1
    ids = _text.cut(subject, text, context, flags.passages * RESIDUAL).ids
    bench = Bench(subject, _text.Passages(ids, RESIDUAL - 2).workload(len(ids)))
    print("| Bits | Cache | Peak bytes of a sequence | KL divergence |\n|---|---|---|---|")
    for bits in (2, 4):
        for name, options in PEERS.items():
            start = functools.partial(
                PeerSession, subject.model, nbits=bits, residual_length=RESIDUAL, **options
            )
            show(bits, bench.measure(f"QuantizedCache, {name}", start))
        scheme = Scheme.compile("kvx", subject, SPEC.format(bits=bits), None)
        show(bits, bench.measure(scheme.name, scheme.start))


if __name__ == "__main__":
    main()
