"""How many tokens to keep, from step to step."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import torch

from kvx.eval.kvcachex._config import Config

# The budget grows only below these shares of the thresholds at which it shrinks.
_CALM_MEMORY = 0.5
_CALM_LATENCY = 0.7


class Decision(NamedTuple):
    budget: int
    memory_pressure: float
    latency_pressure: float


class Scheduler:
    def __init__(self, config: Config, prompt_tokens: int) -> None:
        self._config = config
        by_ratio = max(int(config["eviction.target_keep_ratio"] * prompt_tokens), 1)
        floor = config["eviction.min_tokens_to_keep"]
        self.budget: int = config.budget["first"] if config.budget else max(by_ratio, floor)
        self.history: list[Decision] = []

    def parts(self) -> dict[str, int]:
        """The budget as `set_budget` takes it. The recent tokens shrink to fit."""
        unpinned = max(self.budget - self._config["eviction.pin_first_tokens"], 1)
        recent = min(self._config["eviction.recent_tokens_to_keep"], unpinned)
        return {"heavy_tokens": unpinned - recent, "recent_tokens": recent}

    def observe(self, memory_bytes: int, latency_ms: float) -> None:
        """Takes what the last step cost, and sets the budget of the next."""
        config = self._config
        if not config.budget or not config.uses("scheduler.grow_factor"):
            return
        slow, full = (
            config[f"scheduler.pressure_{x}"] for x in ("latency_ms", "memory_utilization")
        )
        memory = (
            memory_bytes / config["edge.max_memory_bytes"] if config["edge.simulate_edge"] else 0
        )
        latency = latency_ms / slow if slow else 0
        if memory >= full or latency >= 1:
            self.budget = int(self.budget * config["scheduler.shrink_factor"])
        elif memory <= full * _CALM_MEMORY and latency <= _CALM_LATENCY:
            self.budget = int(self.budget * config["scheduler.grow_factor"])
        self.budget = min(max(self.budget, config.budget["least"]), config.budget["most"])
        self.history.append(Decision(self.budget, memory, latency))


def memory_used(device: torch.device) -> int:
    """All that the process holds where the model is: weights, cache and the rest."""
    if device.type == "cuda":
        return int(torch.cuda.memory_allocated(device))
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGE_SIZE")
