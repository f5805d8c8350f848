"""Seconds of GRPO until the held-out accuracy has gained a set amount, and what SFT gains in that time."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from rich.console import Console
from rich.table import Table
from torch import Tensor

from benchmarks.grpo_trainers import ours, peer, scratch_run
from benchmarks.harness import Figures, run_trial
from longtrail.core.config import Config
from longtrail.core.hardware import compute_dtype
from longtrail.core.terminal import say
from longtrail.pipeline.cold_start import Sft
from longtrail.pipeline.run import Run
from longtrail.train.checkpoints import Checkpoints
from longtrail.train.learner import Learner
from longtrail.train.losses import sft_objective
from longtrail.train.samples import sft_samples
from longtrail.train.schedule import plan_batches

_STEPS_BETWEEN_TESTS = 2
_PATIENCE = 3
"""TRL is stopped after the step in which it has had this many times Longtrail's seconds."""


@dataclass
class Snapshot:
    weights: dict[str, Tensor]

    @classmethod
    def of(cls, tensors: Iterable[tuple[str, Tensor]]) -> "Snapshot":
        return cls({name: tensor.detach().to(compute_dtype("auto"), copy=True) for name, tensor in tensors})

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self.weights.items())


def _accuracy(config: Config, model: Path, snapshot: Snapshot | None = None) -> float:
    """By Longtrail's loop, greedily. No thread outlives it, since an idle one slows OpenMP for TRL."""
    with scratch_run(config) as run:
        scheduler = run.scheduler("eval", model)
        if snapshot:
            run.wait(scheduler.agent.policy.update, snapshot)
        return fmean(t.reward for (t,) in run.wait(scheduler.groups, run.inputs.eval_questions, 1))


def time_to_accuracy(config: Config, out: Path, gain: float, seeds: int) -> dict[str, Any]:
    """A side that never gets there counts with the time that it had, and `reached` says so."""
    model = out / "sft" / "model"
    # Rounding must not make an exact gain fall short.
    target = (start := _accuracy(config, model)) + gain - 1e-9
    say(f"The cold start scores {start:.1%}, so the target is {target:.1%}")
    sides: dict[str, list[Figures]] = {"Longtrail": [], "TRL": [], "SFT alone": []}
    for seed in range(seeds):
        we = run_trial("Longtrail", partial(_ours, config, seed, model, target))
        sides["Longtrail"].append(we)
        sides["TRL"].append(
            run_trial("TRL", partial(_peer, config, seed, model, target, _PATIENCE * we["seconds"]))
        )
        sides["SFT alone"].append(run_trial("SFT alone", partial(_sft, config, seed, model, we["seconds"])))
    table = Table("", "seconds", "steps", "accuracy", box=None)
    for name, trials in sides.items():
        table.add_row(name, *(", ".join(f"{t[c.header]:.3g}" for t in trials) for c in table.columns[1:]))
    Console(width=160).print(table)
    we, theirs, _ = (median(trial["seconds"] for trial in trials) for trials in sides.values())
    reached = {name: sum(t["accuracy"] >= target for t in trials) for name, trials in sides.items()}
    return {"ours": we, "peer": theirs, "ratio": theirs / we, "unit": "seconds", "reached": reached}


def _ours(config: Config, seed: int, model: Path, target: float) -> Figures:
    """Rollouts would run on while a clock was stopped, so the tests come after the training."""
    kept: list[tuple[int, float, Snapshot]] = []
    clock = _Clock()

    def keep(step: int, tensors: Iterable[tuple[str, Tensor]]) -> None:
        if clock.is_test_due(step):
            kept.append((step, clock.seconds, Snapshot.of(tensors)))

    ours(config, model, after_step=keep, seed=seed)
    for step, seconds, snapshot in kept:
        figures = {"seconds": seconds, "steps": step, "accuracy": _accuracy(config, model, snapshot)}
        say(str(figures))
        if figures["accuracy"] >= target:
            break
    return figures


def _peer(config: Config, seed: int, model: Path, target: float, limit: float) -> Figures:
    """It keeps fp32 master weights, since bf16 would round most of each update away."""
    figures, clock = {}, _Clock()

    def test(step: int, tensors: Iterable[tuple[str, Tensor]]) -> bool:
        if not clock.is_test_due(step) and clock.seconds < limit:
            return False
        figures.update(seconds=clock.seconds, steps=step)
        figures.update(accuracy=_accuracy(config, model, Snapshot.of(tensors)))
        say(str(figures))
        clock.set(figures["seconds"])
        return figures["accuracy"] >= target or figures["seconds"] >= limit

    peer(config, model, after_step=test, seed=seed)
    return figures


def _sft(config: Config, seed: int, model: Path, seconds: float) -> Figures:
    """The cold start's own run goes on. A fresh optimizer's first steps would undo it."""
    with Run(config) as run:
        (phase,) = Sft(run).phases()
        batches = plan_batches(phase.trajectories, config.sft.model_copy(update={"epochs": 100}), seed + 1)
        learner = Learner(model, config.learner, compute_dtype("auto"))
        with Checkpoints(config, "sft", len(phase.trajectories)).training(learner):
            clock, steps = _Clock(), 0
            while clock.seconds < seconds:
                samples = sft_samples(batches[steps := steps + 1], phase.replay_weight)
                learner.step(samples, sft_objective, config.sft.learning_rate)
        spent, snapshot = clock.seconds, Snapshot.of(learner.tensors())
        return {"seconds": spent, "steps": steps, "accuracy": _accuracy(config, model, snapshot)}


class _Clock:
    def __init__(self) -> None:
        self.set(0)

    def set(self, seconds: float) -> None:
        self._zero = time.perf_counter() - seconds

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._zero

    def is_test_due(self, step: int) -> bool:
        """It starts at step 0, so that loading is not timed."""
        if not step:
            self.set(0)
        return bool(step) and step % _STEPS_BETWEEN_TESTS == 0
