"""Wait for work on the event loop."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from anyio.from_thread import BlockingPortal

from longtrail.core import stopping

T = TypeVar("T")
_TICK_SECONDS = 0.5


def wait_on(portal: BlockingPortal, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """Unlike `portal.call`, a signal that ends the wait ends the work too."""
    future = portal.start_task_soon(function, *arguments)
    try:
        return future.result()
    finally:
        future.cancel()


def result_unless_stopped(future: Future[T]) -> T:
    """For waits during training, where SIGTERM is only noted."""
    try:
        while not wait([future], timeout=0.2).done:
            stopping.check()
        return future.result()
    finally:
        future.cancel()


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Unlike `asyncio.wait_for`, it does not blame the work for time in which this process was suspended."""
    task = asyncio.ensure_future(work)
    try:
        for _ in range(math.ceil(seconds / _TICK_SECONDS)):
            if (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                return task.result()
        raise TimeoutError
    finally:
        task.cancel()


class Vigil:
    """A wait for a service. All who come while it lasts share it, and once it fails it stays failed."""

    def __init__(self, watch: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._watch = watch
        self._task: asyncio.Task[None] | None = None

    async def __call__(self) -> None:
        if not self._task or (self._task.done() and not self._task.exception()):
            self._task = asyncio.create_task(self._watch())
            # Its callers may all have left before it fails.
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.shield(self._task)
