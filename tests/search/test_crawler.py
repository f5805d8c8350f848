import asyncio
import gzip
import json
import tracemalloc
from contextlib import suppress

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from longtrail.core.config import AgentConfig
from longtrail.core.errors import OutageError, PageError
from longtrail.core.records import Message, ToolCall
from longtrail.core.search_config import SearchConfig
from longtrail.rollout.tools import Toolbox
from longtrail.search import crawler, guard, parser
from longtrail.search.hosts import Host
from tests.search.sites import article, in_turn, pdf, serper, status


@pytest.fixture
def browser(open_tool):
    return lambda *settings, **options: open_tool("allow_private=true", *settings, **options)


def raw(body, kind, **headers):
    return lambda _: web.Response(body=body, headers={"Content-Type": kind} | headers)


async def stall(_):
    await asyncio.sleep(30)


async def test_html_pdf_and_text_are_read_in_any_encoding(start_site, browser):
    russian, chinese = "Столица стоит на реке.", "首都在河边。"
    site = await start_site(
        {
            "/html": article("Tea is <b>green</b>. " * 30 + "<script>hidden()</script>", "On tea"),
            "/pdf": raw(pdf("Tea grows", "on hills."), "application/octet-stream"),
            "/header": raw(russian.encode("koi8-r"), "text/plain; charset=koi8-r"),
            "/meta": raw(
                f'<html><meta charset="gbk"><body><p>{chinese}</p></body>'.encode("gbk"), "text/html"
            ),
            "/quotes": raw(b"<p>It\x92s caf\xe9.</p>", "text/html; charset=iso-8859-1"),
        }
    )
    tool = browser()
    pages = [await tool.browse(site.url + path) for path in site.routes]
    texts = [" ".join(["Tea is green."] * 30), "Tea grows on hills.", russian, chinese, "It\u2019s café."]
    assert [page["text"] for page in pages] == texts
    assert [page["title"] for page in pages[:2]] == ["On tea", "A report"]


async def test_real_pages_keep_their_phrases(start_site, browser, public_data):
    expected = json.loads((public_data / "pages/expected.json").read_text())
    site = await start_site(
        {f"/{n}": raw((public_data / "pages" / n).read_bytes(), "text/html") for n in expected}
    )
    tool, kept, not_utf8 = browser("page_words=100000"), [], []
    for name, phrases in expected.items():
        text = (await tool.browse(f"{site.url}/{name}"))["text"]
        kept += (found := [phrase in text for phrase in phrases["with"]])
        if "\ufffd" in (public_data / "pages" / name).read_text(errors="replace"):
            not_utf8 += found
    assert sum(kept) / len(kept) >= 0.9 and not_utf8 and all(not_utf8)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::ffff:127.0.0.1]", "2130706433", "0x7f.1"])
async def test_by_default_no_connection_is_made_to_a_private_address(start_site, open_tool, host):
    site = await start_site({"*": article("Secret.")})
    with pytest.raises(PageError):
        await open_tool("crawler.enabled=true").browse(site.url.replace("127.0.0.1", host))
    assert not site.requests


async def test_a_redirect_is_checked_like_the_first_address(start_site, open_tool, monkeypatch):
    monkeypatch.setattr(guard, "is_public", lambda address: str(address) == "127.0.0.2")
    inside = await start_site({"*": article("Secret.")})
    targets = {
        "public address": f"{inside.url}/page",
        "only http": "file:///etc/hostname",
        "blocklist": "/browsecomp/answers",
        "robots.txt forbids": "/closed",
    }
    routes = {f"/{number}": status(302, Location=url) for number, url in enumerate(targets.values())}
    routes |= {"/robots.txt": status(200, "User-agent: *\nDisallow: /closed"), "*": article("Open.")}
    outside, tool = await start_site(routes, "127.0.0.2"), open_tool("crawler.enabled=true")
    assert (await tool.browse(f"{outside.url}/open"))["text"] == "Open."
    for number, reason in enumerate(targets):
        with pytest.raises(PageError, match=reason):
            await tool.browse(f"{outside.url}/{number}")
    assert not inside.requests and outside.paths == ["/robots.txt", "/open", "/0", "/1", "/2", "/3"]
    sly = await start_site(
        {"/robots.txt": status(302, Location=inside.url), "*": article("Open.")}, "127.0.0.2"
    )
    with pytest.raises(PageError):
        await tool.browse(sly.url)
    assert not inside.requests


async def test_a_run_on_a_corpus_stays_off_the_network(start_site, open_tool, monkeypatch):
    monkeypatch.setattr(guard, "is_public", lambda address: address.is_loopback)
    site = await start_site({"*": article("Open.")})
    assert await open_tool().browse(site.url) is None and not site.requests


async def test_a_page_cached_with_private_addresses_allowed_is_not_shown_without(
    start_site, browser, open_tool
):
    site = await start_site({"/": article("Secret.")})
    assert await browser().browse(site.url)
    with pytest.raises(PageError, match="public"):
        await open_tool("crawler.enabled=true").browse(site.url)


async def test_robots_rules_are_asked_for_once_and_name_our_agent(start_site, browser):
    rules = "\ufeffUser-agent: longtrailbot\nDisallow: /*.cgi$\nDisallow: /a\nAllow: /a/open\n\n"
    rules += "User-agent: *\nDisallow: /"
    site, tool = await start_site({"/robots.txt": status(200, rules), "*": article("Open.")}), browser()
    calls = (tool.browse(site.url + path) for path in ("/b", "/a/open", "/a/shut", "/b/run.cgi"))
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert [isinstance(result, PageError) for result in results] == [False, False, True, True]
    assert sorted(site.paths) == ["/a/open", "/b", "/robots.txt"]
    assert site.requests[0].headers["User-Agent"] == "LongtrailBot/1.0"


async def test_an_unreachable_robots_file_forbids_the_site_for_now(start_site, browser):
    site = await start_site({"/robots.txt": in_turn(status(500), status(404)), "/": article("Open.")})
    with pytest.raises(PageError, match="robots"):
        await browser().browse(site.url)
    assert site.paths == ["/robots.txt"]
    assert await browser().browse(site.url)


@pytest.mark.parametrize(("robots", "rate"), [("", 10), ("User-agent: *\nCrawl-delay: 0.1", 1000)])
async def test_a_site_is_paced_and_holds_up_no_other(start_site, browser, robots, rate):
    paced = await start_site({"/robots.txt": status(200, robots)})
    other, tool = await start_site({}), browser(f"crawler.host_per_second={rate}", "crawler.concurrency=8")
    urls = [*(f"{paced.url}/{number}" for number in range(12)), other.url]
    await asyncio.gather(*map(tool.browse, urls), return_exceptions=True)
    assert len(paced.times) == 13 and paced.times[-1] - paced.times[1] >= 1
    assert other.times[-1] < paced.times[-3]


async def test_a_site_that_says_slow_down_or_keeps_stalling_is_left_alone(start_site, browser):
    throttling = await start_site({"/robots.txt": status(404), "*": status(429, Retry_After="30")})
    stalling, tool = (
        await start_site({"/robots.txt": status(404), "*": stall}),
        browser("crawler.timeout_seconds=0.3"),
    )
    for site, requests in ((throttling, 1), (stalling, 3)):
        for number in range(6):
            with pytest.raises(PageError):
                await tool.browse(f"{site.url}/{number}")
        assert len(site.requests) == 1 + requests


def endless(pause):
    async def stream(request):
        reply = web.StreamResponse(headers={"Content-Type": "text/html"})
        await reply.prepare(request)
        while True:
            await reply.write(b"a " * (1 if pause else 50_000))
            await asyncio.sleep(pause)

    return stream


@pytest.mark.parametrize(
    ("route", "reason"),
    [
        (raw(b"a " * 600_000, "text/plain"), "larger than 1 MB"),
        (endless(0), "larger than 1 MB"),
        (endless(0.05), "not answering"),
        (lambda request: status(302, Location=f"{request.path}x")(request), "too many redirects"),
        (status(302, Location="http://[broken"), "not a valid"),
        (raw(b"GIF89a", "image/gif"), "not HTML"),
        (raw(b"PK\3\4\0\0", "application/zip"), "no text"),
        (raw(b"%PDF-1.4 torn", "application/pdf"), "damaged"),
        (raw(b"", "text/html"), "no text"),
        (raw(b"not gzip", "text/html", **{"Content-Encoding": "gzip"}), "not answering"),
    ],
)
async def test_limits_and_broken_pages(start_site, browser, route, reason):
    site = await start_site({"/robots.txt": status(404), "*": route})
    with pytest.raises(PageError, match=reason):
        await browser("crawler.max_mb=1", "crawler.timeout_seconds=1").browse(f"{site.url}/page")
    assert len(site.requests) <= 7


async def test_a_compressed_page_is_never_unpacked_past_the_limit(start_site, browser):
    bomb = raw(gzip.compress(bytes(10**7)) * 80, "text/html", **{"Content-Encoding": "gzip"})
    site, tool = await start_site({"/bomb": bomb}), browser("crawler.max_mb=1")
    tracemalloc.start()
    try:
        with pytest.raises(PageError, match="larger than"):
            await tool.browse(f"{site.url}/bomb")
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


async def test_a_failed_page_gives_the_excerpt_and_is_not_cached_that_way(start_site, web_tool):
    site = await start_site({"/tea": in_turn(status(500), article("Tea grows on hills."))})
    provider = await start_site({"/search": serper(f"{site.url}/tea", f"{site.url}/gone")})
    first = web_tool(provider)
    for _ in range(2):
        assert [result["snippet"] for result in await first.search("tea")] == ["An excerpt."] * 2
    assert first.counts()["page_failures"] == 4
    for _ in range(2):
        snippets = [result["snippet"] for result in await web_tool(provider).search("tea")]
        assert snippets == ["An excerpt. Tea grows on hills.", "An excerpt."]
    assert sorted(site.paths) == ["/gone", "/robots.txt", "/tea", "/tea"] and len(provider.requests) == 1


async def test_a_crawler_that_reaches_no_site_is_an_outage_until_one_answers(
    start_site, browser, monkeypatch
):
    monkeypatch.setattr(crawler, "_OFFLINE_AFTER_SITES", 3)
    dead, alive = [await start_site({"*": stall}) for _ in range(3)], await start_site({"/": article("Up.")})
    tool, failures = browser("crawler.timeout_seconds=0.3"), []
    for site in dead:
        failures += await asyncio.gather(tool.browse(site.url), return_exceptions=True)
    assert list(map(type, failures)) == [PageError, PageError, OutageError]
    assert await tool.browse(alive.url)
    with pytest.raises(PageError):
        await tool.browse(dead[0].url)


async def test_dead_sites_are_no_outage_while_a_cached_pages_site_still_answers(
    start_site, browser, monkeypatch
):
    monkeypatch.setattr(crawler, "_OFFLINE_AFTER_SITES", 1)
    dead, alive = await start_site({"*": stall}), await start_site({"/": article("Up.")})
    await browser().browse(alive.url)
    warm = browser("crawler.timeout_seconds=0.3")
    await warm.browse(alive.url, "another goal")
    with pytest.raises(PageError):
        await warm.browse(dead.url)
    assert alive.paths == ["/robots.txt", "/", "/robots.txt"]


async def test_a_host_name_is_looked_up(start_site, browser):
    site = await start_site({"/": article("Up.")})
    assert (await browser().browse(site.url.replace("127.0.0.1", "localhost")))["text"] == "Up."


async def test_a_parser_that_hangs_is_killed_and_the_next_page_is_read(monkeypatch):
    reader = parser.Parser()
    await reader.read("u://1", b"Warm.", "text/plain", None)
    monkeypatch.setattr(parser, "_SECONDS", 0.05)
    with pytest.raises(PageError, match="could not be read"):
        await reader.read("u://1", b"<p>Slow to read.</p>" * 500_000, "text/html", None)
    monkeypatch.undo()
    assert (await reader.read("u://1", b"Next.", "text/plain", None)).text == "Next."


@given(
    st.sampled_from(["", "http://", "https://[", "//", "http://a:"]),
    st.text("ab.:/@[]%#?\\ \0\n0é\u2100xn-", max_size=12),
)
def test_any_address_is_refused_or_fit_to_ask_for(start, rest):
    """Nothing is sent."""
    checker = crawler.Crawler(SearchConfig(), None)
    with suppress(PageError):
        url = checker._checked(URL("http://a/"), start + rest)
        assert url.origin().scheme in ("http", "https") and Host(1, "a").allows(str(url))


async def test_the_model_is_told_why_a_page_failed_and_that_is_no_evidence(start_site, browser):
    site = await start_site({"/tea": article("Green.", "Tea")})
    call = ToolCall("browse", {"url": [f"{site.url}/tea", f"{site.url}/Ada"]})
    [result] = await Toolbox(AgentConfig(), browser()).respond(Message("assistant", calls=(call,)))
    assert "Green." in result.text and "Cannot read this page: HTTP 404." in result.text
    assert "Green." in result.evidence and "Ada" not in result.evidence
