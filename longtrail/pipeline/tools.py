"""The event loop that tools run on, and the search tool. Neither needs torch."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from functools import cached_property
from typing import Any, Self, TypeVar

from anyio.from_thread import BlockingPortal, start_blocking_portal

from longtrail.core.config import Config
from longtrail.core.config_types import optional_secret
from longtrail.core.errors import LongtrailError
from longtrail.core.recipes import import_setting
from longtrail.core.waiting import wait_on
from longtrail.pipeline.indexes import index_folder, open_cache
from longtrail.pipeline.inputs import Inputs
from longtrail.search.budget import Budget
from longtrail.search.cache import Cache
from longtrail.search.client import RemoteSearch
from longtrail.search.engines import Engine
from longtrail.search.index import LocalIndex
from longtrail.search.providers import PROVIDER_TYPES, Provider
from longtrail.search.server import is_loopback, serving
from longtrail.search.service import SearchService, SearchTool

T = TypeVar("T")
_SHORTEST_TOKEN = 16


class ToolRun:
    """Services start when first used, and stop when the `with` block ends."""

    def __init__(self, config: Config) -> None:
        self.config, self.inputs = config, Inputs(config)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    @cached_property
    def portal(self) -> BlockingPortal:
        """The loop has a thread of its own, so that episodes go on while the main thread trains."""
        return self._cleanup.enter_context(start_blocking_portal())

    def wait(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        return wait_on(self.portal, function, *arguments)

    def close_on_loop(self, close: Callable[[], Awaitable[None]]) -> None:
        self._cleanup.callback(self.portal.call, close)

    @cached_property
    def cache(self) -> Cache:
        return self._cleanup.enter_context(closing(open_cache(self.config)))

    @cached_property
    def search(self) -> SearchTool:
        if not self.config.search.is_remote:
            return self._own_search
        remote = RemoteSearch(self.config.search, self.config.patience_seconds)
        self.close_on_loop(remote.close)
        self.wait(remote.check)
        return remote

    def search_over(self, engines: Sequence[Engine], hybrid: Provider | None = None) -> SearchService:
        service = SearchService(
            engines, self.cache, self.config.search, hybrid, self.config.parallel.tool_gpus
        )
        self.close_on_loop(service.close)
        return service

    def serve(self, host: str, port: int) -> str:
        """Start the HTTP service, and return its URL."""
        settings = self.config.search.service
        token = optional_secret("search.service.token_env", settings.token_env)
        if len(token) < _SHORTEST_TOKEN and not is_loopback(host):
            raise LongtrailError(
                f"off loopback the service needs a token of {_SHORTEST_TOKEN} characters or more, "
                f"in {settings.token_env}"
            )
        if self.config.search.is_remote:
            raise LongtrailError("search.engine: name the engines that the service is to use")
        self.wait(self._own_search.check)
        server = serving(self._own_search, host, port, token, settings.max_pending)
        return self._cleanup.enter_context(self.portal.wrap_async_context_manager(server))

    @cached_property
    def _own_search(self) -> SearchService:
        search = self.config.search
        budget = Budget(self.config.out / "paid_calls.json", search.max_paid_calls)
        # A provider that is named twice still has one rate limit.
        named = {*search.engines, search.hybrid.engine}
        providers = {name: kind(search, budget) for name, kind in PROVIDER_TYPES.items() if name in named}
        engines = [providers.get(name) or self._engine(name) for name in search.engines]
        return self.search_over(engines, providers.get(search.hybrid.engine or ""))

    def _engine(self, name: str) -> Engine:
        if name == "local":
            return LocalIndex(index_folder(self.config, self.inputs.corpora))
        engine: Engine = import_setting("search.engine", name)(self.config)
        return engine
