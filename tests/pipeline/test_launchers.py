"""The scripts in launch/, with the real launchers."""

import os
import shutil
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest

from longtrail.core.processes import free_port
from tests.support import ROOT, assert_ended, curve, longtrail, plain_model, run_smoke, running, wait_for

pytestmark = pytest.mark.ranks
SHORT = (
    *(
        "precision=fp32",
        "wandb.mode=disabled",
        "filter.enabled=false",
        "eval.enabled=false",
        "sft.max_steps=8",
    ),
    *(
        "grpo.max_steps=2",
        "grpo.batch_size=2",
        "grpo.max_staleness=0",
        "reward.function=tests.support:parity",
    ),
)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    run_smoke(out := tmp_path_factory.mktemp("alone"), *SHORT)
    assert all(curve(out, "grpo", "grad_norm"))
    return lambda stage: pytest.approx(curve(out, stage, "loss", "grad_norm"), rel=1e-3, abs=1e-5)


def launched(launcher, command, out, *settings):
    variables = {"LAUNCHER": launcher, "RANKS": "2", "MASTER_PORT": str(free_port("127.0.0.1"))}
    return running(
        ROOT / "launch/one_node.sh", command, "smoke", f"out={out}", *SHORT, *settings, **variables
    )


@pytest.mark.parametrize(
    ("launcher", "settings"),
    [
        ("torchrun", ["parallel.strategy=fsdp2", "parallel.sequence=2"]),
        ("deepspeed", ["parallel.strategy=zero3", "parallel.offload=true"]),
        pytest.param("accelerate", ["parallel.strategy=ddp"], marks=pytest.mark.thorough),
    ],
)
def test_both_stages_train_under_each_launcher(tmp_path, one_process, launcher, settings):
    with launched(launcher, "run", tmp_path, *settings) as run:
        assert run.wait(120) == 0, run.output()
        assert run.output().count("on 2 ranks") == 2
    assert curve(tmp_path, "sft", "loss", "grad_norm") == one_process("sft")
    assert curve(tmp_path, "grpo", "loss", "grad_norm") == one_process("grpo")


@pytest.mark.parametrize(
    ("launcher", "to_every_process"),
    [("torchrun", True), pytest.param("deepspeed", False, marks=pytest.mark.thorough)],
)
def test_sigterm_saves_the_last_step(tmp_path, launcher, to_every_process):
    settings = ("sft.max_steps=9999", "checkpoint.every=0", "wandb.mode=offline")
    with launched(launcher, "sft", tmp_path, *settings) as run:
        wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and curve(tmp_path, "sft", "step"), run)
        family = run.children(recursive=True)
        # Slurm signals every process of a job.
        for process in [run, *family * to_every_process]:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        assert run.wait(60) != 0
        assert_ended(family, 30)
    last = curve(tmp_path, "sft", "step")[-1]
    assert [path.name for path in tmp_path.glob("sft/checkpoints/*")] == [f"step-{last:06d}"]


def test_copies_started_by_something_else_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "not by torchrun" in longtrail("sft", "smoke", f"out={tmp_path}", status=1).stderr


@pytest.fixture
def hosts():
    """Two network namespaces, joined by a link named `wire`."""
    names = [f"longtrail-{os.getpid()}-{node}" for node in range(2)]

    def ip(command, check=True):
        return subprocess.run(["ip", *command.split()], check=check, capture_output=True)

    if not shutil.which("ip") or ip(f"netns add {names[0]}", check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for node, name in enumerate(names):
            for command in (
                f"address add 10.77.0.{node + 1}/24 dev wire",
                "link set wire up",
                "link set lo up",
            ):
                ip(f"-n {name} {command}")
        yield names
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)


@pytest.mark.thorough
def test_a_host_that_does_not_share_the_run_folder_is_named_at_the_start(hosts, tmp_path):
    torchrun = (
        f"torchrun --nnodes 2 --master-addr 10.77.0.1 --node-rank $0 -m longtrail sft smoke out={tmp_path}"
    )
    # `ip netns exec` gives each command mounts of its own.
    commands = [torchrun, f"mount -t tmpfs none {tmp_path} && {torchrun}"]
    with ExitStack() as cleanup:
        nodes = [
            cleanup.enter_context(
                running("ip", "netns", "exec", host, "sh", "-c", command, node, GLOO_SOCKET_IFNAME="wire")
            )
            for node, (host, command) in enumerate(zip(hosts, commands, strict=True))
        ]
        assert all(node.wait(120) for node in nodes)
        assert f"out: node 1 does not share {tmp_path}" in nodes[0].output()
    assert not (tmp_path / "sft").exists()


@pytest.mark.vllm
@pytest.mark.thorough
def test_two_hosts_train_together_each_with_a_rank_and_a_replica(hosts, tmp_path, one_process):
    settings = (f"out={tmp_path}", *SHORT, "policy.backend=vllm", "policy.cache_gb=0.25")
    cluster = {"NODES": "2", "MASTER_ADDR": "10.77.0.1", "INTERFACE": "wire", "OMP_NUM_THREADS": "1"}
    with ExitStack() as cleanup:
        script = (ROOT / "launch/multi_node.sh", "smoke", *settings)
        nodes = [
            cleanup.enter_context(
                running("ip", "netns", "exec", host, *script, NODE_RANK=str(node), **cluster)
            )
            for node, host in enumerate(hosts)
        ]
        for node in nodes:
            assert node.wait(240) == 0, node.output()
    assert curve(tmp_path, "sft", "loss", "grad_norm") == one_process("sft")
    assert (
        curve(tmp_path, "grpo", "replicas") == [2, 2] and max(curve(tmp_path, "grpo", "replica_gap")) < 1e-4
    )
    assert all(curve(tmp_path, "grpo", "grad_norm")) and plain_model(tmp_path / "grpo/model")
    logs = [(tmp_path / f"vllm/grpo-node{node}-0.log").read_text() for node in range(2)]
    assert "http://127.0.0.1:" in logs[0] and "http://10.77.0.2:" in logs[1]
