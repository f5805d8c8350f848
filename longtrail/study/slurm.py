"""Jobs through Slurm. They outlive the study's own process, which finds them again when it resumes."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError, UncompletedJobError

from longtrail.core.errors import LongtrailError
from longtrail.core.stopping import Stopped
from longtrail.core.storage import read_json, write_json
from longtrail.study.jobs import Job
from longtrail.study.settings import StudyConfig

_MOST_REQUEUES = 50
_SECONDS_TO_SAVE = 900


class Slurm:
    def __init__(self, settings: StudyConfig, stopped: threading.Event) -> None:
        self._hours, self._stopped, self._parameters = settings.job_hours, stopped, settings.slurm or {}
        # submitit's watcher is not made for threads.
        self._lock = threading.Lock()

    def run(self, job: Job, slot: int, prepare: Callable[[], None]) -> str:
        record, folder = job.folder / "slurm.json", job.folder / "slurm"
        if not record.exists():
            prepare()
            with self._lock:
                write_json(record, {"job": self._submit(job, str(folder))})
        with self._lock:
            submitted = submitit.SlurmJob(folder, read_json(record)["job"])
        while not self._is_done(submitted):
            if self._stopped.wait(1):
                raise Stopped
        try:
            failure = str(submitted.result())
        except (UncompletedJobError, FailedJobError):
            failure = f"Slurm's job {submitted.job_id} did not finish. See {submitted.paths.stderr}."
        record.unlink()
        return failure

    def stop(self) -> None:
        """The jobs go on."""

    def _is_done(self, submitted: Any) -> bool:
        with self._lock:
            return bool(submitted.done())

    def _submit(self, job: Job, folder: str) -> str:
        try:
            minutes = int(self._parameters["time"])
            # The warning must not come before the job has had time to work.
            usual = {"job_name": job.title, "signal_delay_s": min(_SECONDS_TO_SAVE, 60 * minutes // 4)}
            executor = submitit.SlurmExecutor(folder, _MOST_REQUEUES)
            executor.update_parameters(**usual | self._parameters | {"time": minutes})
            return str(executor.submit(_OnNode(job, self._hours)).job_id)
        except (RuntimeError, ValueError, TypeError, FailedSubmissionError) as error:
            raise LongtrailError(f"study.slurm: {error}") from error


@dataclass
class _OnNode:
    job: Job
    hours: float | None

    def __call__(self) -> str:
        self._child = self.job.start({})
        return self.job.finish(self._child, self.hours)

    def checkpoint(self) -> Any:
        """submitit calls it in a signal handler near the time limit, and then queues the job again."""
        self._child.terminate()
        # `wait` holds a lock in the frame that the signal interrupted.
        with suppress(ChildProcessError):
            os.waitpid(self._child.pid, 0)
        return submitit.helpers.DelayedSubmission(_OnNode(self.job, self.hours))
