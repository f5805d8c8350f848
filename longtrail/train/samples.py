"""Turn trajectories into samples.

Masking, normalisation and key-step replay all end up in the weights, which are computed here for a whole
batch. The loss is then a plain weighted sum, whatever way the samples are packed or accumulated.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longtrail.core.records import Group, Trajectory

Floats = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Sample:
    """One context. All arrays but `ids` are aligned, with an entry for each trained token."""

    ids: NDArray[np.int32]
    trained: NDArray[np.int64]
    """Positions in `ids`."""
    weights: Floats
    advantages: Floats
    sampler_logprobs: Floats
    steps: NDArray[np.int64]
    keys: NDArray[np.bool_]
    """Only for logging."""


def whole_sample(ids: Sequence[int], weight: float = 0) -> Sample:
    """Every token but the first is trained, as one step."""
    trained, zeros = np.arange(1, len(ids)), np.zeros(len(ids) - 1)
    return Sample(np.array(ids, np.int32), trained, zeros + weight, zeros, zeros, trained * 0, zeros != 0)


def sft_samples(batch: Sequence[Trajectory], replay_weight: float) -> list[Sample]:
    """L = mean loss of all trained tokens + replay_weight * mean, over key steps, of a step's mean loss."""
    steps = [step for trajectory in batch for step in trajectory.steps]
    per_token = 1 / sum(step.end - step.start for step in steps)
    per_key_step = replay_weight / max(sum(step.key for step in steps), 1)
    samples = []
    for trajectory in batch:
        lengths, keys = _lengths_and_keys(trajectory)
        samples += _samples(trajectory, per_token + keys * per_key_step / lengths, np.ones(len(keys)))
    return samples


def grpo_samples(
    groups: Sequence[Group], objective: str, replay_weight: float, with_kl: bool = False
) -> list[Sample]:
    """Every scored trajectory weighs the same. Without KL, steps with no advantage add no gradient."""
    scored, samples = [t for group in groups for t in group if not t.lost], []
    for trajectory in scored:
        advantages = np.array([step.advantage for step in trajectory.steps], float)
        if (kept := (advantages != 0) | with_kl).any():
            lengths, keys = _lengths_and_keys(trajectory)
            shares = (1 + replay_weight * keys) * (lengths if objective == "token" else 1)
            samples += _samples(trajectory, shares / shares.sum() / lengths / len(scored) * kept, advantages)
    return samples


def _lengths_and_keys(trajectory: Trajectory) -> tuple[Floats, Floats]:
    steps = trajectory.steps
    return np.array([s.end - s.start for s in steps], float), np.array([s.key for s in steps], float)


def _samples(trajectory: Trajectory, token_weights: Floats, advantages: Floats) -> list[Sample]:
    """`token_weights` and `advantages` have one entry for each step. One that weighs nothing is left out."""
    samples, keys = [], np.array([step.key for step in trajectory.steps])
    for segment, ids in enumerate(trajectory.segments):
        numbers = [
            n for n, step in enumerate(trajectory.steps) if step.segment == segment and token_weights[n]
        ]
        if steps := [trajectory.steps[number] for number in numbers]:
            step_of_token = np.repeat(numbers, [step.end - step.start for step in steps])
            sample = Sample(
                ids=np.array(ids[: steps[-1].end], np.int32),
                trained=np.concatenate([np.arange(step.start, step.end) for step in steps]),
                weights=token_weights[step_of_token],
                advantages=advantages[step_of_token],
                sampler_logprobs=np.concatenate([s.logprobs or np.zeros(s.end - s.start) for s in steps]),
                steps=step_of_token,
                keys=keys[step_of_token],
            )
            samples.append(sample)
    return samples
