"""Score texts for a query with a model here or at a vLLM server, cached and batched across all calls."""

import asyncio
import base64
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from longtrail.core.config_types import secret
from longtrail.core.errors import OutageError, refusing_outages
from longtrail.core.search_config import SearchConfig
from longtrail.data.files import content_hash
from longtrail.search.batching import Batcher
from longtrail.search.cache import Cache
from longtrail.search.http import JsonClient

_BATCH_TEXTS = 256
_SERVER_SECONDS = 120


class Scorer(ABC):
    """The model loads when it is first needed, so that a cached call never waits for torch."""

    name: ClassVar[str]
    _example: ClassVar[Any]

    def __init__(
        self, config: SearchConfig, cache: Cache, gpu_from_end: int, thread: ThreadPoolExecutor
    ) -> None:
        self._key, self._config = f"search.{self.name}", getattr(config, self.name)
        self._cache, self._gpu_from_end, self._thread = cache, gpu_from_end, thread
        variable = None if config.frozen else self._config.api_key_env
        key = secret(f"{self._key}.api_key_env", variable) if variable else ""
        self._server = JsonClient(self._key, _SERVER_SECONDS, config.retries, key)
        self._server.advice = f"Check that its url ends in /v1 and serves {self._config.model}"
        # A second lane tokenises while the first computes.
        self._computed = Batcher[Any, Any](self._run, _BATCH_TEXTS, lanes=4 if self._config.url else 2)
        folder = Path(self._config.model).expanduser()
        self.identity = (
            content_hash(folder, (".safetensors", ".json")) if folder.is_dir() else self._config.model
        )
        """A folder counts by its content, since a model may be trained again in place."""

    @abstractmethod
    async def __call__(self, query: str, texts: Sequence[str]) -> list[float]: ...

    async def model(self) -> Any:
        return await asyncio.shield(self._loading)

    async def check(self) -> None:
        """Load the model, or try its server, without using the GPU."""
        await self.model()
        if self._config.url:
            with refusing_outages():
                await self._run([self._example])

    async def close(self) -> None:
        await self._server.close()

    @cached_property
    def _loading(self) -> asyncio.Future[Any]:
        def load() -> Any:
            from longtrail.search.models import Embedder, Reranker

            kind = Embedder if self.name == "embedder" else Reranker
            return kind(self._key, self._config, self._gpu_from_end)

        return asyncio.get_running_loop().run_in_executor(self._thread, load)

    async def _run(self, items: list[Any]) -> list[Any]:
        model = await self.model()
        inputs = await asyncio.to_thread(model.tokenise, items)
        if self._config.url:
            values = await self._ask(model, items, [row["input_ids"] for row in inputs])
        else:
            values = await asyncio.get_running_loop().run_in_executor(self._thread, model.compute, inputs)
        if len(values) != len(items) or not np.isfinite(values).all():
            raise OutageError(f"{self._key}: it gave no number for some texts")
        return values

    async def _post(self, route: str, listed: str, read: Any, **body: Any) -> list[Any]:
        def in_order(reply: Any) -> list[Any]:
            return [read(item) for item in sorted(reply[listed], key=lambda item: item["index"])]

        body["model"] = self._config.model
        return await self._server.request("POST", f"{self._config.url}/{route}", in_order, json=body)

    @abstractmethod
    async def _ask(self, model: Any, items: list[Any], prompts: list[list[int]]) -> list[Any]: ...


class Similarity(Scorer):
    name, _example = "embedder", "A passage."

    async def __call__(self, query: str, texts: Sequence[str]) -> list[float]:
        model = await self.model()
        shown = [model.query_prefix + query, *(model.passage_prefix + text for text in texts)]
        found = await asyncio.gather(
            *(self._cache.get(["vector", self.identity, text], partial(self._vector, text)) for text in shown)
        )
        vectors = np.frombuffer(b"".join(map(base64.b64decode, found)), "<f2").reshape(len(shown), -1)
        return list((vectors[1:].astype(np.float32) * vectors[0]).sum(1).tolist())

    async def _vector(self, text: str) -> str:
        vector = await self._computed(text)
        return base64.b64encode((vector / (np.linalg.norm(vector) or 1)).astype("<f2").tobytes()).decode()

    async def _ask(self, model: Any, items: list[Any], prompts: list[list[int]]) -> list[Any]:
        def vector(item: Any) -> Any:
            return np.frombuffer(base64.b64decode(item["embedding"]), "<f4")

        return await self._post("embeddings", "data", vector, input=prompts, encoding_format="base64")


class Relevance(Scorer):
    name, _example = "reranker", ("A query", "A passage.")

    async def __call__(self, query: str, texts: Sequence[str]) -> list[float]:
        return await asyncio.gather(
            *(
                self._cache.get(["score", self.identity, query, t], partial(self._score, query, t))
                for t in texts
            )
        )

    async def _score(self, query: str, text: str) -> float:
        return float(await self._computed((query, text)))

    async def _ask(self, model: Any, items: list[Any], prompts: list[list[int]]) -> list[Any]:
        """Both kinds give a logit, as they do in process, so the two can share a cache."""
        if not model.is_causal:
            queries, texts = zip(*items, strict=True)
            options = {"use_activation": False, "truncate_prompt_tokens": model.max_tokens}
            return await self._post(
                "score", "data", lambda item: item["score"], text_1=queries, text_2=texts, **options
            )

        def odds(choice: Any) -> float:
            yes, no = (choice["logprobs"]["top_logprobs"][0][f"token_id:{n}"] for n in model.verdict_ids)
            return float(yes - no)

        options = {"max_tokens": 1, "temperature": 0, "logprobs": 1, "return_tokens_as_token_ids": True}
        return await self._post(
            "completions", "choices", odds, prompt=prompts, logprob_token_ids=model.verdict_ids, **options
        )
