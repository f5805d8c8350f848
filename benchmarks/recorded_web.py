"""A simulated web on loopback: the searches that public trajectories recorded, and a page for each URL."""

import asyncio
import html
import json
import random
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from longtrail.core.records import Page
from longtrail.data.corpus import read_pages

Results = list[dict[str, str]]
Search = tuple[str, Results]
_SITES = 200
_SPREAD = 0.5


def recorded_searches(data: Path) -> list[Search]:
    """WebDancer's and DR-Venus's, a trajectory at a time in a seeded order."""
    runs = [json.loads(line) for line in (data / "trajectories/webdancer.jsonl").read_text().splitlines()]
    for file in sorted(data.glob("trajectories/drvenus/*.json")):
        run = json.loads(file.read_text())
        runs.append(run[0] if isinstance(run, list) else run)
    random.Random(0).shuffle(runs)
    return [found for run in runs for turn in run["messages"] for found in _searches(turn["content"] or "")]


def _searches(text: str) -> Iterator[Search]:
    listing = r"A Google search for '(.*?)' found \d+ results:(.*?)(?=A Google search for|\Z)"
    for query, body in re.findall(listing, text, re.S):
        results = re.findall(r"^\d+\. \[(.*)\]\((http.*)\)\n(?:.+\n)*\n(.*)", body, re.M)
        yield query, [{"title": title, "url": url, "snippet": snippet} for title, url, snippet in results]
    for block in re.findall(r'<tool_response>\s*(\[\{"query.*?)\s*</tool_response>', text, re.S):
        yield from ((found["query"], found["web_page_info_list"]) for found in json.loads(block))


@contextmanager
def simulated_web(data: Path, latency: float) -> Iterator[str]:
    """Yields the URL of a stand-in for Serper. `latency` is the median wait for each reply, in seconds."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(data, latency, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()
        process.join()


def _run(data: Path, latency: float, parent: Connection) -> None:
    searches = {" ".join(query.split()): results for query, results in recorded_searches(data)}
    articles = [page for file in sorted(data.glob("wiki/*articles*")) for page in read_pages(file)]
    asyncio.run(_serve(searches, articles, latency, parent))


async def _serve(
    searches: dict[str, Results], articles: list[Page], latency: float, parent: Connection
) -> None:
    """Each distinct URL gets an article of its own, so that only real repetition can be cached."""
    urls = dict.fromkeys(result["url"] for results in searches.values() for result in results[:5])
    numbers = {url: number for number, url in enumerate(urls)}

    async def wait(name: str) -> None:
        await asyncio.sleep(latency * random.Random(name).lognormvariate(0, _SPREAD))

    def local(url: str) -> str:
        return f"{sites[zlib.crc32(urlsplit(url).netloc.encode()) % _SITES]}/page/{numbers[url]}"

    async def search(request: web.Request) -> web.Response:
        await wait(query := (await request.json())["q"])
        results = [result | {"link": local(result["url"])} for result in searches.get(query, [])[:5]]
        return web.json_response({"organic": results})

    async def page(request: web.Request) -> web.Response:
        await wait(request.path)
        article = articles[int(request.match_info["number"])]
        body = "".join(f"<p>{html.escape(part)}</p>" for part in article.text.split("\n\n"))
        return web.Response(
            text=f"<html><body><article>{body}</article></body></html>", content_type="text/html"
        )

    app = web.Application()
    app.add_routes([web.post("/search", search), web.get("/page/{number}", page)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    for _ in range(_SITES):
        await web.TCPSite(runner, "127.0.0.1", 0).start()
    sites = [f"http://127.0.0.1:{port}" for _, port in runner.addresses]
    parent.send(sites[0])
    await asyncio.Event().wait()
