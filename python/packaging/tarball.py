"""tarball.py FOLDER: packs the installed tree, needing only glibc from outside, into that folder.

Prints the file's path. Run it with `./dev run`, after a build.
"""

import os
import platform
import sys
import tarfile
import tempfile
from pathlib import Path

from stage import output, stage


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    return member


def pack(build: Path, folder: Path) -> Path:
    version = output(build / "bin/kvx-run", "--version").split()[-1]
    name = f"kvx-{version}-linux-{platform.machine()}"
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        tree, draft = Path(scratch, name), Path(scratch, f"{name}.tar.gz")
        output("cmake", "--install", build, "--prefix", tree)
        stage(build, tree, [command.name for command in (tree / "bin").iterdir()])
        with tarfile.open(draft, "w:gz", compresslevel=6) as archive:
            archive.add(tree, name, filter=anonymous)
        return draft.replace(folder / draft.name)


if __name__ == "__main__":
    print(pack(Path(os.environ["KVX_PREFIX"]), Path(sys.argv[1])))
