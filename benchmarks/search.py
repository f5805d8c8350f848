"""Searches a minute on recorded queries, beside the same cascade run one call at a time with a result cache.

The web is simulated on loopback, once with latency and once with none. Then the rate of cached calls.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.harness import Figures, side_by_side
from benchmarks.recorded_web import recorded_searches, simulated_web
from benchmarks.retrieval import MINILM
from longtrail.core.recipes import load_config
from longtrail.core.terminal import say
from longtrail.pipeline.tools import ToolRun
from longtrail.search.cache import Key

IN_FLIGHT = 128
CACHED_CALLS = 20_000


def web_settings(out: str, provider: str) -> list[str]:
    engine = ("search.engine=serper", f"search.serper.url={provider}", "search.serper.per_second=50")
    return ["qwen3-14b", f"out={out}", "search.allow_private=true", *engine, *MINILM]


def replay(tools: ToolRun, queries: list[str], at_once: int) -> tuple[float, list[Any]]:
    """Calls a second, and the results."""
    tool, waiting, results = tools.search, iter(queries), []

    async def caller() -> None:
        for query in waiting:
            results.append(await tool.search(query))

    started = time.perf_counter()
    tools.wait(lambda: asyncio.gather(*(caller() for _ in range(at_once))))
    return len(queries) / (time.perf_counter() - started), results


def cold_trial(provider: str, queries: list[str], ours: bool) -> Figures:
    with (
        tempfile.TemporaryDirectory() as out,
        ToolRun(load_config(web_settings(out, provider), required="search")) as tools,
    ):
        if not ours:
            cached = tools.cache.get

            async def results_only(key: Key, compute: Callable[[], Awaitable[Any]]) -> Any:
                return await (cached(key, compute) if key[0] == "search" else compute())

            tools.cache.get = results_only
        tools.wait(tools.search.check)
        speed, results = replay(tools, queries, IN_FLIGHT if ours else 1)
        words = sum(len(result["snippet"].split()) for found in results for result in found)
        failures = tools.search.counts().get("page_failures", 0)
        return {"speed": 60 * speed, "snippet words": words / len(queries), "pages failed": failures}


def cached_rates(data: Path, queries: list[str]) -> dict[str, float]:
    """A call is read from SQLite the first time that a process is asked, and from memory after that."""
    distinct = [f"{queries[number % len(queries)]} {number}" for number in range(CACHED_CALLS // 4)]
    with tempfile.TemporaryDirectory() as out:
        settings = ["smoke", f"out={out}", f"corpus={data / 'questions/hotpotqa.jsonl'}"]
        with ToolRun(load_config(settings)) as tools:
            rates = {"uncached, BM25 on a local index": replay(tools, distinct, IN_FLIGHT)[0]}
        with ToolRun(load_config(settings)) as tools:
            rates["in process, from SQLite"] = replay(tools, distinct, IN_FLIGHT)[0]
            rates["in process, from memory"] = replay(tools, distinct * 4, IN_FLIGHT)[0]
            assert "search_misses" not in tools.search.counts()
        command = [sys.executable, "-m", "longtrail", "serve-tools", *settings, "--port=0"]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as service:
            try:
                remote = ("search.engine=service", f"search.service.url={service.stdout.readline().strip()}")
                with ToolRun(load_config([*settings, *remote])) as tools:
                    rates["over HTTP, from SQLite"] = replay(tools, distinct, IN_FLIGHT)[0]
                    rates["over HTTP, from memory"] = replay(tools, distinct * 4, IN_FLIGHT)[0]
            finally:
                service.terminate()
    return rates


def main(
    data: Annotated[
        Path, typer.Option(envvar="LONGTRAIL_PUBLIC_DATA", help="Holds trajectories/, wiki/ and questions/.")
    ] = Path("../shared/data"),
    queries: Annotated[int, typer.Option(help="How many of the recorded searches to replay.")] = 100,
    latency: Annotated[float, typer.Option(help="Median seconds for the provider, and for a page.")] = 0.5,
    rounds: int = 2,
) -> None:
    os.environ["SERPER_API_KEY"] = "stand-in"
    searches = recorded_searches(data)[:queries]
    asked = [query for query, _ in searches]
    urls = [result["url"] for results in dict(searches).values() for result in results[:5]]
    say(f"{len(asked)} queries, {len(set(asked))} distinct; {len(urls)} pages, {len(set(urls))} distinct")
    outcomes = []
    for seconds in (latency, 0):
        print(f"Simulated latency: {seconds} s")
        with simulated_web(data, seconds) as provider:
            trial = partial(cold_trial, provider, asked)
            peers = {"One call at a time": partial(trial, ours=False)}
            outcomes.append(side_by_side("searches a minute", partial(trial, ours=True), peers, rounds))
    rates = cached_rates(data, asked)
    for name, rate in rates.items():
        print(f"{name:<34}{rate:>9,.0f} calls a second")
    print(
        json.dumps(
            outcomes[0] | {"latency": latency, "without_latency": outcomes[1], "calls_a_second": rates}
        )
    )


if __name__ == "__main__":
    typer.run(main)
