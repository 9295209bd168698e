"""kvx-tune merge, show and report."""

import json
import subprocess
from html.parser import HTMLParser

import pytest
from commands import entries, refusal, succeed

MARKUP = "</title><script>alert(1)</script>&amp; '\" <img src=x>"


def entry(**changes):
    names = {"name": "kivi", "device": "GPU", "target": "sm_90", "shape": "ab", "content": "cd"}
    workload = {"schedule": "warps=8", "batch": 32, "context": 8192, "kv_heads": 8}
    return names | workload | {"step_us": 50, "default_us": 60, "share": 0.8} | changes


@pytest.fixture
def database(tmp_path):
    def write(name, *listed):
        (tmp_path / name).write_text(json.dumps({"version": 1, "entries": listed}))
        return tmp_path / name

    return write


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= dict(attrs).keys()

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_merge_adds_to_its_output_and_the_later_entry_wins(database):
    output = database("team.json", entry(batch=1), entry(schedule="old"))
    first = database("a.json", entry(schedule="first"), entry(device="Other"))
    second = database("b.json", entry(schedule="second"))
    succeed("kvx-tune", "merge", first, second, "-o", output)
    assert [(each["device"], each["batch"], each["schedule"]) for each in entries(output)] == [
        ("GPU", 1, "warps=8"),
        ("GPU", 32, "second"),
        ("Other", 32, "warps=8"),
    ]


def test_the_order_of_merging_does_not_show(database, tmp_path):
    inputs = [database(f"{batch}.json", entry(batch=batch)) for batch in (16, 2, 4)]
    succeed("kvx-tune", "merge", *inputs, "-o", tmp_path / "forward")
    succeed("kvx-tune", "merge", *reversed(inputs), "-o", tmp_path / "backward")
    assert (tmp_path / "forward").read_text() == (tmp_path / "backward").read_text()


def test_merge_keeps_keys_that_it_does_not_know(tmp_path):
    ours, theirs = tmp_path / "ours.json", tmp_path / "theirs.json"
    note = {"by": ["a", None], "clock": 1.5}
    ours.write_text(json.dumps({"version": 1, "team": "x", "entries": [entry(batch=1, rack=7)]}))
    theirs.write_text(json.dumps({"$schema": "s", "version": 1, "entries": [entry(note=note)]}))
    succeed("kvx-tune", "merge", theirs, "-o", ours)
    merged = json.loads(ours.read_text())
    assert (merged["team"], merged["$schema"]) == ("x", "s")
    assert (merged["entries"][0]["rack"], merged["entries"][1]["note"]) == (7, note)


def test_a_report_replaces_only_a_page(database, tmp_path):
    source, page = database("a.json", entry()), tmp_path / "report.html"
    for victim in (source, database("team.db", entry(batch=1))):
        before = victim.read_text()
        assert "not an HTML page" in refusal("kvx-tune", "report", source, "-o", victim)
        assert victim.read_text() == before
    assert "named like" in refusal("kvx-tune", "report", source, "-o", tmp_path / "tuning.json")
    page.write_text("<p>older")
    succeed("kvx-tune", "report", source, "-o", page)
    assert "32x8192" in page.read_text()


def test_many_writers_lose_nothing(database, tmp_path):
    output = database("team.json", *(entry(context=context) for context in range(1000)))
    inputs = [database(f"{batch}.json", entry(batch=batch)) for batch in range(16)]
    writers = [subprocess.Popen(["kvx-tune", "merge", path, "-o", output]) for path in inputs]
    assert [writer.wait() for writer in writers] == [0] * 16
    assert len(entries(output)) == 1016
    assert set(tmp_path.iterdir()) == {output, *inputs}


@pytest.mark.parametrize("contents", ['{"version": 1, "entr', '{"version": 2, "entries": []}'])
def test_a_bad_database_is_named_and_nothing_changes(database, tmp_path, contents):
    good, bad = database("good.json", entry()), tmp_path / "bad.json"
    bad.write_text(contents)
    before = good.read_text()
    for words in (("merge", bad, "-o", good), ("merge", good, "-o", bad), ("show", bad)):
        assert str(bad) in refusal("kvx-tune", *words)
    assert str(bad) in refusal("kvx-tune", "report", bad, "-o", good)
    assert (good.read_text(), bad.read_text()) == (before, contents)


def test_show(database, tmp_path):
    database("tuning.json", entry(name="a\x1b[2Jb"), entry(name="a\x1b[2Jb", tokens=4))
    heading, one, four = succeed("kvx-tune", "show", tmp_path).splitlines()
    assert heading == "a?[2Jb, shape ab, 8 KV heads, on GPU (sm_90)"
    assert one.split() == ["32x8192", "50.0", "us", "share", "80.0%", "warps=8"]
    assert "4 tokens" in four
    assert len(json.loads(succeed("kvx-tune", "show", tmp_path, "--json"))["entries"]) == 2


def test_the_report_has_the_figures_and_names_stay_text(database, tmp_path):
    texts = dict.fromkeys(("name", "device", "target", "shape", "schedule"), MARKUP)
    trial = entry(**texts) | {"version": 1, "event": "trial", "driver": "", "tokens": 1}
    trial |= {"steps": 1, "replays": 1, "rotate_bytes": 0, "exhaustive": False, "final": False}
    trial |= {"spread": 0, "read_only_us": 0, "seconds": 1}
    journal = tmp_path / "search.jsonl"
    rejected = trial | {"schedule": "wrong", "rejected": MARKUP}
    journal.write_text(f"\ufeff{json.dumps(trial)}\r\n{json.dumps(rejected)}\r\n")

    output = tmp_path / "report.html"
    succeed("kvx-tune", "report", database("a.json", entry(**texts)), journal, "-o", output)
    page = Page(output)
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert (page.tags.count("h2"), page.tags.count("circle")) == (1, 2)
    gain = "1.20\N{MULTIPLICATION SIGN}"
    assert {MARKUP, "wrong", "32x8192", "50.0", "40.0", "80.0%", gain} <= set(page.texts)


@pytest.mark.parametrize("command", ["merge", "show", "report"])
def test_help_and_a_missing_input(command, tmp_path):
    assert "INPUT" in succeed("kvx-tune", command, "--help")
    output = () if command == "show" else ("-o", tmp_path / "out")
    assert "absent" in refusal("kvx-tune", command, tmp_path / "absent", *output)
    assert not list(tmp_path.iterdir())
