"""Runs clang-tidy over files of a build, except those unchanged since they last passed.

The build's compiler is older than clang-tidy, and no clang reads another's precompiled headers, so
those are compiled again. Everything is kept in BUILD/tidy.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CONFIGURATION = Path(__file__).resolve().parents[1] / ".clang-tidy"
SOURCE = re.compile(r'^#include "(/.*\.cpp)"', re.MULTILINE)


def is_newer(target: Path, inputs: list[Path]) -> bool:
    try:
        return max(path.stat().st_mtime for path in inputs) < target.stat().st_mtime
    except FileNotFoundError:
        return False


class Tidy:
    def __init__(self, tools: Path, build: Path) -> None:
        self.tools = tools
        self.folder = build / "tidy"
        self.folder.mkdir(exist_ok=True)
        entries = json.loads((build / "compile_commands.json").read_text())
        for entry in entries:
            entry["arguments"] = [self.translate(w) for w in shlex.split(entry.pop("command"))]
            if "-emit-pch" in entry["arguments"]:
                self.precompile(entry["arguments"], build / entry["output"])
        self.commands = {Path(entry["file"]): entry["arguments"] for entry in entries}
        pending = self.folder / f"{os.getpid()}.json"
        pending.write_text(json.dumps(entries))
        pending.replace(self.folder / "compile_commands.json")

    def units_with(self, files: list[Path]) -> list[Path]:
        """Translation units that include all the files, the longest first."""
        sources = {
            unit: [*map(Path, SOURCE.findall(unit.read_text()))] or [unit] for unit in self.commands
        }
        # The sanitizers' builds repeat many units. Those come last, and have the assertions.
        by_size = sorted(sources, key=lambda unit: len(sources[unit]))
        unit_of = {source: unit for unit in by_size for source in sources[unit]}
        return sorted(
            {unit_of.get(file, file) for file in files},
            key=lambda unit: -sum(source.stat().st_size for source in sources.get(unit, [unit])),
        )

    def translate(self, word: str) -> str:
        return f"{self.folder / Path(word).parent.name}.pch" if word.endswith(".pch") else word

    def precompile(self, words: list[str], original: Path) -> None:
        if is_newer(Path(self.translate(str(original))), [original, self.tools]):
            return
        clang = self.tools / "clang-22"
        resources = subprocess.check_output([clang, "-print-resource-dir"], text=True).strip()
        # Under the name of the build's compiler it finds that one's headers, as clang-tidy does.
        command = [*words, "-no-canonical-prefixes", "-resource-dir", resources]
        subprocess.run(command, executable=clang, check=True)

    def passes(self, file: Path) -> bool:
        key = hashlib.sha256(repr((file, self.commands.get(file))).encode()).hexdigest()
        passed = self.folder / f"{key}.d"  # a Makefile rule that lists what was read
        if passed.exists():
            _, *inputs = shlex.split(passed.read_text().replace("\\\n", " "))
            if is_newer(passed, [CONFIGURATION, self.tools, *map(Path, inputs)]):
                return True

        pending, start = passed.with_suffix(".pending"), time.time()
        flags = ["-p", str(self.folder), f"--config-file={CONFIGURATION}", "--quiet"]
        flags += [f"--extra-arg=-Wp,-MD,{pending}", str(file)]
        done = subprocess.run(
            [self.tools / "clang-tidy", *flags], capture_output=True, text=True, check=False
        )
        if done.returncode:
            print(done.stdout + done.stderr, end="", flush=True)
            return False
        os.utime(pending, (start, start))
        pending.replace(passed)
        return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the folder of clang-tidy and clang-22")
    parser.add_argument("build", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    flags = parser.parse_args()

    tidy = Tidy(flags.tools.resolve(), flags.build.resolve())
    units = tidy.units_with([file.resolve() for file in flags.files])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = sum(pool.map(tidy.passes, units))
    print(f"{passed} of {len(units)} translation units passed")
    return int(passed < len(units))


if __name__ == "__main__":
    sys.exit(main())
