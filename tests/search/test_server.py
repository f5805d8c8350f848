import asyncio
import io
from contextlib import AsyncExitStack

import aiohttp
import pytest

from longtrail.core.errors import LongtrailError, OutageError, PageError
from longtrail.core.search_config import SearchConfig
from longtrail.search.client import RemoteSearch
from longtrail.search.server import serving
from tests.search.sites import article, serper, status

TOKEN = "a-token-of-some-length"


@pytest.fixture
async def cleanup():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(cleanup):
    return lambda tool, token="", pending=512, port=0: cleanup.enter_async_context(
        serving(tool, "127.0.0.1", port, token, pending)
    )


@pytest.fixture
def connect(cleanup):
    async def client(url):
        remote = RemoteSearch(SearchConfig(engine="service", service={"url": url}))
        cleanup.push_async_callback(remote.close)
        await remote.check()
        return remote

    return client


@pytest.fixture
async def session():
    async with aiohttp.ClientSession() as session:
        yield session


async def test_a_trainer_gets_the_same_results_and_the_same_kinds_of_failure(
    start_site, web_tool, serve, connect
):
    site = await start_site({"/tea": article("Tea is green.")})
    provider = await start_site({"/search": serper(f"{site.url}/tea")})
    tool = web_tool(provider, "max_paid_calls=3", "retries=1")
    remote = await connect(await serve(tool))
    assert await remote.search("tea") == await tool.search("tea") != []
    assert await remote.browse(f"{site.url}/tea", "green") == await tool.browse(f"{site.url}/tea", "green")
    assert await remote.browse("local://nothing") is None
    with pytest.raises(PageError, match="404"):
        await remote.browse(f"{site.url}/gone")
    provider.routes["/search"] = status(500)
    with pytest.raises(OutageError, match="HTTP 500"):
        await remote.search("cup")
    assert len(provider.requests) == 3
    with pytest.raises(LongtrailError, match="max_paid_calls"):
        await remote.search("cup")


async def test_a_trainer_stops_if_the_service_comes_back_as_another_tool(open_tool, serve, connect):
    async with serving(open_tool(), "127.0.0.1", 0, "", 9) as url:
        remote, port = await connect(url), int(url.rpartition(":")[2])
    async with serving(open_tool("retries=9"), "127.0.0.1", port, "", 9):
        assert await remote.search("founder")
    await serve(open_tool("results=2"), port=port)
    with pytest.raises(LongtrailError, match="other settings"):
        await remote.search("founder")


async def test_past_its_limit_it_refuses_at_once_and_trainers_wait(
    start_site, web_tool, serve, connect, session
):
    release = asyncio.Event()

    async def held(request):
        await release.wait()
        return serper()(request)

    provider = await start_site({"/search": held})
    url = await serve(web_tool(provider), pending=8)
    remote = await connect(url)
    calls = asyncio.gather(*(remote.search(f"tea {number}") for number in range(14)))
    while len(provider.requests) < 8:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    for route, code in (("search", 429), ("retrieve", 503)):
        async with session.post(f"{url}/{route}", json={"query": "cup", "queries": ["cup"]}) as reply:
            assert (reply.status, reply.headers["Retry-After"]) == (code, "1")
    async with session.get(f"{url}/health") as health, session.get(f"{url}/metrics") as metrics:
        assert health.status == 200 and len(provider.requests) == 8
        assert {"longtrail_pending 8", "longtrail_engine_misses_total 8"} < set(
            (await metrics.text()).split("\n")
        )
    release.set()
    assert await calls == [[]] * 14


async def test_a_token_guards_all_but_health(open_tool, serve, connect, session, monkeypatch):
    url = await serve(open_tool(), TOKEN)
    for method, route in (("POST", "search"), ("POST", "browse"), ("POST", "retrieve"), ("GET", "metrics")):
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic é"}):
            async with session.request(method, f"{url}/{route}", headers=headers) as reply:
                assert reply.status == 401
    with pytest.raises(LongtrailError, match="LONGTRAIL_TOOL_TOKEN"):
        await connect(url)
    async with session.post(url.replace("//", f"//x:{TOKEN}@") + "/retrieve", json={"queries": []}) as reply:
        assert await reply.json() == {"result": []}
    monkeypatch.setenv("LONGTRAIL_TOOL_TOKEN", TOKEN)
    assert await (await connect(url)).search("founder")


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"json": {"queries": ["a"]}, "headers": {"Origin": "https://site.example"}}, 403),
        ({"json": {"queries": ["a"]}, "headers": {"Host": "rebound.example"}}, 403),
        ({"data": "{"}, 422),
        ({"data": "[" * 100_000}, 422),
        ({"json": {"queries": "a"}}, 422),
        ({"json": {"queries": ["a"], "topk": 101}}, 422),
        ({"json": {"queries": ["a"] * 8193}}, 422),
        ({"data": io.BytesIO(bytes(4_000_001))}, 413),
    ],
)
async def test_bad_requests_are_refused(open_tool, serve, session, options, code):
    async with session.post(await serve(open_tool()) + "/retrieve", **options) as reply:
        assert reply.status == code


async def test_it_answers_search_r1s_protocol_and_its_own_engine_reads_that(open_tool, serve, session):
    url = await serve(tool := open_tool())
    queries = [*(f"founder {word}" for word in ("town", "supplier", "mentor") * 30), ""]
    expected = [await tool.search(query, 3) for query in queries]
    async with session.post(
        f"{url}/retrieve", json={"queries": queries, "topk": 3, "return_scores": True}
    ) as reply:
        scored = (await reply.json())["result"]
    assert [[item["document"]["contents"] for item in found] for found in scored] == [
        [f'"{result["title"]}"\n{result["snippet"]}' for result in results] for results in expected
    ]
    assert scored[0][0]["score"] > scored[0][1]["score"]
    async with session.post(f"{url}/retrieve", json={"queries": queries[:1], "topk": None}) as reply:
        [plain] = (await reply.json())["result"]
    assert len(plain) == 5 and plain[0] == scored[0][0]["document"]
    assert await open_tool("engine=search_r1", f"search_r1.url={url}").search(queries[0], 3) == expected[0]
