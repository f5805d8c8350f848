"""Turn other agents' transcripts into calls and results: Search-R1's tags, and Thought/Action/Observation."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from longtrail.core.markup import parse_turn, split_reasoning
from longtrail.core.records import Json, Message, ToolCall
from longtrail.data.fields import nested
from longtrail.data.questions import without_instructions

Turn = tuple[str, str]
"""A role and its text."""
_SEARCH = re.compile(r"<search>((?:(?!<search>).)*?)</search>", re.DOTALL)
_INFORMATION = re.compile(r"(?:\A|(?<=</search>))\s*<information>")
_ACTION = re.compile(r"^Action ?\d*: *(?:([\w-]+) *\[(.*)|([\w-]+)\s+Action Input ?\d*:(.*))", re.M | re.S)
_HAS_ACTION = re.compile(r"^Action ?\d*: *[\w-]+(?: *\[|\s+Action Input)", re.MULTILINE)
_OBSERVATION = re.compile(r"^ *Observation ?\d*: ?", re.MULTILINE)
_NEXT_TURN = re.compile(r"^(?:Thought ?\d*|Action ?\d*|Final Answer):", re.MULTILINE)
_FINAL = re.compile(r"^Final Answer:(.*)", re.MULTILINE | re.DOTALL)


def translated(turns: list[Turn]) -> list[Message] | None:
    """None unless the transcript is in one of these dialects."""
    own = "\n".join(text for role, text in turns if role == "assistant")
    if "<tool_call>" in own:
        return None
    if _SEARCH.search(own) or any("<search>" in text and "</answer>" in own for _, text in turns[:2]):
        return _messages(turns, _tagged_parts, _tagged_turn)
    if _HAS_ACTION.search(own) or (own.startswith("Thought") and _FINAL.search(own)):
        return _messages(turns, _react_parts, _react_turn)
    return None


def _messages(
    turns: list[Turn], parts: Callable[[str], Iterator[Turn]], read: Callable[[str], Message]
) -> list[Message]:
    messages: list[Message] = []
    for role, text in turns:
        called = bool(messages and messages[-1].calls)
        if role == "assistant":
            messages += [
                Message("tool", t.strip()) if r == "tool" else read(t)
                for r, t in parts(text)
                if t.strip() or r == "tool"
            ]
        elif role == "system":
            # It would ask for a format that the turns no longer have.
            messages += [] if re.search("<search>|Action", text) else [Message("system", text)]
        elif called or role == "tool":
            bare = re.sub(r"\A\s*(Observation ?\d*:|<information>)|</information>\s*\Z", "", text)
            messages.append(Message("tool", bare.strip()))
        else:
            messages.append(Message("user", without_instructions(text)))
    # What follows the last turn is the environment's verdict, which the agent never acted on.
    while messages and messages[-1].role != "assistant":
        messages.pop()
    return messages


def _tagged_parts(text: str) -> Iterator[Turn]:
    own, *pieces = _INFORMATION.split(text)
    yield "assistant", own
    for piece in pieces:
        result, closed, after = piece.rpartition("</information>")
        yield from (("tool", result), ("assistant", after)) if closed else [("tool", after)]


def _tagged_turn(text: str) -> Message:
    reasoning, body = split_reasoning(text)
    calls = tuple(ToolCall("search", {"query": query.strip()}) for query in _SEARCH.findall(body))
    return replace(parse_turn(_SEARCH.sub("", body)), reasoning=reasoning, calls=calls)


def _react_parts(text: str) -> Iterator[Turn]:
    own, *pieces = _OBSERVATION.split(text)
    yield "assistant", own
    for piece in pieces:
        end = turn.start() if (turn := _NEXT_TURN.search(piece)) else len(piece)
        yield from (("tool", piece[:end]), ("assistant", piece[end:]))


def _react_turn(text: str) -> Message:
    final, action = _FINAL.search(text), _ACTION.search(text.rstrip())
    if action and action[1] and not action[2].endswith("]"):
        action = None
    if not (ending := final or action):
        return Message("assistant", text.strip())
    thought = re.sub(r"\A\s*Thought ?\d*:", "", text[: ending.start()]).strip()
    name, argument = "finish", ending[1]
    if not final:
        name, argument = (ending[1], ending[2][:-1]) if ending[1] else (ending[3], ending[4])
    if name.lower() == "finish":
        return Message("assistant", f"<answer>{argument.strip()}</answer>", thought)
    return Message("assistant", "", thought, (ToolCall(name.lower(), _arguments(argument.strip())),))


def _arguments(text: str) -> Json:
    if isinstance(value := nested(text), dict):
        return value
    return {"url" if re.fullmatch(r"\w+://\S+", text) else "query": text}
