#!/usr/bin/env python3
"""Prints a Markdown table of what eviction costs and saves, on the standard model.

A row that fails is reported on standard error; the others are still measured. Two rows compare
with PyTorch, which needs a CUDA GPU: on another device they give kvx's time alone.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from kvx_commands import CommandError, Libraries, Measurement, add_flags, markdown_table
from script_flags import Parser, workloads

SPECS = {
    "kivi": ["--preset", "kivi"],
    "h2o": ["--preset", "kivi", "--policy", "h2o"],
    "minikv": ["--preset", "minikv", "--layers", "32"],
}
# Under plain noise old tokens have an unbeatable lead, and every eviction hits a new one. The
# others make holes in old pages, whose keys are then quantized again and again.
KEY_NORMS = {
    "plain noise": [],
    "long-tailed key norms": ["--tail", "0.5"],
    "long-tailed norms that grow": ["--tail", "0.5", "--growth", "2"],
}

Row = list[str]


class PyTorch(NamedTuple):
    flash_microseconds: Callable[[int], float]
    cudnn_microseconds: Callable[[int, int], float]
    versions: str


def load_pytorch(device: str) -> PyTorch | None:
    if not device.startswith("cuda:"):
        return None
    try:
        import torch
        from torch_attention import cudnn_microseconds, flash_microseconds, versions
    except ImportError as error:
        raise CommandError(f"on CUDA, PyTorch is needed: {error}") from None
    if not torch.cuda.is_available():
        raise CommandError(f"--device: PyTorch finds no CUDA GPU {device}")
    torch.cuda.set_device(device)
    return PyTorch(flash_microseconds, cudnn_microseconds, versions())


class Rows:
    def __init__(self, libraries: Libraries, pytorch: PyTorch | None) -> None:
        self.libraries = libraries
        self.flags = libraries.flags
        self.pytorch = pytorch
        self.devices: set[str] = set()

    def count(self, name: str, *flags: object) -> Measurement:
        text = self.libraries.on_device("kvx-eviction-memory", name, *flags)
        counts: Measurement = json.loads(text)
        return counts

    def bench(self, name: str, workload: str, *flags: object) -> Measurement:
        (row,) = self.libraries.bench(name, "--workload", workload, *flags)
        self.devices.add(row["device_name"])
        return row

    def steady(self, data: str) -> Iterator[Row]:
        kept, steps = self.flags.kept, self.flags.steps
        run = self.count("h2o", "--steady", kept, "--steps", steps, *KEY_NORMS[data])
        needed = run["pages_needed"]
        yield [
            f"Pages held / pages needed, `h2o` on `kivi`, {kept} kept, {data}",
            f"{run['mean_pages'] / needed:.2f}x",
            f"peak {run['peak_pages'] / needed:.2f}x, in the second half of {steps} steps; "
            f"{run['old_evictions']:.1%} of evictions hit the older half",
        ]
        yield [
            "Error of 2-bit keys after that run / one quantization",
            f"{run['key_error_ratio']:.2f}x",
            f"{run['old_key_error_ratio']:.2f}x in the older half",
        ]

    def scoring(self) -> Iterator[Row]:
        tokens = self.flags.prompt
        flags = ("--append", "--replays", 3, "--rotate-mb", 0)
        append = self.bench("minikv", f"1x{tokens}", *flags)["append_us"]
        label = f"Scoring, cutting and storing a {tokens}-token prompt / flash attention"
        if self.pytorch:
            flash = self.pytorch.flash_microseconds(tokens)
            yield [label, f"{append / flash:.2f}x", f"{append:.0f} us against {flash:.0f}"]
        else:
            yield [label, "needs CUDA", f"{append:.0f} us"]

    def scratch(self) -> Iterator[Row]:
        held = self.count("minikv", "--prompt", self.flags.prompt)
        scratch, ledgers, f16 = (
            held[key] for key in ("scratch_bytes", "ledger_bytes", "bytes_f16")
        )
        yield [
            f"Scratch and ledgers for that / the prompt's fp16 cache, {held['layers']} layers",
            f"{(scratch + ledgers) / f16:.2%}",
            f"scratch {scratch / 1e6:.1f} MB and ledgers {ledgers / 1e6:.1f}, of {f16 / 1e6:.0f}",
        ]

    def decode(self) -> Iterator[Row]:
        workload = self.flags.workload
        for name in ("kivi", "h2o"):
            self.libraries.tune(name, "--workload", workload)
        kivi = self.bench("kivi", workload)["step_us"]
        # Long enough to pay for holes and repacks.
        steps = min(max(self.context() // 4, 1), 4096)
        for label, flags in (
            (f"A step of `h2o` on `kivi` / one of `kivi`, {workload} kept", []),
            ("The same for sequences that began at different steps", ["--staggered"]),
        ):
            h2o = self.bench("h2o", workload, "--steps", steps, "--replays", 3, *flags)["step_us"]
            detail = f"{h2o:.1f} us, the mean of {steps} steps, against {kivi:.1f}"
            yield [label, f"{h2o / kivi:.2f}x", detail]

    def after_prompt(self) -> Iterator[Row]:
        workload = self.flags.workload
        batch = int(workload.partition("x")[0])
        self.libraries.tune("minikv", "--workload", f"{batch}x{max(self.context() // 2, 1)}")
        step = self.bench("minikv", workload, "--prompt")
        label = f"cuDNN on the whole fp16 cache / `minikv`, after {workload} prompts"
        detail = f"{step['step_us']:.1f} us with {step['kept']:.0f} kept"
        if self.pytorch:
            cudnn = self.pytorch.cudnn_microseconds(batch, self.context())
            yield [label, f"{cudnn / step['step_us']:.2f}x", f"{cudnn:.1f} us against {detail}"]
        else:
            yield [label, "needs CUDA", detail]

    def context(self) -> int:
        return workloads(self.flags.workload)[0][1]

    def by_name(self) -> dict[str, list[Callable[[], Iterator[Row]]]]:
        return {
            "steady": [partial(self.steady, data) for data in KEY_NORMS],
            "prompt": [self.scoring, self.scratch],
            "h2o": [self.decode],
            "minikv": [self.after_prompt],
        }


def parse_flags() -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add_flags(parser)
    default = "; default: %(default)s"
    parser.add_argument("--kept", type=int, default=4096, help="in the steady state" + default)
    parser.add_argument("--steps", type=int, default=16384, help="of that run" + default)
    parser.add_argument("--prompt", type=int, default=16384, help="tokens to score" + default)
    parser.add_argument("--workload", default="32x8192", help="of the decode steps" + default)
    groups = ["steady", "prompt", "h2o", "minikv"]
    parser.add_argument("--only", nargs="+", choices=groups, default=groups, help="these rows")
    flags = parser.parse_args()
    try:
        (_,) = workloads(flags.workload)
    except argparse.ArgumentTypeError as error:
        parser.error(f"--workload: {error}")
    except ValueError:
        parser.error("--workload: give one BATCHxCONTEXT")
    return flags


def main() -> int:
    flags = parse_flags()
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        libraries = Libraries(Path(folder), flags)
        with ThreadPoolExecutor() as pool:
            generating = pool.submit(libraries.generate, SPECS)
            rows = Rows(libraries, load_pytorch(flags.device))
        for error in generating.result().values():
            raise error

        print(markdown_table(["Benchmark", "Result", "From"], []))
        for name in flags.only:
            for measure in rows.by_name()[name]:
                try:
                    for row in measure():
                        print(f"| {' | '.join(row)} |", flush=True)
                except (CommandError, RuntimeError) as error:  # the latter are PyTorch's
                    print(f"error: {name}: {error}", file=sys.stderr)
                    failed = True
    beside = f", beside {rows.pytorch.versions}" if rows.pytorch else ""
    for device in rows.devices:
        print(f"\nMeasured on {device}{beside}.")
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CommandError as failure:
        sys.exit(f"error: {failure}")
