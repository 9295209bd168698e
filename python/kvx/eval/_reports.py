"""A run in words: the terminal's table, and the bottleneck and failure reports."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from kvx.eval._records import STANDARD, Row, Run

# Rounding to 16 bits leaves less than this, and 8-bit codes more.
_EXACT = 3e-3


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 999.5:  # three digits, once rounded
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} GiB"


def _share(value: float) -> str:
    return f"{value:.0%}"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def share_of_f16(row: Row, count: int | None) -> float | None:
    return count / row.bytes_f16 if count is not None and row.bytes_f16 else None


_COLUMNS: list[tuple[str, Callable[[Row], Any], Callable[[Any], str]]] = [
    ("Bits", lambda row: row.bits_per_value, "{:.2f}".format),
    ("Peak bytes", lambda row: row.peak_cache_bytes, size),
    ("End / 16-bit", lambda row: share_of_f16(row, row.final_cache_bytes), _share),
    ("Perplexity", lambda row: row.perplexity, "{:.2f}".format),
    ("KL", lambda row: row.kl_divergence, "{:.3g}".format),
    ("±", lambda row: row.kl_standard_error, "{:.1g}".format),
    ("Top-1", lambda row: row.top1_agreement, "{:.1%}".format),
    ("Greedy", lambda row: row.greedy_agreement, _share),
    ("Passkey", lambda row: row.passkey_accuracy, _share),
    ("Needles", lambda row: row.needle_recall, _share),
    ("Step, ms", lambda row: row.latency_ms_mean, _figure),
    ("Tokens/s", lambda row: row.tokens_per_second, _figure),
]


def cells(run: Run) -> list[list[str]]:
    """The headings and the rows, without the columns that say nothing."""
    columns = [["Scheme", *(row.scheme for row in run.rows)]]
    if len({row.workload for row in run.rows}) > 1:
        columns.append(["Workload", *(row.workload for row in run.rows)])
    for heading, field, show in _COLUMNS:
        values = [field(row) for row in run.rows]
        if any(value is not None for value in values):
            columns.append([heading, *("" if value is None else show(value) for value in values)])
    return [list(line) for line in zip(*columns)]


def table(run: Run) -> str:
    lines = [[one_line(cell) for cell in line] for line in cells(run)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in lines
    )


def summary(row: Row) -> str:
    if row.error:
        return one_line(f"{row.scheme} failed: {row.error}")
    if row.scheme == STANDARD:
        return f"{STANDARD} has a perplexity of {row.perplexity or 0:.2f}"
    held = size(row.peak_cache_bytes or 0)
    return one_line(f"{row.scheme} has a KL divergence of {row.kl_divergence or 0:.3g} in {held}")


def problems(run: Run, row: Row) -> list[str]:
    """Why the failure report lists a row."""
    if row.error:
        return [f"It could not run: {row.error}"]
    found = []
    if row.nll is not None and not math.isfinite(row.nll):
        found.append("Its logits are not finite. Past 65504, keys and values need bf16.")
    elif row.nll is not None and run.nll_warning is not None and row.nll > run.nll_warning:
        found.append(f"Its negative log-likelihood is {row.nll:.3g}, above {run.nll_warning:g}.")
    if (row.kl_divergence or 0) > run.kl_warning:
        found.append(f"Its KL divergence is {row.kl_divergence:.3g}, above {run.kl_warning:g}.")
    for name, value in (("top-1", row.top1_agreement), ("greedy", row.greedy_agreement)):
        if value is not None and value < run.agreement_warning:
            found.append(f"Its {name} agreement is {value:.1%}, below {run.agreement_warning:.0%}.")
    standard = _standard(run, row)
    for fact in ("passkey", "needle"):
        theirs = standard.details.get(f"{fact}s", []) if standard else []
        for ours, their in zip(row.details.get(f"{fact}s", []), theirs):
            if their["found"] and not ours["found"]:
                found.append(f"It lost the {fact} at token {ours['position']}.")
    is_exact = all(max(error) < _EXACT for error in row.layer_errors) and not evicts(row)
    if row.layer_errors and is_exact and (row.bits_per_value or 16) < 16:
        found.append("Its prompt was never compressed, so this shows little: use a longer context.")
    return found


def evicts(row: Row) -> bool:
    return any(share < 1 for layer in row.kept for share in layer)


def failures(run: Run) -> str:
    lines = _opening("Failures", run)
    listed = [(row, found) for row in run.rows if (found := problems(run, row))]
    for row, found in listed:
        lines += [f"## {_title(row)}", "", *(f"- {_escape(problem)}" for problem in found), ""]
        standard = _standard(run, row)
        if standard and row.greedy_text not in (None, standard.greedy_text):
            texts = [[each.scheme, each.greedy_text or ""] for each in (standard, row)]
            lines += _markdown([["Cache", "The first sequence goes on"], *texts])
    if not listed:
        limits = f"a KL divergence above {run.kl_warning:g}"
        lines += [f"No row has {limits}, or an agreement below {run.agreement_warning:.0%}.", ""]
    return "\n".join(lines + _notes(run))


def bottlenecks(run: Run) -> str:
    lines = _opening("Bottlenecks", run) + _markdown(cells(run))
    if run.device == "cpu":
        lines += ["The model ran on a CPU, so these times say nothing of a GPU's.", ""]
    for row in run.rows:
        if row.scheme != STANDARD and not row.error:
            findings = [*_time(row, _standard(run, row)), *_memory(row), *_error(row)]
            lines += [f"## {_title(row)}", "", *(f"- {finding}" for finding in findings), ""]
    return "\n".join(lines + _notes(run))


def _steps(row: Row) -> int:
    """Of decoding, for one sequence. Those past the last that was timed were scored in one pass."""
    return len(row.samples) + (row.context_tokens - row.samples[-1].context if row.samples else 0)


def _time(row: Row, standard: Row | None) -> list[str]:
    if not row.latency_ms_mean or row.prefill_ms is None:
        return []
    prompts = row.prefill_ms / (row.prefill_ms + row.latency_ms_mean * _steps(row))
    text = f"**Time.** A step takes {_figure(row.latency_ms_mean)} ms"
    if standard and standard.latency_ms_mean:
        text += f", {row.latency_ms_mean / standard.latency_ms_mean:.2f} times the standard cache's"
    return [
        f"{text}; one in twenty takes over {_figure(row.latency_ms_p95 or 0)} ms. "
        f"Prompts take {prompts:.0%} of the time."
    ]


def _memory(row: Row) -> list[str]:
    if not (row.peak_cache_bytes and row.final_cache_bytes and row.bytes_f16):
        return []
    text = (
        f"**Memory.** It peaks at {size(row.peak_cache_bytes)} and ends at "
        f"{size(row.final_cache_bytes)}, against {size(row.bytes_f16)} in 16 bits."
    )
    if row.kept and row.bits_per_value:
        kept = sum(map(sum, row.kept)) / sum(map(len, row.kept))
        packed = min(1, kept * row.bytes_f16 * row.bits_per_value / 16 / row.final_cache_bytes)
        text += (
            f" It keeps {kept:.0%} of the tokens. Their codes and scales are {packed:.0%} of what "
            "it holds; the rest is the residual's rings, signals and unfilled pages."
        )
    return [text]


def _error(row: Row) -> list[str]:
    if not row.layer_errors:
        return []
    worst = []
    for side, errors in zip(("keys", "values"), zip(*row.layer_errors)):
        layer = max(range(len(errors)), key=errors.__getitem__)
        worst.append(f"{side} in layer {layer} ({errors[layer]:.1%})")
    return [f"**Error.** It is largest for {worst[0]}, and for {worst[1]}."]


def _standard(run: Run, row: Row) -> Row | None:
    peers = (each for each in run.rows if each.workload == row.workload)
    return next((each for each in peers if each.scheme == STANDARD), None)


def _opening(title: str, run: Run) -> list[str]:
    lines = [f"# {title}", "", _escape(f"Of {run.model}, in {run.dtype}, on {run.device}."), ""]
    return lines if run.finished else [*lines, "> The run has not finished.", ""]


def _notes(run: Run) -> list[str]:
    listed = [f"- {_escape(notice)}" for notice in run.notices]
    return ["## Notes", "", *listed, ""] if listed else []


def _title(row: Row) -> str:
    return _escape(f"{row.scheme}, {row.workload}")


def _markdown(lines: Sequence[Sequence[str]]) -> list[str]:
    heading, *rows = ("| " + " | ".join(map(_escape, line)) + " |" for line in lines)
    return [heading, "|---" * len(lines[0]) + "|", *rows, ""]


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _escape(text: str) -> str:
    """So that Markdown shows it as it is. An underscore inside a word means nothing."""
    text = re.sub(r"[\\`*\[\]|#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
