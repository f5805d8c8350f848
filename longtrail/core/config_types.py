"""The kinds of value that several sections of the config share."""

import os
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from longtrail.core.errors import LongtrailError

HUB_PREFIX = "hf:"
PATIENCE_SECONDS = 30


def checked_url(url: str, schemes: tuple[str, ...] = ("http", "https")) -> str:
    parts = urlsplit(url)
    if parts.scheme not in schemes or not parts.hostname or parts.port == 0:
        raise ValueError("must start with " + " or ".join(f"{scheme}://" for scheme in schemes))
    if parts.username or parts.password or parts.query:
        raise ValueError("must hold no password or query, since the config is saved and logged")
    return url.rstrip("/")


def absolute(path: Path) -> Path:
    try:
        return path.expanduser().resolve()
    except RuntimeError as error:
        raise ValueError(error) from error


def data_source(path: Path) -> Path:
    return path if str(path).startswith(HUB_PREFIX) else absolute(path)


def optional_secret(key: str, variable: str) -> str:
    """What the environment holds under `variable`, which the setting `key` names."""
    value = os.environ.get(variable, "").strip()
    if not (value.isascii() and value.isprintable()):
        raise LongtrailError(f"{key}: the variable {variable} holds characters that no key has")
    return value


def secret(key: str, variable: str) -> str:
    if not (value := optional_secret(key, variable)):
        raise LongtrailError(f"{key}: the variable {variable} is not set")
    return value


Endpoint = Annotated[str, AfterValidator(lambda url: checked_url(url))]
Location = Annotated[Path, AfterValidator(absolute)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, le=1)]
Source = Annotated[Path, AfterValidator(data_source)]
OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value or ())
Sources = Annotated[tuple[Source, ...], OneOrMore]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class LlmConfig(Section):
    """An OpenAI-compatible endpoint. Its keys go under the setting that names it, as in
    `reward.judge.url`."""

    url: Endpoint
    """The base address, usually ending in `/v1`."""
    model: str
    """The name that the endpoint knows the model by."""
    api_key_env: str | None = None
    """The environment variable that holds the key. Unset: a placeholder is sent."""
    concurrency: PositiveInt = 32
    """Requests in flight."""
    timeout_seconds: PositiveFloat = 120
    """For one request."""
    retries: NonNegativeInt = 4
    """Further tries of a failed request, and again of an unreadable verdict."""
    options: dict[str, Any] = {"temperature": 0}
    """Extra request fields, such as `temperature`. Use `{}` for a model that refuses one."""


LLM_OPERATION = ("url", "api_key_env", "concurrency", "timeout_seconds", "retries")
"""The keys of an `LlmConfig` that do not change what it answers."""
