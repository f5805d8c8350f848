"""The search tool of a `serve-tools` service."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp

from longtrail.core.config_types import PATIENCE_SECONDS, optional_secret
from longtrail.core.errors import LongtrailError, PageError, refusing_outages
from longtrail.core.records import Json
from longtrail.core.search_config import SearchConfig
from longtrail.core.waiting import Vigil, within
from longtrail.search.http import JsonClient
from longtrail.search.server import FINGERPRINT_HEADER
from longtrail.search.service import MAX_QUERY_CHARACTERS, MAX_URL_CHARACTERS

# A cold call may queue behind rate limits and the models.
_TIMEOUT_SECONDS = 600
_WATCH_SECONDS = 2


class RemoteSearch(JsonClient):
    """Call `check` first: it learns which tool this is, and every later call insists on the same."""

    waits_its_turn = True

    def __init__(self, config: SearchConfig, patience: float = PATIENCE_SECONDS) -> None:
        token = optional_secret("search.service.token_env", config.service.token_env)
        super().__init__("search.service", _TIMEOUT_SECONDS, config.retries, token)
        self._url, self.corpus = config.service.url, ""
        self._patience, self._still_answers = patience, Vigil(self._ask_health)
        self.advice = f"That comes from {self._url}; its token is read from {config.service.token_env}"

    async def search(self, query: str) -> list[Json]:
        return list(
            await self._call("search", lambda reply: reply["results"], query=query[:MAX_QUERY_CHARACTERS])
        )

    async def browse(self, url: str, goal: str = "") -> Json | None:
        def read(reply: Json) -> Any:
            if "refused" in reply:
                raise PageError(reply["refused"])
            return reply["page"]

        page: Json | None = await self._call(
            "browse", read, url=url.strip()[: MAX_URL_CHARACTERS + 1], goal=goal[:MAX_QUERY_CHARACTERS]
        )
        return page

    def counts(self) -> dict[str, int]:
        """They are on the service's /metrics."""
        return {}

    async def check(self) -> None:
        with refusing_outages():
            health = await self._watched("GET", "health", lambda reply: reply["fingerprint"])
            self.corpus = self.corpus or health
            await self.search("")

    async def _call(self, route: str, read: Callable[[Json], Any], **body: str) -> Any:
        headers = {FINGERPRINT_HEADER: self.corpus}
        return await self._watched("POST", route, read, json=body, headers=headers)

    async def _watched(self, method: str, route: str, read: Callable[[Json], Any], **options: Any) -> Any:
        """A slow call is waited for only while the service shows that it is not frozen."""
        call = asyncio.create_task(self.request(method, f"{self._url}/{route}", read, **options))
        try:
            while not (await asyncio.wait([call], timeout=_WATCH_SECONDS))[0]:
                await self._still_answers()
            return call.result()
        finally:
            call.cancel()

    async def _ask_health(self) -> None:
        try:
            # One that has died fails the calls themselves, which are retried.
            with suppress(aiohttp.ClientError):
                reply = await within(
                    self._patience, self._session.get(f"{self._url}/health", allow_redirects=False)
                )
                reply.release()
        except TimeoutError:
            raise LongtrailError(
                f"search.service: {self._url} has not answered for {self._patience:g} s"
            ) from None
