"""Read the tags in an assistant turn: <think>, <tool_call> and <answer>."""

import math
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import from_json

from longtrail.core.records import Message, ToolCall
from longtrail.core.research import FINISH

Form = TypeVar("Form", bound=BaseModel)
MAX_NESTING = 32
CALL_FORM = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'


def split_reasoning(text: str) -> tuple[str, str]:
    """Reasoning and the rest. The prompt may hold the opening tag, and a cut turn lacks the closing one."""
    closed, _, rest = text.rpartition("</think>")
    rest, _, unclosed = rest.partition("<think>")
    return (closed.replace("<think>", "", 1) + unclosed).strip(), rest.strip()


def read_object(reply: str, form: type[Form]) -> Form:
    """The JSON object in an LLM's reply, past its reasoning and any fence."""
    body = split_reasoning(reply)[1]
    return form.model_validate_json(body[body.find("{") : body.rfind("}") + 1])


def parse_turn(text: str) -> Message:
    reasoning, body = split_reasoning(text)
    content, *blocks = body.split("<tool_call>")
    calls = []
    for block in blocks:
        call, closed, after = block.partition("</tool_call>")
        try:
            if not closed:
                raise ValueError("</tool_call> is missing")
            calls.append(to_call(from_json(call, allow_inf_nan=False)))
        except ValueError as error:
            return Message("assistant", body, reasoning, call_error=f"{error}. Write {CALL_FORM}")
        content += after
    return Message("assistant", content.strip(), reasoning, tuple(calls))


def to_call(value: Any) -> ToolCall:
    """A call from its JSON form, whose arguments may be JSON text themselves, as OpenAI sends them."""
    if isinstance(value, dict):
        value = value.get("function", value)
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise ValueError("a call needs a name")
    arguments = value.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = from_json(arguments, allow_inf_nan=False)
    if not isinstance(arguments, dict):
        raise ValueError("a call's arguments must be a JSON object")
    _check_storable(arguments, MAX_NESTING)
    return ToolCall(value["name"], arguments)


def _check_storable(value: Any, levels: int) -> None:
    """A stored trajectory must read back: JSON has no infinity, and its reader a limit on nesting."""
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("a number is too large")
    if isinstance(value, dict | list):
        if not levels:
            raise ValueError(f"arguments may nest {MAX_NESTING} deep")
        for item in value.values() if isinstance(value, dict) else value:
            _check_storable(item, levels - 1)


def final_answer(message: Message) -> str | None:
    """What `finish` or a turn with no call answers."""
    finishing = (call.arguments.get("answer") for call in message.calls if call.name == FINISH)
    answer = extract_answer(message) if message.is_final else next(finishing, None)
    return None if answer is None else str(answer)


def extract_answer(message: Message) -> str:
    """What the last <answer> tag holds, else the whole turn; never the reasoning."""
    _, tagged, answer = message.content.rpartition("<answer>")
    return (answer.partition("</answer>")[0] if tagged else answer).strip()
