"""Serve the calls of many episodes together."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[T, R]):
    """No call waits for others to come: a batch is whatever arrived while the last one ran."""

    def __init__(self, run: Callable[[list[T]], Awaitable[Sequence[R]]], size: int, lanes: int = 1) -> None:
        self._run, self._size, self._free_lanes = run, size, lanes
        self._waiting: deque[tuple[T, asyncio.Future[R]]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()

    def __call__(self, item: T) -> asyncio.Future[R]:
        result: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, result))
        if self._free_lanes:
            self._free_lanes -= 1
            self._tasks.add(task := asyncio.create_task(self._drain()))
            task.add_done_callback(self._tasks.discard)
        return result

    async def _drain(self) -> None:
        try:
            while self._waiting:
                taken = (self._waiting.popleft() for _ in range(min(self._size, len(self._waiting))))
                if batch := [call for call in taken if not call[1].done()]:
                    await self._serve(batch)
        finally:
            self._free_lanes += 1

    async def _serve(self, batch: list[tuple[T, asyncio.Future[R]]]) -> None:
        try:
            values = await self._run([item for item, _ in batch])
            for (_, result), value in zip(batch, values, strict=True):
                if not result.done():
                    result.set_result(value)
        except Exception as error:
            for _, result in batch:
                if not result.done():
                    result.set_exception(error)
