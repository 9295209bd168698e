"""kvx-eval's command line. PyTorch is imported only once the arguments are known to be good."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

import kvx


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kvx-eval", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"kvx-eval {kvx.__version__}")
    parser.add_argument("--config", type=Path, required=True, metavar="FILE")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    options = parser.parse_args(arguments)
    try:
        importlib.import_module("kvx.eval.kvcachex").run(options.config, options.output)
    except kvx.Error as error:
        print(f"kvx-eval: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
