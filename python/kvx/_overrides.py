"""Checks the keyword arguments that become kvx-gen's flags, and says what a wrong one may mean."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Collection, Mapping

import numpy as np

from kvx import _commands
from kvx._errors import CommandError

# Flags that do not amend a spec.
_RESERVED = (
    *("preset", "config", "output", "emit", "ir", "kernel", "plan", "memory", "json", "list"),
    *("devices", "describe_device", "print_targets", "paged", "help", "version"),
)
# What transformers, KIVI, H2O, SnapKV and StreamingLLM call kvx's overrides.
_SYNONYMS = {
    "bits": ("nbits", "n_bits", "num_bits", "kv_bits"),
    "k_bits": ("key_bits", "nbits_key"),
    "v_bits": ("value_bits", "nbits_value"),
    "group_size": ("q_group_size", "kv_group_size"),
    "pin_first": ("sinks", "num_sink_tokens", "start_size", "n_sink", "attention_sink_size"),
    "recent_tokens": ("window_length", "recent_size", "attention_sink_window_size"),
    "heavy_tokens": ("hh_size", "heavy_hitter_size", "max_capacity_prompt"),
    "window": ("window_size",),
    "dtype": ("torch_dtype", "compute_dtype"),
    "layers": ("num_hidden_layers",),
    "q_heads": ("num_attention_heads",),
    "kv_heads": ("num_key_value_heads",),
}
_OVERRIDE_OF = {other: name for name, others in _SYNONYMS.items() for other in others}
# For the names that no override stands for.
_ADVICE = {
    **dict.fromkeys(("backend", "preset"), 'give a preset such as "kivi" as the spec'),
    **dict.fromkeys(("axis_key", "axis_value"), "the groups of a preset or a spec set the axes"),
    **dict.fromkeys(("device", "max_bytes", "max_drop"), "a cache takes {name}"),
    "config": "kvx reads a config from the model",
    "use_flash": "leave it out, since kvx never holds the attention matrix",
}


def as_flags(overrides: Mapping[str, object]) -> list[str]:
    for name, value in overrides.items():
        if name not in names():
            advice = advice_on(name, value, names())
            raise CommandError(f"'{name}' is not an option here; {advice}")
    if not isinstance(sinks := overrides.get("sinks"), (bool, np.bool_, type(None))):
        raise CommandError(
            f"sinks is {sinks!r}, but it is True or False: whether the model has learned sink "
            f"logits. To keep the first tokens as attention sinks, pass pin_first={sinks}"
        )
    return _commands.flags(overrides)


def refuse_synonym(name: str, value: object) -> None:
    """For an argument that would otherwise go on to another library, and be ignored there."""
    if name in _OVERRIDE_OF and _OVERRIDE_OF[name] != "dtype":
        raise CommandError(
            f"'{name}' is not an option here; did you mean {_OVERRIDE_OF[name]}={value}?"
        )


def advice_on(unknown: str, value: object, known: Collection[str]) -> str:
    """What to pass in place of an override that is not among `known`."""
    candidates = [*known, *_ADVICE, *(key for key, name in _OVERRIDE_OF.items() if name in known)]
    for nearest in difflib.get_close_matches(unknown.lower(), candidates, n=1, cutoff=0.7):
        if nearest in _ADVICE:
            return _ADVICE[nearest].format(name=nearest)
        return f"did you mean {_OVERRIDE_OF.get(nearest, nearest)}={value}?"
    return f"the overrides are {', '.join(sorted(known))}"


@functools.cache
def names() -> frozenset[str]:
    flags = re.findall(r"--([a-z][\w-]*)", _commands.run("kvx-gen", "--help"))
    return frozenset(flag.replace("-", "_") for flag in flags).difference(_RESERVED)
