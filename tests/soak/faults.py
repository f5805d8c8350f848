"""Each fault is a context manager: it strikes as the block begins, and is mended as the block ends."""

import os
import resource
import signal
import sqlite3
import subprocess
import time
from collections.abc import Callable
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psutil

_BRIEF_SHARE = 0.2
"""Of the run's patience."""


@dataclass(frozen=True)
class Fault:
    name: str
    strike: Callable
    cause: str | None = None
    """A pattern for the error that ends the run. None if the run must go on."""
    at_rest: bool = False
    """It strikes a stopped run, which is then started."""
    needs_disks: bool = False


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextmanager
def _signalled(role, number, rig):
    (process := rig.processes()[role]).send_signal(number)
    yield
    _signal([process], signal.SIGCONT)
    if role == "tool service" and number == signal.SIGKILL:
        rig.start_service()


@contextmanager
def _frozen_for(share, role, rig):
    processes = [rig.processes()[role]] if role else [rig.run, *rig.run.children(recursive=True)]
    _signal(processes, signal.SIGSTOP)
    time.sleep(share * rig.patience)
    _signal(processes, signal.SIGCONT)
    yield


@contextmanager
def _service_restarted(rig):
    rig.service.kill()
    rig.service.wait()
    rig.start_service()
    yield


@contextmanager
def _misbehaving(part, mode, is_brief, rig):
    outside = rig.outside[part]
    outside.mode, before = mode, outside.spoilt
    rig.until(lambda: outside.spoilt > before, 60)
    if is_brief:
        time.sleep(_BRIEF_SHARE * rig.patience)
        outside.mode = None
    yield
    outside.mode = None


@contextmanager
def _second_run(rig):
    second = subprocess.run(rig.command, capture_output=True, text=True, timeout=60)
    assert second.returncode == 1 and "another run is using" in second.stderr, second.stderr
    yield


@contextmanager
def _poisoned(spoilt, rig):
    rig.poison.write_text(spoilt)
    yield
    rig.poison.unlink()


@contextmanager
def _full(disk, spare_bytes, rig):
    folder = getattr(rig, disk)
    with (folder / "filler").open("wb", buffering=0) as filler:
        os.posix_fallocate(filler.fileno(), 0, psutil.disk_usage(str(folder)).free - 5 * 10**7)
        # The run is writing too, so the last of the room is taken a little at a time.
        filler.seek(0, os.SEEK_END)
        with suppress(OSError):
            while psutil.disk_usage(str(folder)).free > spare_bytes:
                filler.write(bytes(spare_bytes // 4))
    yield
    (folder / "filler").unlink()


@contextmanager
def _one_rank_cannot_write(rig):
    rig.processes()["rank 1"].rlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    yield


@contextmanager
def _torn_checkpoint(pattern, rig):
    path = min((rig.checkpoints / f"step-{rig.saved[-1]:06d}").glob(pattern))
    os.truncate(path, path.stat().st_size // 2)
    yield
    assert "damaged" in rig.run.output()


@contextmanager
def _torn_log(rig):
    with (rig.out / "metrics.jsonl").open("ab") as file:
        file.write(b'{"format_version": 1, "stage": "gr\0\0\0')
    yield


@contextmanager
def _torn_cache(start, rig):
    """From the page `start` on. Its log would mend it."""
    path = rig.out / "cache.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with path.open("r+b") as file:
        file.seek(4096 * start)
        file.write(b"\xff" * (path.stat().st_size - 4096 * start))
    yield
    assert "search.cache" in rig.run.output()
    for file in rig.out.glob("cache.db*"):
        file.unlink()


def _faults():
    vllm, lost = "vLLM at http", r"episodes .*were lost.*search\.serper"
    causes = {
        "rank 0": ("learner rank 0 ended with status -9", "learner rank 0 was silent"),
        "rank 1": ("learner rank 1 ended with status -9", "learner rank 1 was silent"),
        **dict.fromkeys(("vLLM server", "vLLM engine"), (vllm, vllm)),
        "tool service": (r"episodes .*were lost.*search\.service", r"search\.service: .* has not answered"),
        "wandb": (None, None),
    }
    for role, (killed, frozen) in causes.items():
        yield Fault(f"{role} killed", partial(_signalled, role, signal.SIGKILL), killed)
        yield Fault(f"{role} frozen", partial(_signalled, role, signal.SIGSTOP), frozen)
        if frozen:
            yield Fault(f"{role} frozen briefly", partial(_frozen_for, _BRIEF_SHARE, role))
    for part, cause in (("judge", r"reward\.judge: it has failed"), ("provider", lost)):
        for mode in ("slow", "throttling", "answering nonsense"):
            yield Fault(f"{part} {mode}", partial(_misbehaving, part, mode, False), cause)
            yield Fault(f"{part} {mode} briefly", partial(_misbehaving, part, mode, True))
    full = "No space left on device"
    yield from (
        # Its status is all that a killed process can say.
        Fault("driver killed", partial(_signalled, "driver", signal.SIGKILL), "status -9$"),
        Fault("driver terminated", partial(_signalled, "driver", signal.SIGTERM), r"saved\. .*status 143$"),
        Fault("driver interrupted", partial(_signalled, "driver", signal.SIGINT), r"saved\. .*status 130$"),
        Fault("driver frozen past its patience", partial(_frozen_for, 1.5, "driver")),
        Fault("whole run frozen past its patience", partial(_frozen_for, 1.5, None)),
        Fault("tool service restarted", _service_restarted),
        Fault("second run in the folder", _second_run),
        Fault("NaN gradient", partial(_poisoned, "weights"), "gradient is not finite"),
        Fault("NaN from the sampler", partial(_poisoned, "sampler_logprobs"), "loss is not finite"),
        Fault("disk full in a save", partial(_full, "checkpoints", 10**6), full, needs_disks=True),
        Fault("disk full", partial(_full, "out", 2 * 10**5), full, needs_disks=True),
        Fault("one rank cannot write", _one_rank_cannot_write, "cannot write .*File too large"),
        Fault("torn checkpoint tensors", partial(_torn_checkpoint, "*.safetensors"), at_rest=True),
        Fault("torn checkpoint record", partial(_torn_checkpoint, "*.json"), at_rest=True),
        Fault("torn last line of the log", _torn_log, at_rest=True),
        Fault("torn cache entries", partial(_torn_cache, 1), at_rest=True),
        Fault("torn cache header", partial(_torn_cache, 0), r"cache\.db.*Move it away", at_rest=True),
    )


FAULTS = {fault.name: fault for fault in _faults()}
