"""Run nodes and record what came of them. Scores are stored as they come, so none is measured twice."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from longtrail.core.errors import LongtrailError
from longtrail.core.storage import read_json, write_json
from longtrail.core.terminal import Bar, progress, say
from longtrail.study.artifact import NodeError
from longtrail.study.comparison import Comparison, Scores, compare
from longtrail.study.jobs import Jobs, PrunedError
from longtrail.study.study import Study
from longtrail.study.tree import ROOT, Node, Outcome, Tree
from longtrail.study.views import finding

T = TypeVar("T")
_THREADS = 16


class Trials:
    def __init__(self, study: Study) -> None:
        self._study, self._store, self._seeds = study, study.store, list(study.settings.seeds)
        self._jobs = Jobs(study.settings, study.store)
        self._locks: dict[Path, threading.Lock] = defaultdict(threading.Lock)
        self._cause: BaseException | None = None

    def run(self, names: Sequence[str]) -> None:
        """The baseline may be among them, but no other's parent."""
        with progress("study", len(names) * len(self._seeds)) as bar:
            # An executor is told the baseline's score. A recipe's arms need not wait for it.
            if ROOT in names and len(names) > 1 and self._study.settings.repository:
                self._try(ROOT, bar)
                names = [name for name in names if name != ROOT]
            self._together([partial(self._try, name, bar) for name in names])

    def scores(
        self, name: str, seeds: Iterable[int], held_out: bool = False, bar: Bar | None = None
    ) -> list[Scores]:
        def score(seed: int) -> Scores | NodeError:
            path = self._study.out / ("gate" if held_out else "") / "scores" / f"{name}-seed{seed}.json"
            try:
                with self._locks[path]:
                    if not path.exists():
                        scores = self._study.artifact.score(self._jobs, name, seed, held_out)
                        write_json(path, asdict(scores), indent=None)
                result: Scores | NodeError = Scores(**read_json(path))
            except NodeError as error:
                if name == ROOT and not held_out:
                    raise LongtrailError(f"{ROOT} has no score, since {error}") from error
                result = error
            if bar:
                bar.advance()
            return result

        results = self._together([partial(score, seed) for seed in seeds])
        if errors := [result for result in results if isinstance(result, NodeError)]:
            raise errors[0]
        return [result for result in results if isinstance(result, Scores)]

    def compared(self, name: str, against: str, seeds: Sequence[int], held_out: bool = False) -> Comparison:
        before, after = (self.scores(node, seeds, held_out) for node in (against, name))
        for old, new in zip(before, after, strict=True):
            if old.asked != new.asked:
                raise NodeError(f"it was scored on other items than {against}: {new.asked}, not {old.asked}.")
        return compare(against, before, after)

    def _try(self, name: str, bar: Bar) -> None:
        with self._store.edit() as tree:
            tree[name].was_dispatched = True
            if tree[name].status == "pending":
                tree[name].status = "running"
        try:
            self._study.artifact.implement(self._jobs, name)
            scores = self.scores(name, self._seeds, bar=bar)
            scored = (node.id for node in tree.ancestors(tree[name]) if tree.is_scored(node))
            comparison = None if name == ROOT else self.compared(name, next(scored, ROOT), self._seeds)
        except PrunedError:
            return
        except NodeError as error:
            with self._store.edit() as tree:
                _conclude(tree[name], error.outcome, f"Not scored, since {error}")
        else:
            with self._store.edit() as tree:
                _record(tree, tree[name], dict(zip(self._seeds, scores, strict=True)), comparison)
        say(f"{name}: {tree[name].insight}")

    def _together(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """A signal, or a failure of the study itself, stops every job."""
        with ThreadPoolExecutor(max(self._study.settings.parallel, len(self._seeds), _THREADS)) as pool:
            futures = [pool.submit(task) for task in tasks]
            try:
                for future in as_completed(futures):
                    with suppress(PrunedError):
                        future.result()
            except BaseException as error:
                self._cause = self._cause or error
                self._jobs.stop()
                pool.shutdown(cancel_futures=True)
                # Other threads end as stopped, which would hide why.
                raise self._cause from None
        return [future.result() for future in futures]


def _record(tree: Tree, node: Node, scores: dict[int, Scores], comparison: Comparison | None) -> None:
    node.by_seed = {seed: fmean(own.items) for seed, own in scores.items()}
    node.score, node.comparison = fmean(node.by_seed.values()), comparison
    facts = [own.facts for own in scores.values()]
    node.facts |= {name: fmean(own[name] for own in facts) for name in facts[0]}
    outcome: Outcome | None = None
    if comparison and comparison.is_clear:
        outcome = "better" if tree.improves(comparison.gain) else "worse"
    elif comparison:
        outcome = "unexercised" if comparison.is_identical else "noise"
    _conclude(node, outcome, finding(tree, node))


def _conclude(node: Node, outcome: Outcome | None, measured: str) -> None:
    node.outcome = outcome
    node.insight = measured + f"\nIts executor says: {node.account}" * bool(node.account)
    if node.status == "running":
        node.status = "done"
