"""Engines behind an HTTP API: Serper, Brave, SearXNG and Search-R1's retrieval server."""

import html
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import datetime
from functools import cached_property
from typing import ClassVar
from urllib.parse import unquote

from longtrail.core.config_types import secret
from longtrail.core.records import Json, Page, dated
from longtrail.core.search_config import MAX_RESULTS, SearchConfig
from longtrail.data.passages import to_page
from longtrail.search.batching import Batcher
from longtrail.search.budget import Budget
from longtrail.search.http import JsonClient, PassingError
from longtrail.search.index import joined

_CHINESE = re.compile("[\u3400-\u9fff]")
_JAPANESE_OR_KOREAN = re.compile("[\u3041-\u30fa\uac00-\ud7a3]")


class Provider(JsonClient, ABC):
    name: ClassVar[str]
    default_url = ""
    default_rate: float | None = None
    key_variable = ""
    """Set for those that charge."""
    excerpts_only = True

    def __init__(self, config: SearchConfig, budget: Budget) -> None:
        own, section = getattr(config, self.name), f"search.{self.name}"
        # A frozen run sends nothing, so it needs no key.
        needs_key = self.key_variable and not config.frozen
        key = secret(f"{section}.api_key_env", own.api_key_env or self.key_variable) if needs_key else ""
        super().__init__(
            section, config.timeout_seconds, config.retries, key, own.per_second or self.default_rate
        )
        self.url, self._locale, self._budget = own.url or self.default_url, config.locale, budget
        self.fingerprint = f"{self.name} {self.url} {config.locale}"

    async def before_sending(self) -> None:
        if self.key_variable:
            await self._budget.spend()

    @abstractmethod
    async def search(self, query: str, count: int) -> list[Page]: ...

    async def fetch(self, url: str) -> Page | None:
        return None

    def locale(self, query: str) -> tuple[str, str]:
        """Language and country, in lower case. Providers would take a Chinese query for an American one."""
        chinese = _CHINESE.search(query) and not _JAPANESE_OR_KOREAN.search(query)
        language, _, country = (
            (self._locale or ("zh-cn" if chinese else "")).lower().replace("_", "-").partition("-")
        )
        return language, country


def _pages(
    results: list[Json], url: str, text: str, date: str, clean: Callable[[str], str] = str
) -> list[Page]:
    def field(result: Json, name: str) -> str:
        return " ".join(clean(result.get(name) or "").split())

    found = [result for result in results if result.get(url)]
    if not isinstance(results, list) or (results and not found):
        raise ValueError("these are no results")
    return [dated(r[url].strip(), field(r, "title"), field(r, text), _day(str(r.get(date)))) for r in found]


def _day(text: str) -> str:
    """Brave and SearXNG give ISO times. Serper gives "Mar 10, 2024", or an age, which is left out."""
    if iso := re.match(r"\d{4}-\d\d-\d\d", text):
        return iso[0]
    try:
        return datetime.strptime(text, "%b %d, %Y").date().isoformat()
    except ValueError:
        return ""


def _given(**parameters: str | int) -> Json:
    return {name: value for name, value in parameters.items() if value}


class Serper(Provider):
    name, key_variable = "serper", "SERPER_API_KEY"
    default_url, default_rate = "https://google.serper.dev", 5
    advice = "Check its key, its plan and its credit"
    refusals = "(?i)not enough credits|not allowed for free accounts"

    def credentials(self) -> dict[str, str]:
        return {"X-API-KEY": self._key}

    async def search(self, query: str, count: int) -> list[Page]:
        language, country = self.locale(query)
        if language == "zh":
            language = "zh-tw" if country in ("tw", "hk") else "zh-cn"
        body = _given(q=query, num=count, gl=country, hl=language)
        return await self.request("POST", f"{self.url}/search", self._read, json=body)

    @staticmethod
    def _read(reply: Json) -> list[Page]:
        results = reply.get("organic", []) if "searchParameters" in reply else reply["organic"]
        return _pages(results, "link", "snippet", "date")


class Brave(Provider):
    name, key_variable = "brave", "BRAVE_API_KEY"
    default_url, default_rate = "https://api.search.brave.com", 1
    advice = "Check its key, its plan and its monthly quota"
    refusals = "SUBSCRIPTION_TOKEN_INVALID|OPTION_NOT_IN_PLAN|QUOTA_LIMITED|USAGE_LIMIT_EXCEEDED"

    def credentials(self) -> dict[str, str]:
        return {"X-Subscription-Token": self._key}

    async def search(self, query: str, count: int) -> list[Page]:
        language, country = self.locale(query)
        own_codes = {
            "zh": "zh-hant" if country in ("tw", "hk") else "zh-hans",
            "pt": "pt-pt" if country == "pt" else "pt-br",
            "ja": "jp",
        }
        parameters = _given(
            q=" ".join(query.split()[:50])[:400],
            count=min(count, 20),
            country=country.upper(),
            search_lang=own_codes.get(language, language),
            result_filter="web",
            text_decorations="false",
        )
        return await self.request("GET", f"{self.url}/res/v1/web/search", self._read, params=parameters)

    @staticmethod
    def _read(reply: Json) -> list[Page]:
        # With no results, it leaves `web` out.
        if reply.get("type") == "search" and not reply.get("web"):
            return []
        results = reply["web"]["results"]
        return _pages(
            results,
            "url",
            "description",
            "page_age",
            lambda text: html.unescape(re.sub("</?strong>", "", text)),
        )


class Searxng(Provider):
    name, default_rate = "searxng", 5
    advice = "Check its url. It answers 403 until `json` is among the search formats in its settings.yml"

    async def search(self, query: str, count: int) -> list[Page]:
        language, country = self.locale(query)
        # A word that starts with one of these would choose an engine, a language, a timeout or a redirect.
        if not (words := re.sub(r"(?<!\S)[!:<]+", "", query).strip()):
            return []
        locale = f"{language}-{country.upper()}" if country else language
        parameters = _given(q=words, format="json", language=locale)
        return await self.request("GET", f"{self.url}/search", self._read, params=parameters)

    def _read(self, reply: Json) -> list[Page]:
        # It answers 200 even when every engine behind it has failed.
        if not reply["results"] and (failed := reply.get("unresponsive_engines")):
            raise PassingError(self._safe(f"no results, and these engines failed: {failed}"))
        return _pages(reply["results"], "url", "content", "publishedDate")


class SearchR1(Provider):
    name, excerpts_only, advice = "search_r1", False, "Check its url"

    async def search(self, query: str, count: int) -> list[Page]:
        return (await self._found((query, count)))[:count]

    async def fetch(self, url: str) -> Page | None:
        """The protocol cannot fetch, so a page is the passages that a search for its title finds."""
        if not url.startswith("local://") or not (title := unquote(url[8:]).replace("_", " ").strip()):
            return None
        return joined([page for page in await self.search(title, MAX_RESULTS) if page.url == url])

    @cached_property
    def _found(self) -> Batcher[tuple[str, int], list[Page]]:
        """A dense retriever takes about as long for a batch as for one query."""
        return Batcher(self._retrieve, 64)

    async def _retrieve(self, calls: list[tuple[str, int]]) -> list[list[Page]]:
        def read(reply: Json) -> list[list[Page]]:
            results = zip(calls, reply["result"], strict=True)
            return [[to_page(item.get("document", item)) for item in found] for _, found in results]

        queries, counts = zip(*calls, strict=True)
        # Some versions of its server fail unless scores are asked for.
        body = {"queries": queries, "topk": max(counts), "return_scores": True}
        return await self.request("POST", self.url.removesuffix("/retrieve") + "/retrieve", read, json=body)


PROVIDER_TYPES: dict[str, type[Provider]] = {kind.name: kind for kind in (Serper, Brave, Searxng, SearchR1)}
