"""Whether one node's scores really differ from another's, over items and over seeds."""

import math
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np

from longtrail.core.config_types import Section
from longtrail.evaluate.accuracy import paired_gain
from longtrail.evaluate.results import SIGNIFICANT

_MOST_VALUES = 500


@dataclass(frozen=True)
class Scores:
    """Of one node with one seed."""

    items: list[float]
    asked: str
    """Equal where the items are the same."""
    facts: dict[str, float]


class Comparison(Section):
    against: str
    gain: float
    interval: tuple[float, float] | None
    """At 95%. One number from one seed has none."""
    is_clear: bool
    is_identical: bool


def compare(against: str, before: list[Scores], after: list[Scores]) -> Comparison:
    """Seed by seed. The errors from seeds and from items are added, so what they share counts twice."""
    changes = [np.subtract(new.items, old.items) for old, new in zip(before, after, strict=True)]
    by_seed = [float(change.mean()) for change in changes]
    gain, below, above, p_value = fmean(by_seed), 0.0, 0.0, 0.0
    same_items = len({scores.asked for scores in before}) == 1
    by_item = np.mean(changes, 0) if same_items else np.concatenate(changes)
    if len(by_item) > 1:
        if len(np.unique(by_item)) > _MOST_VALUES:
            # The bootstrap's memory grows with the distinct values, so items are pooled in blocks.
            blocks = np.array_split(by_item, _MOST_VALUES)
            by_item = np.array([block.sum() for block in blocks]) * _MOST_VALUES / len(by_item)
        paired = paired_gain([0] * len(by_item), by_item.tolist())
        below, above = paired["gain"] - paired["low"], paired["high"] - paired["gain"]
        p_value = paired["p_value"]
    seeds = _t_interval(by_seed) if len(by_seed) > 1 else 0
    low, high = gain - math.hypot(below, seeds), gain + math.hypot(above, seeds)
    has_interval = len(by_item) > 1 or len(by_seed) > 1
    return Comparison(
        against=against,
        gain=gain,
        interval=(low, high) if has_interval else None,
        is_clear=has_interval and not low <= 0 <= high and p_value < SIGNIFICANT,
        is_identical=not any(change.any() for change in changes),
    )


def _t_interval(values: list[float]) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(len(values) - 1, 1 - SIGNIFICANT / 2)) * stdev(values) / math.sqrt(len(values))
