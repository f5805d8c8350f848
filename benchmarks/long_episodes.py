"""Episodes of many searches, with no model's choices and no search engine behind them."""

import asyncio
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longtrail.core.chat import Chat
from longtrail.core.config import AgentConfig
from longtrail.core.records import Json, Message, Question, ToolCall, Trajectory
from longtrail.rollout.episode import Agent
from longtrail.rollout.tools import Toolbox, default_interface

SEARCH_ONLY = AgentConfig(tools=("search",))
_MANUAL = (Path(__file__).parents[1] / "docs").glob("*.md")
_WORDS = [word for page in sorted(_MANUAL) for word in page.read_text().split() if word.isalpha()]


def _prose(rng: random.Random, words: int) -> str:
    start = rng.randrange(len(_WORDS) - words)
    return " ".join(_WORDS[start : start + words])


@dataclass(frozen=True)
class Workload:
    episodes: int
    turns: int
    result_words: int

    def questions(self) -> list[Question]:
        rng = random.Random(0)
        return [Question(str(n), f"{n}. {_prose(rng, 30)}?", ("",)) for n in range(self.episodes)]

    def calls(self) -> list[Message]:
        rng = random.Random(1)
        calls = (ToolCall("search", {"query": _prose(rng, 5)}) for _ in range(1000))
        return [Message("assistant", reasoning=_prose(rng, 8), calls=(call,)) for call in calls]


class Library:
    """In the search tool's place. Its delay is log-normal, with a median of `latency`."""

    def __init__(self, work: Workload, latency: float = 0) -> None:
        self._words, self._latency, self._rng = work.result_words, latency, random.Random(2)

    async def search(self, query: str) -> list[Json]:
        await asyncio.sleep(self._latency * self._rng.lognormvariate(0, 1))
        return [{"url": "page", "title": "Page", "snippet": _prose(self._rng, self._words)}]

    def counts(self) -> dict[str, int]:
        return {}


def long_agent(policy: Any, chat: Chat, library: Any, work: Workload, context: int) -> Agent:
    limits = SEARCH_ONLY.model_copy(update={"context_tokens": context, "max_turns": work.turns})
    return Agent(policy, chat, default_interface(limits), Toolbox(limits, library), limits, 1)


async def unscored(trajectory: Trajectory) -> None:
    pass
