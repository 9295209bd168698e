"""Runs the built commands from PATH."""

import json
import shutil
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
Q_HEADS, KV_HEADS, DIM = 4, 2, 64
GEOMETRY = ("--q-heads", Q_HEADS, "--kv-heads", KV_HEADS, "--head-dim", DIM)
QUICKLY = ("--steps", 2, "--replays", 2, "--rotate-mb", 0)


def run(*command, **options):
    words = [str(word) for word in command]
    return subprocess.run(words, capture_output=True, text=True, check=False, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def refusal(*command, **options):
    """Returns the one error message of a command that must fail."""
    done = run(*command, **options)
    assert done.returncode in (1, 2), done
    (message,) = (line for line in done.stderr.splitlines() if not line.startswith("note:"))
    return message


def entries(path):
    database = json.loads(path.read_text())
    assert database["version"] == 1
    return database["entries"]


def wait_for(condition):
    """Gives the condition's first true value."""
    for _ in range(60_000):
        if value := condition():
            return value
        time.sleep(0.01)
    raise TimeoutError


class Library(NamedTuple):
    folder: Path
    target: str
    device: str

    def json(self, command, *flags):
        return json.loads(succeed(command, self.folder, "--device", self.device, "--json", *flags))

    def refusal(self, command, *flags, **options):
        return refusal(command, self.folder, "--device", self.device, *flags, **options)

    def copy(self, folder):
        """One that a test may change."""
        return self._replace(folder=shutil.copytree(self.folder, folder))

    def candidates(self):
        spec = self.folder / "spec.mlir"
        return succeed("kvx-gen", spec, "--target", self.target, "--emit", "schedules").split()

    def compiled_schedules(self):
        kernels = json.loads((self.folder / "manifest.json").read_text())["kernels"]
        return [kernel["schedule"] for kernel in kernels if kernel["role"] == "step"]

    def contents(self):
        """All but the journal."""
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in files if path != self.journal}

    @property
    def journal(self):
        return self.folder / "tuning.jsonl"
