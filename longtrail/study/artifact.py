"""What a study needs of the thing that it improves: a training recipe, or a git repository."""

from typing import Protocol

from longtrail.core.records import Json
from longtrail.study.comparison import Scores
from longtrail.study.jobs import Jobs
from longtrail.study.tree import Node, Outcome, Tree


class NodeError(Exception):
    """A node gives no score. That says nothing of its hypothesis, and the study goes on."""

    def __init__(self, reason: str, outcome: Outcome = "crashed") -> None:
        super().__init__(reason)
        self.outcome = outcome


class Artifact(Protocol):
    def root(self) -> Node:
        """For a new study."""

    def basis(self, root: Node) -> Json:
        """What must stay as it is for scores to be comparable. It also checks the study's settings."""

    def admit(self, tree: Tree, node: Node) -> None:
        """Raise `LongtrailError` if it would edit the evaluation, change nothing or repeat an idea."""

    def implement(self, jobs: Jobs, name: str) -> None:
        """Whatever the node's seeds share."""

    def score(self, jobs: Jobs, name: str, seed: int, held_out: bool) -> Scores: ...

    def crown(self, node: Node) -> None:
        """It is now the best."""
