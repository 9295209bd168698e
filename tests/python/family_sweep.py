"""Tries kvx.hf on a tiny model of every causal type. As a script, it writes docs/families.md."""

import collections
import functools
import textwrap
from pathlib import Path
from typing import NamedTuple

import transformers
from families import difference, left_padding, second_turn
from tiny_models import CannotBuild, causal_model_types, tiny_model

import kvx

PAGE = Path(__file__).parents[2] / "docs/families.md"
# Its window is only in its standard cache, which a later prompt's own tokens reach past.
_ONE_TURN = ("moshi",)


class Verdict(NamedTuple):
    error: float = None  # of the logits, if the model is served
    refusal: str = None
    unbuilt: str = None


@functools.cache
def verdict(model_type, device="vulkan:0", torch_device="cpu"):
    try:
        model = tiny_model(model_type).to(torch_device)
    except CannotBuild as reason:
        return Verdict(unbuilt=str(reason))
    try:
        cache = kvx.hf.Cache(model, "f16", device=device)
    except kvx.UnsupportedError as error:
        return Verdict(refusal=str(error).partition(": ")[2])
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None)
    errors = []
    for mode in [left_padding] if model_type in _ONE_TURN else [left_padding, second_turn]:
        cache.reset()
        errors.append(
            difference(model, mode, cache, transformers.DynamicCache(config=model.config))
        )
    return Verdict(error=max(errors))


def page(verdicts):
    def listed(names):
        return ", ".join(f"`{name}`" for name in names)

    refused = collections.defaultdict(list)
    for name, each in verdicts.items():
        if each.refusal:
            refused[each.refusal[0].upper() + each.refusal[1:]].append(name)
    served = [name for name, each in verdicts.items() if each.error is not None]
    rows = "\n".join(f"| {reason} | {listed(names)} |" for reason, names in sorted(refused.items()))
    return f"""# Model families in transformers

This page says which of the causal model types of transformers {transformers.__version__}
[`kvx.hf.Cache`](transformers.md) serves. It comes from trying a tiny random model of each type,
with that type's default settings. kvx decides by
[watching your own model](transformers.md#which-models-work), so a checkpoint with other settings
may get another answer. This command writes the page:

```sh
./dev run python tests/python/family_sweep.py
```

## Served

With the `f16` preset, these {len(served)} types give the standard cache's logits
in a padded batch and, but for `moshi`, in a second turn.

{textwrap.fill(listed(served), 100, break_on_hyphens=False)}

## Refused

These raise `kvx.UnsupportedError` with the reason below. Its numbers are those of the tiny model.

| Reason | Model types |
|---|---|
{rows}

## Not tried

These cannot be built small, or do not generate from text alone:
{listed(name for name, each in verdicts.items() if each.unbuilt)}.
"""


if __name__ == "__main__":
    PAGE.write_text(page({name: verdict(name) for name in causal_model_types()}))
