"""The commands of the search tool. They need none of a recipe's training data."""

import json
import time
from typing import Annotated

import typer

from longtrail.cli.arguments import AsJson, Recipe, read_recipe
from longtrail.core.errors import LongtrailError, PageError
from longtrail.core.terminal import printable, progress, say

_QUERIES_AT_ONCE = 64


def search(
    recipe: Recipe,
    queries: Annotated[list[str], typer.Option("--query", "-q", help="May be repeated.")],
    as_json: AsJson = False,
) -> None:
    """Search as the agent does."""
    config = read_recipe(recipe, required="search")
    import asyncio

    from longtrail.pipeline.tools import ToolRun

    with ToolRun(config) as tools:
        tool, places = tools.search, asyncio.Semaphore(_QUERIES_AT_ONCE)
        with progress("search", len(queries), shown=len(queries) > 1) as bar:

            async def one(query: str) -> list[dict[str, str]]:
                async with places:
                    pages = await tool.search(query)
                bar.advance()
                return pages

            results = tools.wait(lambda: asyncio.gather(*map(one, queries)))
    if as_json:
        typer.echo(json.dumps(results, ensure_ascii=False))
        return
    for query, pages in zip(queries, results, strict=True):
        shown = "\n\n".join(f"{page['title']} ({page['url']})\n{page['snippet']}" for page in pages)
        typer.echo(printable(f"## {query}\n{shown or 'No results.'}\n"))


def browse(
    recipe: Recipe,
    url: Annotated[str, typer.Option(help="As a search result gives it.")],
    goal: Annotated[str, typer.Option(help="What to look for on a long page.")] = "",
    as_json: AsJson = False,
) -> None:
    """Read a page as the agent does."""
    config = read_recipe(recipe, required="search")
    from longtrail.pipeline.tools import ToolRun

    with ToolRun(config) as tools:
        try:
            page = tools.wait(tools.search.browse, url, goal)
        except PageError as error:
            hint = ". search.allow_private=true allows that" if "public address" in str(error) else ""
            raise LongtrailError(f"{url}: {error}{hint}") from error
    if page is None:
        hint = "" if url.startswith("local:") else " in the corpus. search.crawler.enabled=true reads the web"
        raise LongtrailError(f"{url}: no such page{hint}")
    if as_json:
        typer.echo(json.dumps(page, ensure_ascii=False))
    else:
        typer.echo(printable(f"{page['title']} ({page['url']})\n{page['text']}"))


def serve_tools(
    recipe: Recipe,
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a token.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8700,
) -> None:
    """Offer the search tool over HTTP, to trainers and to Search-R1's clients."""
    config = read_recipe(recipe, required="search")
    from longtrail.pipeline.tools import ToolRun

    with ToolRun(config) as tools:
        url = tools.serve(host, port)
        typer.echo(url)
        say(f"Serving. Trainers use it with search.engine=service search.service.url={url}")
        # The kernel may hand a signal to another thread, which would not wake a wait with no end.
        while True:
            time.sleep(0.2)
