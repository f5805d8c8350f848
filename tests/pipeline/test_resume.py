"""Runs that are killed, stopped or made longer."""

import json
import random
import shutil
import signal
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from longtrail.core.errors import LongtrailError
from longtrail.rollout.scheduler import RolloutFeed
from tests.support import LONGTRAIL, assert_ended, curve, run_smoke, running, trained_questions, wait_for

PARITY = "reward.function=tests.support:parity"
SFT = ("precision=fp32", "sft.max_steps=30", "sft.learning_rate=1e-3", "checkpoint.every=3")
GRPO = ("precision=fp32", "grpo.max_steps=6", "grpo.batch_size=3", "checkpoint.every=2", PARITY)
GRPO += ("grpo.group_size=4", "agent.max_turns=2")


@pytest.fixture(scope="module")
def sft_curve(tmp_path_factory):
    run_smoke(out := tmp_path_factory.mktemp("unbroken"), *SFT, stages=["sft"])
    return pytest.approx(curve(out, "sft", "loss", "grad_norm"), rel=1e-3)


def training(stage, out, *settings):
    return running(*LONGTRAIL, stage, "smoke", f"out={out}", "wandb.mode=disabled", *settings)


def kill(run, checkpoints, moment):
    """`kill -9` once a checkpoint exists, and wait for everything that the run started to follow."""
    wait_for(lambda: any(checkpoints.glob("step-*")), run)
    family = run.children(recursive=True)
    if moment == "at random":
        time.sleep(random.Random(0).uniform(0, 0.3))
    while moment == "in a save":
        wait_for(lambda: any(checkpoints.glob(".*.partial")), run)
        run.suspend()
        if any(checkpoints.glob(".*.partial")):
            break
        run.resume()
    run.kill()
    assert run.wait() == -signal.SIGKILL
    assert_ended(family)


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("moment", "strategy"),
    [pytest.param("at random", "zero3", marks=pytest.mark.thorough), ("in a save", "fsdp2")],
)
def test_sft_killed_on_two_ranks_resumes_on_one(tmp_path, sft_curve, moment, strategy):
    with training("sft", tmp_path, *SFT, "parallel.sft_ranks=2", f"parallel.strategy={strategy}") as run:
        kill(run, tmp_path / "sft/checkpoints", moment)
    timings = curve(tmp_path, "sft", "seconds/learn")
    assert len(timings) < 30
    run_smoke(tmp_path, *SFT, stages=["sft"])
    assert curve(tmp_path, "sft", "loss", "grad_norm") == sft_curve
    assert curve(tmp_path, "sft", "seconds/learn")[:3] == timings[:3], "saved steps are not trained again"
    assert sorted(path.name for path in tmp_path.glob("sft/checkpoints/*")) == ["step-000027", "step-000030"]


@pytest.mark.parametrize(("staleness", "moment"), [(0, "in a save"), (2, "at random")])
def test_killed_grpo_trains_each_question_of_an_unbroken_run_once(cold_start, tmp_path, staleness, moment):
    settings = (*GRPO, f"grpo.max_staleness={staleness}")
    unbroken = shutil.copytree(cold_start, tmp_path / "unbroken")
    run_smoke(unbroken, *settings, stages=["grpo"])
    with training("grpo", cold_start, *settings) as run:
        kill(run, cold_start / "grpo/checkpoints", moment)
    assert not (cold_start / "grpo/model").exists()
    run_smoke(cold_start, *settings, stages=["grpo"])

    assert trained_questions(cold_start) == trained_questions(unbroken)
    record = json.loads((cold_start / "grpo/checkpoints/step-000006/checkpoint.json").read_text())
    assert record["trained"] == [question for step in trained_questions(unbroken) for question in step[::4]]
    ours, expected = (curve(out, "grpo", "loss", "grad_norm", "reward") for out in (cold_start, unbroken))
    assert len(ours) == 18 and any(ours[-5::3])
    assert staleness or ours == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.thorough
@pytest.mark.ranks
def test_a_rank_that_dies_ends_the_run_and_is_named(tmp_path):
    with training("sft", tmp_path, *SFT, "sft.max_steps=9999", "parallel.sft_ranks=2") as run:
        wait_for(lambda: any(tmp_path.glob("sft/checkpoints/step-*")), run)
        family = run.children(recursive=True)
        next(child for child in run.children() if child.environ().get("RANK") == "1").kill()
        assert run.wait(60) == 1 and "learner rank 1 ended with status -9" in run.output()
        assert_ended(family)


def test_a_failure_of_the_rollouts_saves_the_last_step(cold_start, monkeypatch):
    take = RolloutFeed.take

    def failing(self, step):
        if step == 3:
            raise LongtrailError("the judge is down")
        return take(self, step)

    monkeypatch.setattr(RolloutFeed, "take", failing)
    with pytest.raises(LongtrailError, match="judge is down"):
        run_smoke(cold_start, stages=["grpo"])
    assert [path.name for path in cold_start.glob("grpo/checkpoints/*")] == ["step-000002"]


def test_more_steps_go_on_from_a_finished_stage_and_other_changes_are_refused(tmp_path, sft_curve):
    run_smoke(tmp_path, *SFT, "sft.max_steps=10", stages=["sft"])
    timings, model = curve(tmp_path, "sft", "seconds/learn"), tmp_path / "sft/model/model.safetensors"
    weights = model.read_bytes()
    with pytest.raises(LongtrailError, match=r"sft\.max_steps: .* already past that, at step 10"):
        run_smoke(tmp_path, *SFT, "sft.max_steps=9", stages=["sft"])
    with pytest.raises(LongtrailError, match=r"sft\.batch_size: 6, now 7"):
        run_smoke(tmp_path, *SFT, "sft.batch_size=7", stages=["sft"])
    run_smoke(tmp_path, *SFT, "checkpoint.keep=1", stages=["sft", "filter"])
    assert curve(tmp_path, "sft", "loss", "grad_norm") == sft_curve and model.read_bytes() != weights
    assert curve(tmp_path, "sft", "seconds/learn")[:10] == timings
    assert len(list(tmp_path.glob("sft/checkpoints/*"))) == 1
    with pytest.raises(LongtrailError, match=r"sft\.max_steps: .*filter was made from the model as it is"):
        run_smoke(tmp_path, *SFT, "sft.max_steps=40")


def test_a_checkpoint_in_the_first_versions_layout_resumes(tmp_path, sft_curve):
    run_smoke(tmp_path, *SFT, "sft.max_steps=3", stages=["sft"])
    (shard,) = tmp_path.glob("sft/checkpoints/*/*.safetensors")
    state = load_file(shard)
    steps = {key.replace("master/", "step/"): torch.tensor(3.0) for key in state if key.startswith("master/")}
    save_file(state | steps, shard.with_name("state.safetensors"))
    shard.unlink()
    shard.with_name("checkpoint.json").write_text('{"format_version": 1, "step": 3}')
    run_smoke(tmp_path, *SFT, stages=["sft"])
    assert curve(tmp_path, "sft", "loss", "grad_norm") == sft_curve


@pytest.mark.parametrize("pattern", ["*.safetensors", "*.json"])
def test_a_torn_checkpoint_gives_way_to_the_one_before_and_never_to_a_fresh_start(
    tmp_path, sft_curve, pattern
):
    run_smoke(tmp_path, *SFT, "sft.max_steps=6", stages=["sft"])
    path = next(tmp_path.glob(f"sft/checkpoints/step-000006/{pattern}"))
    path.write_bytes(path.read_bytes()[:50])
    run_smoke(tmp_path, *SFT, "sft.max_steps=9", stages=["sft"])
    assert curve(tmp_path, "sft", "loss", "grad_norm") == pytest.approx(sft_curve.expected[:18], rel=1e-3)
    assert len(list(tmp_path.glob("sft/checkpoints/damaged-step-000006-*"))) == 1
    for path in tmp_path.glob(f"sft/checkpoints/step-*/{pattern}"):
        path.unlink()
    with pytest.raises(LongtrailError, match=r"step-000009: damaged: it lacks .* no earlier checkpoint"):
        run_smoke(tmp_path, *SFT, stages=["sft"])


def test_a_run_with_no_advantage_stops_and_can_be_finished_as_it_is(cold_start):
    settings = ("agent.turn_tokens=1", "grpo.group_size=2", "grpo.batch_size=25")
    with pytest.raises(LongtrailError, match=r"(?s)zero advantage.*turn token limit.*grpo\.max_steps=4$"):
        run_smoke(cold_start, *settings, "grpo.max_steps=999", stages=["grpo"])
    run_smoke(cold_start, *settings, "grpo.max_steps=4", stages=["grpo"])
    assert (cold_start / "grpo/model").exists() and curve(cold_start, "grpo", "step") == [1, 2, 3, 4]
