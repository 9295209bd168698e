"""Every command reads its numbers and switches strictly, and helps with a flag that it lacks."""

import importlib
import re
import sys

import pytest
from commands import GEOMETRY, ROOT, refusal, run, succeed

PLAN = ("--preset", "kivi", *GEOMETRY, "--plan", "1x128")
# Each command, what it requires, and how many numeric flags it has at least. Flags are read before
# any file is, so these files need not exist.
COMMANDS = [
    ("kvx-gen", PLAN, 24),
    ("kvx-run", ("library", "--input", "trace"), 3),
    ("kvx-bench", ("library",), 6),
    ("kvx-tune", ("library",), 9),
    ("kvx-eviction-memory", ("library", "--steady", 256), 6),
]
NUMERIC = r"U?INT|FLOAT|SIZE|BATCHxCONTEXT|I/N"


def flags_of(command):
    """The first name of each flag, and the type that --help gives it; a switch has none."""
    listed = re.findall(
        r"^ +(?:-\w, +)?(--[\w-]+)(?:, --[\w-]+)*(?: (\S+))?", succeed(command, "-h"), re.M
    )
    return dict(listed)


@pytest.mark.parametrize(
    ("command", "required", "least"), COMMANDS, ids=lambda value: str(value)[:20]
)
def test_every_numeric_flag_refuses_what_is_not_plainly_a_number(command, required, least):
    numeric = [flag for flag, kind in flags_of(command).items() if re.match(NUMERIC, kind)]
    assert len(numeric) >= least
    for flag in numeric:
        words = required[:1] if flag == "--prompt" else required  # which excludes --steady
        assert f"{flag}: '0,125' has a comma" in refusal(command, *words, flag, "0,125")
        for text in ("0x10", "1 000", "nan", "true", "12abc"):
            assert f"{flag}: '" in refusal(command, *words, flag, text), text
        assert flag in refusal(command, *words, flag, "")


@pytest.mark.parametrize(
    ("command", "switch"),
    [("kvx-gen", name) for name in ("--sinks", "--mean", "--simulate", "--json")]
    + [("kvx-bench", "--ragged"), ("kvx-tune", "--exhaustive"), ("kvx-run", "--json")],
)
def test_a_switch_takes_no_number(command, switch):
    (required,) = (words for name, words, _ in COMMANDS if name == command)
    for words in ([f"{switch}=4"], [f"{switch}=1"], [switch, 4]):
        assert f"{switch}: is a switch" in refusal(command, *required, *words)


def test_a_switch_takes_true_and_false():
    spec = ("kvx-gen", "--preset", "kivi", *GEOMETRY, "--emit", "spec")
    assert " sinks" in succeed(*spec, "--sinks=True")
    assert " sinks" not in succeed(*spec, "--sinks=false")
    assert "--pin-first" in refusal(*spec, "--sinks=4")
    assert "write --sinks=false" in refusal(*spec, "--sinks", "false")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (("kvx-gen", *PLAN, "--nbits", 2), "no flag --nbits; did you mean --bits?"),
        (("kvx-gen", *PLAN, "--num_kv_heads=2"), "did you mean --kv-heads?"),
        (("kvx-gen", *PLAN, "--residual", 64), "did you mean --residual-length?"),
        (("kvx-gen", "--preste", "kivi"), "did you mean --preset?"),
        (("kvx-gen", *PLAN, "--frobnicate"), "no flag --frobnicate; --help lists the flags"),
        (("kvx-run", "library", "--inptu", "trace"), "did you mean --input?"),
        (("kvx-bench", "library", "--workloads", "1x8"), "did you mean --workload?"),
        (("kvx-tune", "merge", "a.json", "--out", "b.json"), "did you mean --output?"),
    ],
)
def test_an_unknown_flag_gets_the_nearest(words, advice):
    assert advice in refusal(*words)


def test_a_workload_may_count_in_k_but_has_no_comma(kivi):
    rows = kivi.json(
        "kvx-bench", "--workload", "1x1k,2x8", "--workload=1x9", "--host", "--steps", 1
    )
    assert [(row["batch"], row["context"]) for row in rows] == [(1, 1024), (2, 8), (1, 9)]
    assert "'1x32,768' has a comma" in kivi.refusal("kvx-bench", "--workload", "1x32,768")


def test_kvx_opt_quotes_a_number_with_a_comma():
    done = run("kvx-opt", "--mlir-elide-elementsattrs-if-larger=1,5", "absent.mlir")
    assert done.returncode == 1 and "'1,5' value invalid" in done.stderr


def test_the_scripts_read_numbers_in_the_same_way(monkeypatch):
    for script in (ROOT / "benchmarks").glob("*.py"):
        assert "argparse.ArgumentParser(" not in script.read_text(), "use script_flags.Parser"
    for flag in ("--seconds", "--jobs"):
        done = run(sys.executable, "-B", ROOT / "benchmarks/shipped_tuning.py", flag, "1,5")
        assert done.returncode == 2 and f"{flag}: '1,5' has a comma" in done.stderr
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    workloads = importlib.import_module("script_flags").workloads
    assert workloads("1x128k,2x300") == [(1, 131072), (2, 300)]
