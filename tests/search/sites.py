"""Loopback servers that play websites and search providers, and the tool that talks to them."""

import inspect
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.test_utils import TestServer

KEY = "secret-key-0123456789"


@dataclass
class Site:
    """Each route is a function of the request, which gives a response, HTML or JSON."""

    url: str = ""
    routes: dict = field(default_factory=dict)
    requests: list = field(default_factory=list)
    times: list = field(default_factory=list)

    async def handle(self, request):
        self.times.append(time.monotonic())
        self.requests.append(request)
        request.body = await request.json() if request.can_read_body else None
        reply = self.routes.get(request.path, self.routes.get("*", status(404)))(request)
        reply = await reply if inspect.isawaitable(reply) else reply
        if isinstance(reply, str):
            return web.Response(text=reply, content_type="text/html")
        return web.json_response(reply) if isinstance(reply, dict) else reply

    @property
    def paths(self):
        return [request.path for request in self.requests]


@asynccontextmanager
async def open_site(routes, host="127.0.0.1"):
    site, app = Site(routes=routes), web.Application()
    app.router.add_route("*", "/{path:.*}", site.handle)
    server = TestServer(app, host=host)
    await server.start_server(shutdown_timeout=0.01)
    site.url = f"http://{host}:{server.port}"
    try:
        yield site
    finally:
        await server.close()


def status(code, text="", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda _: web.Response(status=code, text=text, headers=headers)


def in_turn(*routes):
    """The last one repeats."""
    waiting = list(routes)
    return lambda request: (waiting.pop(0) if len(waiting) > 1 else waiting[0])(request)


def article(text, title="A page"):
    return lambda _: (
        f"<html><head><title>{title}</title></head><body><article><p>{text}</p></article></body></html>"
    )


def serper(*urls, excerpt="An excerpt."):
    results = [{"title": "Title", "link": url, "snippet": excerpt} for url in urls]
    return lambda _: {"searchParameters": {}, "organic": results}


def searxng(*urls, failed=()):
    results = [{"title": "Title", "url": url, "content": "From SearXNG."} for url in urls]
    return lambda _: {"results": results, "unresponsive_engines": list(failed)}


def pdf(*lines):
    shown = " T* ".join(f"({line}) Tj" for line in lines)
    return (
        "%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n"
        "2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        "3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R"
        "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>endobj\n"
        f"4 0 obj<<>>stream\nBT /F 12 Tf 14 TL 50 700 Td {shown} ET\nendstream endobj\n"
        "5 0 obj<</Title(A report)>>endobj\ntrailer<</Root 1 0 R/Info 5 0 R>>"
    ).encode()
