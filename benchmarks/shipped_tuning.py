#!/usr/bin/env python3
"""Measures the shipped tuning database again, in about ten minutes of one GPU.

It tunes every preset on the standard model, and `kivi` on two other head shapes: the step, the
append and, under a policy that reads attention, the score kernel. Entries are added to --db as they
are found, so a run that is cut short keeps them, and those that they supersede are removed.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from kvx_commands import CommandError, Libraries, add_flags, presets, run

OTHER_HEADS = [(28, 4, 128), (14, 2, 64)]
TUNING_SECONDS = 540
# How a library's time is shared among its kernels.
WEIGHTS = {"step": 2, "append": 1, "score": 1}


def all_specs() -> dict[str, list[str]]:
    specs = {name: ["--preset", name] for name in presets()}
    for q_heads, kv_heads, dim in OTHER_HEADS:
        geometry = f"--q-heads {q_heads} --kv-heads {kv_heads} --head-dim {dim}"
        specs[f"kivi-{q_heads}-{kv_heads}"] = ["--preset", "kivi", *geometry.split()]
    return specs


def tune(libraries: Libraries, name: str, flags: argparse.Namespace) -> None:
    manifest = json.loads((libraries.folder / name / "manifest.json").read_text())
    roles = {kernel["role"] for kernel in manifest["kernels"]}
    kernels = [kernel for kernel in flags.kernel if kernel in roles]
    for kernel in kernels:
        workload = flags.workload if kernel == "step" else flags.prompts
        budget = flags.tune * WEIGHTS[kernel] / sum(WEIGHTS[each] for each in kernels)
        search = ("--kernel", kernel, "--workload", workload, "--budget", budget)
        libraries.on_device("kvx-tune", name, *search, "--db", flags.db)
        print(f"tuned {name}'s {kernel}", flush=True)
    if kernels:
        run("kvx-tune", "prune", flags.db, libraries.folder / name)


def main() -> int:
    specs = all_specs()
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--workload", default="1x32768,32x8192,1x131072,8x8192,64x1024")
    parser.add_argument("--prompts", default="1x16384,8x1024", help="for append and score")
    parser.add_argument("--kernel", nargs="+", choices=WEIGHTS, default=WEIGHTS)
    parser.add_argument("--only", nargs="+", choices=specs, default=specs, metavar="NAME")
    parser.set_defaults(tune=TUNING_SECONDS / len(specs))
    flags = parser.parse_args()
    if not flags.db:
        parser.error("--db is needed")

    with tempfile.TemporaryDirectory() as folder:
        libraries = Libraries(Path(folder), flags)
        errors = libraries.generate({name: specs[name] for name in flags.only})
        for name in (name for name in flags.only if name not in errors):
            try:
                tune(libraries, name, flags)
            except CommandError as error:
                errors[name] = error
    for name, failure in errors.items():
        print(f"error: {name}: {failure}", file=sys.stderr)
    return int(bool(errors))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CommandError as failure:
        sys.exit(f"error: {failure}")
