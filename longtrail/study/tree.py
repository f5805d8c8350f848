"""The hypothesis tree, and the file that holds it."""

import difflib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from longtrail.core.errors import LongtrailError
from longtrail.core.storage import read_json, write_json
from longtrail.study.comparison import Comparison

ROOT = "baseline"
Status = Literal["pending", "running", "done", "merged", "pruned"]
Outcome = Literal["better", "worse", "noise", "unexercised", "refused", "crashed", "tampered", "repeated"]


class Node(BaseModel):
    id: str
    parent: str | None = None
    hypothesis: str
    settings: dict[str, Any] = {}
    """In a recipe's study, what it changes in its parent's config."""
    reference: str | None = None
    """In a repository's, its commit."""
    promise: float | None = None
    """The coordinator's value over cost. A person's hypothesis has none, and always runs."""
    status: Status = "pending"
    outcome: Outcome | None = None
    score: float | None = None
    by_seed: dict[int, float] = {}
    comparison: Comparison | None = None
    facts: dict[str, Any] = {}
    account: str = ""
    """What its executor learnt."""
    insight: str = ""
    notes: list[str] = []
    lessons: dict[str, str] = {}
    """Its descendants' insights and notes."""
    was_dispatched: bool = False

    @property
    def awaits_selection(self) -> bool:
        return self.promise is not None and not self.was_dispatched

    @property
    def taught(self) -> str:
        return " ".join(filter(None, [self.insight, *self.notes]))


class GateUse(BaseModel):
    node: str
    against: str
    seeds: list[int]
    result: Comparison | None = None
    passed: bool | None = None
    """None while it is under way."""


class Tree(BaseModel):
    objective: str
    basis: dict[str, Any]
    """What all its scores rest on."""
    seeds: list[int]
    is_accuracy: bool
    minimize: bool
    best: str = ROOT
    nodes: dict[str, Node]
    gate_uses: list[GateUse] = []
    job_seconds: float = 0
    rounds: int = 0
    """Of the coordinator."""
    feedback: list[str] = []
    """Why parts of the coordinator's last reply were refused."""

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            nearest = difflib.get_close_matches(name, self.nodes, n=1, cutoff=0)[0]
            raise LongtrailError(f"{name}: no such hypothesis. The nearest is {nearest}")
        return self.nodes[name]

    def ancestors(self, node: Node) -> Iterator[Node]:
        """Its parent first."""
        while node.parent:
            yield (node := self.nodes[node.parent])

    def walk(self, top: str = ROOT) -> Iterator[tuple[int, Node]]:
        """Depth first, with each node's depth below `top`."""
        children, stack = defaultdict(list), [(0, self[top])]
        for node in self.nodes.values():
            children[node.parent].append(node)
        while stack:
            depth, node = stack.pop()
            yield depth, node
            stack += [(depth + 1, child) for child in reversed(children[node.id])]

    def is_scored(self, node: Node) -> bool:
        """With every seed."""
        return len(node.by_seed) == len(self.seeds)

    def ready(self) -> list[Node]:
        """Those with work left, whose ancestors have none. The baseline runs beside its children."""
        left = [
            node
            for node in self.nodes.values()
            if node.status in ("pending", "running")
            or (
                node.by_seed
                and not self.is_scored(node)
                and node.status != "pruned"
                and node.outcome != "crashed"
            )
        ]
        names = {node.id for node in left} - {ROOT}
        return [node for node in left if not any(above.id in names for above in self.ancestors(node))]

    def improves(self, change: float) -> bool:
        return change < 0 if self.minimize else change > 0

    def prune(self, name: str, reason: str) -> None:
        """With all below it. They stay, so that their ideas are not tried again."""
        below = [node for _, node in self.walk(name)]
        if any(node.id == self.best for node in below):
            raise LongtrailError(f"{name}: the best so far, {self.best}, would go with it")
        for node in below:
            node.status = "pruned"
        self[name].notes += [f"Pruned: {reason}"] * bool(reason)

    def carry_insights_up(self) -> None:
        for node in self.nodes.values():
            if taught := node.taught:
                for ancestor in self.ancestors(node):
                    ancestor.lessons[node.id] = taught


@dataclass(frozen=True)
class Store:
    """Threads and commands may change the tree at once, so each change reads it afresh under a lock."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / "tree.json"

    def read(self) -> Tree:
        if not self.path.exists():
            raise LongtrailError(f"{self.folder}: not a study's folder, since it has no {self.path.name}")
        try:
            return Tree.model_validate(read_json(self.path))
        except ValidationError as error:
            raise LongtrailError(f"{self.path}: damaged: {error}") from error

    @contextmanager
    def edit(self, first: Tree | None = None) -> Iterator[Tree]:
        """`first` is the tree if none is stored. After an error nothing has changed."""
        if not (first or self.path.exists()):
            self.read()
        with FileLock(self.folder / ".tree.lock"):
            tree = first if first and not self.path.exists() else self.read()
            yield tree
            tree.carry_insights_up()
            write_json(self.path, tree.model_dump(mode="json"))
