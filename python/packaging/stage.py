"""stage.py FOLDER COMMAND...: copies the built files there, needing only glibc from outside.

Prints their manylinux tag. Run it with `./dev run`.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from notice import notice

GLIBC = re.compile(r"lib(c|m|dl|rt|pthread)\.so|ld-linux")
RUNTIME = "libkvx.so"
NOTICE = "share/doc/kvx/NOTICE"


def output(*command: object) -> str:
    return subprocess.check_output([str(part) for part in command], text=True)


def dependencies(binary: Path) -> dict[str, Path]:
    found = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", output("ldd", binary), re.MULTILINE)
    return {name: Path(path) for name, path in found if not GLIBC.match(name)}


def copy(source: Path, destination: Path, search_path: list[str]) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
    destination.chmod(0o755)
    output("strip", "--strip-unneeded", destination)
    output("patchelf", "--remove-rpath", destination)
    if search_path:
        # Unlike a RUNPATH, this comes before LD_LIBRARY_PATH, which often has an older libstdc++.
        output("patchelf", "--force-rpath", "--set-rpath", ":".join(search_path), destination)


def stage(build: Path, folder: Path, commands: list[str]) -> None:
    # The runtime is loaded into other people's processes, so it may bring nothing with it.
    if needed := dependencies(build / "lib" / RUNTIME):
        sys.exit(f"{RUNTIME} needs {', '.join(needed)}")
    copy(build / "lib" / RUNTIME, folder / "lib" / RUNTIME, [])
    vendored = {}
    for command in commands:
        needed = dependencies(build / "bin" / command)
        search_path = ["$ORIGIN/../lib"] if needed.pop(RUNTIME, None) else []
        search_path += ["$ORIGIN/../lib/kvx"] if needed else []
        copy(build / "bin" / command, folder / "bin" / command, search_path)
        vendored.update(needed)
    for name, path in vendored.items():
        copy(path, folder / "lib/kvx" / name, ["$ORIGIN"])
    (folder / NOTICE).parent.mkdir(parents=True, exist_ok=True)
    (folder / NOTICE).write_text(notice(vendored.values()), encoding="utf-8")


def newest_glibc_used(folder: Path) -> int:
    versions = output("readelf", "--version-info", *folder.glob("bin/*"), *folder.rglob("*.so*"))
    return max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", versions)))


if __name__ == "__main__":
    staged = Path(sys.argv[1])
    stage(Path(os.environ["KVX_PREFIX"]), staged, sys.argv[2:])
    print(f"manylinux_2_{newest_glibc_used(staged)}_{platform.machine()}")
