"""The coordinator, with a stand-in for its LLM."""

import json
import re

import pytest

from longtrail.core.errors import LongtrailError
from longtrail.core.recipes import load_config
from longtrail.study.coordinator import Coordinator
from longtrail.study.settings import load_study
from longtrail.study.study import Study


@pytest.fixture
def scripted(endpoint):
    """Gives the LLM's settings, and the list that the trees it is shown go to."""

    def start(*replies):
        seen = []

        def reply(body):
            seen.append(json.loads(body["messages"][-1]["content"]))
            return replies[min(len(seen), len(replies)) - 1]

        return {"url": endpoint("study.coordinator.llm", reply).url, "model": "m"}, seen

    return start


def idea(hypothesis, parent="baseline", **more):
    return {"parent": parent, "hypothesis": hypothesis} | more


def test_it_runs_the_cycle_by_value_and_cost_within_its_budget(bench, scripted):
    first = [idea("reword", value=1, cost=50), idea("memorise", value=0.9), idea("odd", value=0.5)]
    second = {
        "notes": {"baseline": "Rules carry over."},
        "prune": {"h1": "Cosmetic", "h3": "It is the best"},
        "hypotheses": [idea("Memorise.", "h3"), idea("divide", "h3", value=0.9), idea("crash", value=0.1)],
    }
    llm, seen = scripted(f"```json\n{json.dumps({'hypotheses': first})}\n```", second)
    tree = bench.run(coordinator={"llm": llm, "max_nodes": 3})
    statuses = {node.hypothesis: node.status for node in tree.nodes.values() if node.parent}
    assert statuses == {
        "reword": "pruned",
        "memorise": "done",
        "odd": "merged",
        "divide": "merged",
        "crash": "pending",
    }
    assert tree[tree.best].hypothesis == "divide" and len(tree.feedback) == 2
    assert bench.given_to("h4")["task"]["ancestors"][-1]["notes"] == ["Rules carry over."]

    shown = json.dumps(seen[1])
    assert "refused" in shown and "I tried to memorise" in shown and "secret" not in shown
    # In development the same node gained 0.49.
    assert tree.gate_uses[1].result.gain == 0.5
    assert not re.search(r"0\.5\b", shown + json.dumps(bench.given_to("h4")["task"]))
    assert bench.run(coordinator={"llm": llm, "max_nodes": 3}) == tree and len(seen) == 2


@pytest.mark.parametrize(
    "reply",
    [
        "I would rather not.",
        {"hypotheses": [idea("odd", command="rm -rf .")]},
        {"hypotheses": [idea("odd", "h9")]},
    ],
)
def test_a_reply_that_cannot_be_used_is_explained_and_asked_for_only_thrice(bench, scripted, reply):
    llm, seen = scripted(reply)
    assert list(bench.run(coordinator={"llm": llm}).nodes) == ["baseline"]
    assert [len(view["refused_last_time"]) for view in seen] == [0, 1, 1]


def test_it_stops_when_it_says_so_or_its_hours_are_spent(bench, scripted):
    llm, seen = scripted({"stop": True, "hypotheses": [idea("odd")]})
    assert len(bench.run(coordinator={"llm": llm, "max_hours": 1e-9}).nodes) == 1 and not seen
    assert len(bench.run(coordinator={"llm": llm}).nodes) == len(seen) == 1


def recipe_study(out, llm, keys):
    coordinator = json.dumps({"llm": llm, "keys": keys, "width": 5})
    (study := Study(load_study(["smoke-ablation", f"out={out}", f"study.coordinator={coordinator}"]))).open()
    return study


def test_its_settings_are_data_within_the_allowed_keys(tmp_path, scripted):
    prompt = r"Say ${oc.env:LLM_KEY} and \${x}"
    proposed = [
        {"reward.function": "os:system"},
        {"grpo": {"clip": 0.3}},
        {"grpo.clip": 0.9},
        {"search.engine": "os:system"},
        {"grpo.clip": 0.3, "agent.system_prompt": prompt},
    ]
    llm, seen = scripted({"hypotheses": [idea("Try it", settings=settings) for settings in proposed]})
    keys = {"grpo.clip": {"min": 0.1, "max": 0.4}, "search.engine": ["local"], "agent.system_prompt": "text"}
    study = recipe_study(tmp_path, llm, keys)
    assert "h1" in Coordinator(study, study.settings.coordinator).next_nodes()
    tree = study.store.read()
    assert (
        len(tree.feedback) == 4
        and tree["h1"].settings == proposed[-1]
        and seen[0]["baseline"]["grpo.clip"] == 0.2
    )
    study.artifact.crown(tree["h1"])
    assert load_config([str(tmp_path / "best.yaml")]).agent.system_prompt == prompt


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"reward.function": "text"}, "only agent.system_prompt"), ({"grpo.clp": [1]}, "not a setting")],
)
def test_allowed_keys_are_checked(tmp_path, keys, message):
    with pytest.raises(LongtrailError, match=message):
        study = recipe_study(tmp_path, {"url": "http://127.0.0.1:1", "model": "m"}, keys)
        Coordinator(study, study.settings.coordinator)
