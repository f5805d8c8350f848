"""Advantages within a question's group."""

import statistics
from collections.abc import Sequence
from random import Random

from longtrail.core.records import Group


def group_advantages(rewards: Sequence[float]) -> list[float]:
    # Exactly zero for equal rewards, which rounding in the mean would not give.
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + 1e-4) for reward in rewards]


def assign_advantages(groups: Sequence[Group], bonus: float, shuffler: Random | None = None) -> None:
    """To each step of the trajectories that were not lost. The control's `shuffler` swaps their rewards."""
    for group in groups:
        scored = [trajectory for trajectory in group if not trajectory.lost]
        donors = shuffler.sample(scored, len(scored)) if shuffler else scored
        for trajectory, advantage in zip(scored, group_advantages([t.reward for t in donors]), strict=True):
            for step in trajectory.steps:
                step.advantage = advantage + bonus * (trajectory.correct and step.key)
