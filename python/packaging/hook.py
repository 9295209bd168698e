"""Hatchling's build hook: builds the runtime and the commands, and adds them to the wheel.

It runs in whatever environment pip has made, so all the work goes through ./dev, which sets up the
project's own toolchain.
"""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeFiles(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        scripts = self.metadata.core.scripts
        commands = sorted(name for name in scripts if scripts[name].startswith("kvx._commands:"))
        self._staged = tempfile.TemporaryDirectory(prefix="kvx-wheel-")
        # pip hides installed packages through these, which would break a conda client.
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith("PYTHON")
        }
        dev, stage = Path(self.root, "dev"), Path(__file__).with_name("stage.py")
        subprocess.run([dev, "build", "kvx", *commands], env=environment, check=True)
        platform = subprocess.check_output(
            [dev, "run", "python", stage, self._staged.name, *commands], env=environment, text=True
        )
        for staged, packed in {
            "bin": "kvx/_native/bin",
            "lib": "kvx/_native/lib",
            "share/doc/kvx": f"kvx-{self.metadata.version}.dist-info/licenses",
        }.items():
            build_data["force_include"][f"{self._staged.name}/{staged}"] = packed
        build_data.update(pure_python=False, tag=f"py3-none-{platform.strip()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staged.cleanup()
