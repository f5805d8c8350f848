"""Download a page that the model or an engine named, within limits, and read its text."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import aiohttp
from cachetools import LRUCache, TTLCache
from protego import Protego
from yarl import URL

from longtrail.core.errors import OutageError, PageError
from longtrail.core.records import Json, Page
from longtrail.core.search_config import SearchConfig
from longtrail.search.cache import Cache
from longtrail.search.guard import Blocklist, PrivateAddressError, public_socket
from longtrail.search.hosts import REST_SECONDS, Host, Resolver
from longtrail.search.http import seconds_to_wait
from longtrail.search.parser import Parser

_REDIRECTS, _GONE = (301, 302, 303, 307, 308), (400, 401, 404, 410, 414, 451)
_ROBOTS_BYTES = 512 * 1024
_OFFLINE_AFTER_SITES = 30


@dataclass(frozen=True)
class _Reply:
    status: int
    location: str = ""
    body: bytes = b""
    kind: str = ""
    charset: str | None = None


class Crawler:
    def __init__(self, config: SearchConfig, cache: Cache) -> None:
        self._config, self._cache, self._blocklist = config.crawler, cache, Blocklist(config)
        self._allow_private, settings = config.allow_private, config.result_settings()
        self._settings = [
            settings[key] for key in ("crawler", "allow_private", "blocklist", "block_benchmarks")
        ]
        self._connections = asyncio.Semaphore(config.crawler.concurrency)
        self._parser = Parser()
        self._hosts: LRUCache[URL, Host] = LRUCache(4096)
        self._failing: TTLCache[str, str] = TTLCache(65536, REST_SECONDS)
        self._silent_sites: set[URL] = set()
        self._site_that_answered: URL | None = None
        self._resolver = Resolver(config.crawler.concurrency)

    async def fetch(self, url: str) -> Page:
        """Only a lasting refusal is cached. A page that fails otherwise is left alone for a minute."""
        url = url.partition("#")[0]
        try:
            if reason := self._failing.get(url):
                raise PageError(reason, lasting=False)
            page = await self._cache.get(["page", url, self._settings], lambda: self._read(url))
        except PageError as error:
            if await self._is_offline():
                raise OutageError(
                    f"search.crawler: the last {_OFFLINE_AFTER_SITES} sites were all unreachable. If this "
                    "machine is off the web, run serve-tools on one that is on it"
                ) from error
            self._failing.setdefault(url, str(error))
            raise
        if "refused" in page:
            raise PageError(page["refused"])
        self._site_that_answered = URL(url).origin()
        return Page(url, page["title"], page["text"])

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()
        await self._resolver.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        guard = None if self._allow_private else public_socket
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, resolver=self._resolver, socket_factory=guard, keepalive_timeout=5
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": self._config.user_agent, "Accept": "text/html,application/pdf,*/*;q=0.5"},
            timeout=aiohttp.ClientTimeout(self._config.timeout_seconds),
            max_field_size=65536,
        )

    async def _is_offline(self) -> bool:
        # With a warm cache only dead sites are asked for, so one that has answered must fail too.
        if len(self._silent_sites) >= _OFFLINE_AFTER_SITES and self._site_that_answered:
            with suppress(PageError):
                await self._follow(str(self._site_that_answered / "robots.txt"), is_page=False)
        return len(self._silent_sites) >= _OFFLINE_AFTER_SITES

    async def _read(self, url: str) -> Json:
        try:
            reply = await self._follow(url, is_page=True)
            if reply.status not in (200, 203):
                raise PageError(f"HTTP {reply.status}", lasting=reply.status in _GONE)
            page = await self._parser.read(url, reply.body, reply.kind, reply.charset)
        except PageError as error:
            if not error.lasting:
                raise
            return {"refused": str(error)}
        return {"title": page.title, "text": page.text}

    async def _follow(self, address: str, is_page: bool) -> _Reply:
        url = URL()
        for _ in range(1 + (self._config.max_redirects if is_page else 5)):
            url = self._checked(url, address)
            if url.origin() not in self._hosts:
                self._hosts[url.origin()] = Host(self._config.host_per_second, self._config.user_agent)
            host = self._hosts[url.origin()]
            if is_page:
                await self._ask_robots(url, host)
            async with host.turn(self._connections):
                reply = await self._get(url, host, is_page)
            if not (address := reply.location):
                return reply
        if is_page:
            raise PageError("too many redirects")
        return _Reply(404)

    def _checked(self, base: URL, address: str) -> URL:
        try:
            url = base.join(URL(address)).with_fragment(None)
            if url.scheme not in ("http", "https") or not url.host or url.user or url.password:
                raise PageError("only http and https addresses with no password are read")
        except ValueError as error:
            raise PageError("not a valid address") from error
        if self._blocklist.blocks(str(url)):
            raise PageError("it is on the blocklist")
        return url

    async def _ask_robots(self, url: URL, host: Host) -> None:
        """As RFC 9309 says: kept for a day at most, 4xx allows all, and an unreachable one forbids all."""
        address, day = str(url.origin().with_path("/robots.txt")), int(time.time() // 86400)

        async def download() -> str:
            try:
                reply = await self._follow(address, is_page=False)
                if reply.status >= 500 or reply.status == 429:
                    raise PageError(f"HTTP {reply.status} for its robots.txt", lasting=False)
            except PageError as error:
                if not error.lasting:
                    host.rest(REST_SECONDS / 6)
                raise
            return reply.body.decode("utf-8-sig", "replace")

        if host.robots_day != day:
            text = await self._cache.get(["robots", address, day, self._settings], download)
            host.obey(await asyncio.to_thread(Protego.parse, text), day)
        if not host.allows(str(url)):
            raise PageError("its robots.txt forbids it")

    async def _get(self, url: URL, host: Host, is_page: bool) -> _Reply:
        try:
            async with self._session.get(url, allow_redirects=False) as reply:
                self._silent_sites.clear()
                body = await self._body(reply, is_page) if 200 <= reply.status < 300 else b""
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            if isinstance(getattr(error, "os_error", None), PrivateAddressError):
                raise PageError("it is not at a public address") from error
            if isinstance(error, ValueError) and not isinstance(error, OSError):
                raise PageError("not a valid address") from error
            host.failed()
            if len(self._silent_sites) < _OFFLINE_AFTER_SITES:
                self._silent_sites.add(url.origin())
            raise PageError("the site is not answering", lasting=False) from error
        host.failures = 0
        if reply.status in (429, 503):
            host.rest(min(seconds_to_wait(reply.headers), 3600) or 10 * (reply.status == 429))
        location = reply.headers.get("Location", "") if reply.status in _REDIRECTS else ""
        return _Reply(reply.status, location, body, reply.content_type, reply.charset)

    async def _body(self, reply: aiohttp.ClientResponse, is_page: bool) -> bytes:
        """aiohttp decompresses a piece at a time, so the limit holds for both sizes."""
        limit, body = self._config.max_mb * 1e6, bytearray()
        too_large = PageError(f"it is larger than {self._config.max_mb:g} MB")
        if is_page and reply.content_type.startswith(("image/", "audio/", "video/", "font/")):
            raise PageError("it is not HTML, PDF or text")
        if is_page and (reply.content_length or 0) > limit:
            raise too_large
        async for piece in reply.content.iter_chunked(65536):
            body += piece
            if not is_page and len(body) >= _ROBOTS_BYTES:
                break
            if max(len(body), reply.content.total_raw_bytes) > limit:
                raise too_large
        return bytes(body)
