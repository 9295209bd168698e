#!/usr/bin/env python3
"""Measures the shipped tuning database again, in about ten minutes of one GPU.

It tunes every preset on the standard model, and `kivi` on two other head shapes. Entries are added
to --db as they are found, so a run that is cut short keeps them.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from kvx_commands import CommandError, Libraries, add_flags, presets

OTHER_HEADS = [(28, 4, 128), (14, 2, 64)]
TUNING_SECONDS = 540


def all_specs() -> dict[str, list[str]]:
    specs = {name: ["--preset", name] for name in presets()}
    for q_heads, kv_heads, dim in OTHER_HEADS:
        geometry = f"--q-heads {q_heads} --kv-heads {kv_heads} --head-dim {dim}"
        specs[f"kivi-{q_heads}-{kv_heads}"] = ["--preset", "kivi", *geometry.split()]
    return specs


def main() -> int:
    specs = all_specs()
    parser = argparse.ArgumentParser(description=__doc__)
    add_flags(parser)
    parser.add_argument("--workload", default="1x32768,32x8192,1x131072,8x8192,64x1024")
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
                libraries.tune(name, "--workload", flags.workload)
                print(f"tuned {name}", flush=True)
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
