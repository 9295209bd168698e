"""The files that kvx-eval writes, from rows made by hand."""

import json
import math
import os
import re
from html.parser import HTMLParser

import pytest
import torch
from evaluated import kvx_eval, metrics

import kvx
from kvx.eval import _charts, _outputs, _reports
from kvx.eval._measure import kl_divergence
from kvx.eval._records import LayerError, Row, Run, Sample

MARKUP = '=HYPERLINK("x"),</title><script>alert(1)</script>\n| [a](b) {{ 1 }} é'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text.append(data)


def written(run, folder):
    paths = _outputs.Paths.under(folder)
    _outputs.write(run, paths)
    return paths


def test_users_text_stays_text(tmp_path):
    row = Row(MARKUP, MARKUP, kl_divergence=1.0, final_cache_bytes=1, bytes_f16=2, kept=[[0, 1]])
    row.greedy_text, row.samples = MARKUP, [Sample(1, 1, 1.0)]
    rows = [Row("standard", MARKUP, greedy_text="plain"), row, Row("x", "y", error=MARKUP)]
    paths = written(Run(MARKUP, "cpu", "float32", notices=[MARKUP, "\udc80"], rows=rows), tmp_path)

    assert list(metrics(tmp_path)) == ["standard", f"'{MARKUP}", "x"]
    assert json.loads(paths.log.read_text())["rows"][1]["scheme"] == MARKUP
    page = Page(paths.dashboard)
    assert MARKUP in page.text
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert not page.attributes & {"src", "href"}
    for report in (paths.failures, paths.bottlenecks):
        text = report.read_text(encoding="utf-8")
        assert "&lt;script&gt;alert(1)&lt;/script&gt; \\| \\[a\\](b)" in text
        assert "<" not in text


@pytest.mark.parametrize("number", [math.nan, math.inf])
def test_numbers_that_are_not_finite_are_a_failure(number, tmp_path):
    row = Row("broken", "text", nll=number, perplexity=number, kl_divergence=number)
    row.final_cache_bytes, row.bytes_f16, row.layer_errors = 1, 2, [LayerError(number, 0.1)]
    paths = written(Run("model", "cpu", "float32", rows=[row]), tmp_path)
    assert json.loads(paths.log.read_text())["rows"][0]["nll"] is None
    assert "not finite" in paths.failures.read_text()
    assert f'="{number}"' not in paths.dashboard.read_text()


def test_a_broken_reference_has_no_divergence_of_zero():
    reference = torch.tensor([[0, -math.inf], [math.nan, math.nan]])
    sound, broken = kl_divergence(reference, torch.tensor([0.5, 0.5]).log()).tolist()
    assert sound == pytest.approx(math.log(2))
    assert math.isnan(broken)


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_no_file_is_replaced_unless_all_can_be(make, tmp_path):
    (tmp_path / "metrics.csv").write_text("earlier")
    make(tmp_path / "dashboard.html")
    with pytest.raises(kvx.InvalidArgumentError, match="html: it is not a regular file"):
        written(Run("model", "cpu", "float32"), tmp_path)
    assert (tmp_path / "metrics.csv").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--config=absent.yaml", "-o", "file"], "file is not a folder"),
        (["--model=./absent", "--spec", "x" * 300, "-o", "y" * 300], "there is no such file"),
        (["fit", "-o", "spec", "--report=file"], "file is not a folder"),
        (["fit", "-o", "out/"], "out/ is a folder"),
        (["fit", "-o", "out", "--report=out"], "collides"),
        (["fit", "-o", "out/log.json", "--report=./out"], "collides"),
    ],
)
def test_bad_places_are_refused_before_the_model_loads(flags, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    required = ["--model=./absent", "--bits-per-value=3"] if flags[0] == "fit" else []
    assert kvx_eval(*flags, *required) in (1, 2)
    assert cause in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("command", [[], ["fit"]])
def test_a_comma_in_any_number_is_named(command, capsys):
    assert kvx_eval(*command, "--help") == 0
    flags = set(re.findall(r"^  (--[a-z-]+) (?:N|X|BITS)\b", capsys.readouterr().out, re.MULTILINE))
    assert len(flags) >= 7
    for flag in flags:
        assert kvx_eval(*command, flag, "0,125") == 2
        assert f"{flag}: '0,125' has a comma" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--preset=q4_0,minikv:heavy_ratio=0,1", "'0,1' has a comma"),
        ("--preset=kivi:nbits=2", "'nbits=2' is not an override; did you mean bits=2?"),
        ("--preset=kivi:sinks=4", "did you mean pin_first=4?"),
        ("--nbits=2", "--nbits=2; did you mean --bits?"),
    ],
)
def test_a_misspelled_setting_gets_its_likely_meaning(flag, cause, tmp_path, capsys):
    assert kvx_eval("--model=./absent", flag, "-o", tmp_path) == 2
    assert cause in capsys.readouterr().err


def test_failures_are_the_rows_past_a_limit():
    def passkeys(*found):
        return {"passkeys": [{"position": at, "found": each} for at, each in enumerate(found)]}

    standard = Row("standard", "text", details=passkeys(True, True, False))
    good = Row("good", "text", nll=2.5, kl_divergence=0.1, greedy_agreement=0.8)
    bad = Row("bad", "text", nll=2.6, kl_divergence=0.2, greedy_agreement=0.7)
    bad.details = passkeys(True, False, False)
    run = Run("model", "cpu", "float32", rows=[standard, good, bad], nll_warning=2.5)
    assert _reports.problems(run, standard) == _reports.problems(run, good) == []
    assert _reports.problems(run, bad) == [
        "Its negative log-likelihood is 2.6, above 2.5.",
        "Its KL divergence is 0.2, above 0.1.",
        "Its greedy agreement is 70.0%, below 80%.",
        "It lost the passkey at token 1.",
    ]


def test_a_point_lies_on_its_ticks():
    points = [_charts.Point(20, 0.01), _charts.Point(50, 3), _charts.Point(10, 0)]
    axes = _charts.Axis("x"), _charts.Axis("y", is_log=True)
    chart = _charts.chart("title", *axes, [_charts.Series("name", 1, points)])
    first, second = chart.series[0].points
    assert (first.x, "20") in chart.x_ticks
    assert (first.y, "0.01") in chart.y_ticks
    assert second.x == _charts.RIGHT
    assert _charts.TOP < second.y < first.y


@pytest.mark.parametrize("values", [[0.94, 0.97, 1], [1001, 1024], [1], [0]])
def test_an_axis_without_zero_closes_in_on_its_points(values):
    axis = _charts.Axis("x", has_zero=False)
    points = [_charts.Point(value, value) for value in values]
    placed = _charts.chart("title", axis, axis, [_charts.Series("name", 1, points)]).series[0]
    places = [point.x for point in placed.points]
    assert _charts.LEFT <= min(places) <= max(places) <= _charts.RIGHT
    assert len(values) == 1 or max(places) - min(places) > (_charts.RIGHT - _charts.LEFT) / 2


def test_points_that_differ_by_rounding_share_a_place():
    axis = _charts.Axis("x", has_zero=False)
    points = [_charts.Point(value, value) for value in (0.94, math.nextafter(0.94, 1))]
    placed = _charts.chart("title", axis, axis, [_charts.Series("name", 1, points)]).series[0]
    assert len({point.x for point in placed.points}) == 1


def test_the_names_of_points_keep_apart():
    series = [_charts.Series(name, 1, [_charts.Point(21, 21)]) for name in "abcde"]
    labels = _charts.chart("title", _charts.Axis("x"), _charts.Axis("y"), series, False).labels
    assert [label.text for label in labels] == list("abcd")
    assert len({(label.x, label.y) for label in labels}) == 4


def test_a_long_context_gives_a_small_picture():
    picture = _charts.shade("title", [[1] * 1024 + [0] * 2048 + [0.5] * 1024])
    assert picture.shades == {1: "M0 0h128v1h-128z", 0.5: "M384 0h128v1h-128z"}
