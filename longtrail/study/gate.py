"""A node becomes the best only by beating the best on held-out data, with an interval clear of zero."""

from longtrail.core.errors import LongtrailError
from longtrail.core.terminal import say
from longtrail.study.artifact import NodeError
from longtrail.study.jobs import PrunedError
from longtrail.study.study import Study
from longtrail.study.tree import GateUse, Node, Tree
from longtrail.study.trials import Trials
from longtrail.study.views import gate_finding


def run_gate(study: Study, trials: Trials) -> None:
    """Each use is counted before it is made."""
    while study.settings.held_out:
        with study.store.edit() as tree:
            if not (tree.gate_uses and tree.gate_uses[-1].passed is None):
                if not (candidate := _candidate(tree)):
                    return
                if len(tree.gate_uses) >= study.settings.max_gate_uses:
                    say(f"study.max_gate_uses: reached, so {candidate.id} is not tried on held-out data")
                    return
                tree.gate_uses.append(GateUse(node=candidate.id, against=tree.best, seeds=tree.seeds))
        use = _measured(tree.gate_uses[-1], trials)
        with study.store.edit() as tree:
            _decide(tree, use)
        if use.passed:
            study.artifact.crown(tree[use.node])
        say(gate_finding(tree, use))


def _candidate(tree: Tree) -> Node | None:
    """Of those that beat the best in development and have not been tried with these seeds, the highest.

    One number from one seed could never pass, so it spends no use.
    """
    tried = {use.node for use in tree.gate_uses if use.seeds == tree.seeds and use.result}
    best = tree[tree.best]
    margins = {
        node.id: (node.score or 0) - (best.score or 0)
        for node in tree.nodes.values()
        if node.status == "done" and node.outcome != "crashed" and node.id not in tried
        if tree.is_scored(node) and tree.is_scored(best) and node.comparison and node.comparison.interval
    }
    better = [name for name, margin in margins.items() if tree.improves(margin)]
    return tree[max(better, key=lambda name: abs(margins[name]))] if better else None


def _measured(use: GateUse, trials: Trials) -> GateUse:
    try:
        trials.scores(use.against, use.seeds, held_out=True)
    except NodeError as error:
        raise LongtrailError(f"study.held_out: {use.against} has no score there, since {error}") from error
    try:
        return use.model_copy(update={"result": trials.compared(use.node, use.against, use.seeds, True)})
    except (NodeError, PrunedError) as error:
        # The reason may quote held-out data, so it stays out of the tree.
        say(f"gate: {use.node} has no score, since {error or 'it was pruned'}")
        return use


def _decide(tree: Tree, use: GateUse) -> None:
    """Executors and the coordinator read insights, so these hold no held-out figure."""
    node, result, tree.gate_uses[-1] = tree[use.node], use.result, use
    use.passed = bool(result and result.is_clear and tree.improves(result.gain) and node.status != "pruned")
    if use.passed:
        tree.best, node.status, node.outcome = node.id, "merged", "better"
        node.insight += f"\nIt beat {use.against} on held-out data too, and was merged."
    elif result:
        node.outcome = "refused"
        node.insight += f"\nThe gate refused it: on held-out data it did not clearly beat {use.against}."
    else:
        node.outcome = "crashed"
        node.insight += "\nIt gave no score on held-out data."
