"""A library of an earlier ABI is refused with the upgrade step, and that step loses nothing."""

import json
import shutil
import subprocess
import sys

import pytest
from samples import RELEASES, build_library, build_program, expect_recorded, run

OLD = RELEASES[0]


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return build_library(OLD, tmp_path_factory.mktemp("old") / "library")


@pytest.fixture
def library(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "my library")


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build_program(OLD, OLD / "include", tmp_path_factory.mktemp("program"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def edit_manifest(folder, **changes):
    (folder / "manifest.json").write_text(json.dumps(manifest(folder) | changes))


def refusal(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode > 0
    return done.stderr


def test_the_step_that_the_refusal_gives_brings_the_recorded_results(library, program):
    step = f"kvx-gen --upgrade '{library}'"
    assert step in refusal(program, library)
    run(step, shell=True)
    expect_recorded(run(program, library), OLD)
    expect_recorded(run(sys.executable, OLD / "program.py", library), OLD)


def test_an_upgrade_keeps_what_the_folder_held(library):
    with (library / "spec.mlir").open("a") as spec:
        spec.write("// A remark of the owner's.\n")
    (library / "tuning.jsonl").write_text('{"version": 1}\n')
    (library / "notes.txt").write_text("mine")
    before, described = contents(library), manifest(library)
    run("kvx-gen", "--upgrade", library)

    after = contents(library)
    for name in "spec.mlir", "tuning.json", "tuning.jsonl", "notes.txt":
        assert after[name] == before[name], name
    for key in "name", "targets", "forced_schedules", "class_of_layer":
        assert manifest(library)[key] == described[key], key
    for new, old in zip(manifest(library)["classes"], described["classes"], strict=True):
        assert new.items() >= old.items()
    assert manifest(library)["abi_version"] > described["abi_version"]

    run("kvx-gen", "--upgrade", ".", cwd=library)
    assert contents(library) == after


def test_an_upgrade_keeps_the_devices_that_the_library_was_for(library):
    description = run("kvx-gen", "--describe-device", "vulkan:0")
    (library / "sources").mkdir()
    (library / "sources/device.0.json").write_text(description)
    edit_manifest(library, devices=["sources/device.0.json"])
    run("kvx-gen", "--upgrade", library)
    (kept,) = manifest(library)["devices"]
    assert json.loads((library / kept).read_text()) == json.loads(description)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "manifest.json").unlink(), "manifest.json"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "manifest.json"),
        (lambda folder: (folder / "spec.mlir").unlink(), "spec.mlir"),
        (lambda folder: edit_manifest(folder, generator="other"), "kvx-gen did not write it"),
        (lambda folder: edit_manifest(folder, version=2), "not of version 1"),
        (lambda folder: edit_manifest(folder, targets=[]), "no targets"),
        (lambda folder: edit_manifest(folder, targets=[1]), "not a list of strings"),
        (lambda folder: edit_manifest(folder, devices=["absent.json"]), "absent.json"),
    ],
)
def test_a_folder_that_cannot_be_upgraded_is_left_as_it_was(library, damage, cause):
    damage(library)
    before = contents(library)
    assert cause in refusal("kvx-gen", "--upgrade", library)
    assert contents(library) == before


def test_an_upgrade_takes_no_other_flag(library):
    assert "--bits" in refusal("kvx-gen", "--upgrade", library, "--bits", "4")


def test_python_leaves_a_folder_outside_its_store_to_its_owner(library, store):
    before = contents(library)
    assert "kvx-gen --upgrade" in refusal(sys.executable, OLD / "program.py", library)
    assert contents(library) == before


def test_python_upgrades_a_library_in_its_store(pristine, store):
    stored = shutil.copytree(pristine, store / ("0" * 32))
    expect_recorded(run(sys.executable, OLD / "program.py", stored), OLD)


def test_python_compiles_with_the_tuning_that_an_earlier_version_stored(pristine, store):
    stored = shutil.copytree(pristine, store / ("0" * 32))
    (stored / "tuning.jsonl").touch()
    before = contents(stored)
    expect_recorded(run(sys.executable, OLD / "program.py", OLD / "spec.mlir"), OLD)
    assert contents(stored) == before
