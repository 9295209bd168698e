"""What a run has measured. The CSV, the log, the reports and the dashboard are views of a `Run`."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STANDARD = "standard"


class Sample(NamedTuple):
    """One step of decoding."""

    context: int  # tokens that a sequence has seen, this one included
    cache_bytes: int  # for one sequence
    latency_ms: float  # for the whole batch


class LayerError(NamedTuple):
    """Relative L2 errors of what a layer holds, against the keys and values that it was given."""

    keys: float
    values: float


@dataclass
class Row:
    """One scheme on one workload. None is what was not measured. Bytes are for one sequence."""

    scheme: str
    workload: str
    batch: int = 1
    context_tokens: int = 0
    scored_tokens: int = 0
    nll: float | None = None
    perplexity: float | None = None
    kl_divergence: float | None = None
    kl_standard_error: float | None = None
    top1_agreement: float | None = None
    greedy_agreement: float | None = None
    passkey_accuracy: float | None = None
    peak_cache_bytes: int | None = None
    final_cache_bytes: int | None = None
    bytes_f16: int | None = None  # a plain 16-bit cache of `context_tokens`
    bits_per_value: float | None = None  # codes and scales, without the residual
    prefill_ms: float | None = None
    latency_ms_mean: float | None = None
    latency_ms_p95: float | None = None
    tokens_per_second: float | None = None
    error: str | None = None  # why the scheme could not run
    needle_recall: float | None = None

    # These are in the log, and not in the CSV.
    samples: list[Sample] = field(default_factory=list)
    sweep: list[Sample] = field(default_factory=list)  # one sequence, at several lengths
    layer_errors: list[LayerError] = field(default_factory=list)
    # For each layer and position of the first sequence, the share of KV heads that still hold it.
    kept: list[list[float]] = field(default_factory=list)
    greedy_text: str | None = None
    details: dict[str, Any] = field(default_factory=dict)  # anything that JSON can hold


_FIELDS = [column.name for column in dataclasses.fields(Row)]
COLUMNS = _FIELDS[: _FIELDS.index("samples")]


@dataclass
class Run:
    model: str
    device: str
    dtype: str
    settings: dict[str, Any] = field(default_factory=dict)  # anything that JSON can hold
    notices: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    finished: bool = False
    # The failure report lists the rows beyond these.
    nll_warning: float | None = None
    agreement_warning: float = 0.8
    kl_warning: float = 0.1
