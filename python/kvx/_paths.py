"""Where the runtime and the commands are."""

import os
from pathlib import Path

# KVX_PREFIX names a build folder to use in place of a wheel's own files.
PREFIX = Path(os.environ.get("KVX_PREFIX") or Path(__file__).parent / "_native").absolute()
RUNTIME = PREFIX / "lib" / "libkvx.so"
COMMANDS = PREFIX / "bin"
