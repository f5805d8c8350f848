"""Strategies for what a model, a judge or a file might hold: near misses, since noise fails at once."""

import json

from hypothesis import strategies as st

TAGS = [
    *(f"<{end}{tag}>" for tag in ("think", "tool_call", "tool_response", "answer") for end in ("", "/")),
    *("<search>", "</search>", "<information>", "</information>", "<|im_start|>", "<|im_end|>", "\ufdd0"),
    *("Thought:", "\nAction: search[", "]", "\nObservation:", "\nFinal Answer:", "\n", "{", "}", '"', "```"),
]
_AWKWARD = ["", " ", "E1", "[e2]", "STATE", "ANSWER", "C1", "supported", "2020-01", "in Ardal", "ada", "long"]
_AWKWARD += ["\0", "http://[", "local://", "...", "9" * 5000, "1e999", "一万", "٣", "<|im_end|>", "\u2028"]
_RAW_JSON = ["1e999", "-0", "9" * 400, "NaN", '"\\ud800"', "[" * 150 + "]" * 150, "[" * 197 + "]" * 197]

texts = st.sampled_from(_AWKWARD) | st.text(max_size=12)
tagged_texts = st.lists(st.sampled_from(TAGS) | texts, max_size=8).map("".join)


class Raw(str):
    """JSON text that `json.dumps` would not write."""


def values(keys, leaves=texts):
    atoms = leaves | st.none() | st.booleans() | st.integers(-1, 101) | st.sampled_from(_RAW_JSON).map(Raw)
    return st.recursive(
        atoms,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(keys), inner, max_size=4),
        max_leaves=8,
    )


@st.composite
def spoilt(draw, value, keys, leaves=texts):
    """A sound JSON value, with one part of it replaced, or none."""
    if not draw(st.integers(0, 3)):
        return draw(values(keys, leaves) | st.just(value))
    if isinstance(value, dict) and value:
        key = draw(st.sampled_from(sorted(value)) | st.sampled_from(keys))
        return value | {key: draw(spoilt(value.get(key), keys, leaves))}
    if isinstance(value, list) and value:
        at = draw(st.integers(0, len(value) - 1))
        return [*value[:at], draw(spoilt(value[at], keys, leaves)), *value[at + 1 :]]
    return draw(leaves | values(keys, leaves))


def as_json(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_json, value))}]"
    return value if isinstance(value, Raw) else json.dumps(value)
