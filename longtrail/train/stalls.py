"""Notice a GRPO run that goes on taking steps and learns nothing, or learns from a skewed part of them."""

from collections import Counter
from dataclasses import dataclass, field

from longtrail.core.errors import LongtrailError
from longtrail.core.records import Group, Stop
from longtrail.core.terminal import in_words, say

_FLAT_GROUPS, _FLAT_STEPS = 100, 3
_LOST_SHARE, _LOSSY_STEPS = 0.2, 3


def is_flat(group: Group) -> bool:
    """No rollout has an advantage over another."""
    return len({trajectory.reward for trajectory in group if not trajectory.lost}) < 2


@dataclass
class Stalls:
    max_staleness: int
    _steps: int = 0
    _lossy_steps: int = 0
    _flat_steps: int = 0
    _flat_groups: int = 0
    _outcomes: Counter[str] = field(default_factory=Counter)
    """Of the episodes since a group last had an advantage."""

    def check(self, step: int, groups: list[Group]) -> None:
        self._steps += 1
        self._check_losses(step, groups)
        if not all(map(is_flat, groups)):
            self._flat_steps, self._flat_groups, self._outcomes = 0, 0, Counter()
            return
        self._flat_steps, self._flat_groups = self._flat_steps + 1, self._flat_groups + len(groups)
        self._outcomes.update(
            t.outcome if t.stop is Stop.ANSWERED or t.lost else f"unanswered at the {t.stop}"
            for group in groups
            for t in group
        )
        if self._flat_steps >= _FLAT_STEPS and self._flat_groups >= _FLAT_GROUPS:
            raise LongtrailError(f"{self._why_flat()}\nTo keep the model as it is, set grpo.max_steps={step}")

    def finish(self) -> None:
        """For a run too short to be stopped."""
        if self._flat_steps == self._steps > 0:
            say(f"warning: {self._why_flat()}")

    def _check_losses(self, step: int, groups: list[Group]) -> None:
        lost = [trajectory for group in groups for trajectory in group if trajectory.lost]
        self._lossy_steps = (self._lossy_steps + 1) * (len(lost) > _LOST_SHARE * sum(map(len, groups)))
        # One outage touches every batch that is under way.
        if self._lossy_steps >= _LOSSY_STEPS + self.max_staleness:
            raise LongtrailError(
                f"grpo: over {_LOST_SHARE:.0%} of the episodes were lost in each of {self._lossy_steps} "
                f"steps, and the rest are no fair sample. The last: {lost[-1].failure}"
            )
        if lost:
            say(f"grpo: step {step} left out {len(lost)} episodes. The last: {lost[-1].failure}")

    def _why_flat(self) -> str:
        commonest = self._outcomes.most_common(1)[0][0]
        advice = {
            "correct": "The questions are too easy: use harder ones, or the filter",
            "wrong": "Check the answers and the judge, or use easier questions or a longer cold start",
        }.get(commonest, "Raise that limit in `agent`, or use a longer cold start")
        if len(self._outcomes.keys() & {"correct", "wrong"}) == 2:
            advice = "Check reward.function if it is set, and that grpo.temperature lets rollouts differ"
        return (
            f"grpo: all {self._flat_groups} groups of the last {self._flat_steps} steps had zero advantage, "
            f"since their rollouts got equal rewards ({in_words(self._outcomes)}). {advice}"
        )
