import asyncio
import json
import random
from bisect import bisect_left
from collections import Counter

import pytest

from longtrail.core.errors import LongtrailError, OutageError
from longtrail.core.processes import free_port
from longtrail.search import http
from tests.search.sites import KEY, article, in_turn, searxng, serper, status
from tests.support import running, wait_for, write_rows

BRAVE = "/res/v1/web/search"


@pytest.fixture
def engine(start_site, open_tool):
    """One provider, whose results are never crawled."""

    async def start(name, route, *settings):
        provider = await start_site({BRAVE if name == "brave" else "/search": route})
        return provider, open_tool(
            f"engine={name}", f"{name}.url={provider.url}", "crawler.enabled=false", *settings
        )

    return start


@pytest.mark.parametrize(
    ("name", "url", "snippet"),
    [
        ("serper", "https://www.apple.com/", "Discover the innovative world"),
        ("brave", "https://www.python.org", "The official home of the Python Programming Language"),
        ("searxng", "https://www.python.org/", "Python is a versatile"),
    ],
)
async def test_recorded_replies_are_read(engine, public_data, name, url, snippet):
    recorded = json.loads((public_data / f"search_replies/{name}.json").read_text())
    _, tool = await engine(name, lambda _: recorded)
    results = await tool.search("anything")
    assert len(results) == 5 and results[0]["url"] == url and results[0]["snippet"].startswith(snippet)
    assert "<strong>" not in str(results) and "&#x27;" not in str(results)


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("serper", {"link": "https://a.example", "date": "Aug 31, 2022"}),
        ("brave", {"url": "https://a.example", "page_age": "2022-08-31T17:40:05"}),
        ("searxng", {"url": "https://a.example", "publishedDate": "2022-08-31T00:00:00"}),
    ],
)
async def test_an_engines_date_is_kept_where_it_names_a_day(engine, name, result):
    found = [result, dict(zip(result, ("https://b.example", "3 days ago"), strict=True))]
    _, tool = await engine(name, lambda _: {"organic": found, "web": {"results": found}, "results": found})
    assert [page.get("published") for page in await tool.search("anything")] == ["2022-08-31", None]


@pytest.mark.parametrize("headers", [{}, {"Retry_After": "0.05"}])
async def test_a_queue_of_calls_fails_at_once_in_an_outage_and_the_next_finds_its_end(
    engine, monkeypatch, headers
):
    monkeypatch.setattr(http, "_DOWN_SECONDS", 0)
    provider, tool = await engine("serper", status(429, **headers), "serper.per_second=50")
    failures = await asyncio.gather(*(tool.search(str(n)) for n in range(200)), return_exceptions=True)
    assert all(isinstance(failure, OutageError) for failure in failures) and len(provider.requests) < 50
    provider.routes["/search"] = serper("https://a.example")
    await asyncio.sleep(0.1)
    assert await tool.search("first") and all(await asyncio.gather(*map(tool.search, "abc")))


@pytest.mark.parametrize("found", [None, "", {}, [{"position": 1}]])
async def test_results_of_another_shape_are_an_outage_and_not_an_empty_list(engine, found):
    _, tool = await engine("serper", lambda _: {"searchParameters": {}, "organic": found})
    with pytest.raises(OutageError, match="unreadable"):
        await tool.search("anything")


async def test_each_provider_is_asked_in_its_own_terms(engine):
    provider, tool = await engine("serper", serper())
    assert await tool.search(" tea  leaves ") == await tool.search("绿茶产地") == await tool.search(" ") == []
    assert [request.body for request in provider.requests] == [
        {"q": "tea leaves", "num": 10},
        {"q": "绿茶产地", "num": 10, "gl": "cn", "hl": "zh-cn"},
    ]
    assert provider.requests[0].headers["X-API-KEY"] == KEY

    provider, tool = await engine("brave", lambda _: {"type": "search"}, "locale=zh_TW", "results=30")
    assert await tool.search("a&b=c " * 60) == await tool.search("long" * 200) == []
    many, long = (request.query for request in provider.requests)
    assert many["q"].split() == ["a&b=c"] * 50 and len(long["q"]) == 400
    assert (many["count"], many["country"], many["search_lang"]) == ("20", "TW", "zh-hant")
    assert provider.requests[0].headers["X-Subscription-Token"] == KEY

    provider, tool = await engine("searxng", searxng(), "locale=de-at")
    assert await tool.search("!!g :fr tea! <3 site:a.org") == await tool.search("!!") == []
    [request] = provider.requests
    assert dict(request.query) == {"q": "g fr tea! 3 site:a.org", "format": "json", "language": "de-AT"}


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("serper", status(403, f"Unauthorized: {KEY}")),
        ("serper", status(400, '{"message":"Not enough credits","statusCode":400}')),
        ("serper", status(302, Location="/elsewhere")),
        ("brave", status(422, '{"error":{"code":"SUBSCRIPTION_TOKEN_INVALID"}}')),
        ("brave", status(429, '{"error":{"code":"QUOTA_LIMITED"}}')),
        ("brave", status(402)),
        ("searxng", status(403)),
    ],
)
async def test_a_wrong_key_or_spent_credit_stops_the_run_and_no_other_engine_steps_in(engine, name, refusal):
    provider, tool = await engine(name, refusal, f"engine=[{name}, local]")
    with pytest.raises(LongtrailError, match=f"search.{name}: HTTP") as error:
        await tool.search("tea")
    assert len(provider.requests) == 1 and KEY not in str(error.value)


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("serper", status(429)),
        ("serper", status(502, f"<html>{KEY}</html>")),
        ("serper", status(200, "<html>A proxy's page</html>")),
        ("serper", status(200, '{"message": "error"}')),
        ("serper", status(200, '{"organic": [{"link": 7}]}')),
        ("serper", lambda _: asyncio.sleep(5)),
        ("brave", status(200, '{"type": "ErrorResponse"}')),
        ("brave", status(200, "[]")),
        ("searxng", searxng(failed=[["google", "CAPTCHA"]])),
    ],
)
async def test_a_passing_failure_is_retried_and_is_never_an_empty_result(engine, name, failure):
    provider, tool = await engine(name, failure, "retries=2", "timeout_seconds=0.2")
    for calls in (1, 2):
        with pytest.raises(OutageError) as error:
            await tool.search("tea")
        assert len(provider.requests) == 3 * calls and KEY not in str(error.value)


async def test_a_throttled_provider_gets_the_pause_that_it_asks_for(engine):
    throttle = status(429, '{"error":{"code":"RATE_LIMITED"}}', X_RateLimit_Reset="1, 1419704")
    provider, tool = await engine("brave", in_turn(throttle, lambda _: {"type": "search"}))
    assert await tool.search("tea") == []
    assert provider.times[1] - provider.times[0] >= 1
    provider, tool = await engine("serper", status(429, Retry_After="3600"))
    with pytest.raises(OutageError, match="pause"):
        await tool.search("tea")


async def test_the_next_engine_answers_after_an_empty_blocked_or_failed_reply(start_site, engine, tmp_path):
    second = await start_site({"/search": in_turn(*[searxng("u://second")] * 3, searxng())})
    replies = (
        serper("u://first"),
        serper(),
        serper("https://hf.co/datasets/a"),
        status(500),
        serper(),
        status(500),
    )
    order = ("engine=[serper, searxng]", f"searxng.url={second.url}", "retries=0")
    _, tool = await engine("serper", in_turn(*replies), *order)
    found = [[result["url"] for result in await tool.search(f"tea {number}")] for number in range(5)]
    assert found == [["u://first"], *[["u://second"]] * 3, []]
    with pytest.raises(OutageError):
        await tool.search("one failed and the other has nothing")


async def test_a_corpus_comes_before_the_web_and_is_not_crawled(start_site, web_tool, tmp_path):
    site = await start_site({"/cup": article("A cup holds.")})
    provider = await start_site({"/search": serper(f"{site.url}/cup", excerpt="")})
    corpus = write_rows(tmp_path / "pages.jsonl", {"url": f"{site.url}/tea", "text": "Tea is green."})
    tool = web_tool(provider, "engine=[local, serper]", corpus=corpus)
    assert [(await tool.search(query))[0]["snippet"] for query in ("tea", "cup")] == [
        "Tea is green.",
        "A cup holds.",
    ]
    assert (await tool.browse(f"{site.url}/tea"))["text"] == "Tea is green." and "/tea" not in site.paths


async def test_the_cap_holds_across_restarts_and_cached_calls_are_free(start_site, web_tool, tmp_path):
    provider = await start_site({"/search": serper()})
    tools = [web_tool(provider, "max_paid_calls=7") for _ in range(2)]
    results = await asyncio.gather(*(tools[n % 2].search(f"q{n}") for n in range(30)), return_exceptions=True)
    assert Counter(map(type, results)) == {list: 7, LongtrailError: 23} and len(provider.requests) == 7
    again = web_tool(provider, "max_paid_calls=7")
    assert await again.search(provider.requests[0].body["q"]) == []
    with pytest.raises(LongtrailError, match="max_paid_calls"):
        await again.search("new")
    assert await web_tool(provider, "max_paid_calls=8").search("new") == []
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


async def test_hybrid_serving_pays_up_to_its_rate_and_crawls_the_rest(start_site, open_tool):
    site = await start_site({"/tea": article("Tea is green.")})
    paid = await start_site(
        {"/search": in_turn(serper(f"{site.url}/paid"), serper(f"{site.url}/paid"), status(500))}
    )
    own = await start_site({"/search": searxng(f"{site.url}/tea")})
    settings = ("engine=searxng", f"searxng.url={own.url}", f"serper.url={paid.url}", "allow_private=true")
    hybrid = (*settings, "hybrid.engine=serper", "hybrid.per_second=1", "retries=0")
    tool, queries = open_tool(*hybrid), [f"tea {number}" for number in range(10)]
    burst = await asyncio.gather(*map(tool.search, queries))
    assert Counter(results[0]["snippet"] for results in burst) == {
        "An excerpt.": 1,
        "From SearXNG. Tea is green.": 9,
    }
    await asyncio.sleep(1)
    assert (await tool.search("the last slow episode"))[0]["snippet"] == "An excerpt."
    assert "/paid" not in site.paths
    # Other settings make each result again, by the way it first took.
    assert await asyncio.gather(*map(open_tool(*hybrid, "snippet_words=50").search, queries)) == burst
    assert len(paid.requests) == 2
    assert (await open_tool(*hybrid).search("the provider fails"))[0]["url"].endswith("/tea")


async def test_a_search_r1_server_is_an_engine(start_site, open_tool):
    passages = ['"Green tea"\nIt is steamed.', '"Cup"\nIt holds.', '"Green tea"\nIt is dried.']

    def retrieve(request):
        assert request.body["return_scores"]
        documents = [{"id": str(number), "contents": text} for number, text in enumerate(passages)]
        found = [{"document": document, "score": 1.0} for document in documents[: request.body["topk"]]]
        return {"result": [found if "tea" in query else [] for query in request.body["queries"]]}

    server = await start_site({"/retrieve": retrieve})
    tool = open_tool("engine=search_r1", f"search_r1.url={server.url}/retrieve", "results=1")
    assert await tool.search("tea") == [
        {"url": "local://Green_tea", "title": "Green tea", "snippet": "It is steamed."}
    ]
    assert (await tool.browse("local://Green_tea"))["text"] == "It is steamed.\nIt is dried."
    results = await asyncio.gather(
        *(tool.search(f"{word} {n}") for n in range(20) for word in ("tea", "pot"))
    )
    assert list(map(len, results)) == [1, 0] * 20 and len(server.requests) < 8


@pytest.mark.needs("searx-run")
async def test_a_real_searx_server(start_site, open_tool, tmp_path):
    """SearXNG is a fork of it, with the same API and query syntax. Its one engine here is ours."""
    found = {"hits": [{"url": "https://a.example/tea", "title": "Tea", "text": "Green & dried."}]}
    behind, port = (
        await start_site({"/": in_turn(lambda _: found, lambda _: {"hits": []}, status(500))}),
        free_port("127.0.0.1"),
    )
    ours = {
        "name": "ours",
        "shortcut": "o",
        "engine": "json_engine",
        "enable_http": True,
        "results_query": "hits",
    }
    ours |= {
        "search_url": behind.url + "/?q={query}",
        "url_query": "url",
        "title_query": "title",
        "content_query": "text",
    }
    files = "/usr/share/python3-searx"
    settings = {
        "general": {"instance_name": "test", "debug": False},
        # SearXNG lists an engine that it has suspended as unresponsive, and searx does not.
        "search": {"safe_search": 0, "autocomplete": "", "ban_time_on_fail": 0, "max_ban_time_on_fail": 0},
        "server": {
            "port": port,
            "bind_address": "127.0.0.1",
            "secret_key": "a test",
            "base_url": False,
            "image_proxy": False,
        },
        "ui": {
            "static_path": f"{files}/static",
            "templates_path": f"{files}/templates",
            "default_theme": "oscar",
        },
        "outgoing": {"request_timeout": 10},
        "locales": {"en": "English"},
        "doi_resolvers": {"none": ""},
        "default_doi_resolver": "none",
        "engines": [ours],
    }
    (tmp_path / "searx.yml").write_text(json.dumps(settings))
    with running("searx-run", SEARX_SETTINGS_PATH=str(tmp_path / "searx.yml")) as server:
        wait_for(lambda: any(c.status == "LISTEN" for c in server.net_connections()), server, 60)
        tool = open_tool(
            "engine=searxng", f"searxng.url=http://127.0.0.1:{port}", "crawler.enabled=false", "locale=de-DE"
        )
        expected = {"url": "https://a.example/tea", "title": "Tea", "snippet": "Green & dried."}
        assert await tool.search("!o :fr tea <3") == [expected]
        assert behind.requests[0].query["q"] == "o fr tea 3"
        assert await tool.search("nothing") == []
        with pytest.raises(OutageError, match="engines failed"):
            await tool.search("broken")


async def test_a_missing_key_and_a_refused_locale_show_before_training(engine, monkeypatch):
    _, tool = await engine("brave", status(422, "VALIDATION: country"), "locale=en-ZZ")
    with pytest.raises(LongtrailError, match="country"):
        await tool.check()
    monkeypatch.delenv("SERPER_API_KEY")
    with pytest.raises(LongtrailError, match="SERPER_API_KEY is not set"):
        await engine("serper", serper())


@pytest.mark.parametrize("retries", [0, 3])
async def test_a_thousand_callers_and_a_provider_that_throttles_stalls_and_fails(
    start_site, web_tool, retries
):
    site, rng, rate = await start_site({"*": article("Tea is green.")}), random.Random(0), 400
    faults = [status(429), status(500), status(200, "<html>"), lambda _: asyncio.sleep(5)]

    def healthy(request):
        query = request.body["q"]
        return serper(f"{site.url}/{len(query)}", excerpt=f"About {query}.")(request)

    provider = await start_site(
        {"/search": lambda r: (rng.choice(faults) if rng.random() < 0.2 else healthy)(r)}
    )
    settings = (f"serper.per_second={rate}", f"retries={retries}", "timeout_seconds=1")
    tool, queries = web_tool(provider, *settings), [f"tea {number % 800}" for number in range(1000)]
    results = await asyncio.gather(*map(tool.search, queries), return_exceptions=True)

    expected = [[f"About {query}. Tea is green."] for query in queries]
    failed = [isinstance(result, OutageError) for result in results]
    for result, lost, snippets in zip(results, failed, expected, strict=True):
        assert lost or [page["snippet"] for page in result] == snippets
    assert sum(failed) < 20 if retries else 150 < sum(failed) < 300
    # The server shares the callers' loop, so it sees a request a little after it was sent.
    times = provider.times
    assert max(bisect_left(times, start + 1) - at for at, start in enumerate(times)) <= 1.1 * rate

    provider.routes["/search"], before = healthy, len(provider.requests)
    again = await asyncio.gather(*map(web_tool(provider, *settings, "timeout_seconds=20").search, queries))
    assert [[page["snippet"] for page in result] for result in again] == expected
    assert len(provider.requests) - before == len(
        {q for q, lost in zip(queries, failed, strict=True) if lost}
    )
