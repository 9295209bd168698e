import fcntl
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from commands import KV_HEADS, QUICKLY, ROOT, entries, run, succeed, wait_for

SMALL = ("--workload", "2x300", *QUICKLY)


def two_of(library):
    """Schedules whose code differs, which that of neighbours in the list may not."""
    first, *_, last = library.candidates()
    return "--schedule", last, "--schedule", first


def schedules(trials):
    return [trial["schedule"] for trial in trials]


def start(command, library, *flags, **options):
    words = (command, library.folder, "--device", library.device, *flags)
    return subprocess.Popen([str(word) for word in words], stdout=subprocess.DEVNULL, **options)


@pytest.mark.graphs
def test_the_fastest_is_stored_compiled_in_and_used(own_kivi):
    (untuned,) = own_kivi.json("kvx-bench", *SMALL)
    both = ("--schedule", own_kivi.candidates()[-1], "--schedule", untuned["schedule"])
    (search,) = own_kivi.json("kvx-tune", *SMALL, *both)
    assert all("step_us" in trial for trial in search["trials"]) and len(search["trials"]) == 2
    fastest = min(search["finals"], key=lambda trial: trial["step_us"])
    (default,) = (t for t in search["finals"] if t["schedule"] == untuned["schedule"])

    (entry,) = entries(own_kivi.folder / "tuning.json")
    assert (entry["batch"], entry["context"], entry["kv_heads"]) == (2, 300, KV_HEADS)
    assert (entry["name"], entry["schedule"]) == ("kivi", fastest["schedule"])
    assert entry["step_us"] == pytest.approx(fastest["step_us"], abs=1e-3)
    assert entry["default_us"] == pytest.approx(default["step_us"], abs=1e-3)
    assert entry["share"] > 0
    schema = json.loads((ROOT / "docs/tuning.schema.json").read_text())
    assert list(entry) == list(schema["$defs"]["entry"]["properties"])

    tuned, other = own_kivi.json("kvx-bench", "--workload", "2x300,1x50", *QUICKLY)
    assert (tuned["schedule"], tuned["tuning"]) == (fastest["schedule"], "exact")
    assert other["tuning"] == "nearest"


@pytest.mark.graphs
def test_a_default_workload_that_does_not_fit_is_skipped(own_kivi):
    if own_kivi.device.startswith("vulkan"):
        pytest.skip("lavapipe is a CPU, which has one small default workload")
    before = own_kivi.contents()
    (search,) = own_kivi.json("kvx-tune", "--shard", "15/16", "--rotate-mb", 1_000_000)
    assert (search["batch"], search["context"]) == (64, 131072)
    assert "needs about" in search["skipped"] and own_kivi.contents() == before


@pytest.mark.full
def test_repeated_and_oversized_workloads_into_a_database_alone(own_kivi, tmp_path):
    before, shared = own_kivi.contents(), tmp_path / "team.json"
    flags = ("--workload", "1x50,65536x16777216,1x50", "--skip-oversized", *QUICKLY)
    flags += ("--schedule", own_kivi.candidates()[0], "--no-emit", "--db", shared)
    small, huge = own_kivi.json("kvx-tune", *flags)
    assert small["skipped"] is None and "needs about" in huge["skipped"]
    assert [entry["context"] for entry in entries(shared)] == [50]
    assert own_kivi.contents() == before


@pytest.mark.full
def test_only_the_path_that_the_device_takes_is_tuned(generate, lone_tuner, tmp_path):
    library = generate("--preset", "kivi", target="vulkan").copy(tmp_path / "library")
    log, generator = tmp_path / "calls", lone_tuner.with_name("kvx-gen")
    generator.write_text(f'#!/bin/sh\necho "$3" >> "{log}"\nexec kvx-gen "$@"\n')
    generator.chmod(0o755)

    def targets():
        return json.loads((library.folder / "manifest.json").read_text())["targets"]

    before = targets()
    only = ("--schedule", "append:warps=1,blocks=8")
    library.json(lone_tuner, "--kernel", "append", "--workload", "1x40", *QUICKLY, *only)
    (entry,) = entries(library.folder / "tuning.json")
    *searched, emitted = log.read_text().split()
    assert set(searched) == {entry["target"]} and len(before) > 1
    assert emitted.split(",") == targets() == before
    (row,) = library.json("kvx-bench", "--append", "--workload", "1x40", "--rotate-mb", 0)
    assert (row["tuning"], row["target"]) == ("exact", entry["target"]) and row["target_reason"]


@pytest.mark.full
def test_a_library_still_fits_the_devices_that_it_was_compiled_for(generate, tmp_path):
    small = tmp_path / "small.json"
    small.write_text('{"version": 1, "name": "small", "maxComputeSharedMemorySize": 16384}')
    library = generate("--preset", "f16", "--for-device", small).copy(tmp_path / "library")
    small.unlink()
    library.json("kvx-tune", *SMALL, "--schedule", library.compiled_schedules()[0])
    files = json.loads((library.folder / "manifest.json").read_text())["devices"]
    devices = [json.loads((library.folder / file).read_text()) for file in files]
    limits = {device["name"]: device["maxComputeSharedMemorySize"] for device in devices}
    assert len(limits) == 2 and limits["small"] == 16384


@pytest.mark.full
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


@pytest.mark.full
def test_exhaustive_tries_all_and_a_search_starts_from_the_nearest_entry(generate, tmp_path):
    # With one query for each KV head there are the fewest schedules to compile.
    own_kivi = generate("--preset", "kivi", "--q-heads", KV_HEADS).copy(tmp_path / "library")
    everything = own_kivi.candidates()
    (exhaustive,) = own_kivi.json("kvx-tune", *SMALL, "--exhaustive")
    assert sorted(schedules(exhaustive["trials"])) == sorted(everything)

    own_kivi.json("kvx-tune", *SMALL, "--schedule", everything[-1])
    (near,) = own_kivi.json("kvx-tune", "--workload", "2x500", *QUICKLY, "--budget", 10_000)
    tried = schedules(near["trials"])
    assert tried[:2] == [everything[-1], everything[0]] and len(set(tried)) == len(tried)


@pytest.mark.full
def test_the_check_knows_windows_soft_caps_sinks_and_bf16(generate, tmp_path):
    flags = ("--dtype", "bf16", "--sliding-window", 200, "--softcap", 2, "--sinks")
    library = generate("--preset", "kivi", *flags).copy(tmp_path / "library")
    first = library.candidates()[0]
    (search,) = library.json("kvx-tune", *SMALL, "--tokens", 2, "--schedule", first)
    assert search["schedule"] == first


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("half", "256 of 512 outputs are unwritten"),
        ("crash", "crashed: Segmentation fault"),
        ("hang", "hung"),
        ("spill", "spills"),
        ("compile", "no code"),
    ],
)
@pytest.mark.full
def test_a_bad_candidate_costs_only_itself(own_kivi, faulty_tuner, tmp_path, fault, reason):
    patience = ("--timeout", 15) if fault == "hang" else ()
    (search,) = own_kivi.json(faulty_tuner(fault), *SMALL, *two_of(own_kivi), *patience)
    bad, good = search["trials"]
    assert reason in bad["rejected"] and "step_us" not in bad
    assert schedules(entries(own_kivi.folder / "tuning.json")) == [good["schedule"]]

    succeed("kvx-tune", "report", own_kivi.folder, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    (row,) = (line for line in page.splitlines() if line.startswith("<tr>") and reason in line)
    assert bad["schedule"] in row and "<b>" not in row


@pytest.mark.parametrize(
    ("flags", "right", "wrong", "reason"),
    [
        ((), "math.roundeven", "math.floor", "after its flush"),
        (
            ("--policy", "h2o"),
            "at every_step",
            "at every_step every 2",
            "attention that it reports",
        ),
    ],
)
@pytest.mark.full
def test_a_step_that_attends_right_and_leaves_a_wrong_cache_is_rejected(
    generate, faulty_tuner, monkeypatch, tmp_path, flags, right, wrong, reason
):
    library = generate("--preset", "kivi", *flags).copy(tmp_path / "library")
    only = ("--schedule", library.candidates()[0])
    spec, other = tmp_path / "other.mlir", tmp_path / "other"
    spec.write_text((library.folder / "spec.mlir").read_text().replace(right, wrong))
    succeed("kvx-gen", spec, "--target", library.target, *only, "-o", other)
    monkeypatch.setenv("OTHER_LIBRARY", str(next(other.glob("*.so"))))
    assert reason in library.refusal(faulty_tuner("swap-step"), *SMALL, *only)


@pytest.mark.parametrize("held", [fcntl.LOCK_SH, fcntl.LOCK_EX], ids=["filling", "timing"])
@pytest.mark.full
def test_a_tuner_only_compiles_while_another_has_the_device_and_ctrl_c_cleans_up(
    own_kivi, tmp_path, held
):
    lock, scratch = tmp_path / "device.lock", tmp_path / "scratch"
    scratch.mkdir()
    before = own_kivi.contents()
    flags = (*SMALL, "--schedule", own_kivi.candidates()[0], "--lock", lock)

    def somebody_waits():
        locks = Path("/proc/locks").read_text().splitlines()
        return any("->" in line and f":{lock.stat().st_ino} " in line for line in locks)

    with lock.open("w") as other_tuner:
        fcntl.flock(other_tuner, held)
        with start(
            "kvx-tune",
            own_kivi,
            *flags,
            env=os.environ | {"TMPDIR": str(scratch)},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as tuner:
            wait_for(lambda: somebody_waits() or tuner.poll() is not None)
            compiled = list(scratch.glob("*/*/manifest.json"))
            os.killpg(tuner.pid, signal.SIGINT)
    assert tuner.returncode == -signal.SIGINT
    assert compiled and not list(scratch.iterdir())
    assert own_kivi.journal.read_text() == "" and own_kivi.contents() == before


def test_nothing_changes_if_every_candidate_is_wrong(own_kivi, faulty_tuner, tmp_path):
    before = own_kivi.contents()
    flags = (*SMALL, *two_of(own_kivi), "--db", tmp_path / "team.json")
    assert "is off by" in own_kivi.refusal(faulty_tuner("skewed"), *flags)
    assert own_kivi.contents() == before
    assert not list(tmp_path.glob("team.json*"))


@pytest.mark.full
def test_results_outlast_a_library_that_cannot_be_written(own_kivi, faulty_tuner, tmp_path):
    before, shared = own_kivi.contents(), tmp_path / "team.json"
    flags = (*SMALL, *two_of(own_kivi))
    assert "disk is full" in own_kivi.refusal(faulty_tuner("emit"), *flags, "--db", shared)
    assert own_kivi.contents() == before
    (search,) = own_kivi.json("kvx-tune", *flags)
    assert search["resumed"] == len(search["trials"] + search["finals"])
    assert entries(own_kivi.folder / "tuning.json") == entries(shared)
    (again,) = own_kivi.json("kvx-tune", *flags)
    assert again["resumed"] == 0


@pytest.mark.full
def test_a_killed_run_resumes_unless_its_kernels_changed(own_kivi, tmp_path):
    flags = ("--workload", "2x300,1x100", *QUICKLY, *two_of(own_kivi))
    before = own_kivi.contents()

    def journalled():
        return own_kivi.journal.read_text().split("\n")[:-1] if own_kivi.journal.exists() else []

    with start("kvx-tune", own_kivi, *flags, env=os.environ | {"TMPDIR": str(tmp_path)}) as tuner:
        wait_for(lambda: len(journalled()) >= 2)
        tuner.kill()
    assert own_kivi.contents() == before
    kept, changed = (json.loads(line) for line in journalled()[:2])
    lines = [json.dumps(kept), json.dumps(changed | {"content": "older"}), '{"version":1,"ev']
    own_kivi.journal.write_text("\n".join(lines))

    first, second = own_kivi.json("kvx-tune", *flags)
    assert (first["resumed"], second["resumed"]) == (1, 0)
    assert first["trials"][0]["step_us"] == kept["step_us"]
    assert len(entries(own_kivi.folder / "tuning.json")) == 2

    own_kivi.journal.write_text(lines[0])
    assert own_kivi.json("kvx-tune", *flags, "--fresh")[0]["resumed"] == 0


@pytest.mark.full
def test_a_resumed_run_spends_its_budget_on_new_schedules_first(own_kivi):
    default, loser, new = own_kivi.candidates()[:3]
    flags = (*SMALL, "--schedule", default, "--schedule", loser)
    own_kivi.json("kvx-tune", *flags)
    first, second = (json.loads(line) for line in own_kivi.journal.read_text().splitlines()[:2])
    lines = (first, second | {"step_us": 2 * first["step_us"]})
    own_kivi.journal.write_text("\n".join(json.dumps(line) for line in lines))

    (search,) = own_kivi.json("kvx-tune", *flags, "--schedule", new, "--budget", 10_000)
    assert schedules(search["trials"]) == [default, new, loser] and search["resumed"] == 2


def test_a_spec_that_was_edited_since_the_library_is_refused(own_kivi):
    spec = own_kivi.folder / "spec.mlir"
    spec.write_text(spec.read_text().replace("@min_max bits 2", "@min_max bits 4"))
    before = own_kivi.contents()
    assert "spec.mlir does not describe" in own_kivi.refusal("kvx-tune", *SMALL)
    assert own_kivi.contents() == before


@pytest.mark.full
def test_eight_shards_share_a_library_and_a_database_and_one_is_killed(own_kivi, tmp_path):
    shared, contexts = tmp_path / "team.json", range(20, 36)
    flags = ("--workload", ",".join(f"1x{context}" for context in contexts), *QUICKLY)
    flags += ("--schedule", own_kivi.candidates()[0], "--db", shared)
    scratch = os.environ | {"TMPDIR": str(tmp_path)}
    victim, *others = (
        start("kvx-tune", own_kivi, *flags, "--shard", f"{index}/8", env=scratch)
        for index in range(8)
    )

    def tuned(path):
        return {entry["context"] for entry in entries(path)} if path.exists() else set()

    wait_for(lambda: contexts[0] in tuned(shared) or victim.poll() is not None)
    victim.kill()
    victim.wait()
    assert [tuner.wait() for tuner in others] == [0] * 7
    assert tuned(shared) >= set(contexts) - {contexts[8]}
    assert tuned(own_kivi.folder / "tuning.json") >= set(contexts) - set(contexts[::8])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((("--shard", text), "--shard") for text in ("1", "2/2", "0/0", "a/b", "0/2x", "-1/2")),
        (("--workload", "65536x16777216"), "needs about"),
        (("--device", "vulkan:99"), "vulkan:99"),
        (("--no-emit",), "--db"),
        (("--lock", "absent/lock"), "absent/lock"),
        *(((flag, text), flag) for flag in ("--timeout", "--budget") for text in (0, "nan")),
    ],
)
def test_a_bad_flag_is_named(own_kivi, flags, cause):
    done = run("kvx-tune", own_kivi.folder, *flags)
    assert done.returncode in (1, 2) and cause in done.stderr.splitlines()[-1]


def test_a_journal_of_a_later_version_is_left_alone(own_kivi):
    own_kivi.journal.write_text('{"version": 2}\n')
    assert "tuning.jsonl: line 1" in own_kivi.refusal("kvx-tune", *SMALL)
    assert own_kivi.journal.read_text() == '{"version": 2}\n'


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
