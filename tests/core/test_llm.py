"""What OpenAI's client and the gateways that imitate its API really send."""

from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from longtrail.core.config_types import LlmConfig
from longtrail.core.errors import LongtrailError, OutageError
from longtrail.core.llm import Llm, RefusedError, TooLongError
from tests.search.sites import open_site


def finished(reason, **message):
    return lambda _: {"choices": [{"message": {"content": None} | message, "finish_reason": reason}]}


def failed(status, **error):
    return lambda _: web.json_response({"error": error}, status=status)


@asynccontextmanager
async def asking(route, **settings):
    async with open_site({"*": route}) as site:
        llm = Llm("teach.llm", LlmConfig(url=site.url, model="m", retries=0, **settings))
        try:
            yield site, llm
        finally:
            await llm.close()


@pytest.mark.parametrize(
    ("route", "kind"),
    [
        (finished("content_filter"), RefusedError),
        (finished("error", content="The answer is"), OutageError),
        (failed(403, message="Your input was flagged"), RefusedError),
        (failed(400, message="the request exceeds the available context size"), TooLongError),
        (failed(429, code="rate_limit_exceeded"), OutageError),
        (failed(429, code="insufficient_quota"), LongtrailError),
        (failed(402), LongtrailError),
    ],
)
async def test_each_failure_has_its_kind_and_is_never_a_reply(route, kind):
    async with asking(route) as (_, llm):
        with pytest.raises(kind) as error:
            await llm.ask("", "Who?")
    assert error.type is kind


async def test_another_endpoint_gets_its_own_key_and_nothing_meant_for_openai(monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer private\nX-Gateway: private")
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OWN_KEY", "own")
    async with asking(finished("stop", refusal="I cannot."), api_key_env="OWN_KEY") as (site, llm):
        assert await llm.ask("", "Who?") == "I cannot."
    headers = site.requests[0].headers
    assert headers["Authorization"] == "Bearer own" and "private" not in str(headers)
