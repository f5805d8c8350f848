"""How a model expects to be asked. It is saved with the model, so later stages prompt it the same way."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from longtrail.core.records import Json, Message
from longtrail.core.storage import read_json, write_json

_FILE = "longtrail.json"


@dataclass(frozen=True)
class Interface:
    system_prompt: str
    tools: list[Json]
    """The schemas that the template puts in the prompt; none where the prompt's own text describes them."""
    question_prefix: str = ""
    called_tools: list[str] = field(default_factory=list)

    def ask(self, question: str) -> list[Message]:
        system = [Message("system", self.system_prompt)] if self.system_prompt else []
        return [*system, Message("user", self.question_prefix + question)]

    def save(self, model: Path) -> None:
        write_json(model / _FILE, asdict(self))

    @classmethod
    def load(cls, model: Path) -> Self | None:
        return cls(**read_json(model / _FILE)) if (model / _FILE).exists() else None
