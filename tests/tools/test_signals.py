"""A command that is told to stop leaves no file and no process behind."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from commands import DIM, GEOMETRY, KV_HEADS, Q_HEADS, QUICKLY, ROOT, entries, wait_for
from safetensors.numpy import load_file, save_file

SHIPPED = ROOT / "kernels_generated/tuning/sm_90.json"
SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
# As a real one does, it makes a temporary file and starts another program.
ENDLESS_CC = '#!/bin/sh\n: > "$TMPDIR/cc.s"\nsleep 600 &\necho $$ $! > "$STARTED"\nwait\n'
# Sends the process a signal at each call of a function of the C library.
SIGNALLER = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
long FUNCTION(long a, long b, long c, long d, long e) {
  raise(atoi(getenv("SIGNAL")));
  return ((long (*)(long, long, long, long, long))dlsym(RTLD_NEXT, NAME))(a, b, c, d, e);
}
"""


def heed_signals():
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def start(*words, **variables):
    return subprocess.Popen(
        [str(word) for word in words],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        start_new_session=True,
        preexec_fn=heed_signals,
    )


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


@pytest.fixture
def signalled_at(tmp_path_factory):
    def variables(function, number):
        library = tmp_path_factory.mktemp("signaller") / "signaller.so"
        flags = ["-shared", "-fPIC", f"-DFUNCTION={function}", f'-DNAME="{function}"']
        command = ["cc", *flags, "-x", "c", "-", "-o", library, "-ldl"]
        subprocess.run(command, input=SIGNALLER, text=True, check=True)
        return {"LD_PRELOAD": library, "SIGNAL": int(number)}

    return variables


@pytest.mark.parametrize(
    ("command", "number", "send"),
    [
        ("kvx-gen", signal.SIGINT, os.killpg),
        ("kvx-gen", signal.SIGTERM, os.kill),
        ("kvx-gen", signal.SIGHUP, os.kill),
        ("kvx-tune", signal.SIGTERM, os.kill),
    ],
)
def test_while_the_c_compiler_runs(command, number, send, own_kivi, tmp_path):
    tools, scratch, started = tmp_path / "bin", tmp_path / "tmp", tmp_path / "started"
    tools.mkdir()
    scratch.mkdir()
    started.touch()
    (tools / "cc").write_text(ENDLESS_CC)
    (tools / "cc").chmod(0o755)
    own_kivi.journal.touch()
    before, names = own_kivi.contents(), names_in(tmp_path)
    words = {
        "kvx-gen": ("--preset", "f16", *GEOMETRY, "--target", own_kivi.target, "-o"),
        "kvx-tune": ("--workload", "1x20", *QUICKLY, "--schedule", own_kivi.candidates()[-1]),
    }[command]
    path = f"{tools}:{os.environ['PATH']}"
    with start(command, *words, own_kivi.folder, PATH=path, TMPDIR=scratch, STARTED=started) as run:
        wait_for(lambda: started.read_text() or run.poll() is not None)
        send(run.pid, number)
    assert run.returncode == -number
    compiler, its_child = started.read_text().split()
    assert not Path("/proc", compiler).exists() and not Path("/proc", its_child).exists()
    assert names_in(tmp_path) == names and own_kivi.contents() == before


def test_while_kvx_gen_replaces_the_folder(own_kivi, signalled_at, tmp_path):
    words = ("--preset", "f16", *GEOMETRY, "--target", own_kivi.target, "-o", own_kivi.folder)
    variables = signalled_at("renameat2", signal.SIGINT)
    assert start("kvx-gen", *words, TMPDIR=tmp_path, **variables).wait() == -signal.SIGINT
    assert list(tmp_path.iterdir()) == [own_kivi.folder]
    assert [path.name for path in own_kivi.folder.glob("*.so")] == ["libkvx_f16.so"]


@pytest.mark.parametrize("number", SIGNALS)
def test_while_a_database_is_written(number, signalled_at, tmp_path):
    words = ("merge", SHIPPED, "-o", tmp_path / "team.json")
    assert start("kvx-tune", *words, **signalled_at("fsync", number)).wait() == -number
    assert names_in(tmp_path) == {"team.json"}
    assert entries(tmp_path / "team.json") == entries(SHIPPED)


def test_while_kvx_run_writes_its_output(kivi, signalled_at, tmp_path):
    heads_of = {"q": Q_HEADS, "k": KV_HEADS, "v": KV_HEADS}
    trace = {name: np.ones((4, heads, DIM), np.float16) for name, heads in heads_of.items()}
    save_file(trace, tmp_path / "in")
    words = ("--device", kivi.device, "--input", tmp_path / "in", "--output", tmp_path / "out")
    run = start("kvx-run", kivi.folder, *words, **signalled_at("fsync", signal.SIGINT))
    assert run.wait() == -signal.SIGINT
    assert names_in(tmp_path) == {"in", "out"}
    assert load_file(tmp_path / "out")["out"].shape == (4, Q_HEADS, DIM)
