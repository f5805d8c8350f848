import asyncio
import gc
import hashlib
import json
import os
import signal
import sqlite3
import time
from contextlib import ExitStack, closing, contextmanager

import pytest
import redis

from longtrail.core.errors import OutageError
from longtrail.core.processes import free_port
from longtrail.search import cache as cache_module
from longtrail.search.cache import Cache, Provisional
from longtrail.search.stores import open_store
from tests.search.sites import article, serper
from tests.support import running, wait_for


def giving(value):
    return lambda: asyncio.sleep(0, value)


@contextmanager
def redis_server(port, *options):
    with running("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", *options) as process:
        wait_for(lambda: "Ready to accept" in process.output(), process, 20)
        yield process


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.needs("redis-server"))])
def place(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "cache.db")
    else:
        with redis_server(port := free_port("127.0.0.1")):
            yield f"redis://127.0.0.1:{port}/0"


@pytest.fixture
def reopen(place):
    """Each cache that it gives has an empty memory, as another process's would."""
    with ExitStack() as cleanup:
        yield lambda limit=1e9, days=None: cleanup.enter_context(
            closing(Cache(open_store(place, limit), days))
        )


async def test_identical_concurrent_calls_run_once_and_outlive_the_process(reopen):
    cache, runs = reopen(), []

    async def compute():
        runs.append(1)
        await asyncio.sleep(0.01)
        return {"字": None}

    assert await asyncio.gather(*(cache.get(["search"], compute) for _ in range(50))) == [{"字": None}] * 50
    assert await reopen().get(["search"], compute) == {"字": None}
    assert runs == [1]


async def test_many_keys_at_once_each_get_their_own_value(reopen):
    for cache, sign in ((reopen(), 1), (reopen(), -1)):
        values = await asyncio.gather(*(cache.get(["vector", n], giving(sign * n)) for n in range(1500)))
        assert values == list(range(1500))


async def test_a_failure_is_not_cached_and_only_a_frozen_read_sees_a_provisional_value(reopen):
    async def fail():
        raise OutageError("down")

    cache = reopen()
    with pytest.raises(OutageError):
        await cache.get(["search"], fail)
    assert await cache.get(["search"], giving(Provisional("part"))) == "part"
    assert await reopen().peek(["search"], any_age=True) == "part"
    assert await cache.get(["search"], giving("whole")) == "whole"


async def test_the_web_expires_and_verdicts_do_not(reopen, monkeypatch):
    cache, now = reopen(days=2), time.time()
    for level in ("page", "judge"):
        await cache.get([level], giving("old"))
    monkeypatch.setattr(time, "time", lambda: now + 86400)
    assert await reopen(days=2).get(["page"], giving("new")) == "old"
    monkeypatch.setattr(time, "time", lambda: now + 3 * 86400)
    assert await reopen(days=2).peek(["page"], any_age=True) == "old"
    assert [await cache.get([level], giving("new")) for level in ("page", "judge")] == ["new", "old"]


async def test_past_the_size_limit_old_pages_go_and_paid_replies_stay(reopen, place):
    cache = reopen(limit=4e6)
    await cache.get(["engine"], giving("paid for"))
    for number in range(400):
        await cache.get(["page", number], giving(os.urandom(25_000).hex()))
    after = reopen()
    assert await after.peek(["engine"]) == "paid for" and await after.peek(["page", 399])
    with pytest.raises(KeyError):
        await after.peek(["page", 300])
    if "://" in place:
        with redis.Redis.from_url(place) as client:
            assert sum(client.memory_usage(key) for key in client.scan_iter()) < 4e6
    else:
        assert os.stat(place).st_size < 4.2e6  # noqa: PTH116


async def test_a_run_with_a_low_limit_does_not_empty_a_shared_cache(reopen):
    large, keys = reopen(), [["engine", number] for number in range(200)]
    await asyncio.gather(*(large.get(key, giving(os.urandom(25_000).hex())) for key in keys))
    await reopen(limit=1e5).get(["engine", "one more"], giving("small"))
    after = reopen()
    kept = await asyncio.gather(*map(after.peek, keys), return_exceptions=True)
    assert sum(isinstance(value, str) for value in kept) >= 195


async def test_one_caller_giving_up_does_not_cancel_the_call_for_another(cache):
    release = asyncio.Event()
    first, second = (asyncio.create_task(cache.get(["search"], release.wait)) for _ in range(2))
    await asyncio.sleep(0)
    first.cancel()
    release.set()
    assert await second is True


async def test_a_failure_that_nobody_waits_for_is_quiet(cache, caplog):
    async def fail():
        await asyncio.sleep(0.02)
        raise OutageError("down")

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(cache.get(["search"], fail), 0.005)
    await asyncio.sleep(0.05)
    gc.collect()
    assert "never retrieved" not in caplog.text


async def test_a_cache_of_format_1_keeps_its_verdicts(tmp_path):
    key = ["judge", "a case"]
    with closing(sqlite3.connect(tmp_path / "old.db")) as old, old:
        old.execute("PRAGMA user_version=1")
        old.execute("CREATE TABLE results (key BLOB PRIMARY KEY, value TEXT NOT NULL)")
        old.execute(
            "INSERT INTO results VALUES (?, 'true')", (hashlib.sha256(json.dumps(key).encode()).digest(),)
        )
    for _ in range(2):
        with closing(Cache(open_store(str(tmp_path / "old.db"), 1e9), 30)) as cache:
            assert await cache.get(key, giving(False)) is True
            assert await cache.get(["search"], giving(1)) == 1


@pytest.mark.needs("redis-server")
@pytest.mark.parametrize("loss", [signal.SIGKILL, signal.SIGSTOP])
async def test_machines_share_redis_and_losing_it_stops_nothing(
    start_site, web_tool, monkeypatch, capsys, loss
):
    site = await start_site({"/tea": article("Tea is green.")})
    provider = await start_site({"/search": serper(f"{site.url}/tea")})
    monkeypatch.setenv("REDIS_PASSWORD", "redis-secret")
    monkeypatch.setattr(cache_module, "_REST_SECONDS", 0.5)
    port = free_port("127.0.0.1")
    one, other = (web_tool(provider, f"cache=redis://127.0.0.1:{port}") for _ in range(2))
    with redis_server(port, "--requirepass", "redis-secret") as server:
        expected = await one.search("tea")
        assert await other.search("tea") == expected and len(provider.requests) == 1
        server.send_signal(loss)
        queries = [f"tea {number % 20}" for number in range(200)]
        assert await asyncio.gather(*map(one.search, queries)) == [expected] * 200
        assert await one.search("tea 0") == expected and len(provider.requests) == 21
    assert capsys.readouterr().err.count("search.cache:") == 1
    server.wait()
    with redis_server(port, "--requirepass", "redis-secret"):
        await asyncio.sleep(0.5)
        assert await one.search("tea again") == await other.search("tea again")
        assert len(provider.requests) == 22
