import json
import os
import signal
import time

import psutil
import pytest

import headway
from kit.runs import KILL, STOP, history, sample_of, until, weights

STALL = 4
MOMENTS = {  # role, function, which call
    "starting": ("learner", "headway.models.loading:load", 1),
    "sampling": ("learner", "headway.inference.builtin.token_sampler:TokenSampler.draw", 30),
    "learning": ("learner", "headway.learner.optimizer:Optimizer.step", 4),
    "saving": ("learner", "headway.learner.tensors:write_durably", 4),
    "checking the data": ("controller", "headway.data.rows:Rows.__init__", 1),
    "journalling": ("controller", "headway.store.journal:Journal.write", 4),
    "committing a checkpoint": ("controller", "headway.store.checkpoints:Checkpoints.prune", 2),
    "importing": ("user-code", "headway.config.functions:Function.load", 1),
}
HOLD = {"at": "headway.learner.learner:Learner.update", "call": 3, "times": 1}
HOLD["do"] = "from headway.utils.progress import tick\nwhile not os.path.exists('go'): time.sleep(0.05); tick()"


def assert_nothing_lost(project, unbroken):
    assert history(project.out) == history(unbroken.out)
    assert weights(project.out) == weights(unbroken.out)


def held(project, **options):
    """Start a run that stays healthily inside step 3 until the file `go` exists."""
    command = project.start(faults=[HOLD], **options)
    until(lambda: "learning" in [process["doing"] for process in command.processes()], "the update")
    until((project.folder / "faults.log").exists, "the hold")
    return command


LOSSES = [(moment, how) for moment in MOMENTS for how in ("killed", "frozen")]
QUICK = [("sampling", "frozen"), ("saving", "killed"), ("journalling", "frozen"), ("importing", "killed")]


@pytest.mark.parametrize(("moment", "how"), sample_of(LOSSES, *QUICK))
def test_a_lost_process_loses_nothing(project, unbroken, drill, moment, how):
    role, function, call = MOMENTS[moment]
    command = project.run(faults=[{"at": function, "call": call, "do": KILL if how == "killed" else STOP}])
    assert_nothing_lost(project, unbroken)
    incident = project.incident(f"{role}-{'died-SIGKILL' if how == 'killed' else 'frozen'}")
    assert "SIGKILL" in incident if how == "killed" else "stopped by a signal" in incident
    noticed_by, within = rf"The {role} \(pid \d+\)", 1 if how == "killed" else STALL + 2
    drill(f"The {role} is {how} while {moment}", command, noticed_by, within=within)


@pytest.mark.parametrize(
    "number", sample_of([signal.SIGKILL, signal.SIGSTOP], signal.SIGKILL), ids=["killed", "frozen"]
)
def test_a_lost_keeper_loses_nothing(project, unbroken, drill, number):
    command, killed = held(project), number == signal.SIGKILL
    pid, struck_at = command.pid("keeper"), time.time()
    os.kill(pid, number)
    command.finish()
    assert_nothing_lost(project, unbroken)
    fault = f"The keeper is {'killed' if killed else 'frozen'}"
    drill(fault, command, f"The keeper .pid {pid}", within=1 if killed else STALL + 2, struck_at=struck_at)


@pytest.mark.slow
def test_a_learner_that_spins_is_caught_with_its_stack(project, unbroken, drill):
    command = project.run(faults=[HOLD | {"do": "def stuck():\n    while True: pass\nstuck()"}])
    assert_nothing_lost(project, unbroken)
    assert "in stuck" in project.incident("learner-frozen")
    drill("The learner spins", command, "no progress .* while learning", within=STALL + 2)


def test_restarts_that_bring_no_new_step_are_bounded(project, drill):
    crash = {"at": "headway.learner.learner:Learner.update", "do": "raise RuntimeError('bad kernel')", "times": 99}
    command = project.run(code=3, faults=[crash], recovery={"restarts": 1})
    assert "bad kernel" in project.incident("gave-up-learner")
    drill("The learner crashes every time (`restarts = 1`)", command, "exited with code 1", within=1)


def test_slow_work_that_moves_is_never_killed(project, request):
    seconds = (10 if request.config.getoption("--drill-table") else 2) * STALL
    work = f"end = time.time() + {seconds}\nwhile time.time() < end: "
    project.run(
        faults=[
            {"at": "headway.models.loading:load", "do": f"{work}time.sleep(0.5)"},  # as a download does
            {"at": "headway.learner.load_check.check:LoadCheck.attempt", "do": f"{work}pass"},  # as a compiler does
            {"at": "headway.models.policy:_tick_both_ways", "call": 300, "do": "time.sleep(1)", "times": seconds},
        ]
    )
    assert project.incidents == []


@pytest.mark.parametrize("by", sample_of(["Ctrl-Z", "a scheduler"], "Ctrl-Z"))
def test_a_job_suspended_as_a_whole_is_no_alarm(project, unbroken, by):
    command = held(project)
    processes = command.left()
    for process in processes if by == "a scheduler" else [command.process]:
        process.send_signal(signal.SIGSTOP if by == "a scheduler" else signal.SIGTSTP)
    until(lambda: {process.status() for process in processes} == {psutil.STATUS_STOPPED}, "all to stop")
    time.sleep(2 * STALL)
    (project.folder / "go").touch()
    for process in processes if by == "a scheduler" else [command.process]:
        process.send_signal(signal.SIGCONT)
    command.finish()
    assert project.incidents == []
    assert_nothing_lost(project, unbroken)


@pytest.mark.from_scratch
def test_a_suspended_job_says_so_and_leaves_nothing_behind_when_killed(project):
    command = held(project)
    processes = command.left()
    command.process.send_signal(signal.SIGTSTP)
    until(lambda: {process.status() for process in processes} == {psutil.STATUS_STOPPED}, "all to stop")
    while_suspended = headway.open_run(project.out).status()["message"]
    command.process.kill()
    until(lambda: not command.left(), "the run's processes to go", 30)
    command.finish(-signal.SIGKILL)
    assert "suspended" in while_suspended
    assert headway.open_run(project.out).status()["state"] == "interrupted"


@pytest.mark.slow
def test_work_that_shows_progress_for_ever_meets_the_ceiling(project, unbroken, drill):
    command = project.run(faults=[HOLD], deadlines={"stall": STALL, "ceiling": 20})
    assert_nothing_lost(project, unbroken)
    assert "raise deadlines.ceiling" in project.incident("learner-endless")
    drill("The learner ticks without end (`ceiling = 20`)", command, "stayed busy", within=22)


def test_status_says_who_waits_for_whom_and_a_second_run_is_refused(project):
    command = held(project)
    until(lambda: any(p["doing"] == "learning" and p["seconds"] > 1 for p in command.processes()), "a second")
    status = json.loads(project.run("status", "run", "--json").output)
    doing = {process["role"]: process["doing"] for process in status["processes"]}
    assert (status["state"], status["step"], set(doing)) == (
        "running",
        2,
        {"keeper", "controller", "learner", "user-code"},
    )
    assert doing["controller"] == f"waiting for an update of step 3 from the learner (pid {command.pid('learner')})"
    assert doing["controller"] in project.run("status", "run").output
    assert f"in use by pid {command.process.pid}" in project.run(code=2).output
    (project.folder / "go").touch()
    command.finish()


@pytest.mark.parametrize(
    "number", sample_of([signal.SIGTERM, signal.SIGINT], signal.SIGTERM), ids=lambda number: number.name
)
def test_a_signal_stops_the_run_and_it_resumes(project, unbroken, drill, number):
    command, struck_at = held(project), time.time()
    command.process.send_signal(number)
    drill(number.name, command.finish(128 + number), "The same command resumes", within=3, struck_at=struck_at)
    assert headway.open_run(project.out).status()["state"] == "stopped"
    project.run()
    assert_nothing_lost(project, unbroken)


def test_a_second_ctrl_c_does_not_wait_for_a_frozen_controller(project, drill):
    command = held(project, deadlines={"stall": 600})
    os.kill(command.pid("controller"), signal.SIGSTOP)
    command.process.send_signal(signal.SIGINT)
    time.sleep(0.3)
    struck_at = time.time()
    command.process.send_signal(signal.SIGINT)
    drill("A second Ctrl-C, with the controller frozen", command.finish(130), "Stopped", within=1, struck_at=struck_at)


@pytest.mark.slow
def test_a_run_whose_caller_and_keeper_both_died_blocks_nobody(project, unbroken):
    command = held(project)
    for pid in (command.pid("keeper"), command.process.pid):
        os.kill(pid, signal.SIGSTOP)
    for pid in (command.pid("keeper"), command.process.pid):
        os.kill(pid, signal.SIGKILL)
    project.run()
    assert not command.left()
    assert_nothing_lost(project, unbroken)


@pytest.mark.parametrize("state", sample_of(["blocked", "closed"], "blocked"))
def test_a_bad_stdout_does_not_stall_training(project, state):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(writer, b"x")
    os.set_blocking(writer, True)
    if state == "closed":
        os.close(reader)
    project.run(stdout=writer)
    assert headway.open_run(project.out).step == 6


def test_a_detached_run_outlives_its_terminal(project, unbroken):
    command = project.start("train", "run.toml", "--detach", faults=[HOLD])
    command.expect("Training as pid")
    assert command.process.wait(60) == 0
    with pytest.raises(ProcessLookupError):  # nothing is left for a closing terminal to hang up on
        os.killpg(command.process.pid, signal.SIGHUP)
    (project.folder / "go").touch()
    until(lambda: not command.left(), "the end")
    assert "Finished 6 steps" in (project.out / "logs" / "train.log").read_text()
    assert_nothing_lost(project, unbroken)
