"""A study's result as one HTML page, and as a wandb run in its arms' group."""

import os
from itertools import zip_longest
from pathlib import Path
from urllib.parse import quote

from longtrail.core.config import Config
from longtrail.core.wandb_run import WandbRun
from longtrail.evaluate.report.rendering import write_page
from longtrail.study.settings import Definition
from longtrail.study.tree import Node, Store, Tree
from longtrail.study.views import cells, column_titles, described, gate_finding, remarks

_TEMPLATE = Path(__file__).with_name("page.html")
_TINTS = {"better": "correct", "worse": "wrong", "refused": "wrong", "crashed": "lost", "tampered": "lost"}


def write_study_report(out: Path, path: Path) -> None:
    tree = Store(out).read()
    ends = [end for node in tree.nodes.values() for end in _ends(node)]
    reach = max(map(abs, ends), default=0) or 1
    rows = [
        {
            "node": node,
            "depth": depth,
            "cells": cells(tree, node),
            "tint": _TINTS.get(node.outcome or "", ""),
            "places": [50 + 48 * end / reach for end in _ends(node)],
            "settings": described(node.settings),
            "reports": {
                seed: quote(os.path.relpath(report, path.parent))
                for seed in tree.seeds
                if (report := out / "runs" / f"{node.id}-seed{seed}" / "report.html").exists()
            },
        }
        for depth, node in tree.walk()
    ]
    titles = column_titles(tree)
    gate = [gate_finding(tree, use) for use in tree.gate_uses]
    write_page(
        _TEMPLATE, path, name=out.name, tree=tree, rows=rows, titles=titles, remarks=remarks(tree), gate=gate
    )


def log_to_wandb(definition: Definition, tree: Tree) -> None:
    if definition.wandb.mode == "disabled":
        return
    config = definition.recipe or Config(out=definition.out, model="", wandb=definition.wandb)
    rows = [
        {"node": node.id, "parent": node.parent, "hypothesis": node.hypothesis, "insight": node.taught}
        | cells(tree, node)
        | dict(zip_longest(("low", "gain", "high"), _ends(node)))
        for _, node in tree.walk()
    ]
    scores = {f"score/{node.id}": node.score for node in tree.nodes.values() if node.score is not None}
    with WandbRun(config, "study", []) as run:
        run.log({"step": 1, "gate_uses": len(tree.gate_uses)} | scores)
        run.table(1, "arms", rows)


def _ends(node: Node) -> list[float]:
    """The interval's low end, the change, and the high end."""
    if not (change := node.comparison):
        return []
    low, high = change.interval or (change.gain, change.gain)
    return [low, change.gain, high]
