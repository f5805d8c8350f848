import re
import shutil
import sys
import threading
from contextlib import suppress
from unittest.mock import Mock

import psutil
import pytest
import wandb
import wandb_workspaces.workspaces as ws

from longtrail.core import wandb_run
from longtrail.core.config import WandbConfig
from longtrail.core.errors import LongtrailError
from longtrail.core.metrics import metrics_log
from longtrail.core.recipes import load_config
from longtrail.evaluate.dashboard import create_dashboard
from tests.support import curve, running
from tests.wandb_logs import wandb_curve, wandb_logs


def train(out, steps, *settings):
    with metrics_log(load_config(["smoke", f"out={out}", *settings]), "sft", steps[0] - 1) as log:
        for step in steps:
            log(step, {"loss": 1 / step})


def test_a_copied_folder_gets_a_run_of_its_own_with_the_whole_curve(tmp_path):
    train(tmp_path / "a", [1, 2, 3])
    shutil.copytree(tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("*run*", "*.log"))
    train(tmp_path / "b", [3, 4])
    (original,), (copy,) = wandb_logs(tmp_path / "a"), wandb_logs(tmp_path / "b")
    assert copy.run.run_id != original.run.run_id
    assert wandb_curve([copy], "loss") == [(step, 1 / step) for step in (1, 2, 3, 4)]


def test_if_wandb_cannot_be_reached_the_stage_is_logged_offline(tmp_path, monkeypatch):
    def init(mode, **options):
        if mode == "online":
            raise wandb.errors.CommError("timed out")
        return real(mode=mode, **options)

    real = wandb.init
    monkeypatch.setattr(wandb, "init", init)
    train(tmp_path, [1, 2], "wandb.mode=online")
    assert wandb_curve(wandb_logs(tmp_path), "loss") == [(1, 1), (2, 0.5)]


def test_training_goes_on_while_wandb_hangs(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(wandb, "init", lambda **_: released.wait() and Mock())
    monkeypatch.setattr(wandb_run, "_WAIT_SECONDS", 0.1)
    monkeypatch.setattr(wandb_run, "atexit", Mock())
    try:
        train(tmp_path, [1, 2])
    finally:
        released.set()
    assert curve(tmp_path, "sft", "step") == [1, 2]


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_run_ends_well_though_wandbs_process_dies_or_freezes(tmp_path, fault):
    program = f"""
import pathlib, psutil, time
from longtrail.core import metrics, recipes, wandb_run
wandb_run._WAIT_SECONDS_WHEN_STOPPED = 1
with metrics.metrics_log(recipes.load_config(["smoke", "out={tmp_path}"]), "sft") as log:
    while not any(pathlib.Path("{tmp_path}").glob("wandb/*/*.wandb")):
        time.sleep(0.01)
    wanted = {{"name": "wandb-core", "ppid": psutil.Process().pid}}
    core = next(process for process in psutil.process_iter(list(wanted)) if process.info == wanted)
    print("core", core.pid)
    core.{fault}()
    wandb_run._WAIT_SECONDS = 1
    for step in range(1, 1001):
        log(step, {{"loss": 1.0}})
"""
    with running(sys.executable, "-c", program) as run:
        try:
            assert run.wait(40) == 0, run.output()
            assert fault == "suspend" or "Traceback" not in run.output()
        finally:
            with suppress(psutil.NoSuchProcess):
                psutil.Process(int(re.search(r"core (\d+)", run.output())[1])).kill()
    assert len(curve(tmp_path, "sft", "step")) == 1000


def test_the_dashboard_is_a_valid_workspace_on_the_logged_axis(monkeypatch):
    def save(workspace):
        saved.append(workspace._to_model().model_dump_json(by_alias=True))
        return Mock(url="the url")

    saved = []
    monkeypatch.setattr(ws.Workspace, "save", save)
    assert create_dashboard(WandbConfig(entity="team")) == "the url"
    assert all(f'"{part}"' in saved[0] for part in ("team", "longtrail", "reward", "mfu", "grpo/accuracy"))
    assert set(re.findall(r'"xAxis":"(\w+)","metrics"', saved[0])) == {"step"}
    monkeypatch.setattr(ws.Workspace, "save", Mock(side_effect=ValueError("no such project")))
    with pytest.raises(LongtrailError, match="wandb login"):
        create_dashboard(WandbConfig(entity="team"))
