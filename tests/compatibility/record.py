"""Records this version's samples in releases/VERSION. Run it with `./dev run python`.

The spec and the three programs are those already there, or else the last release's. Add to them
what is new in this version. Once a version is released, its files never change.
"""

import json
import lzma
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from samples import (
    HEADERS,
    RELEASES,
    ROOT,
    TARGET,
    build_library,
    build_program,
    exported_symbols,
    run,
)

WRITTEN_BY_HAND = ("spec.mlir", "program.c", "program.py", "stored.py")


def record(draft, scratch):
    library = scratch / "generated"
    generate = ["kvx-gen", draft / "spec.mlir", "--target", TARGET]
    schedule = run(*generate, "--emit", "schedules").splitlines()[0]
    run(*generate, "--schedule", schedule, "-o", library)
    tune = ["kvx-tune", library, "--workload", "1x128", "--schedule", schedule]
    subprocess.run([*tune, "--device", "vulkan:0"], check=True)
    assert json.loads((library / "tuning.json").read_text())["entries"]
    for name in "tuning.json", "tuning.jsonl":
        shutil.copy(library / name, draft)
    (draft / "description.json").write_text(run("kvx-gen", "--describe-device", "vulkan:0"))

    run(*generate, "--schedule", schedule, "-o", library)
    (draft / "library.c.xz").write_bytes(
        lzma.compress((library / "sources/library.c").read_bytes())
    )
    (draft / "library").mkdir()
    for name in "manifest.json", "spec.mlir":
        shutil.copy(library / name, draft / "library")
    for header in library.glob("sources/*.h"):
        shutil.copy(header, draft)
    shutil.copytree(HEADERS, draft / "include")
    shipped = (ROOT / "kernels_generated/tuning/sm_90.json").read_bytes()
    (draft / "presets.json.xz").write_bytes(lzma.compress(shipped))
    (draft / "symbols.txt").write_text("\n".join(exported_symbols()) + "\n")
    program = build_program(draft, draft / "include", scratch)
    (draft / "output.txt").write_text(run(program, build_library(draft, scratch / "library")))
    (draft / "stored.txt").write_text(run(sys.executable, draft / "stored.py", draft, "--store"))


def main():
    folder = RELEASES[-1].with_name(run("kvx-gen", "--version").split()[-1])
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        for name in WRITTEN_BY_HAND:
            shutil.copy(RELEASES[-1] / name, draft)
        record(draft, Path(scratch))
        shutil.copytree(draft, folder, dirs_exist_ok=True)
    print(f"Recorded {folder}")


if __name__ == "__main__":
    main()
