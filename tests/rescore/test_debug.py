"""`rescore --debug`, and the command in a failed reward's incident. The debugger is real, and so is its process."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

import headway
from headway.store import incident_file, incident_inputs
from kit import inline
from kit.runs import PATIENCE, sample_of

FAULTS = {
    "raised": ("1 / 0", "ZeroDivisionError"),
    "not-finite": ("float('nan')", "returned nan"),
    "overdue": ("print('hanging', flush=True) or time.sleep(600)", "time.sleep(600)"),
}


def headway_command(*words, cwd, typed=""):
    command = [sys.executable, "-m", "headway", *map(str, words)]
    return subprocess.run(command, cwd=cwd, input=typed, capture_output=True, text=True, timeout=PATIENCE)


def replay_of(project, pattern):
    """Return the lines that an incident gives for debugging its first cause."""
    return incident_file.parse("", project.incident(pattern)).causes[0].evidence["To debug it"].splitlines()


def test_a_breakpoint_stops_in_the_reward_and_the_json_stays_clean(trained, tmp_path):
    (tmp_path / "r.py").write_text(
        "import asyncio, os\n"
        "async def look(completions, n):\n"
        "    print('called for row', n[0])\n"
        "    breakpoint()\n"
        "    return [1.0] * len(completions)\n"
        "def own_loop(completions):\n"
        "    return asyncio.run(asyncio.sleep(0, [2.0] * len(completions)))\n"
    )
    words = ["rescore", trained.out, "--debug", "--json", "--steps", 2, "--rewards", "r.py:look", "r.py:own_loop"]
    typed = "p 'seen', len(completions), os.getppid()\nc\nc\n"
    done = headway_command(*words, "--algorithm.overlong_penalty", 0, cwd=tmp_path, typed=typed)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["new_reward"] == 3
    assert f"('seen', 4, {os.getpid()})" in done.stderr
    assert done.stderr.count("called for row") == 2


def test_it_gives_the_scores_that_the_workers_give(trained):
    done = headway_command("rescore", trained.out, "--debug", cwd=trained.folder)
    assert (done.stdout, done.stderr) == ("No reward changed in the 32 episodes of steps 1 to 4.\n", "")


@pytest.mark.parametrize("fault", sample_of(list(FAULTS), "raised"))
def test_an_incident_replays_a_step_that_never_reached_the_journal(project, fault):
    statement, shown = FAULTS[fault]
    project.reward(f"def low(completions, n):\n    return [{statement} for _ in completions]")
    project.out = project.folder / "it's a $(run)"
    rewards = ["length", {"use": "rewards.py:low", "split": False}]
    recovery = {"patience": 1}
    project.here(out=project.out.name, rewards=rewards, deadlines={"reward": 1}, recovery=recovery, code=3)
    assert not list(project.out.glob("episodes/*"))
    (line,) = replay_of(project, "gave-up-rewards")
    program, *words = shlex.split(line)
    assert (program, words[1]) == ("headway", str(project.out))

    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": "/"}
    with subprocess.Popen([sys.executable, "-m", "headway", *words], **options) as process:
        if fault == "overdue":
            assert process.stdout.readline() == "hanging\n"
            process.send_signal(signal.SIGINT)
        output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == (130 if fault == "overdue" else 3), output
    assert shown in output
    assert ('rewards.py", line' in output) == (fault != "not-finite")

    project.reward("def low(completions): return [0.25] * len(completions)")
    assert "1 of 1 replies are scored without a failure. Their mean reward is 0.25" in project.here(
        *(word for word in words if word != "--debug")
    )


def test_a_held_out_call_is_replayed_exactly_and_kept_once(project, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "a-very-secret-key")
    project.write_rows("held.jsonl", [{"prompt": f"Held {n}", "n": n, "note": "a-very-secret-key"} for n in range(3)])
    project.reward(
        "def low(completions, completion_ids, prompts, n, trainer_state, note=None):\n"
        "    if trainer_state.evaluating and n[0]:\n"
        "        given = hash((*completion_ids[0], n[0], trainer_state.max_steps))\n"
        "        raise ValueError(given, completions, note[0][2:6])\n"
        "    return plain(completion_ids)"
    )
    project.here(eval={"data": "held.jsonl"}, steps=1, rewards=[{"use": "rewards.py:low", "raw": True}])
    kept = sorted(project.out.glob("incidents/inputs/*"))
    assert [path.stem for path in kept] == ["reward-low-raised-1", "reward-low-raised-retried-1"]
    call = incident_inputs.read(project.out, kept[0].stem)
    assert call.rollouts[0].task.columns["note"] == "[redacted]"

    (line,) = replay_of(project, "reward-low-raised")
    done = headway_command(*shlex.split(line)[1:], cwd=project.folder)
    stack = incident_file.parse("", project.incident("reward-low-raised")).causes[0].evidence["Stack"]
    assert (done.returncode, stack in done.stderr, "'very'" in stack) == (3, True, True), done.stderr

    kept[0].write_bytes(b"rubbish")
    assert "is damaged" in project.here("rescore", "run", "--incident", kept[0].stem, code=2)


@pytest.mark.slow
def test_an_input_too_large_to_keep_is_looked_for_in_the_journal(project, monkeypatch):
    def low(completions, n):
        return [1 / row for row in n]

    monkeypatch.setattr(incident_inputs, "LARGEST_FOLDER", 100)
    settings = project.settings | {"rewards": [low], "steps": 1, "shuffle": False}
    monkeypatch.chdir(project.folder)
    with inline.running():
        headway.train(**settings, quiet=True)
    too_large, from_python, line = replay_of(project, "reward-low-raised")
    assert ("was not kept" in too_large, "--rewards FILE.py:NAME" in from_python) == (True, True)
    assert not list(project.out.glob("incidents/inputs/*"))
    assert "was passed from Python" in project.here("rescore", "run", code=2)

    project.reward("def low(completions, n): return [1 / row for row in n]")
    done = headway_command(*shlex.split(line)[1:], "--rewards", "rewards.py:low", cwd=project.folder)
    assert "ZeroDivisionError: division by zero, on row 0 at step 1" in done.stderr
