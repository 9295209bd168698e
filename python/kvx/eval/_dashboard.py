"""dashboard.html: one file, with no script and nothing to fetch."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from pathlib import Path

import jinja2

from kvx.eval import _charts, _reports
from kvx.eval._charts import Axis, Chart, Point, Series
from kvx.eval._records import STANDARD, Row, Run, Sample

_MOST_POINTS = 24
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=jinja2.StrictUndefined,
)


def page(run: Run) -> str:
    schemes: dict[str, list[Row]] = {STANDARD: []}  # so that it has the same colour in every run
    for row in run.rows:
        schemes.setdefault(row.scheme, []).append(row)
    return _TEMPLATES.get_template("dashboard.html.j2").render(
        run=run,
        legend=[(style, name) for style, name in enumerate(schemes) if schemes[name]],
        table=_reports.cells(run),
        charts=_draw(schemes),
        maps=[
            _charts.shade(f"{row.scheme}, {row.workload}", row.kept)
            for row in run.rows
            if _reports.evicts(row)
        ],
        problems=[(row, found) for row in run.rows if (found := _reports.problems(run, row))],
        plot=_charts,
    )


def _draw(schemes: dict[str, list[Row]]) -> list[Chart]:
    def series(points: Callable[[list[Row]], list[Point]]) -> list[Series]:
        named = enumerate(schemes.items())
        return [Series(name, style, points(rows)) for style, (name, rows) in named if rows]

    def against_bytes(field: str) -> list[Series]:
        return series(
            lambda rows: [
                Point(share, getattr(row, field), row.workload)
                for row in rows
                if row.scheme != STANDARD
                and (share := _reports.share_of_f16(row, row.final_cache_bytes))
                and getattr(row, field) is not None
            ]
        )

    def errors(side: int) -> list[Series]:
        def points(rows: list[Row]) -> list[Point]:
            longest = max(rows, key=lambda row: row.context_tokens)
            return [Point(layer, pair[side]) for layer, pair in enumerate(longest.layer_errors)]

        return series(points)

    held = Axis("Bytes at the end, against a 16-bit cache", _percent)
    context = Axis("Context, in tokens", "{:,.0f}".format, is_whole=True, has_zero=False)
    layer, error = Axis("Layer", is_whole=True), Axis("Relative L2 error", _percent)
    memory = series(_mebibytes)
    size = Axis("MiB for one sequence, with the standard cache in 16 bits")
    latency = series(lambda rows: [Point(s.context, s.latency_ms) for s in _growth(rows)])
    divergence = Axis("KL divergence from the standard cache", "{:.3g}".format, is_log=True)
    changed = Axis("Same likeliest token as the standard cache", _percent, has_zero=False)
    times = [point.y for each in latency for point in each.points] or [1]
    step = Axis("A step, in ms", is_log=max(times) > 10 * min(times))
    return [
        _charts.chart(
            "Quality against bytes", held, divergence, against_bytes("kl_divergence"), False
        ),
        _charts.chart(
            "Agreement against bytes", held, changed, against_bytes("top1_agreement"), False
        ),
        _charts.chart("Memory against context", context, size, memory),
        _charts.chart("Latency against context", context, step, latency),
        _charts.chart("Error of keys, by layer", layer, error, errors(0)),
        _charts.chart("Error of values, by layer", layer, error, errors(1)),
    ]


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"


def _mebibytes(rows: list[Row]) -> list[Point]:
    """An fp32 model's own cache would flatter every scheme."""
    bits = rows[0].bits_per_value if rows[0].scheme == STANDARD else None
    unit = 2**20 * (bits or 16) / 16
    return [Point(sample.context, sample.cache_bytes / unit) for sample in _growth(rows)]


def _growth(rows: list[Row]) -> list[Sample]:
    """A scheme's sweep, or else the medians of its steps at like contexts."""
    if swept := [sample for row in rows for sample in row.sweep]:
        return swept
    samples = [sample for row in rows for sample in row.samples]
    contexts = [sample.context for sample in samples] or [0]
    width = (max(contexts) - min(contexts)) // _MOST_POINTS + 1
    bins: dict[int, list[Sample]] = {}
    for sample in samples:
        bins.setdefault(sample.context // width, []).append(sample)
    return [Sample(*map(statistics.median_low, zip(*alike))) for alike in bins.values()]
