import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from commands import KV_HEADS, QUICKLY, run

SMALL = ("--workload", "2x300", *QUICKLY)


def two_of(library):
    """Schedules whose code differs, which that of neighbours in the list may not."""
    first, *_, last = library.candidates()
    return "--schedule", first, "--schedule", last


def entries(path):
    database = json.loads(path.read_text())
    assert database["version"] == 1
    return database["entries"]


@pytest.fixture
def lone_tuner(tmp_path):
    """A copy of kvx-tune with no kvx-gen beside it."""
    (tmp_path / "bin").mkdir()
    return Path(shutil.copy(shutil.which("kvx-tune"), tmp_path / "bin"))


@pytest.fixture
def faulty_tuner(lone_tuner, monkeypatch):
    def with_fault(fault):
        command = shlex.join([sys.executable, str(Path(__file__).with_name("faulty_gen.py"))])
        generator = lone_tuner.with_name("kvx-gen")
        generator.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        generator.chmod(0o755)
        monkeypatch.setenv("FAULT", fault)
        return lone_tuner

    return with_fault


@pytest.mark.graphs
def test_the_fastest_is_stored_compiled_in_and_used(own_kivi):
    (search,) = own_kivi.json("kvx-tune", *SMALL, *two_of(own_kivi))
    assert [list(trial) for trial in search["trials"]] == [["schedule", "step_us"]] * 2
    fastest = min(search["trials"], key=lambda trial: trial["step_us"])

    (entry,) = entries(own_kivi.folder / "tuning.json")
    assert (entry["batch"], entry["context"], entry["kv_heads"]) == (2, 300, KV_HEADS)
    assert (entry["schedule"], entry["step_us"]) == (fastest["schedule"], fastest["step_us"])
    assert entry["share"] > 0

    tuned, other = own_kivi.json("kvx-bench", "--workload", "2x300,1x50", *QUICKLY)
    assert (tuned["schedule"], tuned["tuning"]) == (fastest["schedule"], "exact")
    assert other["tuning"] == "nearest"


def test_later_runs_add_to_the_databases(own_kivi, tmp_path):
    shared = tmp_path / "team.json"
    last = own_kivi.candidates()[-1]
    flags = ("--schedule", last, *QUICKLY)
    own_kivi.json("kvx-tune", "--workload", "1x200", *flags)
    own_kivi.json("kvx-tune", "--workload", "1x200", "--tokens", 3, "--db", shared, *flags)
    own_kivi.json("kvx-tune", "--workload", "3x140", "--db", shared, *flags)

    def workloads(path):
        return {(entry["batch"], entry["tokens"]) for entry in entries(path)}

    assert workloads(shared) == {(1, 3), (3, 1)}
    assert workloads(own_kivi.folder / "tuning.json") == {(1, 1), (1, 3), (3, 1)}
    assert last in own_kivi.compiled_schedules()


def test_rounds_under_a_budget_try_each_schedule_once(own_kivi):
    wanted = own_kivi.candidates()[:3]
    flags = [f"--schedule={schedule}" for schedule in wanted]
    (search,) = own_kivi.json("kvx-tune", *SMALL, *flags, "--budget", 10_000)
    assert [trial["schedule"] for trial in search["trials"]] == wanted


def test_the_check_knows_windows_soft_caps_sinks_and_bf16(generate, tmp_path):
    flags = ("--dtype", "bf16", "--sliding-window", 200, "--softcap", 2, "--sinks")
    library = generate("--preset", "kivi", *flags)
    library = library._replace(folder=shutil.copytree(library.folder, tmp_path / "library"))
    first = library.candidates()[0]
    (search,) = library.json("kvx-tune", *SMALL, "--tokens", 2, "--schedule", first)
    assert search["schedule"] == first


@pytest.mark.parametrize(("fault", "reason"), [("silent", "unwritten"), ("spill", "spills")])
def test_a_bad_candidate_is_rejected(own_kivi, faulty_tuner, fault, reason):
    (search,) = own_kivi.json(faulty_tuner(fault), *SMALL, *two_of(own_kivi))
    bad, good = search["trials"]
    assert reason in bad["rejected"] and "step_us" not in bad
    assert [entry["schedule"] for entry in entries(own_kivi.folder / "tuning.json")] == [
        good["schedule"]
    ]


@pytest.mark.parametrize(("fault", "cause"), [("skewed", "is off by"), ("emit", "disk is full")])
def test_a_failure_changes_nothing(own_kivi, faulty_tuner, tmp_path, fault, cause):
    before = own_kivi.contents()
    flags = (*SMALL, *two_of(own_kivi), "--db", tmp_path / "team.json")
    assert cause in own_kivi.refusal(faulty_tuner(fault), *flags)
    assert own_kivi.contents() == before
    assert not list(tmp_path.glob("team.json*"))


def test_a_budget_too_short_for_one_schedule_changes_nothing(own_kivi):
    before = own_kivi.contents()
    assert "--budget" in own_kivi.refusal("kvx-tune", *SMALL, "--budget", 0.001)
    assert own_kivi.contents() == before


@pytest.mark.parametrize("contents", ['{"version": 1, "entr', '{"version": 99, "entries": []}'])
def test_a_database_that_cannot_be_read_is_left_alone(own_kivi, tmp_path, contents):
    shared = tmp_path / "team.json"
    shared.write_text(contents)
    assert str(shared) in own_kivi.refusal("kvx-tune", *SMALL, "--db", shared)
    assert shared.read_text() == contents


def test_a_damaged_database_in_the_library_stops_a_run_with_another(own_kivi, tmp_path):
    (own_kivi.folder / "tuning.json").write_text("{")
    before = own_kivi.contents()
    done = run("kvx-tune", own_kivi.folder, *SMALL, "--db", tmp_path / "team.json")
    assert done.returncode == 1 and "tuning.json" in done.stderr.splitlines()[-1]
    assert own_kivi.contents() == before


def test_what_is_missing_is_named(own_kivi, lone_tuner, tmp_path):
    nowhere = tmp_path / "absent" / "team.json"
    assert str(nowhere) in own_kivi.refusal("kvx-tune", *SMALL, "--db", nowhere)
    assert "kvx-gen" in own_kivi.refusal(lone_tuner, *SMALL, env=os.environ | {"PATH": ""})
    assert "--schedule" in own_kivi.refusal("kvx-tune", *SMALL, "--schedule", "fastest")
    (own_kivi.folder / "spec.mlir").unlink()
    assert "spec.mlir" in own_kivi.refusal("kvx-tune", *SMALL)
