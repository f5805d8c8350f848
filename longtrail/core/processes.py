"""Child processes that cannot outlive this one."""

import os
import re
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any

# It reads a pipe that only this process holds. However this process ends, the child's group is killed.
_WATCHER = 'trap "" TERM; read -r _; kill -s KILL -- "-$0"'
_LAUNCHER_VARIABLE = re.compile(
    r"((LOCAL|GROUP|ROLE|CROSS)_)?(RANK|SIZE|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|ACCELERATE)_.*"
)
_STOP_SECONDS = 10


class Child(Popen[bytes]):
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], **options: Any) -> None:
        """It is no rank of this process's launcher, unless `variables` make it one."""
        inherited = {
            name: text for name, text in os.environ.items() if not _LAUNCHER_VARIABLE.fullmatch(name)
        }
        environment = {**inherited, **variables}
        super().__init__(command, env=environment, stdin=DEVNULL, start_new_session=True, **options)
        watch = ["sh", "-c", _WATCHER, str(self.pid)]
        self._watcher = Popen(watch, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True)

    def kill_group(self) -> None:
        self._watcher.communicate()
        self.wait()


def stop_all(children: Sequence[Child]) -> None:
    """Ask each child to end, and then kill what is left of its process group."""
    for child in children:
        child.terminate()
    deadline = time.monotonic() + _STOP_SECONDS
    for child in children:
        with suppress(TimeoutExpired):
            child.wait(max(deadline - time.monotonic(), 0))
        child.kill_group()


def ending(status: int) -> str:
    return f"ended with status {status}" + ", perhaps out of memory" * (status == -9)


def free_port(address: str) -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])
