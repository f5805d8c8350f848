"""A stage's wandb run. It has a thread of its own, so that whatever wandb does, training goes on."""

import atexit
import os
import signal
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

from longtrail.core import stopping
from longtrail.core.config import Config
from longtrail.core.records import Json
from longtrail.core.storage import read_json, write_json
from longtrail.core.terminal import say

STEP = "step"
"""The curves' axis. wandb's own holds a row back until the next, and drops steps that a resume repeats."""
_USERS_DATA_DIR = os.environ.get("WANDB_DATA_DIR")
_WAIT_SECONDS = 60
# Launchers kill a run some 30 s after SIGTERM.
_WAIT_SECONDS_WHEN_STOPPED = 5


class WandbRun:
    def __init__(self, config: Config, stage: str, earlier: list[Json]) -> None:
        """`earlier` are the rows that a resumed stage already has."""
        if config.wandb.mode == "offline":
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        os.environ.setdefault("WANDB_DISABLE_WEAVE", "true")
        # Tables wait there until they are synced. By default that is in the user's home.
        os.environ["WANDB_DATA_DIR"] = _USERS_DATA_DIR or str(config.out / "wandb")
        import wandb

        self._wandb, self._config, self._stage = wandb, config, stage
        self._work: SimpleQueue[Callable[[Any], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        path, folder = config.out / "wandb" / f"{stage}.json", str(config.out)
        # A copy of a run's folder must not write into the original's curves.
        if not (earlier and path.exists() and read_json(path)["out"] == folder):
            write_json(path, {"id": uuid.uuid4().hex[:16], "out": folder})
            for row in earlier:
                self.log(row)
        self._id = read_json(path)["id"]

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._work.put(lambda run: run.finish(int(error is not None)))
        self._work.put(None)
        is_stopped = isinstance(error, stopping.Stopped | KeyboardInterrupt)
        self._thread.join(_WAIT_SECONDS_WHEN_STOPPED if is_stopped else _WAIT_SECONDS)
        if self._thread.is_alive():
            say(f"wandb has not finished. To send the rest later: wandb sync {self._config.out}/wandb/*run-*")
            atexit.register(_interrupt_soon)

    def log(self, row: Json) -> None:
        self._work.put(lambda run: run.log(row))

    def table(self, step: int, name: str, rows: list[Json]) -> None:
        columns, cells = list(rows[0]), [list(row.values()) for row in rows]
        self._work.put(lambda run: run.log({STEP: step, name: self._wandb.Table(columns, cells)}))

    def _serve(self) -> None:
        run = self._start(self._config.wandb.mode)
        failed = False
        while work := self._work.get():
            try:
                if run:
                    work(run)
            except Exception as error:
                if not failed:
                    say(f"wandb failed, and may lack some metrics. They all go to metrics.jsonl: {error!r}")
                failed = True
        # If its process has died, its exit hook would bury the run's last words under a traceback.
        with suppress(Exception, SystemExit):
            self._wandb.teardown()

    def _start(self, mode: str) -> Any:
        config, wait = self._config, _WAIT_SECONDS / 2
        try:
            run = self._wandb.init(
                mode=mode,
                id=self._id,
                resume="allow",
                reinit="create_new",
                project=config.wandb.project,
                entity=config.wandb.entity,
                group=config.wandb.group or config.out.name,
                job_type=self._stage,
                name=f"{config.out.name}-{self._stage}",
                dir=config.out,
                config=config.model_dump(mode="json"),
                settings=self._wandb.Settings(
                    console="off",
                    silent=mode == "offline",
                    init_timeout=wait,
                    login_timeout=wait,
                    finish_timeout=wait,
                ),
            )
            run.define_metric("*", step_metric=STEP)
        except Exception as error:
            instead = "offline, for `wandb sync`" if mode == "online" else "only to metrics.jsonl"
            say(f"wandb cannot start, so {self._stage} is logged {instead}: {error}")
            return self._start("offline") if mode == "online" else None
        return run


def _interrupt_soon() -> None:
    """wandb's own exit hook comes next. It would wait for ever on a frozen process, and hold the GPUs."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(_WAIT_SECONDS_WHEN_STOPPED)
