"""The arguments that most commands take."""

from typing import TYPE_CHECKING, Annotated

import typer

from longtrail.core.imports import heavy_imports

if TYPE_CHECKING:
    from longtrail.core.config import Config
    from longtrail.core.recipes import Required

Recipe = Annotated[
    list[str],
    typer.Argument(
        metavar="RECIPE [OVERLAY...] [key=value...]",
        help="Built-in names (smoke, quickstart, qwen3-14b) or YAML files, then settings. Later ones win.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def read_recipe(recipe: list[str], required: "Required" = "") -> "Config":
    """Its libraries take longer to import than all that `--help` needs."""
    with heavy_imports():
        from longtrail.core.recipes import load_config

    return load_config(recipe, required)
