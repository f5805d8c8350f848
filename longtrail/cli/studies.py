"""`longtrail study`: ablations and the hypothesis tree."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table
from rich.tree import Tree as Branch

from longtrail.cli.arguments import AsJson
from longtrail.cli.results import results_console
from longtrail.core.terminal import printable, say

if TYPE_CHECKING:
    from longtrail.study.study import Study

app = typer.Typer(help="Ablations and the hypothesis tree.", no_args_is_help=True)
Arguments = Annotated[
    list[str],
    typer.Argument(
        metavar="STUDY [OVERLAY...] [key=value...]",
        help="A study's file, folder or built-in name (smoke-ablation, ablations/...), then settings.",
    ),
]
Folder = Annotated[Path, typer.Argument(metavar="FOLDER", help="The study's `out`.")]
Name = Annotated[str, typer.Argument(metavar="NODE")]


@app.command()
def run(
    arguments: Arguments,
    node: Annotated[list[str] | None, typer.Option(help="Run only this, and what it builds on.")] = None,
    retry: Annotated[bool, typer.Option("--retry", help="Run crashed hypotheses again.")] = False,
) -> None:
    """Run what is pending, the gate and any coordinator. Run again, it resumes."""
    study = _load(arguments)
    from longtrail.pipeline.folder import locked
    from longtrail.study.cycle import run_study
    from longtrail.study.report import log_to_wandb

    with locked(study.out):
        study.open()
        before = study.store.read()
        try:
            run_study(study, node or (), retry)
        finally:
            _write_report(study.out)
        if (tree := study.store.read()) != before:
            log_to_wandb(study.definition, tree)
    show(study.out)
    say(f"The report is {study.out / 'report.html'}")


@app.command()
def plan(arguments: Arguments) -> None:
    """Check a study and make its folder. It counts the stages to run, and runs none."""
    study = _load(arguments)
    from longtrail.core.terminal import in_words
    from longtrail.pipeline.folder import locked
    from longtrail.study.training import Training

    with locked(study.out):
        study.open()
    show(study.out)
    if isinstance(study.artifact, Training):
        typer.echo(f"Stages to run: {in_words(study.artifact.stages_to_run(study.store.read())) or 'none'}")


@app.command()
def add(
    folder: Folder,
    settings: Annotated[list[str] | None, typer.Argument(metavar="[OVERLAY...] [key=value...]")] = None,
    hypothesis: Annotated[str, typer.Option("--hypothesis", "-m", help="What to try, and why.")] = "",
    parent: Annotated[
        str | None, typer.Option(help="What it builds on. By default, the best so far.")
    ] = None,
    name: Annotated[str, typer.Option(help="By default h1, h2, ...")] = "",
) -> None:
    """Add a hypothesis, and print its name. A study that is running takes it up."""
    study = _load([str(folder)])
    with study.store.edit() as tree:
        node = study.add(tree, hypothesis, parent or tree.best, name, settings or ())
    _write_report(study.out)
    typer.echo(node.id)


@app.command()
def note(folder: Folder, node: Name, text: Annotated[str, typer.Argument(metavar="TEXT")]) -> None:
    """Annotate a hypothesis. Its ancestors, later executors and the coordinator see the note."""
    from longtrail.study.tree import Store

    with Store(folder).edit() as tree:
        tree[node].notes.append(text)
    _write_report(folder)


@app.command()
def prune(
    folder: Folder, node: Name, reason: Annotated[str, typer.Argument(metavar="[REASON]")] = ""
) -> None:
    """Give up a hypothesis and all below it. None of them starts another job, or can be added again."""
    from longtrail.study.tree import Store

    with Store(folder).edit() as tree:
        tree.prune(node, reason)
    _write_report(folder)


@app.command()
def show(folder: Folder, as_json: AsJson = False) -> None:
    """The tree with its insights, and the table of results."""
    from longtrail.study.tree import Store
    from longtrail.study.views import cells, column_titles, gate_finding, remarks, verdict

    tree, console = Store(folder).read(), results_console()
    if as_json:
        typer.echo(tree.model_dump_json())
        return
    branches: dict[str | None, Branch] = {None: Branch("", hide_root=True)}
    for _, node in tree.walk():
        title = f"{node.id}{f' ({verdict(node)})' * bool(verdict(node))}: {node.hypothesis}"
        branches[node.id] = branches[node.parent].add(
            printable("\n".join(filter(None, [title, node.insight, *node.notes])))
        )
    rows = {node.id: cells(tree, node) for _, node in tree.walk()}
    titles = column_titles(tree)
    table = Table(*(Column(title, overflow="fold") for title in ("", *titles)), box=None, pad_edge=False)
    for name, row in rows.items():
        table.add_row(name, *(row[title] for title in titles))
    console.print(branches[None], "", table, "", sep="\n")
    for remark in [*(gate_finding(tree, use) for use in tree.gate_uses), *remarks(tree)]:
        console.print(remark, soft_wrap=True)


def _load(arguments: list[str]) -> "Study":
    from longtrail.study.settings import load_study

    definition = load_study(arguments)
    from longtrail.study.study import Study

    return Study(definition)


def _write_report(folder: Path) -> None:
    from longtrail.study.report import write_study_report

    write_study_report(folder := folder.resolve(), folder / "report.html")
