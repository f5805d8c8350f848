"""Stream the records of files, knowing where each one is."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar

from jiter import from_json

from longtrail.core.errors import LongtrailError
from longtrail.core.records import Json
from longtrail.data.fields import RecordError, fields
from longtrail.data.files import (
    MAX_RECORD_CHARACTERS,
    RECORD_KINDS,
    TABLE_KINDS,
    data_files,
    kind_of,
    lines,
    opened_text,
    utf8,
    within_limit,
)
from longtrail.data.tables import table_rows

T = TypeVar("T")
_BLOCK_CHARACTERS = 2**20
_SPACE, _NEWLINE = re.compile(r"\s*"), "\n"


class BadRecordError(LongtrailError):
    """One record is wrong, and those after it can still be read."""


@dataclass(frozen=True, slots=True)
class Raw:
    """A record that is not parsed yet, so that a worker process can do it."""

    place: str
    value: Any
    is_json_text: bool = False

    def read(self, convert: Callable[[Json], T], as_typed: bool = False) -> T:
        """Field names reach `convert` in lower case. With `as_typed`, `str` of a number is its spelling."""
        try:
            value = _parse(self.value, self.place, as_typed) if self.is_json_text else self.value
            return convert(fields(value, "the record"))
        except (RecordError, LongtrailError) as error:
            raise BadRecordError(f"{self.place}: {str(error).removeprefix(f'{self.place}: ')}") from error


def read_records(path: Path, convert: Callable[[Json], T], may_be_empty: bool = False) -> Iterator[T]:
    return (raw.read(convert) for raw in raw_records(path, may_be_empty=may_be_empty))


def raw_records(path: Path, header: Collection[str] = (), may_be_empty: bool = False) -> Iterator[Raw]:
    """Tables are read too if `header` gives names, one of which their header holds."""
    empty = True
    for file in data_files(path, RECORD_KINDS + (TABLE_KINDS if header else ())):
        for raw in _file_records(file, header):
            empty = False
            yield raw
    if empty and not may_be_empty:
        raise LongtrailError(f"{path}: holds no records")


def _file_records(file: Path, header: Collection[str]) -> Iterator[Raw]:
    kind = kind_of(file)
    if kind in TABLE_KINDS:
        yield from (Raw(place, row) for place, row in table_rows(file, header))
    elif kind in (".parquet", ".arrow"):
        yield from (Raw(f"{file}: row {number}", row) for number, row in enumerate(_arrow_rows(file), 1))
    else:
        with opened_text(file) as stream:
            texts = _json_values(file, stream) if kind == ".json" else enumerate(lines(file, stream), 1)
            yield from (Raw(f"{file}:{at}", text, True) for at, text in texts if text.strip())


def _json_values(file: Path, stream: IO[str]) -> Iterator[tuple[int | str, str]]:
    """The place and text of each item of a list, with only a little of the file in memory."""
    text, at, line, decoder = stream.read(_BLOCK_CHARACTERS), 0, 1, json.JSONDecoder()
    if not text.lstrip().startswith("["):
        yield 1, within_limit(text + stream.read(MAX_RECORD_CHARACTERS), f"{file}:1")
        return
    count, end = 0, text.index("[") + 1
    while True:
        start = _after_space(text, end)
        try:
            stop = start if text[start] == "]" and not count else decoder.raw_decode(text, start)[1]
            mark = text[(after := _after_space(text, stop))]
        except (ValueError, IndexError, RecursionError):
            within_limit(text[start:], f"{file}:{line + text.count(_NEWLINE, at, start)}: record {count + 1}")
            if more := stream.read(max(_BLOCK_CHARACTERS, len(text) - at)):
                text, at, end = text[at:] + more, 0, end - at
                continue
            mark = ""
        count, line, at = count + 1, line + text.count(_NEWLINE, at, start), start
        text += stream.read(_BLOCK_CHARACTERS) if mark == "]" else ""
        if mark not in (",", "]") or (mark == "]" and text[after + 1 :].strip()):
            # With the rest of the file, it fails to parse and says how.
            yield f"{line}: record {count}", text[start:] + ("," if mark == "" else "")
            return
        yield f"{line}: record {count}", text[start:stop]
        if mark == "]":
            return
        end = after + 1


def _after_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _arrow_rows(file: Path) -> Iterator[Json]:
    from pyarrow import ArrowException, ipc, parquet

    try:
        if kind_of(file) == ".arrow":
            with ipc.open_stream(file) as batches:
                yield from (row for batch in batches for row in batch.to_pylist())
            return
        # Buffered reads keep a large row group out of memory.
        with parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as table:
            yield from (row for batch in table.iter_batches(512) for row in batch.to_pylist())
    except (ArrowException, OSError) as error:
        raise LongtrailError(f"{file}: cannot read as {kind_of(file)[1:].title()}: {error}") from error


def _parse(text: str, place: str, as_typed: bool) -> Any:
    data = utf8(text.rstrip(), place)
    try:
        return from_json(data, allow_inf_nan=False, float_mode="lossless-float" if as_typed else "float")
    except ValueError as error:
        reason = f"{error} of the record" if b"\n" in data else str(error).replace("line 1 ", "")
        hint = "A .json file holds one value, and a .jsonl file one object a line"
        raise RecordError(f"not valid JSON: {reason}. {hint}") from error
