"""`callbacks=`: each gets every new step once and in order, whatever the others or the processes do."""

import functools
import json
import os
import pty
import signal
import subprocess
import sys
import threading

import pytest

import headway
from headway.runtime.supervision.caller_link import CallerLink
from kit.runs import KILL, adapter, history, sample_of, until, weights


def steps(lines):
    return [line["step"] for line in lines]


def test_a_callback_stops_the_run_at_its_step_and_the_same_call_goes_on(here, unbroken, capsys):
    seen, threads = [], set()

    def enough(metrics):
        threads.add(threading.current_thread())
        step = metrics.pop("step")  # the dict is its own
        return "stop" if step == 3 else None

    run = headway.train("run.toml", callbacks=[enough, seen.append])
    assert seen == run.metrics() and steps(seen) == [1, 2, 3]
    assert len(threads) == 1
    status = run.status()
    assert status["state"] == "finished" and status["incidents"] == []
    assert 'Stopped at step 3 of 6, because the callback enough returned "stop"' in status["message"]
    assert status["message"] in capsys.readouterr().out
    assert json.loads((run.final / "headway.json").read_text())["step"] == 3
    assert (run.path / "checkpoints" / "step-3").is_dir()

    headway.train("run.toml", callbacks=[enough, seen.append])
    assert steps(seen) == [1, 2, 3, 4, 5, 6]
    assert weights(here.out) == weights(unbroken.out)


def test_callbacks_that_raise_or_hang_are_named_and_cost_no_step(here, unbroken, capsys):
    got = {"raises": [], "dawdles": [], "hangs": [], "sound": []}
    step_4, never = threading.Event(), threading.Event()

    def raises(metrics):
        got["raises"].append(metrics["step"])
        return sys.exit(1) if metrics["step"] == 6 else metrics["eval_reward"]

    def dawdles(metrics):
        got["dawdles"].append(metrics["step"])
        if metrics["step"] == 2:
            step_4.wait(60)

    def hangs(metrics):
        got["hangs"].append(metrics["step"])
        if metrics["step"] == 3:
            never.wait(60)

    async def sound(metrics):
        got["sound"].append(metrics["step"])
        if metrics["step"] == 4:
            step_4.set()

    callbacks = [raises, dawdles, hangs, sound, lambda metrics: True]
    headway.train("run.toml", callbacks=callbacks, deadlines={"callback": 1})
    never.set()
    until(lambda: not any(thread.name.startswith("callback") for thread in threading.enumerate()), "their threads")
    every = [1, 2, 3, 4, 5, 6]
    assert got == {"raises": every, "dawdles": every, "hangs": [1, 2, 3], "sound": every}
    assert weights(here.out) == weights(unbroken.out)
    assert here.incidents == ["callback-raises", "slow-callback-dawdles", "slow-callback-hangs"]
    for text in ("Seen 6 times", "raised KeyError: 'eval_reward' at step 1", 'metrics["eval_reward"]', "SystemExit"):
        assert text in here.incident("callback-raises")
    assert "never.wait(60)" in here.incident("slow-callback-hangs")
    output = capsys.readouterr().out
    assert output.count("The callback raises raised") == 1
    assert "The callback hangs has not returned from step 3 after 1.0 s" in output
    assert "callback hangs still busy with step 3, so it did not get the later steps, up to 6" in output
    assert 'The callback lambda returned True, but only "stop" ends a run' in output


def test_without_callbacks_the_caller_is_asked_nothing(here, monkeypatch, capsys):
    monkeypatch.delattr(CallerLink, "ask")
    with headway.start("run.toml", steps=1, deadlines={"callback": 5}) as run:
        assert steps(run) == [1]
    assert "deadlines.callback has no effect, because there are no callbacks" in capsys.readouterr().out


def test_what_is_no_callback_is_refused_in_one_line(here):
    from transformers import EarlyStoppingCallback

    def generator(metrics):
        yield

    refused = {
        "EarlyStoppingCallback is a TrainerCallback": EarlyStoppingCallback(),
        "EarlyStoppingCallback is a class": EarlyStoppingCallback,
        "str cannot be called": "log.py:f",
        "lambda cannot be called with one argument": lambda args, state, control: None,
        "generator is a generator": functools.partial(generator),
    }
    for message, callback in refused.items():
        with pytest.raises(headway.InputError, match=rf"^callbacks: {message}.*f\(metrics\).*early_stop\.$"):
            headway.train("run.toml", callbacks=[print, callback])
    assert not here.out.exists()


NOTING = """
seen = []
def note(metrics):
    seen.append(metrics)
    return "stop" if metrics["step"] == 5 else None
run = headway.train("run.toml", callbacks=[note])
assert seen == run.metrics(), seen
"""
KILLS = {
    "the controller, before a step is announced": [
        {"at": "headway.store.metrics:MetricsLog.append", "call": 3, "after": True, "do": KILL}
    ],
    "the controller, after a checkpoint": [
        {"at": "headway.store.checkpoints:Checkpoints.commit", "call": 2, "after": True, "do": KILL}
    ],
    "the controller, after the stop": [{"at": "headway.store.checkpoints:Checkpoints.commit", "call": 3, "do": KILL}],
    "the learner": [{"at": "headway.learner.learner:Learner.update", "call": 4, "do": KILL}],
    "the learner, after the stop": [
        {
            "at": "headway.controller.checkpoints:CheckpointManager.write_final",
            "do": "os.kill(next(s.pid for s in sys.modules['headway.runtime.process.supervised'].states() "
            "if s.role == 'learner'), signal.SIGKILL)",
        }
    ],
}


@pytest.mark.parametrize("killed", sample_of(list(KILLS), "the controller, after a checkpoint"))
def test_a_restart_repeats_no_step_skips_none_and_forgets_no_stop(project, script, unbroken, killed):
    output = script(NOTING, KILLS[killed]).finish().output
    assert "Restarting it" in output and "Stopped at step 5 of 6" in output
    assert history(project.out) == history(unbroken.out)[:5]
    assert json.loads((project.out / "final" / "headway.json").read_text())["step"] == 5


def test_status_names_a_hanging_callback_and_ctrl_c_still_works(project, script):
    command = script("""
        def hangs(metrics):
            time.sleep(600)
        try:
            headway.train("run.toml", callbacks=[hangs], deadlines={"callback": 600})
        except KeyboardInterrupt as interrupt:
            print(interrupt)
    """)
    waiting = "waiting for the answer to step 1 from the callback hangs"
    until(lambda: any(process["doing"] == waiting for process in command.processes()), "the status to say so")
    command.process.send_signal(signal.SIGINT)
    assert "Stopped by SIGINT. The same command resumes." in command.finish().output
    assert "the callback hangs still busy with step 1" in command.output
    assert steps(project.metrics) == [1]


@pytest.mark.slow
def test_a_callback_that_holds_the_gil_is_named_and_training_goes_on(project, script, unbroken):
    command = script(
        """
        import ctypes
        os.mkfifo("thaw")
        def freezes(metrics):
            if metrics["step"] == 2:
                ctypes.PyDLL(None).open(b"thaw", os.O_RDONLY)
        seen = []
        run = headway.train("run.toml", callbacks=[freezes, seen.append])
        assert seen == run.metrics(), seen
        """,
        deadlines={"callback": 1, "stall": 8},
    )
    until((project.out / "final").exists, "the run to finish")
    (project.folder / "thaw").write_text("")
    assert "from the callback freezes" in command.finish().output
    assert "Your whole process" in project.incident("callback-freezes")
    assert "What the stack shows" not in project.incident("callback-freezes")
    assert adapter(project.out / "final") == adapter(unbroken.out / "final")


@pytest.mark.slow
def test_on_a_terminal_nothing_draws_over_what_a_callback_prints(project):
    project._save({"steps": 2})
    ours, theirs = pty.openpty()
    source = "import headway; headway.train('run.toml', callbacks=lambda m: print('mine', m['step']))"
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run([sys.executable, "-c", source], cwd=project.folder, stdout=theirs, env=environment, timeout=240)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "mine" in shown and "Finished 2 steps" in shown and "\x1b" not in shown
