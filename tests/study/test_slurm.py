"""A study through a real Slurm of one node, with a key and ports of its own."""

import getpass
import os
import socket
import subprocess
from pathlib import Path

import pytest

from longtrail.core.errors import LongtrailError
from longtrail.core.processes import free_port
from tests.support import LONGTRAIL, running, wait_for

pytestmark = [pytest.mark.thorough, pytest.mark.needs("slurmctld")]


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    folder, host, user = (
        tmp_path_factory.mktemp("slurm"),
        socket.gethostname().split(".")[0],
        getpass.getuser(),
    )
    (folder / "key").write_bytes(os.urandom(64))
    settings = f"""
        ClusterName=test SlurmctldHost={host}(127.0.0.1) SlurmUser={user} SlurmdUser={user}
        SlurmctldPort={free_port("127.0.0.1")} SlurmdPort={free_port("127.0.0.1")}
        AuthInfo=socket={folder}/munge,cred_expire=5
        StateSaveLocation={folder} SlurmdSpoolDir={folder}/spool ProctrackType=proctrack/linuxproc
        SlurmctldPidFile={folder}/controller.pid SlurmdPidFile={folder}/node.pid MpiDefault=none
        ReturnToService=2
    """.split()
    settings += [f"NodeName={host} NodeAddr=127.0.0.1", f"PartitionName=all Nodes={host} Default=YES"]
    (folder / "slurm.conf").write_text("\n".join(settings))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = (f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed", "log"))
    with running("munged", "--foreground", "--force", f"--socket={folder}/munge", *files) as munge:
        wait_for((folder / "munge").exists, munge)
        with running("slurmctld", "-D"), running("slurmd", "-D") as node:
            wait_for(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle", node, 60)
            yield
            slurm("scancel", f"--user={user}")


def test_a_job_outlives_the_study_and_is_queued_again_at_its_time_limit(cluster, bench):
    hold, held = (Path(f"{bench.calls}.{name}") for name in ("hold-gain", "held"))
    with pytest.raises(LongtrailError, match=r"study\.slurm"):
        bench.run(slurm={"time": 5, "partition": "nowhere"})
    hold.touch()
    settings = {"arms": {"gain": "divide"}, "slurm": {"time": 5}}
    settings["executor"] = f"rm -f half-done; exec python {bench.folder}/executor.py"
    with running(*LONGTRAIL, "study", "run", bench.write(**settings)) as process:
        wait_for(held.exists, process)
        process.kill()
    job = slurm("squeue", "--noheader", "--format=%i")
    with running(*LONGTRAIL, "study", "run", bench.out) as process:
        slurm("scancel", "--signal=USR2", job)
        wait_for(lambda: "Restarts=1" in slurm("scontrol", "show", "job", job), process)
        hold.unlink()
        assert process.wait(200) == 0, process.output()
    assert bench.open(**settings).store.read().best == "gain"
    assert len(list(bench.out.glob("work/gain/slurm/*_submission.sh"))) == 1
    assert bench.calls.read_text().count("executor") == 1
