"""The replicas that are alive. One that dies or freezes is left out, and its requests go to the others."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from longtrail.core.errors import LongtrailError, OutageError
from longtrail.core.terminal import say
from longtrail.core.waiting import within
from longtrail.rollout.replica import Replica
from longtrail.rollout.vllm_server import Server

T = TypeVar("T")
_FIRST_TIME_SECONDS = 1800
_SLOWDOWN = 10
_WATCH_SECONDS = 2


class Fleet:
    def __init__(self, servers: Sequence[Server], patience: float) -> None:
        """Call it on the event loop."""
        self._all = [Replica(server, patience) for server in servers]
        self._live, self._last_failure = list(self._all), ""
        self._slowest: dict[str, float] = {}
        self._watchers = [asyncio.create_task(self._watch(replica)) for replica in self._all]

    @property
    def live(self) -> list[Replica]:
        if not self._live:
            raise LongtrailError(self._last_failure)
        return list(self._live)

    async def on_one(self, place: int, action: Callable[[Replica], Awaitable[T]]) -> T:
        """A place keeps its replica, and so its cached prefix, whatever happens to the others."""
        while True:
            turn, home = divmod(place, len(self._all))
            replica = self._all[home] if self._all[home] in self.live else self.live[turn % len(self.live)]
            try:
                return await action(replica)
            except OutageError as error:
                if replica in self._live and await replica.is_alive():
                    raise
                await self._drop(replica, str(error))

    async def on_each(self, action: Callable[[Replica], Awaitable[object]], routine: str = "") -> None:
        """One that fails is never used again, since it may hold any weights.

        A `routine` that has been done before gets several times as long as it has ever taken.
        """
        usual, started = self._slowest.get(routine), time.monotonic()

        async def attempt(replica: Replica) -> None:
            limit = max(replica.patience, _SLOWDOWN * usual) if usual else _FIRST_TIME_SECONDS
            try:
                with replica.updating():
                    await within(limit, action(replica))
            except OutageError as error:
                await self._drop(replica, str(error))
            except TimeoutError:
                await self._drop(replica, f"vLLM at {replica.server.url} stopped answering for {limit:.0f} s")
            else:
                if routine:
                    self._slowest[routine] = max(self._slowest.get(routine, 0), time.monotonic() - started)

        await asyncio.gather(*map(attempt, self.live))
        _ = self.live

    async def close(self) -> None:
        for watcher, replica in zip(self._watchers, self._all, strict=True):
            watcher.cancel()
            await replica.close()

    async def _watch(self, replica: Replica) -> None:
        """A frozen process or a lost host closes no connection, so its requests would wait for ever."""
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if not await replica.is_alive():
                await self._drop(replica, f"vLLM at {replica.server.url} stopped answering")
                return

    async def _drop(self, replica: Replica, failure: str) -> None:
        if replica in self._live:
            self._live.remove(replica)
            self._last_failure = failure + replica.server.last_words()
            if self._live:
                say(f"{self._last_failure}\nIts episodes move to the {len(self._live)} left")
            await replica.close()
