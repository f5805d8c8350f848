"""The search tool over HTTP, for many trainers and for Search-R1's clients."""

import asyncio
import base64
import hmac
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from typing import Annotated

from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from longtrail.core.errors import LongtrailError, OutageError, PageError
from longtrail.core.records import Json
from longtrail.core.search_config import MAX_RESULTS
from longtrail.search.service import SearchService

FINGERPRINT_HEADER = "X-Longtrail-Tool"
_MAX_BODY_BYTES = 4_000_000
_MAX_QUERIES = 8192
_QUERIES_AT_ONCE = 64
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class _Search(BaseModel):
    query: str


class _Browse(BaseModel):
    url: str
    goal: str = ""


class _Retrieve(BaseModel):
    queries: Annotated[list[str], Field(max_length=_MAX_QUERIES)]
    topk: Annotated[int, Field(ge=0, le=MAX_RESULTS)] | None = None
    return_scores: bool = False


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


@asynccontextmanager
async def serving(
    service: SearchService, host: str, port: int, token: str, max_pending: int
) -> AsyncIterator[str]:
    """Yields its URL."""
    server = _Server(service, token, max_pending)
    app = web.Application(middlewares=[server.admit], client_max_size=_MAX_BODY_BYTES)
    app.add_routes(web.get(f"/{name}", getattr(server, name)) for name in ("health", "metrics"))
    app.add_routes(web.post(f"/{name}", getattr(server, name)) for name in ("search", "browse", "retrieve"))
    # A call keeps its place after its caller has left, since its work goes on for the cache.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=5)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=2048).start()
        except OSError as error:
            raise LongtrailError(f"cannot listen on {host}:{port}: {error}") from error
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class _Server:
    def __init__(self, service: SearchService, token: str, max_pending: int) -> None:
        self._service, self._token, self._max_pending, self._pending = service, token, max_pending, 0
        self._replies: Counter[int] = Counter()

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        reply: web.StreamResponse | None = self._refusal(request)
        if reply is None:
            self._pending += 1
            try:
                reply = await handler(request)
            except ValidationError as error:
                [first, *_] = error.errors()
                reply = _error(422, f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}")
            except OutageError as error:
                # It has been retried here already.
                reply = _error(502, str(error), {"X-Should-Retry": "false"})
            except LongtrailError as error:
                reply = _error(409, str(error))
            finally:
                self._pending -= 1
        self._replies[reply.status] += 1
        return reply

    async def health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "fingerprint": self._service.fingerprint})

    async def metrics(self, request: web.Request) -> web.Response:
        """In Prometheus's text format."""
        lines = [f"longtrail_{name}_total {count}" for name, count in sorted(self._service.counts().items())]
        lines += [f'longtrail_replies_total{{status="{status}"}} {n}' for status, n in self._replies.items()]
        return web.Response(text="\n".join([*lines, f"longtrail_pending {self._pending - 1}", ""]))

    async def search(self, request: web.Request) -> web.Response:
        call = _Search.model_validate_json(await request.read())
        return web.json_response({"results": await self._service.search(call.query)})

    async def browse(self, request: web.Request) -> web.Response:
        call = _Browse.model_validate_json(await request.read())
        try:
            return web.json_response({"page": await self._service.browse(call.url, call.goal)})
        except PageError as error:
            return web.json_response({"page": None, "refused": str(error)})

    async def retrieve(self, request: web.Request) -> web.Response:
        call = _Retrieve.model_validate_json(await request.read())
        found: list[list[Json]] = [[] for _ in call.queries]
        queries = enumerate(call.queries)

        async def work() -> None:
            for at, query in queries:
                for rank, result in enumerate(await self._service.search(query, call.topk), 1):
                    contents = f'"{result["title"]}"\n{result["snippet"]}'
                    document = {"id": result["url"], "url": result["url"], "contents": contents}
                    found[at].append(
                        {"document": document, "score": 1 / rank} if call.return_scores else document
                    )

        workers = [asyncio.create_task(work()) for _ in call.queries[:_QUERIES_AT_ONCE]]
        self._pending += len(workers[1:])
        try:
            await asyncio.gather(*workers)
        finally:
            self._pending -= len(workers[1:])
            for worker in workers:
                worker.cancel()
        return web.json_response({"result": found})

    def _refusal(self, request: web.Request) -> web.Response | None:
        if request.path == "/health":
            return None
        if self._token and not hmac.compare_digest(_presented_token(request), self._token.encode()):
            return _error(401, "the token is missing or wrong")
        # Without a token, a page open in a browser on this machine must not be able to call.
        if not self._token and (
            "Origin" in request.headers or not is_loopback(re.sub(r":\d+$", "", request.host).strip("[]"))
        ):
            return _error(403, "without a token, only programs that ask for a loopback address are served")
        if request.headers.get(FINGERPRINT_HEADER, self._service.fingerprint) != self._service.fingerprint:
            return _error(409, "the service was started again with another corpus or other settings")
        if request.method == "POST" and self._pending >= self._max_pending:
            # verl's client for this route retries only after a 5xx.
            return _error(503 if request.path == "/retrieve" else 429, "busy", {"Retry-After": "1"})
        return None


def _presented_token(request: web.Request) -> bytes:
    """A client that takes only a URL can give it as that URL's password."""
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.encode(errors="replace")


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.json_response({"error": message}, status=status, headers=headers)
