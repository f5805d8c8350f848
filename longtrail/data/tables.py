"""The rows of CSV, TSV and xlsx files, as text under the names in their header."""

import ast
import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from longtrail.core.errors import LongtrailError
from longtrail.core.records import Json
from longtrail.data.fields import RecordError
from longtrail.data.files import MAX_RECORD_CHARACTERS, kind_of, lines, opened, opened_text, utf8

Row = tuple[str, list[Any]]
"""Its place and its cells."""
SEPARATORS = ",\t;|"
_TOP_ROWS = 30
_QUOTED = r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\""""
# As pandas and NumPy write a list of texts into one cell.
_TEXT_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED})[,\s]*)+\]")
csv.field_size_limit(MAX_RECORD_CHARACTERS)


def table_rows(file: Path, names: Collection[str]) -> Iterator[tuple[str, Json]]:
    """The header is the first row that holds one of `names` and something else."""
    rows = _sheet_rows(file, names) if kind_of(file) == ".xlsx" else _text_rows(file, names)
    place, cells = next(row for row in rows if _is_header(row[1], names))
    header = _names(cells)
    while not header[-1]:
        header.pop()
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise LongtrailError(f"{place}: the column {twice[0]!r} comes twice")
    for place, cells in rows:
        filled = [bool(str(cell).strip()) for cell in cells]
        if any(filled[len(header) :]):
            raise LongtrailError(
                f"{place}: more cells than the header has. Quote text that holds a separator"
            )
        if any(filled) and _names(cells[: len(header)]) != header:
            yield place, dict(zip(header, map(_list_or_text, cells), strict=False))


def split_lines(file: Path, texts: Iterable[str], separator: str) -> Iterator[Row]:
    reader, line = csv.reader(texts, delimiter=separator, strict=True, skipinitialspace=True), 1
    try:
        for cells in reader:
            utf8("".join(cells), f"{file}:{line}")
            yield f"{file}:{line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        hint = 'A cell that starts with " must end with one, and double those inside it'
        raise LongtrailError(f"{file}:{line}: {error}. {hint}") from error


def _names(cells: list[Any]) -> list[str]:
    return [re.sub(r"\s+", "_", str(cell).strip().lower()) for cell in cells]


def _is_header(cells: list[Any], names: Collection[str]) -> bool:
    filled = set(_names(cells)) - {""}
    return len(filled) > 1 and not filled.isdisjoint(_names(list(names)))


def _no_header(file: Path, names: Collection[str]) -> LongtrailError:
    return LongtrailError(
        f"{file}: no header in its first {_TOP_ROWS} rows. It needs an answer column and one of "
        f"{', '.join(names)}; map other names with `columns`"
    )


def _text_rows(file: Path, names: Collection[str]) -> Iterator[Row]:
    with opened_text(file) as stream:
        top = list(islice(rest := lines(file, stream), _TOP_ROWS))
        for number, line in enumerate(top):
            utf8(line, f"{file}:{number + 1}")
            for separator in SEPARATORS:
                if _is_header(next(csv.reader([line], delimiter=separator, skipinitialspace=True)), names):
                    # A title need not be valid CSV.
                    yield from split_lines(file, chain(["\n"] * number, top[number:], rest), separator)
                    return
    raise _no_header(file, names)


def _sheet_rows(file: Path, names: Collection[str]) -> Iterator[Row]:
    from openpyxl import load_workbook

    def rows(sheet: Any) -> Iterator[Row]:
        # Some programs state a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
        return ((f"{file}: row {n}", list(map(_shown, row))) for n, row in enumerate(sheet.iter_rows(), 1))

    try:
        with opened(file, "rb") as stream, closing(load_workbook(stream, True, data_only=True)) as book:
            sheets = [
                sheet
                for sheet in book.worksheets
                if any(_is_header(cells, names) for _, cells in islice(rows(sheet), _TOP_ROWS))
            ]
            if len(sheets) > 1:
                titles = ", ".join(sheet.title for sheet in sheets)
                raise LongtrailError(f"{file}: several sheets hold questions ({titles}). Save one alone")
            if not sheets:
                raise _no_header(file, names)
            yield from rows(sheets[0])
    except (BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise LongtrailError(f"{file}: cannot read as xlsx: {error}") from error


def _shown(cell: Any) -> str | RecordError:
    """What the cell shows, where that is surely what was typed."""
    value = cell.value
    if value is None or (isinstance(value, str | bool) and cell.data_type != "e"):
        return "" if value is None else str(value)
    if cell.data_type == "n":
        if cell.number_format in ("General", "@"):
            return f"{value:.15g}" if isinstance(value, float) else str(value)
        if form := re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", cell.number_format):
            commas, digits, decimals, percent = form.groups("")
            width = len(digits) + len(decimals) + bool(decimals)
            return f"{value * (100 if percent else 1):0{width}{commas[1:2]}.{len(decimals)}f}{percent}"
    return RecordError(
        f"cell {cell.coordinate} holds {value} in the format {cell.number_format!r}, which may not be what "
        "was typed. Format it as text and type it again"
    )


def _list_or_text(cell: Any) -> Any:
    if isinstance(cell, str) and _TEXT_LIST.fullmatch(cell.strip()):
        try:
            return [ast.literal_eval(text) for text in re.findall(_QUOTED, cell)]
        except SyntaxError:
            return cell
    return cell
