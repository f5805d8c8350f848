"""The search tool's settings. docs/search.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longtrail.core.config_types import (
    LLM_OPERATION,
    Endpoint,
    LlmConfig,
    Location,
    Section,
    absolute,
    checked_url,
)

PROVIDERS = ("serper", "brave", "searxng", "search_r1")
MAX_RESULTS = 100
Count = Annotated[int, Field(ge=1, le=MAX_RESULTS)]


def _cache_place(place: str) -> str:
    return checked_url(place, ("redis", "rediss")) if "://" in place else str(absolute(Path(place)))


class ProviderConfig(Section):
    url: Endpoint | None = None
    """The engine's address. Serper and Brave need one only for a gateway."""
    per_second: PositiveFloat | None = None
    """Requests a second. Unset: 5 for Serper and SearXNG, 1 for Brave, and no limit for Search-R1."""


class PaidProviderConfig(ProviderConfig):
    api_key_env: str | None = None
    """The variable that holds the key. Unset: `SERPER_API_KEY` or `BRAVE_API_KEY`."""


class HybridConfig(Section):
    engine: Literal["serper", "brave"] | None = None
    """A paid provider that is [asked first](search.md#hybrid-serving)."""
    per_second: PositiveFloat = 1
    """Queries a second that go to it first."""


class ServiceConfig(Section):
    url: Endpoint | None = None
    """Where a trainer finds [the service](search.md#the-service)."""
    token_env: str = "LONGTRAIL_TOOL_TOKEN"
    """The variable that holds the token, on both sides."""
    max_pending: PositiveInt = 512
    """Calls that the service holds at once."""


class CrawlerConfig(Section):
    enabled: bool | None = None
    """If false, snippets come from engines' excerpts. Unset: on with a web engine, `search.hybrid.engine` or
    `search.allow_private`."""
    user_agent: Annotated[str, Field(pattern=r"^[!-~][ -~]*$")] = "LongtrailBot/1.0"
    """Add your contact after it, in ASCII. The part before `/` is the name in robots.txt."""
    concurrency: PositiveInt = 256
    """Requests in flight."""
    host_per_second: PositiveFloat = 4
    """Requests a second to one site."""
    timeout_seconds: PositiveFloat = 15
    """For each request, its body included."""
    max_mb: PositiveFloat = 20
    """The largest page, compressed or not."""
    max_redirects: NonNegativeInt = 5
    """Redirects to follow for a page."""


class Bm25Config(Section):
    enabled: bool = True
    """Use BM25 as the first stage of [the cascade](search.md#the-cascade)."""
    keep: PositiveInt = 40
    """Chunks that BM25 passes on."""


class ModelConfig(Section):
    enabled: bool = True
    """If false, that stage is off even with a model."""
    model: str | None = None
    """A Hugging Face name or folder. Without one, that stage is off."""
    url: Endpoint | None = None
    """A vLLM server, ending in `/v1`. Unset: in process."""
    api_key_env: str | None = None
    """The variable that holds that server's key."""
    keep: PositiveInt

    @property
    def active(self) -> bool:
        return self.enabled and bool(self.model)

    @model_validator(mode="after")
    def _named(self) -> Self:
        if self.url and not self.model:
            raise ValueError("`url` needs the `model` that it serves")
        return self


class EmbedderConfig(ModelConfig):
    keep: PositiveInt = 8
    """Chunks that the embedder passes on to the reranker."""
    query_prefix: str | None = None
    """Put before each query. Unset: the model's own."""
    passage_prefix: str | None = None
    """Put before each passage. Unset: the model's own."""


class RerankerConfig(ModelConfig):
    keep: PositiveInt = 3
    """Chunks for a snippet, whichever stages are on."""


class SnippetConfig(Section):
    enabled: bool = True
    """If false, a result shows its chunks whole."""
    llm: LlmConfig | None = None
    """Writes snippets. Without one, a snippet is the chunks' best sentences."""


class SearchConfig(Section):
    """See [the search tool](search.md). Addresses, keys, time limits, the cap, the cache's settings and rates
    other than `hybrid.per_second` may change when a run resumes."""

    engine: str | tuple[str, ...] = "local"
    """`local`, `serper`, `brave`, `searxng`, `search_r1`, `service` or an import path. A list is a fallback
    order."""
    results: Count = 5
    """Results for each query."""
    candidates: Count = 30
    """Pages of a corpus that the models choose from."""
    named_page: bool = True
    """Keep a candidate that the best page names."""
    chunk_words: Annotated[int, Field(ge=8)] = 96
    """Words in a chunk that the cascade ranks."""
    snippet_words: PositiveInt = 60
    """Words in each result."""
    page_words: PositiveInt = 1500
    """Words that `browse` returns."""
    locale: Annotated[str, Field(pattern=r"^[A-Za-z]{2,3}([-_][A-Za-z]{2})?$")] | None = None
    """A language and perhaps a country, such as `de` or `zh-CN`, for web engines."""
    timeout_seconds: PositiveFloat = 20
    """For a request to an engine."""
    retries: NonNegativeInt = 3
    """Further tries of a request to an engine, a model server or the service."""
    max_paid_calls: NonNegativeInt = 10_000
    """Requests to Serper and Brave, over the life of `out`."""
    allow_private: bool = False
    """Crawl, and allow addresses that are not public."""
    block_benchmarks: bool = True
    """Apply the built-in [blocklist](search.md#the-crawler)."""
    blocklist: tuple[Annotated[str, Field(pattern=r"\w")], ...] = ()
    """Entries of your own, such as `example.org/*/answers`."""
    index: Location | None = None
    """A folder of indexes, one for each corpus. Runs can share it. Unset: `OUT/index`."""
    cache: Annotated[str, AfterValidator(_cache_place)] | None = None
    """A SQLite file or a Redis URL, for the tool and for verdicts. Unset: `OUT/cache.db`."""
    cache_gb: PositiveFloat = 10
    """The cache's size limit."""
    cache_days: PositiveFloat | None = 30
    """Days until an entry expires. With `null`, none does."""
    frozen: bool = False
    """Answer only from the cache."""
    serper: PaidProviderConfig = PaidProviderConfig()
    brave: PaidProviderConfig = PaidProviderConfig()
    searxng: ProviderConfig = ProviderConfig()
    search_r1: ProviderConfig = ProviderConfig()
    hybrid: HybridConfig = HybridConfig()
    service: ServiceConfig = ServiceConfig()
    crawler: CrawlerConfig = CrawlerConfig()
    bm25: Bm25Config = Bm25Config()
    embedder: EmbedderConfig = EmbedderConfig()
    reranker: RerankerConfig = RerankerConfig()
    snippet: SnippetConfig = SnippetConfig()

    @property
    def engines(self) -> tuple[str, ...]:
        return (self.engine,) if isinstance(self.engine, str) else self.engine

    @property
    def is_remote(self) -> bool:
        return "service" in self.engines

    @property
    def loads_models(self) -> bool:
        in_process = any(model.active and not model.url for model in (self.embedder, self.reranker))
        return in_process and not self.is_remote and not self.frozen

    def result_settings(self) -> dict[str, Any]:
        """Every setting but those in `SEARCH_OPERATION`, so that a new one counts until it is listed."""
        excluded: dict[str, Any] = {}
        for key in SEARCH_OPERATION:
            *sections, name = key.split(".")
            parent = excluded
            for section in sections:
                parent = parent.setdefault(section, {})
            parent[name] = True
        return self.model_dump(mode="json", exclude=excluded)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        built_in = ("local", *PROVIDERS, "service")
        if not self.engines or not all(name in built_in or {":", "."} & set(name) for name in self.engines):
            raise ValueError(
                f"search.engine is one of {', '.join(built_in)}, a module:attribute, or a list of them"
            )
        for name in ("searxng", "search_r1", "service"):
            if name in self.engines and not getattr(self, name).url:
                raise ValueError(f"the engine {name} needs search.{name}.url")
        if self.is_remote and (len(self.engines) > 1 or self.hybrid.engine or self.frozen):
            raise ValueError("with search.engine=service, set other engines and search.frozen on the server")
        return self


SEARCH_OPERATION = (
    *("timeout_seconds", "retries", "max_paid_calls", "index", "cache", "cache_gb", "cache_days", "frozen"),
    *(f"{provider}.{key}" for provider in PROVIDERS for key in ("url", "per_second", "api_key_env")),
    *(f"{model}.{key}" for model in ("embedder", "reranker") for key in ("url", "api_key_env")),
    *(f"service.{key}" for key in ServiceConfig.model_fields),
    *(f"crawler.{key}" for key in ("concurrency", "host_per_second", "timeout_seconds")),
    *(f"snippet.llm.{key}" for key in LLM_OPERATION),
)
"""The keys that say where and how fast results come, and not what they are."""
