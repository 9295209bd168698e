"""Checks that includes go one way between folders, and that a class has one source file."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

# What each folder may include besides itself.
MAY_INCLUDE = {
    "support/": [],
    "abi/": ["support/"],
    "dsl/": ["support/", "abi/"],
    "codegen/": ["support/", "abi/", "dsl/"],
    "runtime/": ["support/", "abi/"],
    "autotune/": ["support/", "abi/", "runtime/"],
    "tools/": ["support/", "abi/", "dsl/", "codegen/", "runtime/", "autotune/"],
}
# Within a folder, what the parts on the left must not know of.
MUST_NOT_INCLUDE = {
    "codegen/ir/": ["codegen/kernels/", "codegen/layout/", "codegen/library/"],
    "codegen/layout/": ["codegen/kernels/", "codegen/library/"],
    "codegen/kernels/": ["codegen/library/", "codegen/targets/cuda/", "codegen/targets/spirv/"],
    "codegen/kernels/attention/": ["codegen/kernels/eviction/"],
    "runtime/device/": ["runtime/api/", "runtime/cache/", "runtime/memory/", "runtime/plan/"],
    "runtime/paged/": ["runtime/api/", "runtime/cache/", "runtime/memory/"],
    "runtime/plan/": ["runtime/api/", "runtime/cache/"],
}
INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)
NAMESPACE = re.compile(r"^namespace ([\w:]+) \{", re.MULTILINE)
MEMBER = re.compile(r"^(?=\w)[^(=\n]*?\b([A-Z]\w*)::~?\w+\(", re.MULTILINE)


def wrong_includes(name: str, text: str) -> Iterator[str]:
    folder = name.partition("/")[0] + "/"
    if folder not in MAY_INCLUDE:
        return
    others = [other for other in (*MAY_INCLUDE, "tests/") if other != folder]
    barred = [other for other in others if other not in MAY_INCLUDE[folder]]
    for part, unknown in MUST_NOT_INCLUDE.items():
        barred += unknown if name.startswith(part) else []
    for included in INCLUDE.findall(text):
        if included.startswith(tuple(barred)):
            yield f"{name} may not include {included}"


def scattered_classes(sources: dict[str, str]) -> Iterator[str]:
    files = defaultdict(set)
    for name, text in sources.items():
        if name.endswith(".cpp"):
            namespace = "".join(NAMESPACE.findall(text)[:1])
            for owner in MEMBER.findall(text):
                files[f"{namespace}::{owner}"].add(name)
    for owner, names in files.items():
        if len(names) > 1:
            yield f"{owner} is defined in more than one file: {', '.join(sorted(names))}"


def main() -> int:
    sources = {name: Path(name).read_text() for name in sys.argv[1:]}
    problems = [line for name, text in sources.items() for line in wrong_includes(name, text)]
    problems += scattered_classes(sources)
    print(*problems, f"{len(problems)} problems in {len(sources)} files", sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
