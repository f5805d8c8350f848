"""Tokenize rendered chat text so that only the template's own markup becomes control tokens."""

import json
import re
from collections.abc import Iterable
from typing import Any

from tokenizers import Tokenizer

# A Unicode noncharacter. Placed inside a control string, it carries "this is text" through the template.
_AS_TEXT = "\ufdd0"
_FRAME_TAGS = ("<tool_response>", "</tool_response>", "<|im_start|>")


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    return re.compile(
        "(" + ("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)") + ")"
    )


def _break_up(match: re.Match[str]) -> str:
    return match[0][0] + _AS_TEXT + match[0][1:]


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        # Qwen3 does not flag <think> or <tool_response> as special, so the shape of a token counts too.
        control = [t for t in spec["added_tokens"] if t["special"] or re.fullmatch(r"<.+>", t["content"])]
        self._control_ids = {token["content"]: token["id"] for token in control}
        self._control = _any_of(self._control_ids)
        self._special = _any_of(token["content"] for token in control if token["special"])
        self._spelled_frames = _any_of(tag for tag in _FRAME_TAGS if tag not in self._control_ids)
        spec["added_tokens"] = [token for token in spec["added_tokens"] if token not in control]
        self._plain = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))

    def as_text(self, text: str) -> str:
        """For questions and tool results: nothing in them may act as markup."""
        # Where a frame is spelled with ordinary tokens, only another spelling tells a page's copy apart.
        text = self._spelled_frames.sub(lambda match: "&lt;" + match[0][1:], text.replace(_AS_TEXT, ""))
        return self._control.sub(_break_up, text)

    def as_turn(self, text: str) -> str:
        """For system and assistant text: it may use tags such as <tool_call>, but may not end its turn."""
        return self._special.sub(_break_up, text)

    def first_special(self, text: str) -> str | None:
        match = self._special.search(text)
        return match[0] if match else None

    def encode(self, rendered: str) -> list[int]:
        ids = []
        for index, piece in enumerate(self._control.split(rendered)):
            if index % 2:
                ids.append(self._control_ids[piece])
            elif piece:
                ids += self._plain.encode(piece.replace(_AS_TEXT, ""), add_special_tokens=False).ids
        return ids
