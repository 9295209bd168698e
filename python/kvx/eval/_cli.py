"""kvx-eval's command line. PyTorch is imported only once the arguments are known to be good."""

from __future__ import annotations

import argparse
import difflib
import importlib
import math
import re
import signal
import stat
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import kvx
from kvx._overrides import advice_on

_DEFAULT_PRESETS = "kvx,kivi,minikv,q4_0,q8_0"
_MAX_TOKENS = 1 << 20
_OVERRIDES = [
    *("bits", "quant_bits", "k_bits", "v_bits", "group_size", "residual_length", "policy"),
    *("residual", "exact_first", "threshold"),
    *("heavy_ratio", "recent_ratio", "heavy_tokens", "recent_tokens", "pin_first", "slack"),
    *("min_length", "window", "pooling", "kernel_size", "eviction_strategy"),
]
_SWITCHES = ["simulate", "mean", "rotate"]
_HAS_COMMA = "has a comma; write decimals with a point, and no separator of thousands"
_USAGE = """kvx-eval --model NAME_OR_FOLDER [--preset LIST] [--spec FILE] [options] -o DIR
       kvx-eval --config config.yaml -o DIR
       kvx-eval fit --model NAME_OR_FOLDER --bits-per-value BITS [options] -o spec.mlir"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.add_argument("--version", action="version", version=f"kvx-eval {kvx.__version__}")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"kvx-eval: error: {message}\n")

    def parse(self, words: list[str]) -> argparse.Namespace:
        options, others = self.parse_known_args(words)
        for word in others:
            flag = word.partition("=")[0]
            near = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.7)
            advice = f"; did you mean {near[0]}?" if near else ""
            self.error(f"unrecognized arguments: {' '.join(others)}{advice}")
        return options

    def count(self, flag: str, default: int, least: int, most: int, meaning: str) -> None:
        kind, text = _whole(least, most), f"{meaning} (default: {default})"
        self.add_argument(flag, type=kind, default=default, metavar="N", help=text)


def main(arguments: Sequence[str] | None = None) -> int:
    words = [_with_hyphens(word) for word in (sys.argv[1:] if arguments is None else arguments)]
    is_fit = words[:1] == ["fit"]
    options = _parse_fit(words[1:]) if is_fit else _parse_comparison(words)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if "config" in options:
            importlib.import_module("kvx.eval.kvcachex").run(options.config, options.output)
            return 0
        module = importlib.import_module("kvx.eval.fit._command" if is_fit else "kvx.eval._compare")
        return int(module.run(options))
    except KeyboardInterrupt:
        print("kvx-eval: stopped; what was finished is written", file=sys.stderr)
        return 130
    except ModuleNotFoundError as error:
        if error.name not in ("jinja2", "torch", "tqdm", "transformers"):
            raise
        message = f"{error.name} is not installed; the extra kvx[eval] brings it"
    except kvx.Error as error:
        message = str(error)
    except RuntimeError as error:
        if not re.search("out of memory|can't allocate memory", str(error)):  # PyTorch's two
            raise
        message = "PyTorch is out of memory; try a smaller batch or context"
    finally:
        signal.signal(signal.SIGTERM, before)
    print(f"kvx-eval: error: {message}", file=sys.stderr)
    return 1


def _parse_comparison(words: list[str]) -> argparse.Namespace:
    description = "Measures what compressed caches cost in quality, beside the standard cache."
    parser = _Parser(prog="kvx-eval", usage=_USAGE, description=description)
    add = parser.add_argument
    add("-o", "--output", type=_folder, required=True, metavar="DIR", help="for the five outputs")
    add("--config", type=Path, metavar="FILE", help="a KVCacheX configuration; takes only -o")
    if any(word.partition("=")[0] == "--config" for word in words) and not _asks_help(words):
        options, others = parser.parse_known_args(words)
        if others:
            parser.error(f"{others[0]} cannot go with --config, whose file has the settings")
        return options

    _add_shared(parser)
    listed = f"such as kivi,kivi:bits=4:group_size=64 (default: {_DEFAULT_PRESETS})"
    add("--preset", action="append", default=[], metavar="LIST", help=listed)
    add("--spec", action="append", default=[], type=Path, metavar="FILE", help="may be repeated")
    parser.count("--greedy-tokens", 32, 0, 128, "tokens to generate freely")
    parser.count("--passkeys", 4, 0, 1024, "passkeys to retrieve")
    parser.count("--needles", 4, 0, 16, "facts to recall from one text")
    swept = "contexts to time one sequence at, or none (default: 1/4 to 2 times --context)"
    add("--sweep", type=_lengths, metavar="LIST", help=swept)
    group = parser.add_argument_group("kvx-gen's overrides, for every scheme")
    for name in _OVERRIDES:
        group.add_argument(_with_hyphens(f"--{name}"), type=_without_comma, metavar="X")
    for name in _SWITCHES:
        group.add_argument(f"--{name}", action="store_true", default=None)

    options = parser.parse(words)
    given = vars(options)
    shared = {name: given.pop(name) for name in _OVERRIDES + _SWITCHES}
    shared = {name: value for name, value in shared.items() if value is not None}
    del options.config
    options.schemes = _schemes(parser, given.pop("preset"), given.pop("spec"), shared)
    return options


def _parse_fit(words: list[str]) -> argparse.Namespace:
    description = "Chooses each layer's formats, widths and groups to meet a budget."
    parser = _Parser(prog="kvx-eval fit", description=description)
    add = parser.add_argument
    add("-o", "--output", type=_spec_file, required=True, metavar="FILE", help="the spec to write")
    budget = "of codes and scales, on average"
    add("--bits-per-value", type=_bits, required=True, metavar="BITS", help=budget)
    _add_shared(parser)
    parser.count("--fit-tokens", 1024, 1, _MAX_TOKENS, "tokens to fit on")
    parser.count("--residual-length", 128, 0, 4096, "R of every layer's residual sliding<R>")
    parser.count("--classes", 12, 1, 64, "the most kinds of layer; each is compiled apart")
    add("--report", type=_folder, metavar="DIR", help="for the five outputs, on the unseen text")
    return parser.parse(words)


def _add_shared(parser: _Parser) -> None:
    add = parser.add_argument
    add("--model", required=True, metavar="NAME", help="on Hugging Face's hub, or a folder")
    add("--text", type=Path, metavar="FILE", help="default: a built-in one")
    parser.count("--tokens", 1024, 1, _MAX_TOKENS, "tokens to score")
    parser.count("--context", 512, 16, _MAX_TOKENS, "a passage's tokens, of which 128 are scored")
    parser.count("--batch", 8, 1, 4096, "passages to decode together")
    add("--device", default="auto", help="cpu, cuda:N or vulkan:N (default: CUDA if present)")
    add("--step-by-step", action="store_true", help="score every token in a step of its own")
    kinds = ["auto", "f32", "f16", "bf16"]
    add("--dtype", default="auto", choices=kinds, help="the model's (default: f32 on a CPU)")


def _schemes(
    parser: _Parser, presets: list[str], specs: list[Path], shared: dict[str, Any]
) -> dict[str, tuple[str | Path, dict[str, Any]]]:
    """The spec and the overrides, by the name of the row."""
    schemes: dict[str, tuple[str | Path, dict[str, Any]]] = {}
    listed = ",".join(presets or ([] if specs else [_DEFAULT_PRESETS]))
    if number := re.search(r"=(\d*,\d+)(?=$|[,:])", listed):  # no preset's name is a number
        parser.error(f"--preset {listed}: '{number[1]}' {_HAS_COMMA}")
    for entry in filter(None, map(str.strip, listed.split(","))):
        preset, *settings = entry.split(":")
        own = {}
        for setting in settings:
            name, _, value = setting.partition("=")
            problem = f"--preset {entry}: '{setting}' is not an override"
            if not value:
                parser.error(f"{problem} such as bits=4")
            if (name := name.replace("-", "_")) not in _OVERRIDES + _SWITCHES:
                parser.error(f"{problem}; {advice_on(name, value, _OVERRIDES + _SWITCHES)}")
            own[name] = value
        if entry != "standard":  # which is always measured
            schemes[entry] = (preset, {**shared, **own})
    stems = [spec.stem for spec in specs]
    for spec in specs:
        if not stat.S_ISREG(_mode(spec)):
            parser.error(f"--spec {spec}: there is no such file")
        taken = spec.stem in (*schemes, "standard") or stems.count(spec.stem) > 1
        schemes[str(spec.absolute()) if taken else spec.stem] = (spec, shared)
    return schemes


def _asks_help(words: list[str]) -> bool:
    return "-h" in words or "--help" in words


def _with_hyphens(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _mode(path: Path) -> int:
    """0 for what is not there or cannot be reached, where pathlib's tests may raise."""
    try:
        return path.stat().st_mode
    except OSError:
        return 0


def _folder(text: str) -> Path:
    if (mode := _mode(Path(text))) and not stat.S_ISDIR(mode):
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)


def _spec_file(text: str) -> Path:
    path = Path(text)
    if text.endswith("/") or stat.S_ISDIR(mode := _mode(path)):
        raise argparse.ArgumentTypeError(f"{text} is a folder, not a file for the spec")
    # The file is replaced, and a link to it stays.
    return path.resolve() if stat.S_ISREG(mode) else path


def _without_comma(text: str) -> str:
    if "," in text:
        raise argparse.ArgumentTypeError(f"'{text}' {_HAS_COMMA}")
    return text


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch("[0-9]{1,9}", _without_comma(text)) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"'{text}' is not a number from {least} to {most}")
        return int(text)

    return parse


def _lengths(text: str) -> list[int]:
    return [] if text == "none" else [_whole(16, _MAX_TOKENS)(part) for part in text.split(",")]


def _bits(text: str) -> float:
    try:
        bits = float(_without_comma(text))
    except ValueError:
        bits = math.nan
    if not 1 <= bits <= 16:
        raise argparse.ArgumentTypeError(f"'{text}' is not a number from 1 to 16")
    return bits
