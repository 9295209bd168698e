"""Every mode on every workload, against what the standard cache writes."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import kvx
from kvx.eval import _models, _outputs, _reports
from kvx.eval._measure import Bench, Turn, Workload, generate, progress
from kvx.eval._records import STANDARD, Row
from kvx.eval._sessions import CacheSession, Session
from kvx.eval.kvcachex import _scheme, _workloads
from kvx.eval.kvcachex._config import HINT, OUTPUTS, Config
from kvx.eval.kvcachex._sessions import CompressedSession, Scheme, Trace, UncachedSession
from kvx.eval.kvcachex._workloads import Prompt

_COMPRESSED = "kvcachex"
_DTYPES = {"float32": "f32", "fp32": "f32", "float16": "f16", "fp16": "f16", "bfloat16": "bf16"}
_WARMUP_TOKENS = 2


class Benchmark:
    def __init__(self, config: Config, folder: Path, files: dict[str, Path]) -> None:
        self._config, self._folder, self._hint_output = config, folder, files.get(HINT)
        self._paths = _outputs.Paths(*(files[key] for key in OUTPUTS))
        modes = dict.fromkeys(config["benchmark.modes"])
        self._modes = [mode for mode in modes if mode != "standard_cache"]
        self._told = 0  # notices
        self._scheme: Scheme | None = None
        self._traces: list[Trace] = []  # of the row being measured

        passages = _workloads.read_passages(config)
        self._tell()
        torch.manual_seed(config["runtime.seed"])
        self._subject = _load(config)
        self._prompts = _workloads.build(config, self._subject, passages)
        forced, greedy = "monitor.accuracy_warning_nll", "monitor.token_agreement_warning"
        self._run = self._subject.new_run(
            settings={**config.values, "no_effect": config.no_effect},
            notices=config.notices,
            nll_warning=config[forced] if config.uses(forced) else None,
            agreement_warning=config[greedy],
        )

    @torch.no_grad()
    def run(self) -> None:
        if _COMPRESSED in self._modes:
            prompts = [prompt.ids for prompt in self._prompts]
            self._scheme = _scheme.prepare(self._config, self._subject, prompts, self._hint_output)
            self._run.settings["spec"] = (self._scheme.library.path / "spec.mlir").read_text()
        else:
            self._config.notices.append(
                f"no effect, as benchmark.modes has no {_COMPRESSED}: compression, eviction, "
                "scheduler, edge, monitor.attention_decay"
            )
        self._save()
        self._link_usual_names()
        first = self._prompts[0]
        for _ in range(self._config["benchmark.warmup_runs"]):
            for mode in (STANDARD, *self._modes):
                self._write(self._start(mode, first), first, _WARMUP_TOKENS)
        for prompt in self._prompts:
            self._compare(prompt)
        self._run.finished = True
        self._save()
        print(_reports.table(self._run))

    def _compare(self, prompt: Prompt) -> None:
        """The teacher-forced tokens are those that the standard cache generates."""
        config = self._config
        reference = self._write(
            self._start(STANDARD, prompt), prompt, config["model.max_new_tokens"]
        )
        turns = [Turn(step, reference[:, :0]) for step in prompt.steps[:-1]]
        workload = Workload(prompt.name, [*turns, Turn(prompt.steps[-1], reference)])
        bench = Bench(self._subject, workload)
        repetitions = config["benchmark.repetitions"]
        again = (Bench(self._subject, workload).standard for _ in range(repetitions - 1))
        self._add(_pooled([bench.standard, *again]), prompt, reference)
        for mode in self._modes:
            self._traces.clear()
            start = self._starter(mode, prompt)
            row = _pooled([bench.measure(mode, start) for _ in range(repetitions)])
            if self._traces:
                self._add_traces(row)
            self._add(row, prompt, reference)

    def _add(self, row: Row, prompt: Prompt, reference: torch.Tensor) -> None:
        if self._config["benchmark.greedy_similarity"]:
            # Having chosen every forced token by itself, the mode has already run freely.
            text = reference
            if row.top1_agreement != 1:
                text = self._write(self._start(row.scheme, prompt), prompt, reference.shape[1])
            row.greedy_agreement = (text == reference).double().mean().item()
            row.greedy_text = self._subject.tokenizer.decode(text[0])
        if not self._config["benchmark.teacher_forced_accuracy"]:
            row.nll = row.perplexity = row.kl_divergence = row.top1_agreement = None
        self._run.rows.append(row)
        self._save()
        done = f"{len(self._run.rows)} of {len(self._prompts) * (len(self._modes) + 1)}"
        print(f"kvx-eval: {done}: {row.workload}, {row.scheme}", file=sys.stderr)

    def _add_traces(self, row: Row) -> None:
        config = self._config
        row.details["repetitions"] = [dataclasses.asdict(trace) for trace in self._traces]
        peaks = (trace.peak_cache_bytes for trace in self._traces)
        row.peak_cache_bytes = max(row.peak_cache_bytes or 0, *peaks)
        where = f"{row.workload}, {row.scheme}"
        memory, limit = max(x.peak_memory_bytes for x in self._traces), "edge.max_memory_bytes"
        if config.uses(limit) and memory > config[limit]:
            config.notices.append(f"{where}: the process held {memory} bytes, over {limit}")
        budgets = [decision.budget for trace in self._traces for decision in trace.decisions]
        if config.budget and budgets and min(budgets) < config.budget["first"]:
            config.notices.append(
                f"{where}: the scheduler cut the budget from {config.budget['first']} tokens to "
                f"{min(budgets)}, so the results depend on this machine's speed and memory"
            )
        if config.uses("scheduler.compression_interval") and not any(
            x.rebuilds for x in self._traces
        ):
            config.notices.append(
                f"{where}: too few tokens were held for {config['compression.method']} to begin"
            )

    def _starter(self, mode: str, prompt: Prompt) -> Callable[[], Session]:
        return lambda: self._start(mode, prompt)

    def _start(self, mode: str, prompt: Prompt) -> Session:
        model = self._subject.model
        if mode != _COMPRESSED:
            return CacheSession(model) if mode == STANDARD else UncachedSession(model)
        assert self._scheme is not None
        session = CompressedSession(model, self._scheme, prompt.ids.shape[1])
        self._traces.append(session.trace)
        return session

    def _write(self, session: Session, prompt: Prompt, tokens: int) -> torch.Tensor:
        for step in prompt.steps[:-1]:
            session.feed(step)
        with progress(f"generating, {prompt.name}", tokens) as bar:
            return generate(session, prompt.steps[-1], tokens, bar.update)

    def _save(self) -> None:
        self._tell()
        _outputs.write(self._run, self._paths)

    def _tell(self) -> None:
        for notice in self._config.notices[self._told :]:
            print(f"kvx-eval: note: {_reports.one_line(notice)}", file=sys.stderr)
        self._told = len(self._config.notices)

    def _link_usual_names(self) -> None:
        """Any run has these two at the top of its folder."""
        usual, ours = _outputs.Paths.under(self._folder), self._paths
        for link, path in ((usual.metrics, ours.metrics), (usual.dashboard, ours.dashboard)):
            if link.is_symlink():
                link.unlink()
            try:
                if link != path:
                    link.symlink_to(path.relative_to(self._folder))
            except OSError as error:
                self._config.notices.append(f"{link} is not a link to {path}: {error.strerror}")


def _load(config: Config) -> _models.Subject:
    device, name = config["runtime.device"], config["model.name"]
    if device == "cuda" and not torch.cuda.is_available():
        config.notices.append("runtime.device is cuda, but PyTorch has no GPU, so the CPU is used")
        device = "cpu"
    if (folder := config.find(name)) and folder.is_dir():
        name = str(folder)
    dtype = _DTYPES.get(config["runtime.dtype"], config["runtime.dtype"])
    if "/" in (attention := config["model.attention_implementation"]):
        raise kvx.InvalidArgumentError(
            f"model.attention_implementation is {attention}, but code from the hub is never run"
        )
    options = {"revision": config["model.revision"], "attn_implementation": attention}
    try:
        return _models.load(name, device, dtype, **options)
    except kvx.Error as error:
        key = "model.name" if name in str(error) else "runtime.device"
        raise type(error)(f"{key}: {error}") from None


def _pooled(rows: Sequence[Row]) -> Row:
    """The first repetition's row, with the times and the peak of them all."""
    row = rows[0]
    if len(rows) > 1:
        latencies = [sample.latency_ms for each in rows for sample in each.samples]
        row.latency_ms_mean = float(np.mean(latencies))
        row.latency_ms_p95 = float(np.percentile(latencies, 95))
        row.tokens_per_second = 1000 / row.latency_ms_mean
        row.prefill_ms = float(np.mean([each.prefill_ms or 0 for each in rows]))
        row.peak_cache_bytes = max(each.peak_cache_bytes or 0 for each in rows)
    return row
