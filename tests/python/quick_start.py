"""Runs in a clean environment that has only the wheel, and checks its package and its commands."""

import subprocess
import sys
from pathlib import Path

from reference import BOUND, GEOMETRY, attention, error, feed, tokens

import kvx

assert Path(sys.prefix) in Path(kvx.__file__).parents
assert all(Path(kvx.__file__).with_name(name).exists() for name in ("py.typed", "fleet.py"))

library = kvx.compile("kivi", target="vulkan", **GEOMETRY)
cache = kvx.Cache(library)
sequence = cache.sequence()
q, k, v = tokens(300)
assert error(feed(cache, sequence, q, k, v), attention(q, k, v)[0]) < BOUND
assert 0.05 < error(sequence.read().keys.swapaxes(0, 1), k) < 0.5

commands = Path(sys.executable).parent
for name in ("kvx-gen", "kvx-run", "kvx-tune", "kvx-bench", "kvx-check", "kvx-opt"):
    assert kvx.__version__ in subprocess.check_output([commands / name, "--version"], text=True)
subprocess.run([commands / "kvx-bench", library.path, "--workload=1x64"], check=True)

try:
    kvx.hf  # noqa: B018
except ModuleNotFoundError as missing:
    assert "kvx[hf]" in str(missing)
else:
    sys.exit("this environment is not clean")
print("ran on Python", *sys.version_info[:2])
