"""kvx-eval's comparison of schemes with the standard cache."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

import torch

import kvx
from kvx.eval import _models, _one_pass, _outputs, _probes, _reports, _text
from kvx.eval._measure import Bench, Workload, progress
from kvx.eval._models import Subject
from kvx.eval._records import STANDARD, Row, Run
from kvx.eval._schemes import Scheme
from kvx.eval._sessions import CacheSession, Session

Start = Callable[[], Session]


def run(options: Namespace) -> int:
    """Returns the exit status. All that can be refused is, before the first file is written."""
    text = _text.read(options.text)
    subject, device = load(options)
    run = subject.new_run(settings=vars(options))
    context = context_for(subject, options, run)
    ids = _text.tokenize(subject, text, _text.span(context, options.tokens))
    passages = passages_for(subject, ids, context, options, run)
    schemes = [
        Scheme.compile(name, subject, spec, device, **overrides)
        for name, (spec, overrides) in options.schemes.items()
    ]
    keys = _probes.passkeys(subject, context, options.passkeys)
    if options.passkeys and not keys:
        notice(run, f"A context of {context} tokens is too short for a passkey.")
    haystack = _probes.haystack(subject, ids, context, options.needles)
    if options.needles and keys and not haystack:
        notice(run, f"A context of {context} tokens is too short for {options.needles} needles.")
    lengths = options.sweep
    if lengths is None:
        lengths = [max(_text.SHORTEST, context * quarters // 4) for quarters in (1, 2, 4, 8)]
    lengths = sorted({min(length, subject.max_tokens or length) for length in lengths})

    def probe(row: Row, start: Start) -> None:
        _probes.retrieve(row, start, keys)
        _probes.recall(row, start, haystack)
        _probes.sweep(row, start, ids, lengths)

    workload = passages.workload(
        options.batch, options.greedy_tokens, at_once=scores_at_once(options, subject, schemes)
    )
    return measure(run, subject, workload, schemes, _outputs.Paths.under(options.output), probe)


def scores_at_once(options: Namespace, subject: Subject, schemes: Sequence[Scheme]) -> bool:
    """A 16-bit model rounds a long pass differently, so there all rows must be scored alike."""
    alike = all(_one_pass.suits(subject.model, scheme.library) for scheme in schemes)
    return not options.step_by_step and (alike or subject.model.dtype == torch.float32)


def load(options: Namespace) -> tuple[Subject, str | None]:
    """The model, and the device of its caches if that is not simply the model's."""
    place, device = options.device, None
    if place.startswith("vulkan"):
        place, device = "cpu", kvx.Device(place).id
    return _models.load(options.model, place, options.dtype), device


def notice(run: Run, text: str) -> None:
    run.notices.append(text)
    print(f"kvx-eval: note: {text}", file=sys.stderr)


def context_for(subject: Subject, options: Namespace, run: Run) -> int:
    context: int = min(options.context, subject.max_tokens or options.context)
    if context < options.context:
        notice(run, f"The context is {context} tokens, which is the model's limit.")
    return context


def passages_for(
    subject: Subject, ids: list[int], context: int, options: Namespace, run: Run
) -> _text.Passages:
    if len(ids) < _text.SHORTEST:
        raise kvx.InvalidArgumentError(
            f"{options.text} has {len(ids)} tokens, and at least {_text.SHORTEST} are needed"
        )
    passages = _text.cut(subject, ids, context, options.tokens)
    scored = len(passages.ids) * passages.scored
    if scored < options.tokens or passages.context < context:
        notice(
            run,
            f"The text is short: {scored} tokens are scored, in a context of {passages.context}.",
        )
    return passages


def measure(
    run: Run,
    subject: Subject,
    workload: Workload,
    schemes: Sequence[Scheme],
    paths: _outputs.Paths | None,
    probe: Callable[[Row, Start], None] = lambda row, start: None,
) -> int:
    """Adds a row for the standard cache and for each scheme, and prints them."""

    def save(row: Row | None = None) -> None:
        if row:
            run.rows.append(row)
            done = f"{len(run.rows)} of {len(schemes) + 1}"
            print(f"kvx-eval: {done}: {_reports.summary(row)}", file=sys.stderr)
        if paths:
            _outputs.write(run, paths)

    def standard() -> Session:
        return CacheSession(subject.model)

    save()
    _warm_up(STANDARD, standard, workload)
    bench = Bench(subject, workload)
    bench.standard.bits_per_value = 8.0 * subject.model.dtype.itemsize
    probe(bench.standard, standard)
    save(bench.standard)
    for scheme in schemes:
        try:
            _warm_up(scheme.name, scheme.start, workload)
            row = bench.measure(scheme.name, scheme.start)
            row.bits_per_value = scheme.bits_per_value
            probe(row, scheme.start)
        except (kvx.Error, torch.OutOfMemoryError) as error:
            row = Row(scheme.name, workload.name, error=str(error))
        save(row)
    run.finished = True
    save()
    print(_reports.table(run))
    return int(any(row.error for row in run.rows))


@torch.no_grad()
def _warm_up(scheme: str, start: Start, workload: Workload) -> None:
    """A driver prepares a kernel at its first launch, which is not to be timed."""
    with progress(f"{scheme}, preparing kernels", 2) as bar:
        session = start()
        for ids in workload.turns[0].given[:1, :3].split(2, dim=1):
            session.feed(ids)
            bar.update()
