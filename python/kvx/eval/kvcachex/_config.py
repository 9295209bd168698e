"""The configuration, as kvx-gen resolves it: the one reader of the file, and of what it means."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import kvx
from kvx import _commands

# In the order of _outputs.Paths.
OUTPUTS = (
    "outputs.metrics_csv",
    "outputs.experiment_logs",
    "outputs.bottleneck_report",
    "outputs.failure_report",
    "outputs.dashboard_html",
)
HINT = "eviction.semantic_model_path"


@dataclass(frozen=True)
class Config:
    folder: Path
    values: dict[str, Any]  # by "section.key"
    no_effect: dict[str, str]  # and why
    budget: dict[str, int] | None  # the scheduler's: first, least and most
    spec: str
    notices: list[str]

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def uses(self, name: str) -> bool:
        return name in self.values and name not in self.no_effect

    def find(self, name: str) -> Path | None:
        """An input beside the configuration, or else in the working directory."""
        # Unlike pathlib's, these raise nothing for an unknown user or a name that is too long.
        places = (self.folder / os.path.expanduser(name), Path(name))  # noqa: PTH111
        return next((path for path in places if os.path.exists(path)), None)  # noqa: PTH110

    @property
    def hint_file(self) -> str:
        """Always JSON: the shipped name is a pickle's, which is never opened."""
        name: str = self[HINT]
        return name if name.endswith(".json") else os.path.splitext(name)[0] + ".json"  # noqa: PTH122


def read(path: Path) -> Config:
    flags = _commands.flags({"config": path, "emit": "config"})
    resolved = json.loads(_commands.run("kvx-gen", *flags))
    by_reason: dict[str, list[str]] = {}
    for name, reason in resolved["no_effect"].items():
        by_reason.setdefault(reason, []).append(name)
    idle = [f"no effect, as {reason}: {', '.join(names)}" for reason, names in by_reason.items()]
    fields = {name: resolved[name] for name in ("values", "no_effect", "budget", "spec")}
    return Config(path.parent, notices=resolved["warnings"] + idle, **fields)


def output_files(config: Config, folder: Path) -> dict[str, Path]:
    """Where the file of each of OUTPUTS goes, and a trained HINT: always under `folder`."""
    names = {key: config[key] for key in OUTPUTS}
    if config.uses(HINT):
        names[HINT] = config.hint_file
    files: dict[str, Path] = {}
    for key, name in names.items():
        given = PurePosixPath(name)
        parts = [part for part in given.parts if part not in (given.anchor, "..")]
        if not parts or name.endswith("/"):
            raise kvx.InvalidArgumentError(f"{key} is {name}, but must name a file")
        path = folder.joinpath(*parts)
        for other, taken in files.items():
            if path == taken or path in taken.parents or taken in path.parents:
                raise kvx.InvalidArgumentError(f"{key} is {name}, which collides with {other}")
        if len(parts) < len(given.parts) and key != HINT:
            config.notices.append(f"{key} is {name}; outputs stay under -o, so it is {path}")
        files[key] = path
    return files
