"""GRPO on two ranks with its own vLLM, a tool service, a provider and a judge, all on loopback."""

import re
import shutil
import subprocess
import time
from contextlib import ExitStack, suppress

import psutil
from anyio.from_thread import start_blocking_portal

from longtrail.core.processes import free_port
from longtrail.data.corpus import read_pages
from longtrail.search.index import LocalIndex, build_index
from tests.soak.outside import TIMEOUT_SECONDS, Outside
from tests.support import LONGTRAIL, running, wait_for

SAVE_EVERY = 5
_DISK_MB = 1000
_TRAINING = (
    *("precision=fp32", "parallel.grpo_ranks=2", "policy.backend=vllm", "policy.cache_gb=0.25"),
    *("grpo.batch_size=2", "grpo.group_size=4", "grpo.learning_rate=1e-6", f"checkpoint.every={SAVE_EVERY}"),
    *("reward.recall_weight=0", "key_steps.bonus=0", "reward.function=tests.soak.poison:reward"),
    *("reward.judge.model=judge", f"reward.judge.timeout_seconds={TIMEOUT_SECONDS}", "search.engine=service"),
)
_SERVING = (
    *("search.engine=serper", "search.serper.per_second=1000", "search.max_paid_calls=100000000"),
    *("search.crawler.enabled=false", f"search.timeout_seconds={TIMEOUT_SECONDS}"),
    # Or it would soon stop asking the provider.
    "search.cache_days=1e-7",
)


class Rig(ExitStack):
    def __init__(self, cold_start, folder, steps=10**4, patience=30, small_disks=False):
        """`cold_start` is a folder in which the smoke recipe has finished SFT."""
        super().__init__()
        self.folder, self.out, self.patience = folder, folder / "run", patience
        self.checkpoints, self.poison = self.out / "grpo/checkpoints", folder / "poison"
        self._cold_start, self._steps, self._small_disks = cold_start, steps, small_disks
        self._port, self.run, self.family = free_port("127.0.0.1"), None, set()

    def __enter__(self):
        for disk in (self.out, self.checkpoints) * self._small_disks:
            disk.mkdir(parents=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_DISK_MB}m", "none", disk], check=True)
            self.callback(subprocess.run, ["umount", "--lazy", disk])
        for stage in ("synth", "teach", "sft"):
            shutil.copytree(self._cold_start / stage, self.out / stage)
        build_index(read_pages(self.out / "synth/corpus.jsonl"), self.folder / "index", "soak")
        self.index, self.portal = (
            LocalIndex(self.folder / "index"),
            self.enter_context(start_blocking_portal()),
        )
        self.outside = {"judge": Outside.judge(), "provider": Outside.provider(self.index)}
        judge, self._provider = (
            self.enter_context(self.portal.wrap_async_context_manager(part.serving()))
            for part in self.outside.values()
        )
        self.command = (
            *(*LONGTRAIL, "grpo", "smoke", f"out={self.out}", *_TRAINING, f"reward.judge.url={judge}"),
            *(f"search.service.url=http://127.0.0.1:{self._port}", f"patience_seconds={self.patience}"),
            f"grpo.max_steps={self._steps}",
        )
        self.start_service()
        return self

    def start_service(self):
        settings = (f"out={self.folder}/tools", f"search.serper.url={self._provider}", *_SERVING)
        command = (*LONGTRAIL, "serve-tools", "smoke", *settings, "--port", self._port)
        self.service = self.enter_context(running(*command, SERPER_API_KEY="key"))
        wait_for(lambda: "Serving" in self.service.output(), self.service)

    def start(self):
        """Returns once it has taken a step, or ended."""
        self.run, self.family = (
            self.enter_context(running(*self.command, SOAK_POISON=str(self.poison), OMP_NUM_THREADS="1")),
            set(),
        )
        started, metrics = time.time(), self.out / "metrics.jsonl"

        def has_stepped():
            files = self.out.glob("grpo/trajectories/step-*")
            return any(path.stat().st_mtime > started for path in files) and metrics.exists()

        self.until(has_stepped, 300)

    def mend(self):
        """After a trial that failed, so that the next can be made."""
        for process in (self.run, *self.family, self.service):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for part in self.outside.values():
            part.mode = None
        for path in (
            self.poison,
            self.out / "filler",
            self.checkpoints / "filler",
            *self.out.glob("cache.db*"),
        ):
            path.unlink(missing_ok=True)
        for process in (self.run, self.service):
            process.wait()
        self.start_service()

    @property
    def is_running(self):
        return self.run is not None and self.run.poll() is None

    @property
    def step(self):
        """The last one logged."""
        with suppress(FileNotFoundError), (self.out / "metrics.jsonl").open("rb") as file:
            file.seek(max(file.seek(0, 2) - 8192, 0))
            return int([0, *re.findall(rb'"step": (\d+),.*\n', file.read())][-1])
        return 0

    @property
    def saved(self):
        return sorted(int(path.name.removeprefix("step-")) for path in self.checkpoints.glob("step-*"))

    def until(self, condition, seconds):
        """Or until the run ends. It notes every process that the run has."""
        deadline = time.monotonic() + seconds
        while self.is_running and not condition():
            assert time.monotonic() < deadline, f"nothing happened in {seconds} s:\n{self.run.output()}"
            with suppress(psutil.NoSuchProcess):
                self.family.update(self.run.children(recursive=True))
            time.sleep(0.25)

    def processes(self):
        """By role."""
        roles = {"driver": self.run, "tool service": self.service}
        for process in self.run.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                words = " ".join([process.name(), *process.cmdline()])
                if "longtrail.pipeline.launcher" in words:
                    roles[f"rank {process.environ()['RANK']}"] = process
                for role, mark in (
                    ("vLLM server", " serve "),
                    ("vLLM engine", "VLLM::EngineCor"),
                    ("wandb", "wandb-core"),
                ):
                    if mark in words:
                        roles[role] = process
        return roles
