"""The ranks, as the driver sees them."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from torch import Tensor

from longtrail.core import stopping
from longtrail.core.config_types import PATIENCE_SECONDS
from longtrail.core.errors import LearnerError
from longtrail.core.models import map_model
from longtrail.core.processes import Child, ending
from longtrail.pipeline.launcher import RANKS_VARIABLE
from longtrail.train.parallel.pulse import BEAT_SECONDS, LEFT_ALONE


class Team:
    def __init__(self, connection: Connection, children: Sequence[Child] = ()) -> None:
        self._connection, self._children = connection, children
        self._turn, self._in_step, self._told_to_stop = threading.Lock(), True, False
        # A frozen rank would block a write to its pipe, and nothing would be watching.
        self._thread = ThreadPoolExecutor(1, "team")

    @classmethod
    def launched(cls) -> Self | None:
        """The launcher's ranks, if one of them started this process."""
        descriptor = os.environ.pop(RANKS_VARIABLE, None)
        return cls(Connection(int(descriptor))) if descriptor else None

    @classmethod
    @contextmanager
    def started(cls, count: int, patience: float = PATIENCE_SECONDS) -> Iterator[Self]:
        """Ranks on this node alone, which meet through a file and listen only on loopback."""
        threads = max(len(os.sched_getaffinity(0)) // count, 1)
        defaults = {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
        ours, theirs = Pipe()
        children: list[Child] = []
        with TemporaryDirectory() as folder, ours:
            command = [sys.executable, "-m", "longtrail.pipeline.launcher", f"file://{folder}/rendezvous"]
            command.append(str(patience))
            try:
                with theirs:
                    for rank in range(count):
                        place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(count)}
                        kept = [] if rank else [theirs.fileno()]
                        children.append(Child([*command, *map(str, kept)], variables | place, pass_fds=kept))
                with stopping.watching((team := cls(ours, children))._check_ranks):
                    yield team
            finally:
                # All at once, or the last would complain of the first's death.
                for end in (Child.kill, Child.kill_group):
                    for child in children:
                        end(child)

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """A method of `Rank`, on every rank."""
        with self._turn:
            if not self._in_step:
                raise LearnerError("the learner's ranks were interrupted")
            self._in_step = False
            reply = self._thread.submit(self._exchange, pickle.dumps((method, arguments)))
            while not wait([reply], 0.2).done:
                self._check_ranks()
                self._pass_on_stop()
            try:
                results: list[Any] = pickle.loads(reply.result())
            except (EOFError, OSError) as error:
                raise self._failure() from error
            self._in_step = True
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    def tidy(self, method: str) -> None:
        """Ranks that were interrupted in a call are about to end anyway."""
        if self._in_step:
            self.call(method)

    def _exchange(self, message: bytes) -> bytes:
        self._connection.send_bytes(message)
        return self._connection.recv_bytes()

    def _pass_on_stop(self) -> None:
        if stopping.requested() and not self._told_to_stop:
            self._told_to_stop = True
            os.kill(self._children[0].pid if self._children else os.getppid(), signal.SIGTERM)

    def _check_ranks(self) -> None:
        if any(child.poll() is not None for child in self._children):
            raise self._failure()

    def _failure(self) -> LearnerError:
        """Once one rank is gone the sound ones soon leave, so any that stays is frozen."""
        time.sleep(2 * BEAT_SECONDS)
        statuses = {rank: child.poll() for rank, child in enumerate(self._children)}
        dead = [
            f"learner rank {rank} {ending(status)}"
            for rank, status in statuses.items()
            if status is not None and status != LEFT_ALONE
        ]
        frozen = [
            f"learner rank {rank} was silent for longer than patience_seconds"
            for rank, status in statuses.items()
            if status is None
        ]
        return LearnerError("; ".join(dead or frozen) or "the learner's ranks lost touch")


class RemoteLearner:
    """A `Learner` whose methods run on every rank."""

    def __init__(self, team: Team, scratch: Path) -> None:
        self._team, self._scratch = team, scratch

    def __getattr__(self, method: str) -> Any:
        return lambda *arguments: self._team.call(f"learner.{method}", *arguments)[0]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        folder = self._scratch / ".weights"
        # A run that was killed may have left one.
        shutil.rmtree(folder, ignore_errors=True)
        self.save_weights(folder)
        yield from map_model(folder).named_parameters()
        shutil.rmtree(folder, ignore_errors=True)
