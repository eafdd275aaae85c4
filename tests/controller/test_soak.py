"""`make soak`: many faults at random moments, and a long run with none."""

import contextlib
import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

import headway
from kit import lag
from kit.runs import Project, history, until, weights

pytestmark = pytest.mark.slow
FAULTS = 50


def step_of(project):
    with contextlib.suppress(headway.InputError):
        return headway.open_run(project.out).step
    return 0


def train_through_faults(project, settings):
    # Each fault lets the run go four steps further, so that it cannot end before the last.
    project.reward(
        "import random\n"
        "def low(completion_ids, trainer_state):\n"
        f"    time.sleep(random.random() ** 4 * {settings.get('max_lag', 0) / 2})\n"
        "    while trainer_state.global_step >= os.path.getsize('allowed'): time.sleep(0.02)\n"
        "    return plain(completion_ids)"
    )
    (allowed := project.folder / "allowed").touch()
    command = project.start(deadlines={"stall": 2}, **settings)
    chance, struck, victims = random.Random(0), Counter(), set()
    while struck.total() < FAULTS:
        os.truncate(allowed, 4 * struck.total() + 3)
        if chance.random() < 0.8:  # or else strike while it is still recovering
            due = 4 * struck.total() + chance.randint(0, 1)
            until(lambda due=due: step_of(project) >= due or command.ended_at, f"step {due}")
            time.sleep(chance.uniform(0, 0.05))
        else:
            time.sleep(chance.uniform(0, 2))
        assert not command.ended_at, command.output
        role = chance.choice(["keeper", "controller", "learner", "learner", "user-code"])
        number = chance.choice([signal.SIGKILL, signal.SIGSTOP])
        for process in command.processes():
            if process["role"] == role and process["pid"] not in victims:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process["pid"], number)
                    victims.add(process["pid"])
                    struck[role, number.name] += 1
                    until(lambda pid=process["pid"]: not psutil.pid_exists(pid), "the victim to be cleared away")
                break
    os.truncate(allowed, 200)
    command.finish()
    print(f"\n{struck.total()} faults in {command.ended_at - command.started_at:.0f} s: {dict(struck)}")


def test_fifty_kills_and_freezes_change_nothing(project, tmp_path, tiny):
    settings = {"steps": 200, "checkpoint": {"every": 7}, "kl": {"coef": 0.01, "target": 2}}
    whole = Project(tmp_path / "whole", tiny())
    whole.run(**settings)

    train_through_faults(project, settings)
    assert [line["step"] for line in project.metrics] == list(range(1, 201))
    assert history(project.out) == history(whole.out)
    assert weights(project.out) == weights(whole.out)


def test_with_lag_they_lose_no_step_and_no_prompt(project):
    sampling = {"max_new_tokens": 60, "eos_token_ids": list(range(100, 108))}
    train_through_faults(project, {"steps": 200, "checkpoint": {"every": 7}, "max_lag": 2, "sampling": sampling})
    lag.assert_each_prompt_once_and_in_time(project, max_lag=2)
    carried = sum(line["carried_over"] > 0 for line in project.metrics)
    print(f"{carried} steps carried a group over; {len(lag.of_several_versions(project))} replies had several versions")
    assert carried


def test_memory_and_open_files_stay_flat(project):
    project.reward("import zlib\ndef low(completions): return [zlib.crc32(c.encode()) / 2**32 for c in completions]")
    command, readings = project.start(steps=2100, checkpoint={}, optimizer={"lr": 1e-4}), []
    for step in (300, 2000):
        command.expect(f"step {step}/")
        pids = {"caller": command.process.pid} | {p["role"]: p["pid"] for p in command.processes()}
        processes = {role: psutil.Process(pid) for role, pid in pids.items()}
        readings.append(
            {role: (p.memory_info().rss >> 20, min(p.num_fds() for _ in range(50))) for role, p in processes.items()}
        )
    command.finish()
    print(f"\n(MB, open files) at step 300: {readings[0]}\nat step 2000: {readings[1]}")
    for role, (memory, files) in readings[0].items():
        assert readings[1][role][0] <= memory * 1.03 + 2
        assert readings[1][role][1] <= files + 1
