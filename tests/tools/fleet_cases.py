"""autotune/fleet.py on a local Ray with two workers. Needs ray-environment.yml."""

import json
import os
import shlex
import shutil
import sys

import jsonschema
import pytest
from commands import GEOMETRY, QUICKLY, ROOT, entries, run

# Stands in for kvx-tune. The first to tune kills the Ray worker that started it.
KILLER = """#!/bin/sh
if [ "$1" != merge ] && mkdir "$MARK" 2> /dev/null; then
  kill -9 $PPID
  exit 1
fi
exec "$REAL_TUNER" "$@"
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    (folder / "kvx-tune").write_text(KILLER)
    (folder / "kvx-tune").chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REAL_TUNER", shutil.which("kvx-tune"))
        patch.setenv("MARK", str(folder / "killed"))
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        patch.setenv("TMPDIR", str(folder))
        patch.setenv("RAY_TMPDIR", "/tmp")  # its sockets need a short path
        # The cluster stays on this machine. Ray's API server, which the fleet does not need, asks
        # cloud providers' metadata services where it runs, even with usage statistics off.
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback, on Linux too
        import ray  # reads those variables

        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        context = ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=100 << 20,
        )
        yield context.address_info["gcs_address"], folder / "killed"
        ray.shutdown()


def fleet(address, database, *flags):
    script = ROOT / "autotune/fleet.py"
    return run(sys.executable, script, "--address", address, "--db", database, *flags)


def spec(preset):
    return "--spec=" + shlex.join(map(str, ("--preset", preset, *GEOMETRY)))


def test_a_killed_worker_and_a_failed_job_lose_no_result(cluster, tmp_path):
    address, killed = cluster
    flags = (spec("kivi"), spec("q8_0"), "--workload", "1x100,2x200,65536x16777216")
    flags += ("--target", "vulkan-portable", "--tune-flags=" + shlex.join(map(str, QUICKLY)))
    done = fleet(address, tmp_path / "team.json", *flags, "--gpus", 0)
    assert killed.exists()
    assert done.returncode == 1, done.stderr
    assert (done.stdout.count(": tuned"), done.stdout.count("needs about")) == (4, 2)
    assert {(entry["name"], entry["context"]) for entry in entries(tmp_path / "team.json")} == {
        (name, context) for name in ("kivi", "q8_0") for context in (100, 200)
    }
    jsonschema.validate(
        json.loads((tmp_path / "team.json").read_text()),
        json.loads((ROOT / "docs/tuning.schema.json").read_text()),
    )


def test_a_default_workload_that_does_not_fit_is_skipped(cluster, tmp_path):
    address, database = cluster[0], tmp_path / "team.json"
    program = "import fleet; assert '16x8192' in fleet.default_workloads()\n"
    program += "fleet.default_workloads = lambda: ['1x100', '65536x16777216']; exit(fleet.main())"
    flags = ("--address", address, "--db", database, "--gpus", 0, "--target", "vulkan-portable")
    done = run(sys.executable, "-Bc", program, spec("kivi"), *flags, cwd=ROOT / "autotune")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1x100: tuned" in done.stdout and "16777216: skipped: it needs about" in done.stdout
    assert [entry["context"] for entry in entries(database)] == [100]


def test_what_cannot_work_is_named_before_any_job(cluster, tmp_path):
    address, database = cluster[0], tmp_path / "team.json"
    assert "--gpus" in fleet(address, database, spec("kivi")).stderr
    assert "kiwi" in fleet(address, database, spec("kiwi")).stderr
    database.write_text("{")
    assert str(database) in fleet(address, database, spec("kivi"), "--gpus", 0).stderr
    assert database.read_text() == "{"
