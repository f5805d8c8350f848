"""Studies of a real git repository."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from longtrail.core.errors import LongtrailError
from longtrail.study.git import git
from longtrail.study.tree import Store
from tests.support import LONGTRAIL, assert_ended, longtrail, running, wait_for

ARMS = {"gain": "divide by small numbers", "broken": "crash", "overfit": "memorise the answers"}


def files_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "runs" not in path.parts)
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize("sign", [signal.SIGKILL, signal.SIGTERM])
def test_a_gain_merges_an_overfit_is_refused_and_a_kill_loses_and_repeats_nothing(bench, sign):
    (bench.repository / "model.py").write_text("# unsaved work\n")
    before, hold, held = (
        files_of(bench.repository),
        *(Path(f"{bench.calls}.{x}") for x in ("hold-overfit", "held")),
    )
    hold.touch()
    with running(*LONGTRAIL, "study", "run", bench.write(arms=ARMS, parallel=1)) as process:
        wait_for(held.exists, process)
        children = process.children(recursive=True)
        process.send_signal(sign)
        process.wait(20)
        assert_ended(children)
    assert Store(bench.out).read()["overfit"].status == "running"
    hold.unlink()
    printed = longtrail("study", "run", bench.out).stdout

    tree = Store(bench.out).read()
    assert [(tree[name].status, tree[name].outcome) for name in ARMS] == [
        ("merged", "better"),
        ("done", "crashed"),
        ("done", "refused"),
    ]
    assert tree["overfit"].score == 1 > tree["gain"].score and tree.best == "gain"
    assert (
        "I tried to memorise" in tree["overfit"].insight and "refused" in tree["baseline"].lessons["overfit"]
    )
    assert "ZeroDivisionError" in tree["broken"].insight
    assert [(use.node, use.passed) for use in tree.gate_uses] == [("overfit", False), ("gain", True)]
    assert "range(2, 8)" in git(bench.out / "repository.git", "show", "best:model.py")
    calls = [call for call in bench.calls.read_text().splitlines() if "broken-seed" not in call]
    assert len(calls) == len(set(calls)) == 3 + 3 + 3
    assert files_of(bench.repository) == before and bench.git("status", "--short") == " M model.py\n"
    for shown in (printed, (bench.out / "report.html").read_text()):
        assert "refused by the gate" in shown and "used 2 times" in shown


def test_an_executor_gets_insights_and_the_best_but_nothing_held_out(bench):
    bench.run(arms={"odd": "odd numbers only", "overfit": "memorise"})
    hypothesis = 'divide $(touch injected) "; <script>alert(1)</script> ${oc.env:HOME}'
    longtrail("study", "note", bench.out, "odd", "Nine is odd.")
    assert longtrail("study", "add", bench.out, "-m", hypothesis).stdout == "h1\n"
    tree, given = bench.run(), bench.given_to("h1")
    assert (tree["h1"].parent, tree.best) == ("odd", "h1") and not list(bench.folder.rglob("injected"))
    odd, baseline = given["task"]["ancestors"]
    assert given["task"]["hypothesis"] == given["variables"]["LONGTRAIL_HYPOTHESIS"] == hypothesis
    assert given["task"]["best"]["reference"] == tree["odd"].reference and odd["notes"] == ["Nine is odd."]
    assert "I tried to memorise" in baseline["lessons"]["overfit"]
    assert "secret" not in json.dumps(given["task"]) + given["variables"]["LONGTRAIL_DATA"]
    assert not any("secret.json" in value for value in given["variables"].values())
    longtrail("report", bench.out)
    assert "&lt;script" in (page := (bench.out / "report.html").read_text()) and "<script" not in page


def test_each_way_to_fail_is_kept_apart(bench):
    arms = {name: name for name in ("cheat", "hide", "idle", "reword", "odd")}
    bench.run(arms=arms)
    tree = bench.run(arms={"again": "odd in other words"})
    assert {name: (node.outcome, node.score is None) for name, node in tree.nodes.items() if node.parent} == {
        "cheat": ("tampered", True),
        "hide": ("tampered", True),
        "idle": ("unexercised", True),
        "reword": ("unexercised", False),
        "odd": ("better", False),
        "again": ("repeated", True),
    }


def test_an_executor_that_edits_the_data_stops_the_study_until_it_is_restored(bench):
    data = (bench.folder / "dev.json").read_text()
    assert bench.run(arms={"relabel": "relabel"})["relabel"].outcome == "tampered"
    with pytest.raises(LongtrailError, match="the evaluation's files"):
        bench.run(arms={"odd": "odd"})
    (bench.folder / "dev.json").write_text(data)
    assert bench.run(arms={"odd": "odd"}).best == "odd"


def test_an_idea_that_was_tried_or_pruned_is_not_run_again(bench):
    study = bench.open(arms={"odd": "Odd numbers only.", "gain": "divide"})
    with study.store.edit() as tree:
        study.add(tree, "memorise", "odd", "child")
        tree.prune("odd", "Too crude")
        for hypothesis, parent, reason in [
            ("odd  numbers only", "gain", "repeats odd, which was pruned"),
            ("Divide!", "baseline", "repeats gain"),
            ("reword", "child", "child, was pruned"),
        ]:
            with pytest.raises(LongtrailError, match=reason):
                study.add(tree, hypothesis, parent)
    tree = bench.run()
    assert [line for line in bench.calls.read_text().splitlines() if "executor" in line] == ["executor gain"]
    with pytest.raises(LongtrailError, match="the best so far"):
        tree.prune("gain", "")
    with pytest.raises(LongtrailError, match="tried as another idea"):
        bench.open(arms={"gain": "memorise"})


def test_the_gate_stops_at_its_budget(bench):
    tree = bench.run(arms={"gain": "divide", "overfit": "memorise"}, max_gate_uses=1)
    assert (tree.best, len(tree.gate_uses), tree["gain"].outcome) == ("baseline", 1, "better")
    assert not list(bench.out.glob("gate/gain*"))


def test_a_crash_on_held_out_data_leaves_none_of_it_in_the_tree(bench):
    strict = "grep -q 7001 $LONGTRAIL_DATA && grep -q % model.py && cat $LONGTRAIL_DATA >&2 && exit 1; "
    tree = bench.run(arms={"odd": "odd"}, evaluate=f"{strict} python evaluate.py", protected="evaluate.py")
    assert (tree["odd"].outcome, tree.best) == ("crashed", "baseline")
    assert "7200" in (bench.out / "gate/odd-seed0/log.txt").read_text() and "7200" not in tree["odd"].insight


def test_a_job_past_its_time_is_a_crash_that_runs_again_only_when_asked(bench):
    (hold := Path(f"{bench.calls}.hold-odd")).touch()
    bench.run()
    assert "job_hours" in bench.run(arms={"odd": "odd"}, job_hours=1e-4)["odd"].insight
    hold.unlink()
    assert bench.run()["odd"].outcome == "crashed"
    assert bench.run(retry=True)["odd"].status == "merged"


def test_more_seeds_run_only_what_is_missing_and_a_lower_score_can_be_the_goal(bench):
    settings = {"arms": {"odd": "odd"}, "minimize": True, "protected": "evaluate.py", "parallel": 2}
    settings["evaluate"] = "python evaluate.py | tail -1 | grep -o false | wc -l"
    tree = bench.run(**settings)
    assert (tree["odd"].outcome, tree["odd"].comparison.interval, tree.best) == ("noise", None, "baseline")
    assert bench.run(**settings, seeds=[0, 1]).best == "odd"
    calls = bench.calls.read_text().splitlines()
    assert len(calls) == len(set(calls)) == 1 + 2 * 2 * 2
    with pytest.raises(LongtrailError, match="may only grow"):
        bench.run(**settings, seeds=[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evaluate": "make score"}, "study.protected: list"),
        ({"protected": ["evalute.py"]}, "evalute.py matches no file"),
        ({"held_out": "nowhere.json"}, "does not exist"),
        ({"revision": "--all"}, "git rev-parse"),
        ({"arms": {"../up": "odd"}}, "a name has"),
        ({"arms": {"odd": {"seed": 1}}}, "text, with no settings"),
        ({"evalute": "true"}, "The nearest is study.evaluate"),
        ({"evaluate": "cat evaluate.py"}, "baseline has no score, since the last line"),
        ({"evaluate": "echo NaN", "protected": []}, "not a finite number"),
    ],
)
def test_a_mistake_is_named_and_can_be_mended_in_the_same_folder(bench, settings, message):
    with pytest.raises(LongtrailError, match=message):
        bench.run(**settings)
    assert bench.run()["baseline"].score == 46 / 200


def test_held_out_data_that_an_executor_could_read_is_refused(bench):
    shutil.copy(bench.folder / "secret.json", bench.repository / "old.json")
    bench.git("add", ".")
    bench.git("commit", "-m", "Add")
    bench.git("rm", "old.json")
    bench.git("commit", "-m", "Remove")
    for settings in ({}, {"revision": "HEAD~2", "held_out": str(bench.folder / "dev.json")}):
        with pytest.raises(LongtrailError, match="executors could read it"):
            bench.open(**settings)
