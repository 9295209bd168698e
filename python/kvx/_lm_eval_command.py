"""The entry point of `kvx-lm-eval`, which must load without the harness."""

import importlib
import sys


def main() -> None:
    try:
        harness = importlib.import_module("kvx.lm_eval")
    except ModuleNotFoundError as error:
        sys.exit(f"kvx-lm-eval: error: it needs {error.name}, which the extra kvx[lm-eval] brings")
    harness.main()
