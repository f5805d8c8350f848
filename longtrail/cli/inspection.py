"""The inspect command."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from longtrail.cli.arguments import AsJson
from longtrail.core.errors import LongtrailError
from longtrail.core.terminal import in_words, printable

_STYLES = {"context": "dim", "trained": "green", "key": "bold yellow"}
_MARKS = {"context": "  ", "trained": "+ ", "key": "* "}
_CONTEXT_SHOWN = 400


def inspect(
    file: Annotated[
        Path, typer.Argument(help="Trajectories, questions or a corpus: a file, a folder or hf:NAME.")
    ],
    as_json: AsJson = False,
    model: Annotated[
        str | None, typer.Option(help="Its tokenizer counts. Without one, tokens are estimated.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The length limit to try.")] = 32768,
    show: Annotated[int, typer.Option(min=0, help="Which trajectory to print; 0 for none.")] = 1,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten its prompt and results.")] = False,
    column: Annotated[list[str] | None, typer.Option(help="As in question=Frage. May be repeated.")] = None,
    cache: Annotated[Path, typer.Option(help="Where tokens are kept.")] = Path("runs/tokens"),
) -> None:
    """What a data file holds. It exits with 1 if a record is bad."""
    from longtrail.core.config import COLUMNS
    from longtrail.core.config_types import data_source

    columns: dict[Any, str] = {
        name: theirs for name, _, theirs in (pair.partition("=") for pair in column or ())
    }
    if not (columns.keys() <= set(COLUMNS) and all(columns.values())):
        raise LongtrailError(f"--column: write FIELD=NAME, where FIELD is one of {', '.join(COLUMNS)}")
    from longtrail.pipeline.inspection import Inspection

    inspection = Inspection(data_source(file), columns, max_tokens, model, cache)
    summary, console = (
        inspection.summary(),
        Console(markup=False, highlight=False, emoji=False, soft_wrap=True),
    )
    if as_json:
        typer.echo(json.dumps(summary, ensure_ascii=False))
    else:
        if summary["kind"] == "trajectories" and show and not summary["bad_records"]:
            _print_example(console, inspection.example(show), full)
        console.print(printable("\n".join(_lines(summary))))
    if summary["bad_records"]:
        raise LongtrailError("\n".join([f"{summary['bad_records']} bad records", *summary["faults"]]))


def _print_example(console: Console, pieces: list[tuple[str, str]], full: bool) -> None:
    for text, style in pieces:
        if style == "context" and not full and len(text) > _CONTEXT_SHOWN:
            half = _CONTEXT_SHOWN // 2
            text = f"{text[:half]} [{len(text) - 2 * half:,} characters] {text[-half:]}"
        for line in printable(text).strip("\n").split("\n"):
            console.print(Text(_MARKS[style] + line, _STYLES[style]))
    legend = ("+ trained   ", _STYLES["trained"]), ("* trained, and a key step", _STYLES["key"])
    console.print(Text.assemble("\n", *legend, "\n"))


def _lines(summary: dict[str, Any]) -> list[str]:
    lines = []
    for name, value in summary.items():
        if name == "first":
            lines += [f"{'example':<18}{row['question']}  ->  {' | '.join(row['answers'])}" for row in value]
        elif name == "tokens_are_estimated" and value:
            lines.append(f"{'':<18}Tokens are estimated at 4 bytes each. --model counts them")
        elif name not in ("faults", "tokens_are_estimated") and value != {}:
            if name.endswith("_each"):
                value = ", ".join(f"{point} {number:,}" for point, number in value.items())
            shown = in_words(value) if isinstance(value, dict) else value
            shown = (
                f"{value:.0%}"
                if isinstance(value, float)
                else f"{value:,}"
                if isinstance(value, int)
                else shown
            )
            lines.append(f"{name.replace('_', ' '):<18}{shown}")
    return lines
