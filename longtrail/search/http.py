"""Call a JSON service within its rate limit, and sort its failures into passing and lasting ones."""

import asyncio
import json
import random
import re
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import aiohttp
from aiolimiter import AsyncLimiter

from longtrail.core.errors import LongtrailError, OutageError

T = TypeVar("T")
FIRST_RETRY_SECONDS = 0.5
_LONGEST_WAIT = 60
_DOWN_FAILURES, _DOWN_SECONDS = 10, 20
_MAX_REPLY_BYTES = 100_000_000
_MISCONFIGURED = (401, 402, 403, 404, 405, 409)


class PassingError(OutageError):
    """Another try may succeed."""


class _ThrottledError(PassingError):
    pass


def seconds_to_wait(headers: Mapping[str, str]) -> float:
    """As the server asks. Brave's header lists the reset of its one-second window first."""
    asked = re.match(
        r"\d{1,6}(\.\d+)?(?![\d.])", headers.get("Retry-After") or headers.get("X-RateLimit-Reset") or ""
    )
    return float(asked[0]) if asked else 0


async def _read_at_most(reply: aiohttp.ClientResponse, limit: float) -> bytes:
    """More than `limit` bytes if the body goes on past it. aiohttp decompresses a piece at a time."""
    body = bytearray()
    async for piece in reply.content.iter_chunked(65536):
        body += piece
        if len(body) > limit:
            break
    return bytes(body)


class JsonClient:
    """A wrong key, address or balance is a `LongtrailError`; any other failure, an `OutageError`."""

    advice = "Check its url and key"
    refusals = "(?!)"
    """A pattern for error bodies that no retry will change."""
    waits_its_turn = False
    """Whether a 429 leaves the retries as they are."""

    def __init__(
        self, name: str, timeout: float, retries: int, key: str = "", per_second: float | None = None
    ) -> None:
        """`name` is its section of the config."""
        self._name, self._timeout, self._retries, self._key = name, timeout, retries, key
        # A bucket of one spaces requests evenly, where a larger one would allow twice the rate at first.
        self._limiter = AsyncLimiter(1, 1 / per_second) if per_second else None
        self._places, self._paused_until = asyncio.Semaphore(256), 0.0
        # Few requests are counted before they are sent, so a stop wastes little of a budget.
        self._front = asyncio.Semaphore(8)
        self._failures_in_a_row, self._failing_since, self._outage = 0, 0.0, ""
        """During an outage a call is sent only if it need not wait, and once."""

    def credentials(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._key}"} if self._key else {}

    async def before_sending(self) -> None:
        """Called for each try."""

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    async def request(self, method: str, url: str, read: Callable[[Any], T], **options: Any) -> T:
        """`read` takes the reply apart, and a reply that it cannot is a failure."""
        failures = 0
        while True:
            try:
                result = await self._try(method, url, read, options)
            except PassingError as error:
                if not (self.waits_its_turn and isinstance(error, _ThrottledError)):
                    failures += 1
                    self._note_failure(error)
                if failures > self._retries or self._outage:
                    raise OutageError(str(error)) from None
            else:
                self._failures_in_a_row, self._outage = 0, ""
                return result
            await asyncio.sleep(min(FIRST_RETRY_SECONDS * 2 ** (failures - 1), 30) * random.uniform(1, 1.5))

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Accept": "application/json"} | self.credentials(),
            timeout=aiohttp.ClientTimeout(self._timeout),
        )

    def _note_failure(self, error: PassingError) -> None:
        """A queue of calls, each retried at the rate limit, would take hours to find that all is down."""
        if not self._failures_in_a_row:
            self._failing_since = time.monotonic()
        self._failures_in_a_row += 1
        if (
            self._failures_in_a_row >= _DOWN_FAILURES
            and time.monotonic() - self._failing_since > _DOWN_SECONDS
        ):
            self._outage = str(error)

    async def _turn(self) -> None:
        """The limiter comes last, so that nothing can bunch requests after it has spaced them."""
        async with self._front:
            await self._sit_out_pause()
            if self._outage and self._limiter and not self._limiter.has_capacity():
                raise OutageError(self._outage)
            await self.before_sending()
            while self._limiter:
                await self._limiter.acquire()
                if not self.is_paused:
                    break
                await self._sit_out_pause()

    async def _sit_out_pause(self) -> None:
        while (pause := self._paused_until - time.monotonic()) > 0:
            if self._outage:
                raise OutageError(self._outage)
            if pause > _LONGEST_WAIT:
                raise OutageError(f"{self._name}: it asks for a pause of {pause:.0f} s")
            await asyncio.sleep(pause)

    async def _try(self, method: str, url: str, read: Callable[[Any], T], options: dict[str, Any]) -> T:
        async with self._places:
            await self._turn()
            try:
                # A redirect would carry the key to another host.
                async with self._session.request(method, url, allow_redirects=False, **options) as reply:
                    body = await _read_at_most(reply, _MAX_REPLY_BYTES)
            except (aiohttp.ClientError, TimeoutError) as error:
                raise PassingError(self._safe(str(error) or "no reply in time")) from None
        if len(body) > _MAX_REPLY_BYTES:
            raise OutageError(self._safe(f"its reply is over {_MAX_REPLY_BYTES // 10**6} MB"))
        if reply.status != 200:
            raise self._failure(reply, body.decode(errors="replace"))
        try:
            return read(json.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise PassingError(self._safe(f"unreadable reply: {body.decode(errors='replace')}")) from None

    def _failure(self, reply: aiohttp.ClientResponse, body: str) -> Exception:
        status, message = reply.status, self._safe(f"HTTP {reply.status}: {body}")
        if status < 400 or status in _MISCONFIGURED or (status < 500 and re.search(self.refusals, body)):
            return LongtrailError(f"{message}\n{self.advice}")
        if status == 429:
            self._paused_until = max(self._paused_until, time.monotonic() + seconds_to_wait(reply.headers))
            return _ThrottledError(message)
        passing = (status >= 500 or status == 408) and reply.headers.get("X-Should-Retry") != "false"
        return PassingError(message) if passing else OutageError(message)

    def _safe(self, text: str) -> str:
        """Providers may quote the key, and an error page may hold escape sequences."""
        text = text.replace(self._key, "***") if self._key else text
        return f"{self._name}: {''.join(filter(str.isprintable, ' '.join(text[:400].split())))}"
