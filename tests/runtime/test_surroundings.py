"""Ordinary machines: a container's CPU quota, no network, a proxy, a chat webhook."""

import asyncio
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from headway.runtime.supervision import notify
from headway.utils import machine
from kit.runs import free_port


@pytest.mark.parametrize(
    ("membership", "limits", "cores"),
    [
        ("0::/pod/job", {"pod/cpu.max": "350000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 3),
        ("0::/", {"cpu.max": "50000 100000\n"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "400000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 4),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": "-1\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_a_cpu_quota_counts_as_that_many_cores(tmp_path, monkeypatch, membership, limits, cores):
    for name, text in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    read = machine._read
    monkeypatch.setattr(machine, "_read", lambda path: membership if path == Path("/proc/self/cgroup") else read(path))
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda pid: range(64))
    assert machine.cores() == cores


def test_a_cached_hub_adapter_works_offline_with_its_own_template(project, unbroken):
    repository, commit = project.folder / "cache" / "models--someone--adapter", "a" * 40
    snapshot = shutil.copytree(unbroken.out / "final", repository / "snapshots" / commit)
    (snapshot / "chat_template.jinja").write_text("{% for m in messages %}Its own {{ m.content }}{% endfor %}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(project.folder / "cache")}
    assert "Its own Row" in project.run("check", "run.toml", model="someone/adapter", chat=True, env=offline).output


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_a_local_webhook_is_reached_past_any_proxy_with_what_discord_reads(monkeypatch, variable):
    heard, warnings = [], []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, f"{'http' if variable == 'http_proxy' else 'socks5'}://127.0.0.1:{free_port()}")
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        url = f"http://localhost:{server.server_port}/"
        asyncio.run(notify.tell({"text": "Gave up. " + "x" * 5000}, url, [], warnings.append))
    assert warnings == []
    assert heard[0]["content"].startswith("Gave up.")
    assert len(heard[0]["content"]) <= 2000 < len(heard[0]["text"])


@pytest.mark.parametrize("users_own", [None, "3"])
def test_a_worker_on_ray_does_not_inherit_rays_single_thread(monkeypatch, users_own):
    from headway.runtime.launch import node_agent

    async def serve(server, posting):
        return machine.os.environ.get("OMP_NUM_THREADS")

    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # as Ray sets it in a task
    monkeypatch.setattr(node_agent._Server, "serve", serve)
    posting = SimpleNamespace(threads=users_own)
    assert node_agent.serve(posting) == users_own
