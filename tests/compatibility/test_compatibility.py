"""What each release's users have still works: their specs, databases and programs."""

import json
import lzma
import re
import subprocess
import sys

import pytest
from samples import (
    BOUND,
    CC,
    HEADERS,
    TARGET,
    build_library,
    build_program,
    expect_recorded,
    exported_symbols,
    run,
    words,
)


def test_an_old_spec_database_and_program_compile_again(release, tmp_path):
    """The database's entries must still be of the shapes that today's kernels have."""
    library = tmp_path / "library"
    run("kvx-gen", release / "spec.mlir", "--target", TARGET, "-o", library)
    expect_recorded(run(build_program(release, HEADERS, tmp_path), library), release, "untuned")
    assert "sample" in run("kvx-tune", "show", release / "tuning.json")
    entries = json.loads((release / "tuning.json").read_text())["entries"]
    assert all(entry["shape"] in (library / "manifest.json").read_text() for entry in entries)


def test_an_old_database_still_serves_every_preset(release, tmp_path):
    """A shape is a hash of a format's program, which a change to MLIR or to an enum could move."""
    database = tmp_path / "tuning.json"
    database.write_bytes(lzma.decompress((release / "presets.json.xz").read_bytes()))
    presets = {entry["name"] for entry in json.loads(database.read_text())["entries"]}
    assert len(presets) >= 15
    model = ["--q-heads", "32", "--kv-heads", "8", "--head-dim", "128", "--target", "sm_90"]
    for preset in presets:  # kvx-gen warns of a database with nothing for it.
        run("kvx-gen", "--preset", preset, *model, "--db", database, "--emit=ir", "--kernel=copy")


def test_an_old_python_program_compiles_an_old_spec(release, store):
    output = run(sys.executable, release / "program.py", release / "spec.mlir")
    expect_recorded(output, release, "untuned")


def test_an_old_library_loads_as_it_is(later_release, tmp_path):
    program = build_program(later_release, later_release / "include", tmp_path)
    expect_recorded(run(program, build_library(later_release, tmp_path / "library")), later_release)


def test_an_old_export_and_an_old_saved_cache_go_on_as_they_did(later_release):
    output = run(sys.executable, later_release / "stored.py", later_release)
    recorded = words((later_release / "stored.txt").read_text())
    assert words(output) == pytest.approx(recorded, abs=BOUND)


def test_an_old_journal_and_description_open(later_release, tmp_path):
    run("kvx-tune", "report", later_release / "tuning.jsonl", "-o", tmp_path / "report.html")
    (entry, *_) = json.loads((later_release / "tuning.json").read_text())["entries"]
    assert entry["schedule"] in (tmp_path / "report.html").read_text()
    assert TARGET in run("kvx-gen", "--devices", "--for-device", later_release / "description.json")


def test_every_symbol_is_still_exported(release):
    assert set((release / "symbols.txt").read_text().split()) <= set(exported_symbols())


def test_the_header_has_only_grown(release):
    """The compiler holds the old prototypes, constants and fields against today's."""
    old = "".join(path.read_text() for path in sorted(release.glob("include/kvx/*.h")))
    old = re.sub(r"//.*", "", old)
    checks = [f"#include <kvx/{path.name}>" for path in sorted(release.glob("include/kvx/*.h"))]
    prototypes = re.findall(r"^KVX_API[^;]*;", old, re.MULTILINE)
    assert len(prototypes) == len((release / "symbols.txt").read_text().split())
    checks += prototypes
    checks += re.findall(r"^#define KVX_(?!VERSION_)\w+ .+", old, re.MULTILINE)
    holds = [f"{name} == {value}" for name, value in re.findall(r"(KVX_\w+) = (\d+)", old)]
    for name, body in re.findall(r"^typedef struct (kvx_\w+) \{([^}]*)\}", old, re.MULTILINE):
        checks.append(f"typedef struct {{{body}}} old_{name};")
        fields = re.sub(r"\(\*(\w+)\)\([^)]*\)", r" \1", body)
        for field in set(re.findall(r"(\w+)(?:\[\w*\])?[,;]", fields)) - {"reserved"}:
            types = ", ".join(
                f"__typeof__((({each}*)0)->{field})" for each in (name, f"old_{name}")
            )
            holds.append(f"__builtin_types_compatible_p({types})")
            holds.append(f"offsetof({name}, {field}) == offsetof(old_{name}, {field})")
        holds.append(f"sizeof({name}) >= sizeof(old_{name})")
    checks += [f'_Static_assert({condition}, "");' for condition in holds]
    run(*CC, f"-I{HEADERS}", "-fsyntax-only", "-xc", "-", input="\n".join(checks))


@pytest.mark.parametrize("header", sorted(HEADERS.glob("kvx/kvx*.h")), ids=lambda path: path.name)
def test_every_struct_can_grow(header):
    """A field that took the place of padding at the end would read an old caller's garbage."""
    text = re.sub(r"//.*", "", header.read_text())
    assert set(re.findall(r"struct kvx_\w+ \{\s*([^;]*);", text)) == {"size_t struct_size"}
    command = [*CC, f"-I{HEADERS}", "-fsyntax-only", "-Wpadded", "-xc", header]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "padding size of" not in done.stderr


def test_the_header_has_the_commands_version():
    numbers = re.findall(r"#define KVX_VERSION_\w+ (\d+)", (HEADERS / "kvx/kvx.h").read_text())
    assert run("kvx-gen", "--version").split()[-1].split(".")[:2] == numbers
