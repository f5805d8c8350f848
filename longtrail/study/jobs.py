"""A study's commands, on this machine's GPUs or through Slurm. One that has succeeded is not run again."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from subprocess import TimeoutExpired
from typing import Protocol

from longtrail.core.errors import LongtrailError, not_installed
from longtrail.core.processes import Child
from longtrail.core.stopping import Stopped
from longtrail.core.terminal import say
from longtrail.study.settings import StudyConfig
from longtrail.study.tree import Store

_TAIL_LINES, _TAIL_CHARACTERS = 4, 600


class PrunedError(Exception):
    """The node was pruned while it waited."""


@dataclass(frozen=True)
class Job:
    node: str
    title: str
    command: list[str]
    folder: Path
    """For its log, and its mark of success."""
    directory: Path = field(default_factory=Path.cwd)
    variables: dict[str, str] = field(default_factory=dict)
    turn: int = 0
    """The lowest goes first."""

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def output(self) -> Path:
        return self.folder / "output.txt"

    @property
    def mark(self) -> Path:
        return self.folder / "succeeded"

    def start(self, variables: dict[str, str]) -> Child:
        with self.log.open("ab") as log, self.output.open("wb") as output:
            return Child(
                self.command, self.variables | variables, cwd=self.directory, stdout=output, stderr=log
            )

    def finish(self, child: Child, hours: float | None) -> str:
        """Why it failed, or nothing."""
        try:
            if not (status := child.wait(hours and hours * 3600)):
                self.mark.touch()
                return ""
            with self.log.open(encoding="utf-8", errors="replace") as log:
                tail = " ".join(deque(filter(None, map(str.strip, log)), _TAIL_LINES))
            return f"exit status {status}. {tail[-_TAIL_CHARACTERS:]}".strip()
        except TimeoutExpired:
            return f"it ran past study.job_hours={hours:g}."
        finally:
            child.kill_group()


class Place(Protocol):
    def run(self, job: Job, slot: int, prepare: Callable[[], None]) -> str:
        """Why it failed, or nothing. `prepare` is called unless the job is already under way."""

    def stop(self) -> None: ...


class Jobs:
    def __init__(self, settings: StudyConfig, store: Store) -> None:
        self._store, self._free = store, list(range(settings.parallel))
        self._stopped, self._changed = threading.Event(), threading.Condition()
        self._waiting: list[tuple[int, int]] = []
        self._tickets = count()
        if settings.slurm is None:
            self._place: Place = _Here(settings, self._stopped)
        elif find_spec("submitit"):
            from longtrail.study.slurm import Slurm

            self._place = Slurm(settings, self._stopped)
        else:
            raise not_installed("study.slurm", "slurm")

    def run(self, job: Job, prepare: Callable[[], None]) -> str:
        """Why it failed, or nothing."""
        if job.mark.exists():
            return ""
        with self._slot(job.turn) as slot:
            if self._store.read()[job.node].status == "pruned":
                raise PrunedError
            job.folder.mkdir(parents=True, exist_ok=True)
            say(f"{job.title}: {job.log}")
            started = time.monotonic()
            failure = self._place.run(job, slot, prepare)
            with self._store.edit() as tree:
                tree.job_seconds += time.monotonic() - started
        return failure

    def stop(self) -> None:
        with self._changed:
            if self._stopped.is_set():
                return
            self._stopped.set()
            self._changed.notify_all()
        self._place.stop()

    @contextmanager
    def _slot(self, turn: int) -> Iterator[int]:
        with self._changed:
            self._waiting.append(ticket := (turn, next(self._tickets)))
            self._changed.wait_for(
                lambda: self._stopped.is_set() or (self._free and ticket == min(self._waiting))
            )
            if self._stopped.is_set():
                raise Stopped
            self._waiting.remove(ticket)
            slot = self._free.pop(0)
            self._changed.notify_all()
        try:
            yield slot
        finally:
            with self._changed:
                self._free.append(slot)
                self._changed.notify_all()


class _Here:
    def __init__(self, settings: StudyConfig, stopped: threading.Event) -> None:
        self._shares, self._hours, self._stopped = _shares(settings), settings.job_hours, stopped
        self._children: dict[int, Child] = {}

    def run(self, job: Job, slot: int, prepare: Callable[[], None]) -> str:
        prepare()
        self._children[slot] = child = job.start(self._shares[slot])
        if self._stopped.is_set():
            child.terminate()
        failure = job.finish(child, self._hours)
        if self._stopped.is_set():
            # A command may answer SIGTERM with status 0 and its work half done.
            job.mark.unlink(missing_ok=True)
            raise Stopped
        return failure

    def stop(self) -> None:
        """SIGTERM lets a trainer save."""
        if any(child.poll() is None for child in list(self._children.values())):
            say("Stopping. A trainer saves first, and the same command goes on from there")
        for child in list(self._children.values()):
            child.terminate()


def _shares(settings: StudyConfig) -> list[dict[str, str]]:
    """For each slot, the variables that give it its own GPUs and its share of the cores."""
    slots = settings.parallel
    if slots == 1 and not settings.gpus:
        return [{}]
    from longtrail.core.hardware import visible_gpus

    gpus = visible_gpus()
    if settings.gpus and max(settings.gpus) >= len(gpus):
        raise LongtrailError(f"study.gpus: there is no GPU {max(settings.gpus)} among {len(gpus)} visible")
    gpus = [gpus[index] for index in settings.gpus] if settings.gpus else gpus
    if len(gpus) % slots:
        raise LongtrailError(f"study.parallel: {slots} jobs cannot share {len(gpus)} GPUs evenly")
    each, threads = len(gpus) // slots, str(max(len(os.sched_getaffinity(0)) // slots, 1))
    return [
        {"CUDA_VISIBLE_DEVICES": ",".join(gpus[slot * each :][:each]), "OMP_NUM_THREADS": threads}
        for slot in range(slots)
    ]
