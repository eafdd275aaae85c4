"""`make test-ray`: a real Ray cluster of two nodes, each a network namespace."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from kit.netns import Namespace
from kit.runs import until

pytestmark = pytest.mark.slow
HEAD, FAR = "10.77.0.1", "10.77.0.2"
PACED = """
def low(completion_ids):
    while os.path.exists("hold"): time.sleep(0.1)
    time.sleep(0.5)
    return plain(completion_ids)
"""


class Cluster:
    def __init__(self, home):
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")  # or else Ray asks cloud metadata addresses
        self.env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "GLOO_SOCKET_IFNAME": "eth0",
            "HF_HUB_OFFLINE": "1",
        }
        self.head, self.far = Namespace("head"), Namespace("far")
        self.head.ip("link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", self.far.name)
        for node, address in ((self.head, HEAD), (self.far, FAR)):
            node.ip("address", "add", f"{address}/24", "dev", "eth0")
            node.ip("link", "set", "eth0", "up")
        self.start(self.head, HEAD, "--head", "--port=6399", "--include-dashboard=false")
        self.start_far()

    def start(self, node, address, *words, through=()):
        command = [
            Path(sys.executable).with_name("ray"),
            "start",
            f"--node-ip-address={address}",
            "--num-cpus=1",
            *words,
        ]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run(
            [*node.enter, *through, *command, "--object-store-memory=200000000"],
            env=os.environ | self.env,
            check=True,
            timeout=120,
            **quiet,
        )

    def start_far(self, through=()):
        self.start(self.far, FAR, f"--address={HEAD}:6399", through=through)

    def run(self, project, learners=2, least=1, **settings):
        cluster = {"ray": f"{HEAD}:6399", "learners": learners, "min_learners": least, "shard": True}
        return project.start(prefix=self.head.enter, env=self.env, cluster=cluster, **settings)

    def workers(self, node):
        found = []
        for pid in node.pids():
            with contextlib.suppress(psutil.Error):
                found += [pid] * ("headway.runtime.process.boot" in psutil.Process(pid).cmdline())
        return found


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:  # its sockets need a short path
        made = Cluster(home)
        yield made
        made.head.close()
        made.far.close()


def far_learner(command):
    return until(lambda: [p["pid"] for p in command.processes() if p["label"] == f"rank 1 on {FAR}"], "rank 1")[0]


def test_a_run_survives_a_killed_rank_a_frozen_rank_a_partition_and_a_lost_node(project, cluster):
    project.reward(PACED)
    command = cluster.run(project, steps=24, deadlines={"stall": 6, "placement": 20})

    def strike(name, fault, noticed_by):
        command.expect(r"^step ", time.time())
        pid, struck_at = far_learner(command), time.time()
        fault(pid)
        noticed = command.expect(rf"The learner \(rank 1 on {FAR}, pid {pid}\) {noticed_by}", struck_at)
        return name, struck_at, noticed

    def mend():
        until(lambda: not cluster.workers(cluster.far), "the lease to expire", 30)
        cluster.far.ip("link", "set", "eth0", "up")

    faults = [
        strike("killed rank", lambda pid: os.kill(pid, signal.SIGKILL), "was killed by SIGKILL"),
        strike("frozen rank", lambda pid: os.kill(pid, signal.SIGSTOP), "made no progress"),
        strike("partition", lambda _: cluster.far.ip("link", "set", "eth0", "down"), "was lost with its node, silent"),
    ]
    mend()
    faults.append(strike("lost node", lambda _: cluster.far.kill_all(), "was lost with its node"))
    command.finish().expect("Carrying on with 1", faults[-1][1])
    assert "The learner (rank 0" not in command.output
    assert [line["step"] for line in project.metrics] == list(range(1, 25))
    assert not cluster.workers(cluster.head)
    for name, struck_at, noticed in faults:
        resumed = command.when("^step ", noticed)
        print(f"\n{name}: noticed in {noticed - struck_at:.1f} s, next step in {resumed - struck_at:.1f} s")


def test_too_few_learners_end_the_run(project, cluster):
    project.reward(PACED)
    command = cluster.run(project, least=2, steps=99, deadlines={"stall": 6, "placement": 20})
    command.expect("step 1/")
    cluster.far.kill_all()
    assert "1 of 2 learners are placed" in command.finish(3).output


def test_placement_fails_with_its_numbers_and_a_crash_leaves_the_cluster_clean(project, cluster, tmp_path, unbroken):
    assert (
        "3 learners need 3 CPUs, and the Ray cluster has 2 (by node: 1, 1)" in cluster.run(project, 3).finish(2).output
    )
    assert "need 1 GPUs, and the Ray cluster has 0" in cluster.run(project, 1, device="cuda").finish(2).output

    project.reward(PACED)
    first = cluster.run(project, device="cpu", steps=6)
    first.expect("step 1/")
    (project.folder / "hold").touch()
    assert {p["label"] for p in first.processes() if p["role"] == "user-code"} == {f"on {HEAD}", f"on {FAR}"}
    second = cluster.run(project, out="other", deadlines={"placement": 5}).finish(3)
    assert "0 of 2 learners are placed. The cluster counts 2 CPUs, of which 0 are free" in second.output

    first.process.kill()
    first.finish(-signal.SIGKILL)
    until(lambda: not cluster.workers(cluster.far), "the far workers to go", 30)
    (project.folder / "hold").unlink()
    cluster.run(project, out="run", deadlines={}).finish()
    assert [line["reward"] for line in project.metrics[:3]] == [line["reward"] for line in unbroken.metrics[:3]]


def test_a_node_that_cannot_see_the_run_folder_is_named(project, cluster):
    cluster.far.kill_all()
    cluster.start_far(through=["sh", "-c", f'mount -t tmpfs none {project.folder} && exec "$@"', "sh"])
    assert f"The node {FAR} does not see the run folder" in cluster.run(project).finish(2).output
