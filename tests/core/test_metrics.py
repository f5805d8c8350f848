import pytest

from longtrail.core.errors import LongtrailError
from longtrail.core.metrics import metrics_log
from longtrail.core.recipes import load_config
from longtrail.core.storage import atomic, read_json
from tests.support import rows


def test_resuming_drops_repeated_steps_and_a_torn_line(tmp_path):
    config = load_config(["smoke", f"out={tmp_path}", "wandb.mode=disabled"])
    for stage in ("sft", "grpo"):
        with metrics_log(config, stage) as log:
            for step in (1, 2, 3):
                log(step, {"loss": 1.0})
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "gr')
    with metrics_log(config, "grpo", resume_step=1) as log:
        log(2, {"loss": 0.5})
    kept = [(row["stage"], row["step"], row["loss"]) for row in rows(tmp_path / "metrics.jsonl")]
    assert kept == [("sft", 1, 1), ("sft", 2, 1), ("sft", 3, 1), ("grpo", 1, 1), ("grpo", 2, 0.5)]


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomic(tmp_path / "file") as partial:
        partial.write_text("ne")
        raise OSError("full")
    assert (tmp_path / "file").read_text() == "old"


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "stage.json").write_text('{"format_version": 2}')
    with pytest.raises(LongtrailError, match="format 2"):
        read_json(tmp_path / "stage.json")
