"""Stands in for kvx-gen: runs the real one, then plants a fault among the candidates.

FAULT says which. The first schedule writes `half` of its output, `crash`es, `hang`s or `spill`s;
one of a single query does not `compile`; all are `skewed` by a wrong softmax scale; or the final
library cannot be `emit`ted. With `swap-step` or `swap-append`, the first such kernel has the code
of that in the library at OTHER_LIBRARY.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent

fault, arguments = os.environ["FAULT"], sys.argv[1:]
if fault == "emit" and "--db" in arguments:
    sys.exit("kvx-gen: error: the disk is full")
if fault == "compile" and any("queries=1," in argument for argument in arguments):
    sys.exit("kvx-gen: error: <b>no code</b>")
subprocess.run(["kvx-gen", *arguments], check=True)
if not any(argument.startswith("--schedule") for argument in arguments):
    sys.exit()

folder = Path(arguments[arguments.index("-o") + 1])
manifest = json.loads((folder / "manifest.json").read_text())
if fault == "spill":
    next(kernel for kernel in manifest["kernels"] if kernel["role"] == "step")["spill_bytes"] = 24
    (folder / "manifest.json").write_text(json.dumps(manifest))
elif fault in ("half", "crash", "hang", "skewed", "swap-step", "swap-append"):
    library = folder / manifest["library"]
    real = library.rename(folder / "real.so")
    flags = [f'-DREAL_LIBRARY="{real}"', f'-DFAULT="{fault}"']
    flags += ["-I", str(HERE.parents[1]), "-shared", "-fPIC"]
    subprocess.run(
        ["cc", *flags, "-x", "c", HERE / "faulty_library.c.in", "-o", library], check=True
    )
