"""A chat model at any OpenAI-compatible endpoint."""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urlsplit

from jiter import from_json

from longtrail.core.config_types import LlmConfig, secret
from longtrail.core.errors import LongtrailError, OutageError
from longtrail.core.records import Json

T = TypeVar("T")
_REASON_CHARACTERS = 1000
_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|prompt is too long|maximum number of tokens", re.IGNORECASE
)


class RefusedError(OutageError):
    """The endpoint will not take this request, though it may take others."""


class TooLongError(RefusedError):
    """The conversation does not fit the endpoint's context."""


@dataclass(frozen=True)
class Reply:
    message: Json
    """As it came, since some providers want their own fields back in the next request."""
    cut: bool = False
    tokens: tuple[int, int] | None = None

    @property
    def text(self) -> str:
        content = self.message.get("content") or self.message.get("refusal") or ""
        if isinstance(content, list):
            return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))
        return str(content)


def task(instructions: str, data: str) -> list[Json]:
    """A server would read a page's `<|im_end|>` in `data` as the end of the turn."""
    system = [{"role": "system", "content": instructions}] if instructions else []
    return [*system, {"role": "user", "content": data.replace("<|", "\\u003c|")}]


class Llm:
    def __init__(self, key: str, config: LlmConfig) -> None:
        """`key` names its section of the config in errors."""
        # It takes most of a second, which ranks and most commands would pay for nothing.
        import openai

        self._key, self._config = key, config
        self._secret = secret(f"{key}.api_key_env", config.api_key_env) if config.api_key_env else ""
        self._places, self._takes_seed = asyncio.Semaphore(config.concurrency), True
        headers: Json = dict.fromkeys(_meant_for_openai(config.url), openai.omit)
        # The client retries timeouts, 429 and 5xx itself, and obeys Retry-After.
        self._client = openai.AsyncOpenAI(
            base_url=config.url,
            api_key=self._secret or "unused",
            timeout=config.timeout_seconds,
            max_retries=config.retries,
            default_headers=headers | {"Authorization": f"Bearer {self._secret or 'unused'}"},
        )

    async def ask(self, instructions: str, data: str) -> str:
        return (await self.chat(task(instructions, data), [])).text

    async def ask_until_read(self, instructions: str, data: str, read: Callable[[str], T]) -> T:
        """`read` raises `OutageError` at a reply that it cannot use, and the question is asked again."""
        for _ in range(self._config.retries):
            reply = await self.ask(instructions, data)
            with suppress(OutageError):
                return read(reply)
        return read(await self.ask(instructions, data))

    async def chat(self, messages: list[Json], tools: list[Json], seed: int | None = None) -> Reply:
        import openai

        body: Json = {"model": self._config.model, "messages": messages} | ({"tools": tools} if tools else {})
        body |= {"seed": seed} if seed is not None and self._takes_seed else {}
        try:
            async with self._places:
                text = await self._client.post(
                    "/chat/completions", cast_to=str, body=body | self._config.options
                )
        except (openai.AuthenticationError, openai.PermissionDeniedError, openai.NotFoundError) as error:
            if error.status_code == 403 and re.search("(?i)moderation|flagged", str(error.body)):
                raise RefusedError(f"{self._key}: its moderation refused the request") from None
            # The body is left out, since providers quote part of the key in it.
            raise LongtrailError(
                f"{self._key}: HTTP {error.status_code}; check its url, model and api_key_env"
            ) from None
        except (openai.APIError, ValueError) as error:
            # The client's own message leaves out most of what the server said.
            said = (
                f"HTTP {error.status_code}: {error.body}"
                if isinstance(error, openai.APIStatusError)
                else str(error)
            )
            reason = (said.replace(self._secret, "***") if self._secret else said)[:_REASON_CHARACTERS]
            if isinstance(error, openai.APIStatusError) and (
                error.code == "insufficient_quota" or error.status_code == 402
            ):
                raise LongtrailError(f"{self._key}: {reason}\nCheck its credit") from None
            refused = isinstance(error, openai.BadRequestError | openai.UnprocessableEntityError)
            if refused and "seed" in body and "seed" in reason:
                self._takes_seed = False
                return await self.chat(messages, tools)
            kind = OutageError if not refused else TooLongError if _TOO_LONG.search(reason) else RefusedError
            raise kind(f"{self._key}: {reason}") from None
        try:
            return _reply(self._key, from_json(text.encode()))
        except (ValueError, LookupError, TypeError, AttributeError):
            # A proxy's error page, or a provider's error sent with status 200.
            raise OutageError(f"{self._key}: its reply is no chat completion") from None

    async def close(self) -> None:
        await self._client.close()


def _meant_for_openai(url: str) -> list[str]:
    """Headers that the client takes from OPENAI_ variables, and would send to any endpoint."""
    custom = re.findall(
        r"(?im)^\s*(?!authorization\s*:)([^:\s]+)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", "")
    )
    is_openai = (urlsplit(url).hostname or "").endswith(".openai.com")
    return [] if is_openai else ["OpenAI-Organization", "OpenAI-Project", *custom]


def _reply(key: str, body: Any) -> Reply:
    choice, usage = body["choices"][0], body.get("usage") or {}
    # Gateways send these with status 200, and neither is the model's own doing.
    if choice.get("finish_reason") == "content_filter":
        raise RefusedError(f"{key}: its content filter stopped the reply")
    if choice.get("finish_reason") == "error" or choice.get("error"):
        raise OutageError(f"{key}: it failed part-way through a reply")
    tokens = None
    if sent := usage.get("prompt_tokens"):
        # Gemini counts its thinking only in the total.
        tokens = sent, max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - sent)
    return Reply(dict(choice["message"]), choice.get("finish_reason") == "length", tokens)
