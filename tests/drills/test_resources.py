"""Memory, numbers and storage."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

import headway
from headway.models.devices import describe_holders
from kit.runs import KILL, Project, history, sample_of, weights

# The allocator really fails: no machine has this much.
TOO_MUCH = "import torch\nif {}: torch.empty(2**60, dtype=torch.uint8)"
LEARN = "headway.learner.learner:Learner._policy_share"


def assert_same_learning(project, unbroken):
    for ours, theirs in zip(project.metrics, unbroken.metrics, strict=True):
        assert ours["reward"] == theirs["reward"]
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-3)


def test_out_of_memory_shrinks_the_work_and_keeps_the_gradient(project, unbroken, drill):
    learning = TOO_MUCH.format("len(args[1]) > 1 or not args[0].policy.activation_checkpointing")
    sampling = TOO_MUCH.format("len(args[1]) > 4")  # the load check has 4 rows
    command = project.run(
        faults=[
            {"at": LEARN, "do": learning, "times": 999},
            {"at": "headway.inference.builtin.model_runner:ModelRunner.decode", "do": sampling, "times": 999},
        ]
    )
    assert_same_learning(project, unbroken)
    assert all(f"memory.{name}" in command.output for name in ("sampling_rows", "micro_batch", "activation_check"))
    assert project.incidents == ["out-of-memory"]
    drill("An allocation fails, in sampling and in learning", command, "ran out of memory", within=1)


@pytest.mark.slow
def test_out_of_memory_advice_names_only_real_settings(project):
    project.write_rows("data.jsonl", [{"prompt": f"{n} " + "long " * 40} for n in range(4)])
    fault = {"at": LEARN, "do": TOO_MUCH.format("True")}
    memory = {"micro_batch_tokens": 300}  # one group a batch, so that the sampler keeps its pass over the prompt
    named = re.findall(r"memory\.(\w+) =", project.run(faults=[fault], steps=1, memory=memory).output)
    assert named and set(named) <= set(headway.Memory.model_fields)


def test_if_one_sequence_cannot_fit_it_says_what_would(project, drill):
    command = project.run(code=3, faults=[{"at": LEARN, "do": TOO_MUCH.format("True"), "times": 999}])
    assert "Try about" in command.output
    drill("One sequence does not fit", command, "Even one sequence of 18 tokens")


@pytest.fixture
def memory_group():
    """A control group below our own, with a tighter limit."""
    own = [line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().splitlines() if ":memory:" in line]
    group = Path(f"/sys/fs/cgroup/memory{''.join(own)}") / f"headway-drill-{os.getpid()}"
    try:
        group.mkdir()
        (group / "memory.limit_in_bytes").write_text(str(1500 << 20))
    except OSError as error:
        pytest.skip(f"cannot make a memory control group: {error}")
    yield group
    group.rmdir()


@pytest.mark.slow
def test_the_kernels_kill_shrinks_the_work_too(project, unbroken, drill, memory_group):
    hoard = "if len(args[1]) > 3: b'x' * 2**31"
    enter = ["sh", "-c", f'echo $$ > {memory_group}/cgroup.procs && exec "$@"', "sh"]
    fault = {"at": LEARN, "do": hoard, "times": 999}
    command = project.run(prefix=enter, faults=[fault], deadlines={"stall": 30})
    assert_same_learning(project, unbroken)
    drill("The kernel kills the learner for memory", command, "killed by the kernel")


def test_other_holders_of_a_gpu_are_named():
    notice = describe_holders("cuda:0", {os.getpid(): 9 << 30, os.getppid(): 3 << 30})
    assert (
        notice
        == f"Other processes are using cuda:0: pid {os.getppid()} ({psutil.Process().parent().name()}) holds 3.0 GB."
    )


def test_a_nan_gradient_is_skipped_and_many_end_the_run(project, drill):
    poison = "next(iter(args[0]._parameters.values())).grad.fill_(float('nan'))"
    fault = {"at": "headway.learner.optimizer:Optimizer.step", "do": poison, "call": 3}
    drill("A gradient is NaN", project.run(faults=[fault]), "was not finite", within=1)
    assert [line["skipped_updates"] for line in project.metrics] == [0, 0, 1, 0, 0, 0]
    before = weights(project.out)
    project.run(code=3, steps=20, checkpoint={"every": 1}, faults=[fault | {"call": 1, "times": 99}])
    assert project.metrics[-1]["step"] == 9
    assert weights(project.out) == before


def test_a_full_disk_ends_the_run_and_loses_no_checkpoint(project, unbroken, drill):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    (project.folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m none disk && "$@" --out disk/run; code=$?; cp -r disk/run run; exit $code'
    fill = "os.system('cat /dev/zero > disk/filler 2> /dev/null')"
    fault = {"at": "headway.learner.learner:Learner.save", "call": 2, "do": fill}
    command = project.run(code=3, prefix=["unshare", "-m", "sh", "-c", script, "sh"], faults=[fault])
    drill("The disk fills during a checkpoint", command, "No space left", within=2)
    assert [path.name for path in project.out.glob("checkpoints/*")] == ["step-2"]
    project.run()
    assert weights(project.out) == weights(unbroken.out)


@pytest.mark.parametrize("role", sample_of(["learner", "controller"], "controller"))
def test_a_write_that_blocks(project, unbroken, drill, role):
    block = "os.mkfifo(args[0])"  # opening it waits for a reader that never comes
    at = "headway.learner.tensors:write_durably" if role == "learner" else "headway.store.files:write_durably"
    command = project.run(faults=[{"at": at, "do": block, "call": 3 if role == "learner" else 7}])
    assert weights(project.out) == weights(unbroken.out)
    drill(f"A write blocks in the {role}", command, "no progress", within=6)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "a torn last line": lambda run: os.truncate(run / "metrics.jsonl", (run / "metrics.jsonl").stat().st_size - 9),
    "a flipped bit in the newest checkpoint": lambda run: flip_a_byte(next(run.glob("checkpoints/step-4/weights*"))),
    "every checkpoint gone": lambda run: shutil.rmtree(run / "checkpoints"),
    "a damaged journal": lambda run: os.truncate(run / "episodes" / "step-000005.parquet", 500),
}


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory, tiny):
    made = Project(tmp_path_factory.mktemp("interrupted"), tiny())
    fault = {"at": "headway.store.journal:Journal.write", "call": 6, "do": KILL}
    made.run(code=3, faults=[fault], recovery={"restarts": 0})
    return made


@pytest.mark.parametrize("damage", sample_of(DAMAGE, "a torn last line", "a flipped bit in the newest checkpoint"))
def test_a_damaged_folder_resumes_from_what_is_sound(project, interrupted, unbroken, drill, damage):
    shutil.copytree(interrupted.out, project.out)
    DAMAGE[damage](project.out)
    command = project.run()
    assert history(project.out) == history(unbroken.out)
    assert weights(project.out) == weights(unbroken.out)
    if "flipped" in damage:
        assert "does not match its checksum" in project.incident("damaged-checkpoint")
        drill(f"A resume meets {damage}", command, "is damaged", struck_at=command.started_at)
