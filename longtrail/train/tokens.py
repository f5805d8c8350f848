"""SFT data as tokens: made once on all cores, and then mapped from disk."""

from array import array
from collections import Counter
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import cast

import numpy as np

from longtrail.core.chat import Chat
from longtrail.core.errors import LongtrailError
from longtrail.core.interface import Interface
from longtrail.core.records import Message, Question, Step, Trajectory
from longtrail.core.storage import atomic, built, digest, read_json, write_json
from longtrail.core.terminal import progress
from longtrail.core.workers import in_workers
from longtrail.data.demonstrations import to_demonstration
from longtrail.data.files import content_hash
from longtrail.data.reading import Raw, raw_records
from longtrail.train.demonstrations import Prompt, Prompts, to_trajectory, with_defaults

_REVISION = 3
"""Raised whenever the same file would give other tokens or key steps."""
_RECORDS_A_TASK = 32
_BLANK = Message("assistant")
Span = tuple[int, int, tuple[str, ...]]
"""Where a turn starts and ends, and the key-step rules that it meets."""


@dataclass
class SftData:
    trajectories: list[Trajectory]
    """Only ids and spans, cut at the limit."""
    lengths: list[int]
    """Of every context, up to its last trained token."""
    interface: Interface
    counts: dict[str, int]
    asked: set[str]
    """The `question_digest` of every record."""


@dataclass(frozen=True)
class _Tokenized:
    name: str
    asked: str
    ids: bytes
    spans: list[list[Span]]
    """For each context that has a trained turn."""
    prompt: Prompt
    called: set[str]


def prepare(
    path: Path,
    chat: Chat,
    default: Interface,
    max_tokens: int,
    cache: Path,
    turns: tuple[int, int] | None = None,
) -> SftData:
    made_from = [_REVISION, content_hash(path), chat.fingerprint, asdict(default)]
    folder = cache / digest(made_from).hex()[:16]
    with built("sft.cache", folder):
        if not folder.exists():
            _write(path, chat, default, folder)
    stored = read_json(folder / "records.json")
    count = sum(spans[-1][1] for _, segments in stored["records"] for spans in segments)
    if (folder / "ids.bin").stat().st_size != 4 * count:
        raise LongtrailError(f"{folder}: damaged. Delete it, and it is made again")
    whole = np.memmap(folder / "ids.bin", np.int32, "r") if count else np.zeros(0)
    trajectories, lengths, start = [], [], 0
    counts = Counter(records=len(stored["records"]), cut=0, dropped=0, left_out=0)
    for name, segments in stored["records"]:
        trajectory = Trajectory(Question(name, "", ()), [])
        for spans in segments:
            number, kept = len(trajectory.segments), [span for span in spans if span[0] < max_tokens]
            trajectory.steps += [
                Step(_BLANK, at, min(end, max_tokens), number, rules=tuple(rules)) for at, end, rules in kept
            ]
            if kept:
                trajectory.segments.append(
                    cast("array[int]", whole[start : start + trajectory.steps[-1].end])
                )
            lengths.append(spans[-1][1])
            start += lengths[-1]
        if turns and not turns[0] <= sum(map(len, segments)) <= turns[1]:
            counts["left_out"] += 1
            continue
        is_cut = any(spans[-1][1] > max_tokens for spans in segments)
        counts.update(cut=bool(trajectory.steps) and is_cut, dropped=not trajectory.steps)
        trajectories += [trajectory] * bool(trajectory.steps)
    counts["tokens"] = sum(len(ids) for trajectory in trajectories for ids in trajectory.segments)
    return SftData(
        trajectories, lengths, Interface(**stored["interface"]), dict(counts), set(stored["asked"])
    )


def question_digest(question: Question) -> str:
    return digest(question.text.split()).hex()[:16]


def _write(path: Path, chat: Chat, default: Interface, folder: Path) -> None:
    records, prompts, called, asked = [], Prompts(), set[str](), set[str]()
    tokenize = partial(_tokenize, chat, default)
    with atomic(folder) as partial_folder, progress("tokenize", None) as bar:
        partial_folder.mkdir()
        with (partial_folder / "ids.bin").open("wb") as ids:
            for record in in_workers(tokenize, raw_records(path), _RECORDS_A_TASK, "fork"):
                ids.write(record.ids)
                records.append((record.name, record.spans))
                prompts.add(record.prompt)
                called |= record.called
                asked.add(record.asked)
                bar.advance()
        interface = replace(prompts.commonest(), called_tools=sorted(called))
        write_json(
            partial_folder / "records.json",
            {"interface": asdict(interface), "records": records, "asked": sorted(asked)},
            indent=None,
        )


def _tokenize(chat: Chat, default: Interface, raw: Raw) -> _Tokenized:
    demonstration = raw.read(lambda record: with_defaults(to_demonstration(record), default))
    trajectory = to_trajectory(demonstration, chat)
    spans = {
        segment: [(step.start, step.end, step.rules) for step in steps]
        for segment, steps in groupby(trajectory.steps, lambda step: step.segment)
    }
    called = {call.name for step in trajectory.steps for call in step.message.calls}
    ids = b"".join(trajectory.segments[segment][: own[-1][1]].tobytes() for segment, own in spans.items())
    question = trajectory.question
    return _Tokenized(
        question.id, question_digest(question), ids, list(spans.values()), Prompt.of(demonstration), called
    )
