"""A study's loop: dispatch what is due, try the gate, and ask the coordinator for more."""

from collections.abc import Collection

from longtrail.study.coordinator import Coordinator
from longtrail.study.gate import run_gate
from longtrail.study.study import Study
from longtrail.study.trials import Trials


def run_study(study: Study, only: Collection[str] = (), retry: bool = False) -> None:
    """With `only`, just those nodes and what they build on, and no coordinator."""
    trials, settings = Trials(study), study.settings.coordinator
    coordinator = Coordinator(study, settings) if settings and not only else None
    with study.store.edit() as tree:
        asked = {node.id for name in only for node in (tree[name], *tree.ancestors(tree[name]))}
        for node in tree.nodes.values():
            if retry and node.outcome == "crashed" and (node.id in asked or not only):
                node.outcome, node.status = None, "running" if node.status == "done" else node.status
    study.artifact.crown(tree[tree.best])
    while True:
        ready = study.store.read().ready()
        due = [node.id for node in ready if (node.id in asked if only else not node.awaits_selection)]
        if not due:
            run_gate(study, trials)
            if not (due := coordinator.next_nodes() if coordinator else []):
                return
        trials.run(due)
