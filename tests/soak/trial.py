"""Strike a run with one fault, and check what must hold afterwards."""

import json
import re
import time

from longtrail.core.matching import matches
from longtrail.core.recipes import load_config
from longtrail.data.questions import read_questions
from longtrail.data.reading import read_records
from longtrail.data.trajectories import to_trajectory
from longtrail.train.schedule import plan_batches
from tests.soak.outside import verdict
from tests.soak.rig import SAVE_EVERY
from tests.support import assert_ended, curve, trained_questions

LIMIT_SECONDS = 60
# Batches are made ahead, so a fault can take some steps to show.
_STEPS_TO_RECOVER = 5


def strike(rig, fault):
    """Returns the seconds until the run had ended, or was sound again."""
    saved = rig.saved
    if not fault.at_rest:
        if not rig.is_running:
            _resume(rig, saved[-1:])
        rig.until(lambda: len(rig.saved) > 1, 300)
    started, before = time.monotonic(), 0 if fault.at_rest else len(rig.run.output())
    with fault.strike(rig):
        if fault.at_rest:
            _resume(rig, saved[-2:-1] if "checkpoint" in fault.name else saved[-1:], fault.cause)
        if fault.cause:
            rig.until(lambda: False, 3 * LIMIT_SECONDS)
            seconds, said = time.monotonic() - started, rig.run.output()[before:]
            assert re.search(fault.cause, f"{said}status {rig.run.returncode}", re.DOTALL), said
            assert "Traceback" not in said, said
            assert_ended(rig.family)
            assert rig.step - rig.saved[-1] <= SAVE_EVERY
        else:
            step = rig.step
            rig.until(lambda: rig.step >= step + _STEPS_TO_RECOVER, 3 * LIMIT_SECONDS)
            seconds = time.monotonic() - started
            assert rig.is_running and "Traceback" not in rig.run.output()[before:], rig.run.output()[before:]
    return seconds


def _resume(rig, expected, refusal=None):
    rig.start()
    if not refusal:
        assert rig.is_running, rig.run.output()
        assert list(map(int, re.findall(r"Resuming from .*step-(\d+)", rig.run.output()))) == expected


def audit(rig):
    """Of a stopped run. Returns how many episodes were scored, and how many were left out."""
    last = rig.saved[-1]
    assert curve(rig.out, "grpo", "step")[:last] == list(range(1, last + 1))
    config, questions = (
        load_config([str(rig.out / "config.yaml")]),
        read_questions(rig.out / "grpo/questions.jsonl"),
    )
    planned = [[q.id for q in batch] for batch in plan_batches(questions, config.grpo, config.seed).values()][
        :last
    ]
    assert [ids[:: config.grpo.group_size] for ids in trained_questions(rig.out)[:last]] == planned
    record = json.loads((rig.checkpoints / f"step-{last:06d}/checkpoint.json").read_text())
    assert record["trained"] == [name for batch in planned for name in batch]
    episodes = list(read_records(rig.out / "grpo/trajectories", to_trajectory))
    for episode in episodes:
        if episode.lost:
            assert not any(step.advantage for step in episode.steps)
        else:
            _assert_untouched_by_outages(rig, episode)
    lost = sum(episode.lost for episode in episodes)
    return len(episodes) - lost, lost


def _assert_untouched_by_outages(rig, episode):
    answer = episode.answer
    assert episode.reward == bool(answer and (matches(answer, episode.question.answers) or verdict(answer)))
    for step in episode.steps:
        for call, result in zip(step.message.calls, step.results, strict=False):
            if (
                call.name == "search"
                and isinstance(query := call.arguments.get("query"), str)
                and query.strip()
            ):
                pages = rig.portal.call(rig.index.search, query, 1)
                assert (f"({pages[0].url})" if pages else "No results.") in result.text, result.text
