"""Runs that start their own vLLM servers."""

import json
import os
import signal

import pytest

from longtrail.core.errors import LongtrailError
from tests.support import (
    LONGTRAIL,
    assert_ended,
    curve,
    rows,
    run_smoke,
    running,
    server_group,
    trained_questions,
    wait_for,
)

pytestmark = pytest.mark.vllm
VLLM = ("policy.backend=vllm", "policy.cache_gb=0.25", "precision=fp32")


@pytest.mark.thorough
def test_one_server_serves_every_stage_on_policy_and_is_stopped(cold_start):
    run_smoke(cold_start, *VLLM, "grpo.max_staleness=0", stages=["filter", "grpo", "eval"])
    trained = [row for row in rows(cold_start / "metrics.jsonl", stage="grpo") if row["tokens"]]
    assert len(trained) > 1 and all(row["sampler_mismatch"] < 1e-4 for row in trained)
    assert json.loads((cold_start / "summary.json").read_text())["eval"].keys() == {"base", "sft", "grpo"}
    (log,) = (cold_start / "vllm").glob("*.log")
    assert "Application shutdown complete" in log.read_text()


@pytest.mark.thorough
@pytest.mark.ranks
def test_a_sharded_learner_loses_no_question_with_a_replica_and_saves_on_sigterm(cold_start):
    # With no retries, an episode that the kill touched would be lost unless its request moved.
    settings = ("policy.replicas=2", "parallel.grpo_ranks=2", "agent.retries=0", "grpo.max_steps=999")
    with running(*LONGTRAIL, "grpo", "smoke", f"out={cold_start}", *VLLM, *settings) as run:
        wait_for((cold_start / "grpo/trajectories/step-000001.jsonl").exists, run)
        family = run.children(recursive=True)
        os.killpg(server_group(cold_start / "vllm/grpo-1.log"), signal.SIGKILL)
        wait_for((cold_start / "grpo/trajectories/step-000005.jsonl").exists, run)
        run.terminate()
        assert run.wait(60) == 143 and "Traceback" not in run.output()
        assert "Its episodes move to the 1 left" in run.output()
        assert_ended(family)
    replicas = curve(cold_start, "grpo", "replicas")
    assert (replicas[0], replicas[-1]) == (2, 1) and max(curve(cold_start, "grpo", "replica_gap")) < 1e-4
    assert not any(curve(cold_start, "grpo", "lost")) and any(curve(cold_start, "grpo", "grad_norm"))
    epoch = [question for step in trained_questions(cold_start)[:4] for question in step]
    assert sorted(epoch) == sorted(8 * [row["id"] for row in rows(cold_start / "grpo/questions.jsonl")])
    assert [path.name for path in cold_start.glob("grpo/checkpoints/*")] == [f"step-{len(replicas):06d}"]


def test_a_server_that_dies_at_the_start_is_reported_with_its_log(cold_start):
    with pytest.raises(LongtrailError, match=r"(?s)vLLM exited.*no-such-flag"):
        run_smoke(cold_start, "policy.backend=vllm", "policy.vllm_args=[--no-such-flag]")
