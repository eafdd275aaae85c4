import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import headway
from kit.runs import history, sample_of, weights

# The first reply that is seen at step 2 is the guilty one, whichever batch it comes in.
ONE_BAD_SAMPLE = """
def low(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        if not os.path.lexists("guilty"):
            os.symlink(str(completion_ids[1]), "guilty")
        if os.readlink("guilty") in map(str, completion_ids):
            struck()
            bad = misbehave()
            return [bad if str(ids) == os.readlink("guilty") else 0.5 for ids in completion_ids]
    return plain(completion_ids)

def misbehave():
    {}
"""
ORPHAN = "subprocess.run('setsid env -u HEADWAY_LINEAGE sleep 999 &', shell=True); os.fork(); time.sleep(999)"
MISBEHAVIOUR = {  # what it does, the incident's kind, and what the incident must show
    "sleeps": ("time.sleep(999)", "overdue", "in misbehave"),
    "spins in a regex, holding the GIL": ("re.match('(a+)+$', 'a' * 99 + 'b')", "overdue", "in misbehave"),
    "computes a tower of powers": ("eval('55**36**7')", "overdue", "in misbehave"),
    "forks, leaves a daemon and sleeps": (ORPHAN, "overdue", "in misbehave"),
    "prints without end": ("while True: print('x' * 1000)", "overdue", "did not finish"),
    "segfaults": ("import ctypes; ctypes.string_at(0)", "died", "SIGSEGV"),
    "calls os._exit(0)": ("os._exit(0)", "died", "exited with code 0"),
    "eats memory": ("hoard = [b'x' * 2**20 for _ in range(900)]; time.sleep(999)", "memory", "user_code.memory_gb"),
    "raises a BaseException": ("raise KeyboardInterrupt('mine')", "raised", "in misbehave"),
    "returns NaN": ("return float('nan')", "not-finite", "returned nan"),
    "returns nonsense": ("return 'good'", "malformed", "returned 'good'"),
}


QUICK = [
    "spins in a regex, holding the GIL",
    "forks, leaves a daemon and sleeps",
    "segfaults",
    "eats memory",
    "returns NaN",
]


@pytest.mark.parametrize("fault", sample_of(MISBEHAVIOUR, *QUICK))
def test_only_the_guilty_sample_is_lost(project, drill, fault):
    statement, kind, shown = MISBEHAVIOUR[fault]
    if statement == ORPHAN:  # the keeper can adopt it only if the controller really is the keeper's child
        project.preloaded = None
    project.reward(ONE_BAD_SAMPLE.format(statement))
    project.settings["deadlines"]["reward"] = 20 if kind == "memory" else 2
    command = project.run(steps=3, user_code={"memory_gb": 0.3})
    assert [line["failed_episodes"] for line in project.metrics] == [0, 1, 0]
    (lost,) = [episode for episode in headway.open_run(project.out).episodes(2) if episode.reward is None]
    incident = project.incident(f"reward-low-{kind}")
    assert shown in incident
    assert lost.prompt in incident
    assert sum(path.stat().st_size for path in project.out.glob("logs/*")) < 5e6
    drill(f"A reward {fault}, always on one sample", command, "warning: The reward low", within=4)


@pytest.mark.slow
def test_a_fault_that_passes_loses_nothing(project, unbroken, drill):
    project.reward(
        "def low(completion_ids):\n"
        "    if not os.path.exists(os.environ['FAULT_LOG']): struck(); time.sleep(999)\n"
        "    return plain(completion_ids)"
    )
    drill("A reward sleeps, once", project.run(), "did not finish", within=4)
    assert weights(project.out) == weights(unbroken.out)


@pytest.mark.slow
def test_an_async_reward_on_a_silent_socket_shows_where_it_waits(project, drill):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project.reward(
            "import asyncio\n"
            "async def ask_server():\n"
            f"    reader, writer = await asyncio.open_connection('127.0.0.1', {silent.getsockname()[1]})\n"
            "    struck(); await reader.read(1)\n"
            "async def low(completions): await ask_server()"
        )
        command = project.run(code=3)
    assert "in ask_server" in project.incident("gave-up-rewards")
    drill("Every reward call waits on a silent socket", command, "did not finish", within=4)


@pytest.mark.slow
def test_a_prompt_that_always_fails_is_set_aside_across_a_resume(project, drill):
    project.reward(
        "def low(completion_ids, n):\n    if 3 in n: struck(); raise ValueError\n    return plain(completion_ids)"
    )
    drill("One prompt always fails", project.run(), "raised ValueError", within=1)
    assert "data.jsonl, line 4" in project.incident("prompt-set-aside")
    project.run(steps=16)
    assert sum(line["failed_episodes"] for line in project.metrics) == 4
    assert "Seen 4 times" in project.incident("reward-low-raised")


def test_when_most_calls_fail_it_gives_up_tells_someone_and_resumes_once_fixed(project, unbroken, drill):
    heard = []

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            heard.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    project.reward(
        "def low(completion_ids, trainer_state):\n"
        "    if trainer_state.global_step > 2:\n"
        "        struck(); print(os.environ['MY_API_KEY']); raise KeyError(os.environ['MY_API_KEY'])\n"
        "    return plain(completion_ids)"
    )
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        copy = [sys.executable, "-c", "import sys; open('told', 'w').write(sys.stdin.read())"]
        notify = {"webhook": f"http://127.0.0.1:{server.server_port}/private-path", "command": copy}
        command = project.run(code=3, notify=notify, env={"MY_API_KEY": "private-value"})
    assert heard == [json.loads((project.folder / "told").read_text())]
    assert "KeyError" in heard[0]["text"]
    stored = b"".join(path.read_bytes() for path in project.out.rglob("*") if path.is_file())
    assert "private-" not in command.output + heard[0]["text"] + stored.decode(errors="replace")
    assert headway.open_run(project.out).status()["state"] == "failed"
    drill("Every reward call raises", command, "raised KeyError", within=1)

    project.reward("low = plain")
    project.run()
    assert history(project.out) == history(unbroken.out)


def test_a_constant_reward_ends_dynamic_sampling(project, drill):
    project.reward("def low(completions): struck(); return [0.35] * len(completions)")
    drill("Dynamic sampling rejects every group", project.run(code=3, algorithm={"resample": 2}), "rejected 100%")


def test_a_run_that_cannot_learn_is_warned_about_once(project):
    project.reward("def low(completions): return [1.0] * len(completions)")
    output = project.run(sampling={"max_new_tokens": 1}, steps=8).output
    assert output.count("nothing to learn from") == output.count("Every reply has been cut off") == 1


@pytest.mark.slow
def test_a_sampler_that_drifts_from_the_learner_is_warned_about_once(project):
    drift = {
        "at": "headway.inference.builtin.token_sampler:TokenSampler.draw",
        "do": "args[2].mul_(3)",
        "times": 9999,
        "call": 13,
    }
    assert project.run(faults=[drift]).output.count("log-probs have differed") == 1


@pytest.mark.slow
def test_an_import_that_never_ends(project, drill):
    project.reward("struck(); time.sleep(999)")
    command = project.run(code=3, deadlines={"startup": 15})
    drill("A reward's import never ends (`startup = 15`)", command, "while importing low")
