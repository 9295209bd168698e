"""Runs the built kvx-gen from PATH, and reads what it writes."""

import json
import math
import os
import random
import shutil
import struct
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRESETS = sorted(path.stem for path in (ROOT / "dsl/presets").glob("*.mlir"))
POLICIES = sorted(path.stem for path in (ROOT / "dsl/presets/policies").glob("*.mlir"))
STANDARD = ("--q-heads", 32, "--kv-heads", 8, "--head-dim", 128)
SMALL = ("--q-heads", 2, "--kv-heads", 1, "--head-dim", 32)
KIVI = ("--preset", "kivi", *SMALL)


def command(program, *words):
    return [shutil.which(program), *(str(word) for word in words)]


def run(*words, program="kvx-gen", env=None, **options):
    variables = os.environ | {name: str(value) for name, value in (env or {}).items()}
    return subprocess.run(
        command(program, *words),
        capture_output=True,
        text=True,
        check=False,
        env=variables,
        **options,
    )


def succeed(*words, **options):
    """Returns the output of a command that must have nothing to warn of."""
    done = run(*words, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def refusal(*words, **options):
    """Returns the one message of a command that must fail."""
    done = run(*words, **options)
    assert done.returncode in (1, 2), done
    assert done.stdout == ""
    (message,) = done.stderr.splitlines()
    assert message.startswith("kvx-gen: error: ")
    return message


def plan(*words, workload="1x4096"):
    return json.loads(succeed(*words, "--plan", workload, "--json"))


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def steps(folder):
    return [kernel for kernel in manifest(folder)["kernels"] if kernel["role"] == "step"]


def schedules(folder):
    return [kernel["schedule"] for kernel in steps(folder)]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def write(path, text):
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def write_trace(path, shape):
    """Random q, k and v of one shape, for kvx-run."""
    count, numbers = math.prod(shape), random.Random(0)
    tensors = {
        name: {"dtype": "F16", "shape": shape, "data_offsets": [2 * count * i, 2 * count * (i + 1)]}
        for i, name in enumerate("qkv")
    }
    header = json.dumps(tensors).encode()
    data = struct.pack(f"<{3 * count}e", *(numbers.gauss(0, 1) for _ in range(3 * count)))
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    return path
