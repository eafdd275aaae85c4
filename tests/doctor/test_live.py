"""`doctor --pid` on jobs that really hang."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from headway.runtime.process import tree
from kit.netns import Namespace
from kit.runs import free_port, until

TRL_JOB = Path(__file__).with_name("trl_job.py")
RANKS = """
import os, time, torch, torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
dist.barrier()
def record():
    time.sleep(1); open(f"dumps/trace_{rank}", "wb").write(_dump_fr_trace()); open("ready" * rank + "0", "w")
import threading; os.makedirs("dumps", exist_ok=True); threading.Thread(target=record).start()
if rank == 0:
    dist.all_reduce(torch.ones(4))
else:
    %s
"""


@pytest.fixture
def job(tmp_path):
    """job(words) starts it, waits for its file `ready`, and returns the doctor's answer."""
    started = []

    def start(*words, prefix=(), env=None, ready="ready"):
        with (tmp_path / "job.log").open("w") as log:
            environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"} | (env or {})
            started.append(
                psutil.Popen([*prefix, sys.executable, *words], cwd=tmp_path, stdout=log, stderr=log, env=environment)
            )
        until(lambda: (tmp_path / ready).exists() or started[-1].poll() is not None, "the job")
        assert started[-1].poll() is None, (tmp_path / "job.log").read_text()
        return doctor("--pid", started[-1].pid, "--seconds", 2)

    yield start
    for process in started:
        tree.kill([process, *tree.descendants(process.pid)])
        process.wait(10)


@pytest.fixture
def offline():
    made = Namespace("doctor")
    yield made.enter
    made.close()


def doctor(*words):
    command = [sys.executable, "-m", "headway", "doctor", "--json", *map(str, words)]
    answer = json.loads(subprocess.run(command, capture_output=True, timeout=120, check=True).stdout)
    return answer | {"text": json.dumps(answer)}


@pytest.mark.parametrize(
    ("statement", "verdict"),
    [("dist.broadcast(torch.ones(4), 0)", "diverged-collectives"), ("time.sleep(999)", "missing-rank")],
)
def test_torchrun(job, tmp_path, statement, verdict):
    (tmp_path / "train.py").write_text(RANKS % statement)
    # torchrun's own rendezvous listens on every interface, so it gets a network of its own where that is possible.
    alone = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    prefix = alone if not subprocess.run([*alone, "true"], capture_output=True).returncode else ()
    answer = job(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "train.py",
        prefix=prefix,
        ready="ready0",
    )
    assert (answer["verdict"], answer["confidence"]) == (verdict, "high"), answer
    assert any(suspect.startswith("rank 1") for suspect in answer["suspects"])
    assert len(answer["suspects"]) == 1 + (verdict != "missing-rank")
    until(lambda: (tmp_path / "0").exists(), "rank 0's dump")
    assert doctor(tmp_path / "dumps")["verdict"] == verdict


@pytest.mark.slow
def test_trl_with_a_reward_stuck_in_a_regex(job, tiny):
    answer = job(TRL_JOB, tiny(), "regex")
    assert (answer["verdict"], answer["confidence"]) == ("user-code-busy", "high"), answer
    assert "my_reward" in answer["suspects"][0]
    assert "TRL calls rewards" in answer["text"]


@pytest.mark.slow
def test_trl_with_a_reward_on_a_silent_socket(job, tiny):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        answer = job(TRL_JOB, tiny(), str(port := silent.getsockname()[1]))
    assert answer["verdict"] == "remote-silent", answer
    assert answer["suspects"][0] == f"127.0.0.1:{port} (pid {os.getpid()})"


@pytest.mark.slow
def test_an_unplaceable_ray_request(job, offline):
    script = (
        "import ray\n"
        "ray.init(address='local', num_cpus=1, num_gpus=0, include_dashboard=False, _node_ip_address='127.0.0.1',\n"
        "         object_store_memory=200 << 20)\n"
        "group = ray.util.placement_group([{'GPU': 8}]); open('ready', 'w')\n"
        "ray.get(group.ready())\n"
    )
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")  # or else Ray asks cloud metadata addresses
        (Path(home) / "train.py").write_text(script)
        env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        answer = job(f"{home}/train.py", prefix=offline, env=env)
    assert answer["verdict"] == "unplaceable", answer


SCRIPTS = {
    "a lock file that a killed build left": (
        "from torch.utils.file_baton import FileBaton\nopen('lock', 'w'); ready()\nFileBaton('lock').wait()",
        "stale-lock",
        "file_baton.py",
    ),
    "a lock whose holder sleeps": (
        "import fcntl\nfcntl.flock(held := open('lock', 'w'), fcntl.LOCK_EX)\n"
        "if os.fork(): time.sleep(999)\nready()\nfcntl.flock(open('lock'), fcntl.LOCK_EX)",
        "stale-lock",
        "(sleeping), which holds",
    ),
    "a producer that raised": (
        "import queue, threading\nthreading.Thread(target=lambda: 1 / 0).start(); ready()\nqueue.Queue().get()",
        "lost-producer",
        "Exception in thread",
    ),
    "a slow job": (
        "import torch\nmodel = torch.nn.Sequential(*[torch.nn.Linear(999, 999) for _ in range(8)]); ready()\n"
        "while True: model(torch.ones(9000, 999)).sum().backward()",  # malloc never reuses blocks this large
        "healthy",
        "cores",
    ),
    "a job that only sleeps": ("ready()\ntime.sleep(999)", "inconclusive", "asleep"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_other_jobs(job, tmp_path, name):
    script, verdict, shown = SCRIPTS[name]
    (tmp_path / "train.py").write_text(f"import os, time\nready = lambda: open('ready', 'w')\n{script}")
    answer = job("train.py")
    assert answer["verdict"] == verdict, answer
    assert shown in answer["text"]


def test_headways_own_runs_and_incidents_get_the_same_analysis(project, unbroken):
    assert doctor(unbroken.out)["verdict"] == "healthy"
    project.reward("def low(completions): re.match('(a+)+$', 'a' * 99 + 'b')")
    project.run(code=3, deadlines={"reward": 0.5}, prompts_per_step=1, group_size=2, recovery={"patience": 1})
    assert "It was in a regular expression" in project.incident("gave-up-rewards")
    assert doctor(project.out)["verdict"] == "user-code-busy"
