"""The library's folder: what it holds, and how it is replaced."""

import os
import resource
import signal
import subprocess

import pytest
from kvx_gen import KIVI, SMALL, command, contents, manifest, refusal, run, succeed, write

VULKAN = ("--target", "vulkan-portable")
OTHER = ("--preset", "q8_0", *SMALL, *VULKAN)


def test_the_manifest_lists_every_file(pristine):
    described, files = manifest(pristine), set(contents(pristine))
    assert (described["version"], described["library"]) == (1, "libkvx_kivi.so")
    assert files == {"manifest.json", *described["files"]}
    assert {"libkvx_kivi.so", "spec.mlir", *(k["source"] for k in described["kernels"])} < files
    assert {k["role"] for k in described["kernels"]} == {"step", "append", "read", "copy", "scan"}


def test_the_resolved_spec_gives_the_same_bytes_from_another_place(tmp_path):
    first, second = tmp_path / "first", tmp_path / "elsewhere" / "second"
    targets = (
        "--target",
        "sm_90,vulkan-portable",
        "--schedule",
        "warps=4,stages=2,queries=4,blocks=2",
    )
    succeed("--preset", "q4_0", *SMALL, *targets, "-o", first)
    succeed("spec.mlir", *targets, "-o", second, cwd=first)
    assert contents(first) == contents(second)


@pytest.mark.parametrize("inside", [False, True])
def test_a_new_library_replaces_the_old_and_keeps_the_users_files(library, inside):
    (library / "notes").mkdir()
    mine = {"notes/a.txt", "sources/mine.cu", "README"}
    for name in mine:
        write(library / name, name)
    succeed(*OTHER, "-o", "." if inside else library, cwd=library if inside else None)
    after = contents(library)
    assert set(after) == {"manifest.json", *manifest(library)["files"], *mine}
    assert "libkvx_q8_0.so" in after
    assert "libkvx_kivi.so" not in after
    assert all(after[name] == name.encode() for name in mine)
    assert list(library.parent.iterdir()) == [library]


def test_a_reader_sees_the_old_folder_or_the_new_one(library, pristine, tmp_path):
    succeed(*OTHER, "-o", tmp_path / "new")
    whole = [{path.name for path in folder.iterdir()} for folder in (pristine, tmp_path / "new")]
    with (library / "libkvx_kivi.so").open("rb") as opened:
        with subprocess.Popen(command("kvx-gen", *OTHER, "-o", library)) as writer:
            while writer.poll() is None:
                before = library.stat().st_ino
                names = {path.name for path in library.iterdir()}
                assert names in whole or library.stat().st_ino != before
                os.sched_yield()
        assert opened.read() == (pristine / "libkvx_kivi.so").read_bytes()
    assert contents(library) == contents(tmp_path / "new")


def test_writers_at_once_leave_one_whole_library(tmp_path):
    folder = tmp_path / "library"
    flags = [(*KIVI, *VULKAN), OTHER] * 2
    writers = [subprocess.Popen(command("kvx-gen", *each, "-o", folder)) for each in flags]
    assert [writer.wait() for writer in writers] == [0] * len(writers)
    assert set(contents(folder)) == {"manifest.json", *manifest(folder)["files"]}
    assert list(tmp_path.iterdir()) == [folder]


def test_a_write_that_fails_leaves_the_old_library(library, pristine):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    assert "cannot write" in refusal(*OTHER, "-o", library, preexec_fn=limit_file_size)
    assert contents(library) == contents(pristine)
    assert list(library.parent.iterdir()) == [library]


def test_a_folder_or_file_that_kvx_gen_did_not_write_is_left_alone(tmp_path):
    thesis = write(tmp_path / "thesis.tex", "years of work")
    assert "is not empty" in refusal(*OTHER, "-o", tmp_path)
    assert "is not a folder" in refusal(*OTHER, "-o", thesis)
    assert contents(tmp_path) == {"thesis.tex": b"years of work"}


def test_a_damaged_tuning_file_in_the_folder_is_reported_and_kept(library):
    write(library / "tuning.json", '{"version": 1, "entr')
    done = run(*OTHER, "-o", library)
    assert done.returncode == 0
    assert "warning" in done.stderr
    assert "tuning.json" in done.stderr
    assert (library / "tuning.json").read_text() == '{"version": 1, "entr'
