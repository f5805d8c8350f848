"""The commands. Each imports its work only after the config is valid, so that help and errors are quick."""

import errno
import json
import signal
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from longtrail.cli import asking, inspection, results, studies, tools
from longtrail.cli.arguments import AsJson, Recipe, read_recipe
from longtrail.core.errors import LongtrailError, OutageError
from longtrail.core.imports import heavy_imports
from longtrail.core.terminal import say

if TYPE_CHECKING:
    from longtrail.core.config import Config
    from longtrail.core.recipes import Required

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO, errno.ESTALE)

app = typer.Typer(
    help="Train a language model into a deep-research agent: cold-start SFT, then GRPO with search.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def run(
    recipe: Recipe,
    preflight: Annotated[
        bool,
        typer.Option("--preflight", help="Train nothing; try the longest row, an update, a save, a resume."),
    ] = False,
    until: Annotated[
        Literal["sft", "filter", "grpo"] | None,
        typer.Option(help="Check every stage, but stop after this one."),
    ] = None,
) -> None:
    """Every stage of the recipe. Run again, it resumes."""
    _run_stages(read_recipe(recipe), None, until, preflight)


@app.command()
def plan(recipe: Recipe, as_json: AsJson = False) -> None:
    """Estimate memory, the split of GPUs and time, with no GPU and no weights."""
    config = read_recipe(recipe, required=None)
    with heavy_imports():
        from longtrail.cli.plans import print_plan
        from longtrail.pipeline.dependencies import recipe_stages
        from longtrail.pipeline.plan import plan_recipe

    result = plan_recipe(config, recipe_stages(config))
    if as_json:
        typer.echo(json.dumps(result.as_json()))
    else:
        print_plan(result.as_json())
    result.enforce()


@app.command()
def index(recipe: Recipe) -> None:
    """Build the search index of the corpus."""
    config = read_recipe(recipe, required="corpus")
    from longtrail.pipeline.indexes import index_folder
    from longtrail.pipeline.inputs import Inputs

    typer.echo(index_folder(config, Inputs(config).corpora))


@app.command()
def synth(recipe: Recipe) -> None:
    """Make hard questions from the corpus, or from a generated encyclopaedia if there is none."""
    config = read_recipe(recipe, required=("corpus", "synth"))
    from longtrail.pipeline.synthesis import Synth

    (stage := Synth(config)).execute()
    typer.echo(stage.path)


def _stage_command(name: str, summary: str, required: "Required" = "") -> None:
    def command(recipe: Recipe) -> None:
        _run_stages(read_recipe(recipe, required), [name])

    app.command(name, help=summary)(command)


_stage_command(
    "teach",
    "Write a teacher's trajectories, for the cold start.",
    ("corpus", "synth", "teach", "search", "reward"),
)
_stage_command("sft", "Train the cold start on trajectories.")
_stage_command("filter", "Keep the questions that the cold start sometimes solves.")
_stage_command("grpo", "Train with GRPO against the search tool.")


@app.command("eval")
def evaluate(
    recipe: Recipe,
    regrade: Annotated[
        bool, typer.Option("--regrade", help="Only grade the stored episodes, with no model or search tool.")
    ] = False,
) -> None:
    """Measure the run's models, any checkpoint or an endpoint, on held-out questions or benchmarks."""
    needed = ("eval",) if regrade else ("eval", "corpus", "search")
    if not (config := read_recipe(recipe, needed)).eval.judge:
        read_recipe(recipe, "reward")
    _run_stages(config, ["eval"], regrade=regrade)


for _command in (
    *(results.report, results.dashboard, asking.ask),
    *(tools.search, tools.browse, tools.serve_tools, inspection.inspect),
):
    app.command()(_command)
app.add_typer(studies.app, name="study")


def _run_stages(
    config: "Config",
    names: Collection[str] | None,
    until: str | None = None,
    preflight: bool = False,
    regrade: bool = False,
) -> None:
    from longtrail.pipeline.launcher import is_launched, serve_as_rank

    if is_launched():
        serve_as_rank(config)
    with heavy_imports():
        from transformers.utils.logging import disable_progress_bar

        from longtrail.pipeline.dependencies import recipe_stages
        from longtrail.pipeline.order import run_stages, try_stages

    disable_progress_bar()
    is_whole, names = not names, names or recipe_stages(config)
    if preflight:
        try_stages(config, names, until)
        say("The preflight passed")
        return
    run_stages(config, names, until, regrade)
    if "eval" in names and not until:
        results.print_summary(config.out)
    say(f"Results are in {config.out}")
    if is_whole or "eval" in names:
        results.report([config.out])


def main() -> None:
    # Unwinding, rather than dying at once, is what stops a vLLM server that the run started.
    for sign in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(sign) == signal.SIG_DFL:
            signal.signal(sign, lambda number, _: sys.exit(128 + number))
    try:
        # The deepspeed launcher adds this, and also sets LOCAL_RANK.
        app([word for word in sys.argv[1:] if not word.startswith("--local_rank=")], prog_name="longtrail")
    except (LongtrailError, OutageError) as error:
        say(f"error: {error}")
        sys.exit(1)
    except OSError as error:
        if error.errno not in _DISK_FAULTS:
            raise
        say(f"error: {error}")
        sys.exit(1)
