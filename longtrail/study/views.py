"""A study in words and cells, for the terminal, the report and wandb alike."""

import json
from collections.abc import Iterator

from longtrail.core.records import Json
from longtrail.evaluate.results import counted
from longtrail.study.comparison import Comparison
from longtrail.study.tree import GateUse, Node, Tree

_VERDICTS = {
    "better": "better",
    "worse": "worse",
    "noise": "may be noise",
    "unexercised": "changed nothing",
    "refused": "refused by the gate",
    "crashed": "crashed",
    "tampered": "edited the evaluation",
    "repeated": "a repeat",
}
_MANY_COMPARISONS = 5


def described(settings: Json) -> str:
    return " ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in settings.items())


def verdict(node: Node) -> str:
    if node.status == "merged":
        return "merged"
    said = _VERDICTS[node.outcome] if node.outcome else ""
    return ", ".join(filter(None, [said, node.status if node.status != "done" else ""]))


def cells(tree: Tree, node: Node) -> dict[str, str]:
    change = node.comparison
    return {
        "score": _score(tree, node.score),
        "by seed": " ".join(_score(tree, score) for score in node.by_seed.values()) * (len(tree.seeds) > 1),
        "against": change.against if change else "",
        "change": _signed(tree, change.gain) if change else "",
        "95% interval": _interval(tree, change),
        "verdict": verdict(node),
    }


def column_titles(tree: Tree) -> list[str]:
    """Of the columns that are not empty."""
    rows = [cells(tree, node) for node in tree.nodes.values()]
    return [title for title in rows[0] if any(row[title] for row in rows)]


def finding(tree: Tree, node: Node) -> str:
    scored = f"It scored {_score(tree, node.score)}"
    if not (change := node.comparison):
        return f"{scored}."
    if change.is_identical:
        return f"No score differs from {change.against}'s, so the evaluation may never have met the change."
    direction = "better" if tree.improves(change.gain) else "worse"
    meaning = f"which is {direction}" if change.is_clear else "which may be noise"
    return f"{scored}, {_change(tree, change)} against {change.against}, {meaning}."


def gate_finding(tree: Tree, use: GateUse) -> str:
    if not use.result:
        return f"{use.node} {'is under way' if use.passed is None else 'gave no score'} on held-out data."
    decision = "merged" if use.passed else "refused"
    return f"{use.node} against {use.against} on held-out data: {_change(tree, use.result)}, {decision}."


def remarks(tree: Tree) -> Iterator[str]:
    compared = sum(bool(node.comparison) for node in tree.nodes.values())
    crashed = [
        node.id for node in tree.nodes.values() if node.outcome == "crashed" and node.status != "pruned"
    ]
    seeds, uses = len(tree.seeds), len(tree.gate_uses)
    if compared and seeds == 1:
        yield "With one seed, intervals cover the choice of items and not the luck of a run."
    elif compared:
        yield f"Intervals are paired, and cover the choice of items and the spread of {seeds} seeds."
    if compared >= _MANY_COMPARISONS:
        yield f"Of {compared} comparisons, one in twenty may look clear by chance."
    if crashed:
        yield f"To try {', '.join(crashed)} again, run with --retry."
    if uses:
        yield f"The held-out data was used {counted(uses, 'time')}. The best is {tree.best}."


def _score(tree: Tree, score: float | None) -> str:
    return "" if score is None else f"{score:.1%}" if tree.is_accuracy else f"{score:.4g}"


def _signed(tree: Tree, change: float) -> str:
    return f"{100 * change:+.1f}" if tree.is_accuracy else f"{change:+.3g}"


def _interval(tree: Tree, change: Comparison | None) -> str:
    return " to ".join(_signed(tree, end) for end in change.interval) if change and change.interval else ""


def _change(tree: Tree, change: Comparison) -> str:
    interval = _interval(tree, change) or "one number from one seed has no interval"
    return f"{_signed(tree, change.gain)}{' points' * tree.is_accuracy} ({interval})"
