"""The ask command. Its work goes to standard error as it happens, and the answer to standard output."""

import json
from typing import Annotated

import typer

from longtrail.cli.arguments import AsJson, Recipe, read_recipe
from longtrail.core.errors import LongtrailError
from longtrail.core.imports import heavy_imports
from longtrail.core.terminal import printable


def ask(
    recipe: Recipe,
    question: Annotated[str, typer.Option("--question", "-q")],
    as_json: AsJson = False,
    full: Annotated[bool, typer.Option("--full", help="Do not shorten reasoning and results.")] = False,
) -> None:
    """Research one question with a checkpoint or an endpoint, and show the work."""
    config = read_recipe(recipe, required=("search", "policy", "research"))
    if not question.strip():
        raise LongtrailError("--question: it is empty")
    with heavy_imports():
        from transformers.utils.logging import disable_progress_bar

        from longtrail.cli.episodes import outcome_in_words, outcome_of, show_event
        from longtrail.pipeline import asking

    disable_progress_bar()
    outcome = outcome_of(asking.ask(config, question, lambda event: show_event(event, full)))
    typer.echo(json.dumps(outcome, ensure_ascii=False) if as_json else printable(outcome_in_words(outcome)))
    if not outcome["answer"]:
        raise LongtrailError(f"it gave no answer ({outcome['stop'].replace('_', ' ')})")
