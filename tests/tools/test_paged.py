"""The commands and the example, on a library for an engine's pool."""

import re

import pytest
from commands import QUICKLY, entries, refusal, succeed

SPEC = ("--preset", "kivi", "--residual", "block")
SMALL = ("--workload", "2x300", *QUICKLY)


@pytest.fixture(scope="module")
def paged(generate):
    return generate(*SPEC, "--paged")


@pytest.mark.graphs
@pytest.mark.parametrize("flags", [(), ("--tokens", 4), ("--ragged",)], ids=str)
def test_a_step_is_timed(paged, flags):
    (row,) = paged.json("kvx-bench", *SMALL, *flags)
    assert row["step_us"] > 0 and row["read_only_us"] > 0 and row["bytes"] > 0
    assert row["schedule"] in paged.compiled_schedules()


@pytest.mark.graphs
def test_the_fastest_schedule_is_compiled_in_and_used(paged, tmp_path):
    library = paged.copy(tmp_path / "library")
    first, *_, last = library.candidates()
    (search,) = library.json("kvx-tune", *SMALL, "--schedule", first, "--schedule", last)
    assert all("step_us" in trial for trial in search["trials"])
    (entry,) = entries(library.folder / "tuning.json")
    (row,) = library.json("kvx-bench", *SMALL)
    assert (row["schedule"], row["tuning"]) == (entry["schedule"], "exact")


def test_what_needs_kvxs_own_cache_says_so(paged):
    for flag in ("--host", "--append"):
        assert "paged" in paged.refusal("kvx-bench", "--workload", "1x100", flag)
    assert "paged" in refusal("kvx-example-decode", paged.folder)


def test_the_example_shares_a_block(paged, generate):
    text = succeed("kvx-example-paged", paged.folder)
    outputs = [float(value) for value in re.findall(r"out\[0\] = (\S+)", text)]
    assert len(set(outputs)) == len(outputs) == 4
    assert all(abs(value) < 1 for value in outputs)
    assert "--paged" in refusal("kvx-example-paged", generate("--preset", "kivi").folder)
