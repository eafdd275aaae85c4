"""`headway.start`: the same run as `train`, with the user's code going on beside it."""

import json
import signal
import threading

import psutil
import pytest

import headway
from kit.runs import KILL, PATIENCE, sample_of, until, weights


def final_step(run):
    return json.loads((run.final / "headway.json").read_text())["step"]


def test_the_block_runs_beside_training_and_its_end_waits(here, unbroken):
    in_the_block = threading.Event()
    with headway.start("run.toml", callbacks=lambda _: in_the_block.wait(60) and None) as run:
        assert isinstance(run, headway.Run)
        early_config = run.config
        first = next(run)
        assert (first["step"], run.step, run.final.exists()) == (1, 1, False)
        with pytest.raises(headway.InputError, match="is in use"):
            headway.start("run.toml")
        in_the_block.set()
    assert run.status()["state"] == "finished" and run.config == early_config
    assert [first, *run] == run.metrics()
    assert weights(here.out) == weights(unbroken.out)

    with headway.start("run.toml") as again:
        assert list(again) == []
        again.stop()
    assert "Already finished" in again.status()["message"]


def test_stop_finishes_the_run_and_a_resume_yields_only_new_steps(here):
    seen = []
    with headway.start("run.toml", steps=100_000, eval={"data": "data.jsonl", "limit": 2}) as run:
        for metrics in run:
            seen.append(metrics["step"])
            if metrics["step"] == 2:
                run.stop()
                assert final_step(run) == run.step
    assert seen == list(range(1, run.step + 1))
    assert f"Stopped at step {run.step} of 100000, because stop() was called" in run.status()["message"]

    assigned = threading.Event()
    resumed = headway.start("run.toml", steps=100_000, callbacks=lambda _: assigned.wait(60) and resumed.stop())
    assigned.set()
    resumed.wait()
    assert [metrics["step"] for metrics in resumed] == [seen[-1] + 1]


def test_bad_settings_raise_from_start_itself(here):
    with pytest.raises(headway.InputError, match='Did you mean "steps"'):
        headway.start("run.toml", stepz=3)
    with pytest.raises(headway.InputError, match="question"):
        headway.start("run.toml", prompt_column="question")
    assert not here.out.exists()


@pytest.mark.parametrize("raised_by", sample_of(["the loop", "the block's end"], "the loop"))
def test_the_runs_error_is_raised_once_in_the_users_thread(here, raised_by, capsys):
    here.reward(
        "def low(completion_ids, trainer_state): return 1 / 0 if trainer_state.global_step else plain(completion_ids)"
    )
    run = headway.start("run.toml", recovery={"patience": 1})
    until(lambda: "The run has ended" in capsys.readouterr().out, "a warning, since nobody is waiting")
    if raised_by == "the loop":
        with run:
            assert next(run)["step"] == 1
            with pytest.raises(headway.GaveUpError, match="ZeroDivisionError"):
                list(run)
    else:
        with pytest.raises(headway.GaveUpError, match="ZeroDivisionError"), run:
            pass
    assert run.status()["state"] == "failed"


LEAVING = """
import psutil
try:
    with headway.start("run.toml", steps=100_000) as run:
        next(run)
        print("in the block")
        {}
except (KeyboardInterrupt, ZeroDivisionError) as error:
    print("caught", type(error).__name__, "with", len(psutil.Process().children(recursive=True)), "processes")
"""
WAYS_OUT = {"1 / 0": "ZeroDivisionError", "time.sleep(600)": "SIGINT", "list(run)": "SIGINT", "pass": "SIGINT"}


@pytest.mark.parametrize("statement", sample_of(list(WAYS_OUT), "1 / 0"))
def test_an_exception_or_ctrl_c_in_the_block_leaves_no_process(project, script, statement):
    cause = WAYS_OUT[statement]
    command = script(LEAVING.format(statement))
    command.expect("in the block")
    if cause == "SIGINT":
        command.process.send_signal(signal.SIGINT)
    assert f"caught {cause.replace('SIGINT', 'KeyboardInterrupt')} with 0 processes" in command.finish().output
    status = headway.open_run(project.out).status()
    assert status["state"] == "stopped" and f"Stopped by {cause}" in status["message"]


@pytest.mark.slow
def test_a_script_that_ends_before_its_run_says_so(project, script):
    output = script('next(headway.start("run.toml", steps=100_000))').finish().output
    assert "Stopped, because Python exited" in output
    assert headway.open_run(project.out).status()["state"] == "stopped"


@pytest.mark.slow
def test_ctrl_z_in_the_block_suspends_the_whole_run(script):
    command = script(LEAVING.format("time.sleep(600)"))
    command.expect("in the block")
    command.process.send_signal(signal.SIGTSTP)
    until(lambda: {process.status() for process in command.left()} == {psutil.STATUS_STOPPED}, "all to be suspended")
    command.process.send_signal(signal.SIGCONT)
    until(lambda: psutil.STATUS_STOPPED not in {process.status() for process in command.left()}, "all to go on")
    command.process.send_signal(signal.SIGINT)
    assert "with 0 processes" in command.finish().output


@pytest.mark.slow
def test_a_stop_outlives_the_controller(project, script):
    fault = {"at": "headway.controller.checkpoints:CheckpointManager.write_final", "do": KILL}
    command = script('with headway.start("run.toml", steps=100_000) as run: run.stop()', [fault]).finish()
    run = headway.open_run(project.out)
    assert f"Resuming after step {run.step}." in command.output and final_step(run) == run.step


@pytest.mark.slow
def test_in_a_real_notebook_a_run_goes_on_between_cells(project):
    from jupyter_client.manager import run_kernel

    project._save({"steps": 100_000})
    cells = [
        "import headway\nseen = []\nrun = headway.start('run.toml', callbacks=[lambda m: seen.append(m)])",
        "assert [next(run)['step'], next(run)['step']] == [1, 2]",
        "run.stop()\nassert seen == run.metrics() and run.final.exists()",
        "headway.train('run.toml', callbacks=[lambda m: print('from the callback') or 'stop'])",
    ]
    with run_kernel(cwd=str(project.folder)) as kernel:
        for cell in cells:
            heard = []
            reply = kernel.execute_interactive(cell, output_hook=heard.append, timeout=PATIENCE)
            assert reply["content"]["status"] == "ok", reply
        completed = kernel.complete("headway.train(group_", reply=True, timeout=PATIENCE)
    assert "group_size=" in completed["content"]["matches"]
    assert any("from the callback" in message["content"].get("text", "") for message in heard)
