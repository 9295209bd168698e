"""The steps of a fit: measure, choose, write the spec, and report on unseen text."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

import kvx
from kvx import _commands
from kvx.eval import _compare, _outputs, _sizes, _text
from kvx.eval._models import Subject
from kvx.eval._records import Run
from kvx.eval._schemes import Scheme
from kvx.eval._text import Passages
from kvx.eval.fit import _spec
from kvx.eval.fit._layouts import longest_group
from kvx.eval.fit._search import Choice, Heads, Search
from kvx.eval.fit._sensitivity import Sensitivity


def run(options: Namespace) -> int:
    text, residual = _text.read(options.text), options.residual_length
    paths = options.report and _outputs.Paths.under(options.report)
    reports = dataclasses.astuple(paths) if paths else ()
    _check_apart(options.output, reports)
    subject, device = _compare.load(options)
    run = subject.new_run(settings=dict(vars(options)))
    unseen, seen = _split(subject, text, options, run)
    library = Scheme.compile("f16", subject, "f16", device).library
    if library.query_dim != library.key_dim:
        raise kvx.UnsupportedError(
            "fit weighs keys and values apart, and under latent attention (MLA) one row is both"
        )
    numbers = library.cached_layers
    heads = [Heads(x.kv_heads, (x.key_dim, x.value_dim)) for x in map(library.layer, numbers)]
    search = Search(heads, residual, options.bits_per_value, options.classes, seen.context)
    for path in (options.output, *reports):
        _outputs.require_writable(path)

    _say(f"taking gradients on {len(seen.ids)} passages, then trying layouts")
    choices = search.run(Sensitivity(subject, seen, library, device, residual).measure)
    geometry = _spec.geometry(library)
    specs = {
        name: _spec.write(
            name.replace("-", "_"), dict(zip(numbers, choice.layers)), residual, geometry
        )
        for name, choice in choices.items()
    }
    fitted = Scheme.compile("fitted", subject, specs["fitted"], device)
    _outputs.replace(options.output, _heading(subject, fitted) + specs["fitted"])
    tried, classes = sum(map(len, search.measured)), len(set(choices["fitted"].layers))
    _say(f"wrote {options.output}, with {classes} classes, after trying {tried} layouts")

    schemes = [fitted]
    for name in list(choices)[1:]:
        if all(choices[name].layers != choices[scheme.name].layers for scheme in schemes):
            schemes.append(Scheme.compile(name, subject, specs[name], device))
        keys, values = (layout.clauses(residual) for layout in choices[name].layers[0])
        _compare.notice(run, f"{name} has keys {keys} and values {values}.")
    if house := _house_within(options, subject, library, device):
        schemes.append(house)
    run.settings["fit"] = {name: _describe(choices[name], specs[name]) for name in choices}
    _say("measuring on text that the fit has not seen")
    workload = unseen.workload(
        options.batch, at_once=_compare.scores_at_once(options, subject, schemes)
    )
    return _compare.measure(run, subject, workload, schemes, paths)


def _house_within(
    options: Namespace, subject: Subject, library: kvx.Library, device: str | None
) -> Scheme | None:
    """The widest `kvx` preset that the budget allows. Of two widths, the keys get the greater."""
    shared = {"residual_length": options.residual_length}
    for total in range(8, 3, -1):
        widths = {"k_bits": (total + 1) // 2, "v_bits": total // 2}
        bits = {
            number: _house_bits(library.layer(number), **widths) for number in library.cached_layers
        }
        if _sizes.bits_per_value(library, bits) <= Fraction(str(options.bits_per_value)):
            name = ":".join(["kvx", *(f"{key}={bits}" for key, bits in widths.items())])
            return Scheme.compile(name, subject, "kvx", device, **widths, **shared)
    return None


@functools.cache
def _house_bits(layer: kvx.LayerInfo, **widths: int) -> list[Fraction]:
    flags = {"preset": "kvx", "q_heads": 1, "head_dim": layer.key_dim, "value_dim": layer.value_dim}
    return _sizes.token_bits(*_commands.flags({**flags, **widths}))[0]


def _check_apart(spec: Path, reports: Sequence[Path]) -> None:
    ours, *others = (Path(os.path.realpath(path)) for path in (spec, *reports))
    if any(ours.is_relative_to(other) or other.is_relative_to(ours) for other in others):
        raise kvx.InvalidArgumentError(f"-o {spec} collides with the files of --report")


def _split(subject: Subject, text: str, options: Namespace, run: Run) -> tuple[Passages, Passages]:
    """The start of the text, which plain kvx-eval measures on too, and what follows it."""
    context = _compare.context_for(subject, options, run)
    spans = [_text.span(context, tokens) for tokens in (options.tokens, options.fit_tokens)]
    ids = _text.tokenize(subject, text, sum(spans))
    if len(ids) < 2 * context:
        raise kvx.InvalidArgumentError(
            f"{options.text or 'the built-in text'} has {len(ids)} tokens, too few for two "
            f"passages of {context}; give a longer --text or a shorter --context"
        )
    if context - 2 - options.residual_length < longest_group(context, options.residual_length):
        raise kvx.InvalidArgumentError(
            f"--residual-length {options.residual_length} leaves nothing to quantize in a "
            f"context of {context} tokens"
        )
    border = min(max(len(ids) * spans[0] // sum(spans), context), len(ids) - context)
    seen = _text.cut(subject, ids[border:], context, options.fit_tokens)
    if (count := len(seen.ids) * seen.scored) < options.fit_tokens:
        _compare.notice(run, f"The text is short: the fit is on {count} tokens.")
    return _compare.passages_for(subject, ids[:border], context, options, run), seen


def _heading(subject: Subject, scheme: Scheme) -> str:
    # Quoted, so that no name can end the comment.
    return (
        f"// Fitted by kvx-eval to {json.dumps(subject.name)}.\n"
        f"// Codes and scales take {scheme.bits_per_value:.3f} bits per value.\n"
    )


def _describe(choice: Choice, spec: str) -> dict[str, object]:
    keys, values = choice.losses.T.tolist()
    estimates = {"total": float(choice.losses.sum()), "keys": keys, "values": values}
    return {"spec": spec, "estimated_kl_divergence": estimates}


def _say(text: str) -> None:
    print(f"kvx-eval: {text}", file=sys.stderr)
