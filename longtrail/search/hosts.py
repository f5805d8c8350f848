"""Reaching one site: its address, its robots.txt, the pace of requests, and a rest when it fails."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from aiohttp.abc import AbstractResolver, ResolveResult
from aiolimiter import AsyncLimiter
from protego import Protego

from longtrail.core.errors import PageError

REST_SECONDS = 60
_AT_ONCE = 4
_FAILURES_BEFORE_REST = 3
_LONGEST_QUEUE_SECONDS = 30


class Resolver(AbstractResolver):
    """With threads of its own, since lookups of dead domains would fill the loop's few and stall it."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, "dns")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        lookup = partial(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        return [
            ResolveResult(
                hostname=host, host=str(address[0]), port=port, family=kind, proto=protocol, flags=0
            )
            for kind, _, protocol, _, address in await asyncio.wrap_future(self._threads.submit(lookup))
        ]

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)


class Host:
    def __init__(self, per_second: float, agent: str) -> None:
        self.failures, self.robots_day = 0, -1
        self._places, self._limiter = asyncio.Semaphore(_AT_ONCE), AsyncLimiter(1, 1 / per_second)
        self._agent, self._robots, self._rests_until = agent.partition("/")[0], Protego.parse(""), 0.0

    def obey(self, robots: Protego, day: int) -> None:
        self._robots, self.robots_day = robots, day
        if (delay := robots.crawl_delay(self._agent) or 0) > self._limiter.time_period:
            self._limiter = AsyncLimiter(1, min(delay, 86400))

    def allows(self, url: str) -> bool:
        return bool(self._robots.can_fetch(url, self._agent))

    def rest(self, seconds: float) -> None:
        self._rests_until = max(self._rests_until, time.monotonic() + seconds)

    def failed(self) -> None:
        self.failures += 1
        if self.failures >= _FAILURES_BEFORE_REST:
            self.rest(REST_SECONDS)

    @asynccontextmanager
    async def turn(self, connections: asyncio.Semaphore) -> AsyncIterator[None]:
        """A wait for one of the crawler's `connections` is not the site's fault, so it has no limit."""
        try:
            async with asyncio.timeout(_LONGEST_QUEUE_SECONDS) as queueing, self._places:
                queueing.reschedule(None)
                self._refuse_while_resting()
                async with connections:
                    await asyncio.wait_for(self._limiter.acquire(), _LONGEST_QUEUE_SECONDS)
                    self._refuse_while_resting()
                    yield
        except TimeoutError:
            raise PageError("the site is busy", lasting=False) from None

    def _refuse_while_resting(self) -> None:
        if time.monotonic() < self._rests_until:
            raise PageError("the site is not answering", lasting=False)
