"""Which examples each step trains on, and at what rate. Both follow from the seed and how far a run is."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from longtrail.core.config import TrainingConfig

T = TypeVar("T")


@dataclass(frozen=True)
class Position:
    step: int = 0
    examples: int = 0
    """How far into the shuffled epochs. A run that ended on a short batch can go on from there."""


def plan_batches(
    items: Sequence[T], config: TrainingConfig, seed: int, done: Position = Position()
) -> dict[int, list[T]]:
    """The batches still to train, by step: shuffled epochs, end to end."""
    size, end = min(config.batch_size, len(items)), planned_examples(len(items), config, done)
    rng, order = random.Random(f"{seed}/order"), list[T]()
    while len(order) < end:
        order += rng.sample(items, len(items))
    return dict(enumerate((order[at : at + size] for at in range(done.examples, end, size)), done.step + 1))


def planned_examples(count: int, config: TrainingConfig, done: Position = Position()) -> int:
    """In the whole run. `max_steps` takes the place of `epochs`."""
    if config.max_steps:
        return done.examples + (config.max_steps - done.step) * min(config.batch_size, count)
    return config.epochs * count


def learning_rate(config: TrainingConfig, step: int) -> float:
    """For `step` counted from 1: a linear warm-up, then constant."""
    return config.learning_rate * min(step / max(config.warmup_steps, 1), 1)
