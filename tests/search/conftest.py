from contextlib import AsyncExitStack

import pytest

from longtrail.core.recipes import load_config
from longtrail.pipeline.tools import ToolRun
from longtrail.search import http
from tests.search.sites import KEY, open_site


@pytest.fixture(autouse=True)
def _keys_and_quick_retries(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", KEY)
    monkeypatch.setenv("BRAVE_API_KEY", KEY)
    monkeypatch.delenv("LONGTRAIL_TOOL_TOKEN", raising=False)
    monkeypatch.setattr(http, "FIRST_RETRY_SECONDS", 0.002)


@pytest.fixture
async def start_site():
    async with AsyncExitStack() as cleanup:
        yield lambda *arguments: cleanup.enter_async_context(open_site(*arguments))


@pytest.fixture
async def open_tool(tmp_path):
    """The tool as a run builds it, from settings under `search`, but on the test's own loop."""
    async with AsyncExitStack() as cleanup:

        class OnThisLoop(ToolRun):
            def close_on_loop(self, close):
                cleanup.push_async_callback(close)

        def open_(*settings, out=tmp_path, corpus="null"):
            quick = (
                "crawler.host_per_second=1000",
                *(f"{n}.per_second=1000" for n in ("serper", "brave", "searxng")),
            )
            overrides = [f"search.{setting}" for setting in (*quick, *settings)]
            config = load_config(["smoke", f"out={out}", f"corpus={corpus}", *overrides])
            return cleanup.enter_context(OnThisLoop(config)).search

        yield open_


@pytest.fixture
def web_tool(open_tool):
    """With a stand-in for Serper."""
    return lambda provider, *settings, **options: open_tool(
        "engine=serper", f"serper.url={provider.url}", "allow_private=true", *settings, **options
    )
