"""Find the peer's fastest settings, then alternate it with us, each trial in a fresh process."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from functools import partial
from statistics import median
from typing import Any

import torch
from rich.console import Console
from rich.table import Table

from longtrail.core.hardware import peak_memory_bytes
from longtrail.core.terminal import say

Figures = dict[str, float]
Trial = Callable[..., Figures]
"""Returns `speed`, and figures that show that both sides did the same work."""
# Memory that goes back to the kernel is slow to touch again on a virtual machine, which costs TRL most.
_KEEP_THE_HEAP = f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**34}:glibc.malloc.hugetlb=1"


def side_by_side(
    unit: str, ours: Trial, peers: dict[str, Trial], rounds: int, **shorter: Any
) -> dict[str, Any]:
    """The peer's settings are tried with the arguments in `shorter`."""
    tried = {} if len(peers) == 1 else dict(_try_each(peers, shorter))
    best = max(tried, key=lambda name: tried[name]["speed"]) if tried else next(iter(peers))
    results: dict[str, list[Figures]] = {"Longtrail": [], best: []}
    for _ in range(rounds):
        results["Longtrail"].append(run_trial("Longtrail", ours))
        results[best].append(run_trial(best, peers[best]))
    print_trials(unit, results | {f"tried: {name}": [figures] for name, figures in tried.items()})
    we, peer = (median(trial["speed"] for trial in trials) for trials in results.values())
    return {"ours": we, "peer": peer, "ratio": we / peer, "unit": unit, "peer_settings": best}


def print_trials(unit: str, results: dict[str, list[Figures]]) -> None:
    extras = [name for name in next(iter(results.values()))[0] if name != "speed"]
    table = Table("", unit, "range", "trials", *extras, box=None)
    for name, trials in results.items():
        speeds = [trial["speed"] for trial in trials]
        others = (f"{median(trial[extra] for trial in trials):.4g}" for extra in extras)
        table.add_row(
            name, f"{median(speeds):.0f}", f"{min(speeds):.0f}-{max(speeds):.0f}", str(len(trials)), *others
        )
    Console(width=160).print(table)


def run_trial(name: str, trial: Trial) -> Figures:
    os.environ["GLIBC_TUNABLES"] = _KEEP_THE_HEAP
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        figures = process.submit(_measured, trial).result()
    say(f"{name}: " + ", ".join(f"{key} {value:.4g}" for key, value in figures.items()))
    return figures


def _try_each(peers: dict[str, Trial], shorter: dict[str, Any]) -> list[tuple[str, Figures]]:
    tried = []
    for name, trial in peers.items():
        try:
            tried.append((name, run_trial(name, partial(trial, **shorter))))
        except (torch.OutOfMemoryError, BrokenProcessPool) as error:
            say(f"{name}: out of memory, or killed: {error}")
    return tried


def _measured(trial: Trial) -> Figures:
    with redirect_stdout(sys.stderr):
        return trial() | {"peak GB": peak_memory_bytes() / 1e9}
