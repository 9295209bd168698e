"""What recording a release's samples and testing them share."""

import lzma
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEADERS = ROOT / "runtime/include"
LIBRARIES = Path(os.environ["KVX_PREFIX"], "lib")
RELEASES = sorted(
    Path(__file__).with_name("releases").iterdir(),
    key=lambda folder: [int(part) for part in folder.name.split(".")],
)
TARGET = "vulkan-portable"  # the one whose compiled kernels run on any machine
BOUND = 2e-3  # the kernels' own, for f16; values are at most 1
PROGRESS = ("kvx: compiling ", "kvx: upgrading ")
CC = ["clang", "-std=c11", f"-isystem{sys.prefix}/include"]


def run(*command, **options):
    """Returns the output of a command that must have nothing to warn of."""
    done = subprocess.run(command, capture_output=True, text=True, **options)
    warnings = [line for line in done.stderr.splitlines() if not line.startswith(PROGRESS)]
    assert (done.returncode, warnings) == (0, []), done.stdout + done.stderr
    return done.stdout


def exported_symbols():
    flags = ["--dynamic", "--defined-only", "--format=just-symbols"]
    return sorted(run("nm", *flags, LIBRARIES / "libkvx.so").split())


def build_library(release, folder):
    """The folder that the release generated and tuned, less the sources that no program reads."""
    shutil.copytree(release / "library", folder)
    source = lzma.decompress((release / "library.c.xz").read_bytes()).decode()
    flags = ["-shared", "-fPIC", f"-I{release}", "-o", folder / "libkvx_sample.so"]
    run(*CC, *flags, "-xc", "-", input=source)
    shutil.copy(release / "tuning.json", folder)
    return folder


def build_program(release, headers, folder):
    link = [f"-L{LIBRARIES}", f"-Wl,-rpath,{LIBRARIES}:{sys.prefix}/lib", "-lkvx"]
    run(*CC, f"-I{headers}", release / "program.c", *link, "-o", folder / "program")
    return folder / "program"


def words(text):
    return [float(word) if re.fullmatch(r"-?\d[\d.e-]*", word) else word for word in text.split()]


def expect_recorded(output, release, tuning="tuned"):
    *recorded, _ = words((release / "output.txt").read_text())
    assert words(output) == pytest.approx([*recorded, tuning], abs=BOUND)
