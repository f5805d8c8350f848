"""Write the tables of docs/configuration.md from the config's types and docstrings: `make docs`."""

import ast
import inspect
import json
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from ipaddress import IPv4Address
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from longtrail.core.config import Config, SftStage
from longtrail.core.config_types import Endpoint, LlmConfig, OneOrMore, Section, Source
from longtrail.core.synth_config import PaidLlmConfig

PAGE = Path(__file__).with_name("configuration.md")
MARKER = "<!-- `make docs` writes the rest from the docstrings in longtrail/core/*config*.py. -->\n"

_TOPICS = {
    "Episodes": ["agent"],
    "The research loop": ["research"],
    "Search": ["search"],
    "Ranks and replicas": ["parallel", "policy", "plan"],
    "Generated data": ["synth", "teach"],
    "Training": ["sft", "grpo", "filter", "key_steps", "learner"],
    "Rewards and evaluation": ["reward", "eval"],
}
_LISTED_ONCE: dict[type[Section], str] = {SftStage: "SFT stage", LlmConfig: "LLM", PaidLlmConfig: "Paid LLM"}
_TYPE_NAMES = {
    bool: "bool",
    int: "integer",
    float: "number",
    str: "text",
    Path: "path",
    IPv4Address: "IPv4 address",
    Any: "anything",
}
_VALIDATED_NAMES = ((Endpoint, "URL"), (Source, "source"))
_SIGNS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_LONGEST_DEFAULT, _WIDTH = 40, 120


class Description(NamedTuple):
    values: str
    default: str
    meaning: str


def page() -> str:
    prose, marker, _ = PAGE.read_text("utf-8").partition(MARKER)
    if not marker:
        raise ValueError(f"{PAGE} lacks the line {MARKER}")
    return prose + marker + "".join(_tables())


def _tables() -> Iterator[str]:
    placed = {name for names in _TOPICS.values() for name in names}
    rest = [name for name in Config.model_fields if name not in placed]
    for title, names in {"The run": rest, **_TOPICS}.items():
        sections = filter(None, (_nested(Config, name) for name in names))
        yield _table(title, sections, _settings(Config, names))
    for section, title in _LISTED_ONCE.items():
        yield _table(title, [section], _settings(section, inspect.get_annotations(section)))


def _table(title: str, sections: Iterable[type[Section]], settings: Iterable[tuple[str, Description]]) -> str:
    """Keys that are described alike share a row."""
    rows: dict[Description, list[str]] = {}
    for key, description in settings:
        rows.setdefault(description, []).append(f"`{key}`")
    intro = _one_line(" ".join(section.__doc__ or "" for section in sections))
    lines = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    lines += (f"| {' | '.join((', '.join(keys), *description))} |" for description, keys in rows.items())
    blocks = (f"## {title}", textwrap.fill(intro, _WIDTH, break_on_hyphens=False), "\n".join(lines))
    return "".join(f"\n{block}\n" for block in blocks if block)


def _settings(
    section: type[Section], names: Iterable[str], prefix: str = ""
) -> Iterator[tuple[str, Description]]:
    for name in names:
        if nested := _nested(section, name):
            yield from _settings(nested, nested.model_fields, f"{prefix}{name}.")
            continue
        field = section.model_fields[name]
        values = _values(field.annotation, field.metadata)
        # Where the default is unset, `null` goes without saying.
        if NoneType in get_args(field.annotation) and field.default is not None:
            values += ", or `null`"
        yield prefix + name, Description(values, _default(section, field), _meaning(section, name))


def _nested(section: type[Section], name: str) -> type[Section] | None:
    kind = section.model_fields[name].annotation
    return kind if isinstance(kind, type) and issubclass(kind, Section) else None


def _meaning(section: type[Section], name: str) -> str:
    for owner in section.__mro__:
        if issubclass(owner, Section) and (text := _docstrings(owner.__module__).get((owner.__name__, name))):
            return _one_line(text).replace("|", r"\|")
    raise ValueError(f"{section.__name__}.{name} needs a docstring under it that gives its meaning")


@cache
def _docstrings(module: str) -> dict[tuple[str, str], str]:
    """By class and field. Python does not keep them, so they are read from the source."""
    found = {}
    for owner in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(owner, ast.ClassDef):
            for statements in pairwise(owner.body):
                match statements:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                        found[owner.name, name] = text
    return found


def _values(kind: Any, metadata: Sequence[Any] = ()) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        inner = [each.metadata if isinstance(each, FieldInfo) else [each] for each in parts[1:]]
        return _values(parts[0], [*metadata, *(each for group in inner for each in group)])
    if origin in (Union, UnionType):
        return " or ".join(_values(part, metadata) for part in parts if part is not NoneType)
    if origin is Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin is dict:
        return f"{{{_values(parts[0])}: {_values(parts[1])}}}"
    if origin is tuple:
        item = _values(parts[0])
        if parts[1] is not ...:
            return f"pair of {item}"
        return f"{item}, or a list" if OneOrMore in metadata else f"list of {item}"
    if title := _LISTED_ONCE.get(kind):
        return f"[{title}](#{title.lower().replace(' ', '-')})"
    named = (name for alias, name in _VALIDATED_NAMES if get_args(alias)[1] in metadata)
    return next(named, _TYPE_NAMES[kind]) + _bounds(metadata)


def _bounds(metadata: Sequence[Any]) -> str:
    limits = {name: getattr(each, name) for name in _SIGNS for each in metadata if hasattr(each, name)}
    if limits.keys() == {"ge", "le"}:
        return f" {limits['ge']} to {limits['le']}"
    return ",".join(f" {_SIGNS[name]} {limit}" for name, limit in limits.items())


def _default(section: type[Section], field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or value == ():
        return "unset"
    # As it is typed in a recipe or an override.
    text = json.dumps(value).replace('"', "")
    if len(text) > _LONGEST_DEFAULT:
        return f"[in the source](../{section.__module__.replace('.', '/')}.py)"
    return text.replace("e-0", "e-") if isinstance(value, int | float) else f"`{text}`"


def _one_line(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
