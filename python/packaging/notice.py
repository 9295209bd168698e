"""Writes the NOTICE of a package: what it bundles, with the licences from the conda environment."""

import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

ENVIRONMENT = Path(sys.prefix)
# Shared libraries that are copied add their own packages to these.
COMPILED_IN = {
    "cli11",
    "dlpack",
    "libgcc",
    "libstdcxx",
    "libvulkan-headers",
    "llvmdev",
    "mlir",
    "nlohmann_json",
    "yaml-cpp",
}
RULE = "=" * 100

Package = dict[str, Any]


def packaged_licences(package: Package) -> list[Path]:
    """They stay in the conda client's cache, and are not installed."""
    folder = Path(package["link"]["source"], "info/licenses")
    if found := sorted(path for path in folder.rglob("*") if path.is_file()):
        return found
    sys.exit(f"{folder} has no licence; if the cache was cleaned, delete {ENVIRONMENT} and retry")


def section(name: str, packages: dict[str, Package]) -> str:
    package = packages[name]
    text = f"{RULE}\n{name} {package['version']}, as built by conda-forge\n"
    if "GCC-exception" in package["license"]:
        text += "Its source is at https://gcc.gnu.org/releases.html\n"
        # GCC's packages hold only the exception, and the linker's has the licence that it amends.
        (linker,) = (each for other, each in packages.items() if other.startswith("binutils_impl"))
        files = [path for path in packaged_licences(linker) if path.name == "COPYING3"]
        files += [ENVIRONMENT / path for path in package["files"] if path.endswith(".EXCEPTION")]
    else:
        files = packaged_licences(package)
    return f"{text}{RULE}\n\n" + "\n".join(path.read_text(encoding="utf-8") for path in files)


def notice(copied: Collection[Path]) -> str:
    records = (json.loads(path.read_text()) for path in ENVIRONMENT.glob("conda-meta/*.json"))
    packages = {record["name"]: record for record in records}
    names = set(COMPILED_IN)
    for library in copied:
        path = str(library.resolve().relative_to(ENVIRONMENT.resolve()))
        names.add(next(name for name, package in packages.items() if path in package["files"]))
    heading = "kvx's binaries contain these works of others, under the licences that follow.\n\n"
    heading += "".join(f"  {name} {packages[name]['version']}\n" for name in sorted(names))
    return "\n".join([heading, *(section(name, packages) for name in sorted(names))])
