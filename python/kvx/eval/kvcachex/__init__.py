"""Runs a KVCacheX configuration: `kvx-eval --config`."""

from __future__ import annotations

from pathlib import Path

from kvx.eval.kvcachex import _config


def run(config: Path, output: Path) -> None:
    settings = _config.read(config)
    files = _config.output_files(settings, output)
    # After those, so that a mistake in the file does not wait for PyTorch to load.
    from kvx.eval.kvcachex._benchmark import Benchmark

    Benchmark(settings, output, files).run()
